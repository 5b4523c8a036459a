"""Where a rollout's rows are stored: by the driver, or by each worker on a disk that they share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trajframe.envs.infos import InfoColumns
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.rollout.segment import Integers, Report, global_steps
from trajframe.rollout.worker import worker_in
from trajframe.store.info import RunInfo
from trajframe.store.parts import read_part
from trajframe.store.sink import Destination, Sink
from trajframe.store.writer import RunWriter
from trajframe.table import arrow
from trajframe.table.assembler import Assembler
from trajframe.table.batch import StepBatch
from trajframe.workers.pool import Lost, Memory, Pool

Clocks = dict[int, Integers]


class Progress(NamedTuple):
    """Whole episodes that are safe, and their steps."""

    episodes: int
    steps: int


class DriverStorage:
    """One sink for every block. Episodes are numbered in the order that they end."""

    def __init__(
        self,
        destination: Destination,
        task: Task,
        info_keys: tuple[str, ...],
        *,
        assembler: Assembler | None = None,
        store_every: int = 1,
    ) -> None:
        self._task, self.infos = task, InfoColumns(info_keys)
        self.sink = Sink(
            destination, (task.observation_space, task.action_space), assembler=assembler, store_every=store_every
        )

    def add(self, reports: list[Report], clocks: Clocks, iteration: int) -> None:
        def build() -> list[StepBatch]:
            return [
                replace(
                    report.segment,
                    iteration=np.full(len(report.segment), iteration, np.int32),
                    global_step=global_steps(report.rows_by_tick, clocks[report.block]),
                    extras=self.infos.columns(report.infos),
                )
                for report in reports
                if report.segment is not None
            ]

        self.sink.add(build)

    def close(self, status: str, *, keep_open: bool) -> None:
        self.sink.close(status, keep_open=keep_open)
        if status == "finished":
            self.infos.warn_of_unseen()


@dataclass(frozen=True)
class SharedRun:
    """A run that workers write themselves. Of `blocks` blocks, block b numbers its episodes b, b + blocks, …"""

    folder: Path
    info: RunInfo
    blocks: int
    first_part: int = 0
    first_episode: int = 0
    store_every: int = 1

    def prefix(self, block: int) -> str:
        return f"part-{self.first_part:06d}-{block:04d}"

    def files(self, block: int) -> list[Path]:
        return sorted(self.folder.glob(f"{self.prefix(block)}-*.parquet"))

    def survey(self, block: int) -> tuple[Progress, int]:
        """What a block has published, and its next episode's number."""
        episodes = steps = 0
        following = -(-self.first_episode // self.blocks) * self.blocks + block
        for path in self.files(block):
            part = read_part(path, ["episode", "step", "done"])
            lengths = arrow.to_numpy(part["step"])[arrow.to_numpy(part["done"])] + 1
            episodes, steps = episodes + len(lengths), steps + int(lengths.sum(dtype=np.int64))
            following = max(following, int(arrow.to_numpy(part["episode"]).max(initial=-self.blocks)) + self.blocks)
        return Progress(episodes, steps), following


def store_on_worker(memory: Memory, run: SharedRun, clocks: Clocks, iteration: int) -> None:
    if not clocks:  # a replacement, which has rolled nothing yet
        return
    worker = worker_in(memory)
    storages: dict[int, DriverStorage] = memory.setdefault("storages", {})
    for report in worker.latest:
        if report.block not in storages:
            if not run.folder.is_dir():
                raise TrajframeError(f"a worker cannot see {run.folder}. Share that disk, or leave out --shared-disk.")
            writer = RunWriter(
                run.folder, run.info, prefix=run.prefix(report.block), first_part=len(run.files(report.block))
            )
            assembler = Assembler(first_episode=run.survey(report.block)[1], stride=run.blocks)
            task, keys = worker.setup.task, worker.setup.info_keys
            storages[report.block] = DriverStorage(writer, task, keys, assembler=assembler, store_every=run.store_every)
        storages[report.block].add([report], clocks, iteration)


def _close_on_worker(memory: Memory, status: str, keep_open: bool) -> None:
    for storage in memory.pop("storages", {}).values():
        storage.sink.close(status, keep_open=keep_open)


def close_on_workers(pool: Pool, status: str, *, keep_open: bool) -> None:
    for answer in pool.call(_close_on_worker, [(status, keep_open)] * pool.size):
        if isinstance(answer, Lost):
            raise TrajframeError(
                f"a worker died as it stored its last episodes ({answer.reason}). The rest are intact."
            )
