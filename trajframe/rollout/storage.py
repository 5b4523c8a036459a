"""Where a rollout's rows are stored: by the driver, or by each worker on a disk that they share."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, option
from trajframe.rollout.block import BlockReport
from trajframe.rollout.plan import EpisodeCount, RolloutPlan
from trajframe.rollout.worker import RolloutWorker
from trajframe.store.files import AnyPath, block_parts, real_path
from trajframe.store.info import RunInfo
from trajframe.store.parts import read_part
from trajframe.store.sink import Destination, Sink
from trajframe.store.writer import RunWriter
from trajframe.table import arrow
from trajframe.table.assembler import Assembler
from trajframe.table.batch import StepBatch
from trajframe.workers.pool import Lost, Pool
from trajframe.workers.state import WorkerState

# For each block, the `global_step` of its first row in each tick.
Clocks: TypeAlias = dict[int, NDArray[np.int64]]


class Storage(Protocol):
    @property
    def needs_rows(self) -> bool:
        """Whether the workers must send their rows to the driver."""

    def add(self, pool: Pool, reports: list[BlockReport], clocks: Clocks, iteration: int) -> Sequence[Lost | None]:
        """Store a round. Returns the answer of each worker, if they were called."""

    def recover(self, block: int, lanes: range, reported: EpisodeCount, *, keep_open: bool) -> EpisodeCount:
        """End the open episodes of a block whose worker died, and return how much of what it `reported` is stored."""

    def close(self, pool: Pool, status: str, *, keep_open: bool) -> None:
        """Store the rest, with the open episodes as unfinished if `keep_open`."""


def open_storage(
    plan: RolloutPlan,
    folder: AnyPath,
    info: RunInfo,
    *,
    shared_disk: bool,
    first_part: int = 0,
    first_episode: int = 0,
    store_every: int = 1,
) -> Storage:
    """Storage in a run's `folder`, which has been claimed. It keeps every `store_every`th episode, or none for 0."""
    if shared_disk:
        return WorkerStorage(real_path(folder), info, len(plan.lanes.blocks), first_part, first_episode, store_every)
    writer, assembler = RunWriter(folder, info, first_part=first_part), Assembler(first_episode=first_episode)
    return DriverStorage(writer, plan, assembler=assembler, store_every=store_every)


class _ReportSink:
    """A sink for blocks' reports, which gives their rows the columns that a block cannot know."""

    def __init__(self, destination: Destination, plan: RolloutPlan, assembler: Assembler, store_every: int) -> None:
        self._writer = destination if isinstance(destination, RunWriter) else None
        self.infos, self.state_infos = plan.columns.infos()
        spaces = plan.task.observation_space, plan.task.action_space
        self.sink = Sink(
            destination, spaces, assembler=assembler, store_every=store_every, lane_column=plan.columns.lane
        )

    def add(self, reports: list[BlockReport], clocks: Clocks, iteration: int) -> None:
        def build() -> list[StepBatch]:
            return [
                self._completed(report.batch.get(), report, clocks, iteration) for report in reports if report.batch
            ]

        was_behind = self.sink.is_behind
        self.sink.add_lazily(build, sum(int(report.rows_by_tick.sum()) for report in reports))
        if was_behind:  # this thread shares the work, so that neither core waits
            for batch in filter(None, (report.batch for report in reports)):
                batch.get()

    def _completed(self, batch: StepBatch, report: BlockReport, clocks: Clocks, iteration: int) -> StepBatch:
        # Only its first answer tells whether an agent gives values.
        if batch.value is not None and self._writer is not None and self._writer.info.critic is None:
            self._writer.info = replace(self._writer.info, critic="external")
        return replace(
            batch,
            iteration=np.full(len(batch), iteration, np.int32),
            global_step=_global_steps(report.rows_by_tick, clocks[report.block]),
            extras=batch.extras | self.infos.columns(report.infos) | self.state_infos.columns(report.state_infos),
        )


def _global_steps(rows_by_tick: NDArray[np.int64], first_of_tick: NDArray[np.int64]) -> NDArray[np.int64]:
    before = np.cumsum(rows_by_tick) - rows_by_tick
    clock: NDArray[np.int64] = np.repeat(first_of_tick - before, rows_by_tick) + np.arange(rows_by_tick.sum())
    return clock


class DriverStorage:
    """One sink for every block. Episodes are numbered in the order that they end."""

    needs_rows = True

    def __init__(
        self,
        destination: Destination,
        plan: RolloutPlan,
        *,
        assembler: Assembler | None = None,
        store_every: int = 1,
    ) -> None:
        self._reports = _ReportSink(destination, plan, assembler or Assembler(), store_every)

    def add(self, pool: Pool, reports: list[BlockReport], clocks: Clocks, iteration: int) -> Sequence[Lost | None]:
        self._reports.add(reports, clocks, iteration)
        self._reports.sink.check()
        return ()

    def recover(self, block: int, lanes: range, reported: EpisodeCount, *, keep_open: bool) -> EpisodeCount:
        self._reports.sink.abandon(lanes, keep=keep_open)
        return reported

    def close(self, pool: Pool, status: str, *, keep_open: bool) -> None:
        self._reports.sink.close(status, keep_open=keep_open)
        if status == "finished":
            self._reports.infos.warn_of_unseen()
            self._reports.state_infos.warn_of_unseen()


@dataclass
class _BlockSinks:
    """What a worker keeps for a `WorkerStorage`."""

    by_block: dict[int, _ReportSink] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkerStorage:
    """A run that workers write themselves. Of `blocks` blocks, block b numbers its episodes b, b + blocks, …"""

    folder: AnyPath
    info: RunInfo
    blocks: int
    first_part: int
    first_episode: int
    store_every: int

    needs_rows = False

    def add(self, pool: Pool, reports: list[BlockReport], clocks: Clocks, iteration: int) -> Sequence[Lost | None]:
        shares: list[Clocks] = [{} for _ in range(pool.size)]
        for block, clock in clocks.items():
            shares[block % pool.size][block] = clock
        return pool.call(_add_on_worker, [(self, share, iteration) for share in shares])

    def recover(self, block: int, lanes: range, reported: EpisodeCount, *, keep_open: bool) -> EpisodeCount:
        return self._published(block)[0]

    def close(self, pool: Pool, status: str, *, keep_open: bool) -> None:
        for answer in pool.call(_close_on_worker, [(status, keep_open)] * pool.size):
            if isinstance(answer, Lost):
                raise TrajframeError(
                    f"a worker died as it stored its last episodes ({answer.reason}). The rest are intact."
                )

    def open_sink(self, block: int, plan: RolloutPlan) -> _ReportSink:
        """On a worker: a sink that goes on after what the block has published."""
        if not self.folder.is_dir():
            raise TrajframeError(
                f"a worker cannot see {self.folder}. Share that disk, or leave out {option('shared_disk', True)}."
            )
        writer = RunWriter(self.folder, self.info, first_part=self.first_part, block=block)
        assembler = Assembler(first_episode=self._published(block)[1], stride=self.blocks)
        return _ReportSink(writer, plan, assembler, self.store_every)

    def _published(self, block: int) -> tuple[EpisodeCount, int]:
        """What a block has published, and its next episode's number."""
        episodes = steps = 0
        following = -(-self.first_episode // self.blocks) * self.blocks + block
        for path in block_parts(self.folder, self.first_part, block):
            part = read_part(path, ["episode", "step", "done"])
            lengths = arrow.to_numpy(part["step"])[arrow.to_numpy(part["done"])] + 1
            episodes, steps = episodes + len(lengths), steps + int(lengths.sum(dtype=np.int64))
            following = max(following, int(arrow.to_numpy(part["episode"]).max(initial=-self.blocks)) + self.blocks)
        return EpisodeCount(episodes, steps), following


def _add_on_worker(state: WorkerState, storage: WorkerStorage, clocks: Clocks, iteration: int) -> None:
    if not clocks:  # a replacement, which has rolled nothing yet
        return
    worker, sinks = state.require(RolloutWorker), state.find_or_make(_BlockSinks).by_block
    for report in worker.latest:
        if report.block not in sinks:
            sinks[report.block] = storage.open_sink(report.block, worker.plan.rollout)
        sinks[report.block].add([report], clocks, iteration)
    for reports in sinks.values():  # only now, so that one block's failure loses no other block's rows
        reports.sink.check()


def _close_on_worker(state: WorkerState, status: str, keep_open: bool) -> None:
    with ExitStack() as closing:
        for reports in (state.take(_BlockSinks) or _BlockSinks()).by_block.values():
            closing.callback(reports.sink.close, status, keep_open=keep_open)
