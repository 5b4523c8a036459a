"""The driver's side of a rollout: blocks on workers, advanced together in rounds."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, counted, note, option, warn
from trajframe.rollout.actor import Actor
from trajframe.rollout.block import BlockReport
from trajframe.rollout.plan import SEPARATE_BLOCK_LANES, EpisodeCount, RolloutPlan
from trajframe.rollout.storage import Clocks, Storage
from trajframe.rollout.ticks import LazyBatch
from trajframe.rollout.worker import WorkerPlan, close_blocks, roll_blocks
from trajframe.store.sink import status_after
from trajframe.store.writer import StepsNotStored
from trajframe.workers.engines import Launcher
from trajframe.workers.interrupts import deferred_interrupts
from trajframe.workers.pool import MOST_LOSSES_IN_A_ROW, Lost, Pool, Result
from trajframe.workers.threads import one_blas_thread

# Short enough that Ctrl-C is prompt and files appear on time; long enough that messages cost little.
ROUND_SECONDS = 0.7
BLOCK_ROUND_BYTES = 8 * 2**20
# Workers take about a second to start, and hand back little of a step quicker than this.
SECONDS_THAT_PAY, STEP_SECONDS_THAT_PAY = 5.0, 20e-6


class Round(NamedTuple):
    """The episodes are those that ended, in order. `batches` are those that reached the driver."""

    rows: int
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]
    batches: list[LazyBatch]
    has_lost_worker: bool


class WorkerLost(Exception):
    """A worker died with rows that the caller needed. It has been replaced."""


class Driver:
    """Worker w of the pool's n has blocks w, w + n, … A worker that dies is replaced."""

    def __init__(self, pool: Pool, plan: RolloutPlan, storage: Storage, check_interrupt: Callable[[], None]) -> None:
        self.pool, self.plan, self._storage, self.check_interrupt = pool, plan, storage, check_interrupt
        self.global_step = plan.first_step
        self._lanes = plan.lanes.blocks
        self._stored = [EpisodeCount()] * len(self._lanes)
        self._ended_seeds: list[list[int]] = [[] for _ in self._lanes]
        self._unfinished = set(range(len(self._lanes)))
        self._new = set(range(pool.size))
        self._losses, self._losses_in_a_row = [0] * pool.size, [0] * pool.size
        self._ticks = 2
        self._actor: Actor | None = None
        self._doubts: set[str] = set()

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    @property
    def stored(self) -> EpisodeCount:
        """The whole episodes that are stored, or will be."""
        return EpisodeCount(*map(sum, zip(*self._stored, strict=True)))

    @property
    def stored_seeds(self) -> list[int]:
        """The reset seeds of the `stored` episodes, by block and then in the order that they ended."""
        return [seed for seeds in self._ended_seeds for seed in seeds]

    def roll(self, actor: Actor, *, iteration: int = 0, most_rows: int | None = None) -> Round:
        """One round, which passes `most_rows` by less than a step of each lane. Storing it may lag behind."""
        self.check_interrupt()
        ticks = min(self._ticks, math.ceil(most_rows / self.plan.lanes.lanes)) if most_rows else self._ticks
        plans = [self._worker_plan(worker) if worker in self._new else None for worker in range(self.pool.size)]
        self._new.clear()
        start = time.perf_counter()
        is_new, self._actor = actor is not self._actor, actor
        answers = self.pool.call(roll_blocks, [(plan, actor if plan or is_new else None, ticks) for plan in plans])
        reports = [report for answer in answers if not isinstance(answer, Lost) for report in answer]
        self._pace(ticks, time.perf_counter() - start, max((report.info_bytes for report in reports), default=0))
        reports.sort(key=lambda report: report.block)
        self._count(reports)
        self._replace_lost(answers)
        rows = self._store(reports, iteration)
        for doubt in sorted({doubt for report in reports for doubt in report.doubts} - self._doubts):
            self._doubts.add(doubt)
            warn(doubt)
        for report in reports:
            if report.failure is not None:
                raise report.failure
        require_same_parameters(actor.digest(), [report.digest for report in reports])
        order = np.argsort(_joined([report.episode_ticks for report in reports]), kind="stable")
        return Round(
            rows,
            _joined([report.episode_returns for report in reports])[order],
            _joined([report.episode_lengths for report in reports])[order],
            [report.batch for report in reports if report.batch is not None],
            bool(self._new),
        )

    def call(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """`function(state, *arguments)` on every worker. Raises `WorkerLost` if one dies."""
        answers = self.pool.call(function, [arguments] * self.pool.size)
        if self._replace_lost(answers):
            raise WorkerLost
        return [answer for answer in answers if not isinstance(answer, Lost)]

    def close(self, status: str) -> None:
        self._storage.close(self.pool, status, keep_open=self.plan.is_endless or status != "finished")
        with suppress(Exception):  # the rows are stored, and an environment that cannot close must not hide that
            self.pool.call(close_blocks, [()] * self.pool.size)

    def _blocks_of(self, worker: int) -> range:
        return range(worker, len(self._lanes), self.pool.size)

    def _worker_plan(self, worker: int) -> WorkerPlan:
        blocks = [
            self.plan.for_block(
                block,
                self._lanes[block],
                stored=self._stored[block],
                stored_seeds=self._ended_seeds[block],
                losses=self._losses[worker],
            )
            for block in self._blocks_of(worker)
        ]
        return WorkerPlan(self.plan, blocks, sends_rows=self._storage.needs_rows)

    def _pace(self, ticks: int, seconds: float, info_bytes: int) -> None:
        """Choose the next round's ticks, from the latest round's `seconds` and its largest block's `info_bytes`."""
        fitting = BLOCK_ROUND_BYTES // (self.plan.lanes.block_lanes * self.plan.task.row_bytes + info_bytes // ticks)
        if ticks == self._ticks or seconds > ROUND_SECONDS:
            self._ticks = max(1, min(int(ticks * ROUND_SECONDS / max(seconds, 1e-6)), 8 * ticks, fitting))

    def _count(self, reports: list[BlockReport]) -> None:
        for report in reports:
            episodes, steps = self._stored[report.block]
            lengths = report.episode_lengths
            self._stored[report.block] = EpisodeCount(episodes + len(lengths), steps + int(lengths.sum()))
            self._ended_seeds[report.block] += report.episode_seeds.tolist()
            if len(lengths):
                self._losses_in_a_row[report.block % self.pool.size] = 0
            if report.is_finished:
                self._unfinished.discard(report.block)

    def _store(self, reports: list[BlockReport], iteration: int) -> int:
        """Set the run's clock, which counts by tick, then by block, then by lane; and return the number of rows."""
        counts = np.zeros((max((len(report.rows_by_tick) for report in reports), default=0), len(reports)), np.int64)
        for column, report in enumerate(reports):
            counts[: len(report.rows_by_tick), column] = report.rows_by_tick
        firsts = self.global_step + np.cumsum(counts).reshape(counts.shape) - counts
        clocks: Clocks = {report.block: firsts[: len(report.rows_by_tick), i] for i, report in enumerate(reports)}
        self.global_step += int(counts.sum())
        self._replace_lost(self._storage.add(self.pool, reports, clocks, iteration))
        return int(counts.sum())

    def _replace_lost(self, answers: Sequence[object]) -> bool:
        lost = {worker: answer for worker, answer in enumerate(answers) if isinstance(answer, Lost)}
        for worker, loss in lost.items():
            self._losses[worker] += 1
            self._losses_in_a_row[worker] += 1
            if self._losses_in_a_row[worker] >= MOST_LOSSES_IN_A_ROW:
                raise TrajframeError(
                    f"worker {worker} died {MOST_LOSSES_IN_A_ROW} times without finishing an episode ({loss.reason}). "
                    f"To see why, try {option('workers', 1)}."
                )
            warn(f"worker {worker} died ({loss.reason}). Another takes its place, with new episodes.")
            self._new.add(worker)
            for block in self._blocks_of(worker):
                self._unfinished.add(block)
                self._stored[block] = self._storage.recover(
                    block, self._lanes[block], self._stored[block], keep_open=self.plan.is_endless
                )
                # Episodes are stored in the order that they end, so the latest are the ones that were lost.
                del self._ended_seeds[block][self._stored[block].episodes :]
        return bool(lost)


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)


def require_same_parameters(own: str | None, theirs: list[str | None]) -> None:
    if other := next((digest for digest in theirs if digest != own), None):
        raise TrajframeError(
            f"a worker holds other parameters than the driver (digest {other}, not {own}), so the run is stopped. "
            "Check that every machine has the same versions of trajframe and NumPy."
        )


@contextmanager
def launch(
    launcher: Launcher, plan: RolloutPlan, open_storage: Callable[[], Storage], *, expected_steps: int
) -> Iterator[Driver]:
    """A driver whose rows are stored however the job ends: finished, interrupted or failed."""
    blocks = len(plan.lanes.blocks)
    if launcher.size is not None and launcher.size > blocks:
        _note_idle_workers(plan, blocks, launcher.size)
    with ExitStack() as stack:
        stack.enter_context(one_blas_thread())
        pool = stack.enter_context(launcher.start(most=blocks, pays=lambda: _workers_pay(plan.task, expected_steps)))
        check_interrupt = stack.enter_context(deferred_interrupts())
        driver = Driver(pool, plan, open_storage(), check_interrupt)
        try:
            yield driver
        except BaseException as error:
            try:
                driver.close(status_after(error))
            except StepsNotStored:
                raise  # it has the final count of what is lost
            except TrajframeError as later:
                if str(later) != str(error):
                    error.add_note(f"Closing the run failed too: {later}")
            raise
        driver.close("finished")


def _note_idle_workers(plan: RolloutPlan, blocks: int, workers: int) -> None:
    lanes = max(plan.lanes.lanes, workers * SEPARATE_BLOCK_LANES)
    note(
        f"the lanes make only {counted(blocks, 'block')}, so some of the {workers:,} workers have none. To use them "
        f"all, give {option('lanes', lanes)} and {option('block_lanes', lanes // workers)}, which changes the rows."
    )


def _workers_pay(task: Task, steps: int) -> bool:
    if task.is_vectorized or not steps:
        return False
    seconds = task.seconds_per_step()
    if seconds < STEP_SECONDS_THAT_PAY or seconds * steps < SECONDS_THAT_PAY:
        return False
    from trajframe.workers.messages import can_send

    return can_send(task)
