"""The one path from a batch of steps to a published file, and the one rule for when a part of it fails.

It runs on a thread of its own, so the environments need not wait, and Ctrl-C cannot land in the middle of it.
"""

import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import pyarrow as pa

from trajframe.errors import counted, warn
from trajframe.store.remote import RemoteError
from trajframe.store.writer import RETRY_SECONDS, StepsNotStored, describe_error
from trajframe.table import arrow
from trajframe.table.assembler import Assembler
from trajframe.table.batch import StepBatch, split_resets
from trajframe.table.schema import LANE_COLUMN
from trajframe.table.spaces import Space

# How long uploads may go on failing before the caller is stopped.
OUTAGE_SECONDS = 60.0
_MOST_TASKS = 4
# Episodes of this size are written on a further thread, while the next ones are assembled.
BACKGROUND_BYTES = 32 * 2**20
_MOST_WAITING_BYTES = 64 * 2**20
# The caller waits by polling, because Ctrl-C can leave the lock of a Queue or an Event held for good.
_POLL_SECONDS = 0.001


class Destination(Protocol):
    """A `RunWriter`, or anything else that takes whole episodes. It keeps them even if `add` or `close` raises."""

    @property
    def is_due(self) -> bool: ...
    @property
    def is_failing(self) -> bool: ...
    def add(self, episodes: pa.Table, *, split: tuple[int, ...], resets: Mapping[int, bytes]) -> None: ...
    def close(self, status: str) -> None: ...
    def give_up(self, cause: Exception) -> Exception: ...


class InMemory:
    """A destination that keeps the episodes."""

    is_due = is_failing = False

    def __init__(self) -> None:
        self.tables: list[pa.Table] = []

    def add(self, episodes: pa.Table, *, split: tuple[int, ...], resets: Mapping[int, bytes]) -> None:
        self.tables.append(episodes)

    def close(self, status: str) -> None:
        pass

    def give_up(self, cause: Exception) -> Exception:
        return cause


def status_after(error: BaseException | None) -> str:
    """The status of a run that `error` ended."""
    return "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


class Sink:
    """Turns lanes' rows into stored episodes, keeping every `store_every`th (0 for none).

    A caller gives it batches with `add`, calls `check` between them, and ends with `close`. Finished episodes are
    published on time even while no rows arrive. When something fails:

    - A file that cannot be published is kept and tried again. `check` warns of that, and raises if a write fails twice
      or uploads fail for `OUTAGE_SECONDS`. If `close` cannot publish it either, the error counts its steps.
    - A batch that cannot be made into rows is lost. The open episodes are stored as unfinished, and each lane's next
      episode counts its steps from 1, so neither is complete. The run's status is "failed". `check` and `close` raise
      an error that counts the lost steps.
    """

    def __init__(
        self,
        destination: Destination,
        spaces: tuple[Space, Space],
        *,
        assembler: Assembler | None = None,
        store_every: int = 1,
        lane_column: bool = False,
    ) -> None:
        """`spaces` are those of the states and of the actions. With `lane_column`, each row keeps its lane's number."""
        self._spaces, self._lane_column = spaces, lane_column
        self._destination, self._assembler, self._store_every = destination, assembler or Assembler(), store_every
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._schema = pa.schema([])
        self._has_unpublished = self._has_gap = self._is_closed = False
        self._lanes_since_gap: set[int] | None = None
        self._failing_since: float | None = None
        self._failure: BaseException | None = None
        self._closing_error: BaseException | None = None
        self._lost_steps = 0
        self._writing: threading.Thread | None = None
        # The warnings and errors that `check` has yet to give.
        self.untold: list[str | BaseException] = []
        threading.Thread(target=self._work, name="trajframe-sink", daemon=True).start()

    @property
    def is_behind(self) -> bool:
        """Whether work is waiting for the sink's thread."""
        return not self._tasks.empty()

    def add(self, batch: StepBatch) -> None:
        """Take a batch, whose arrays must not change afterwards. This neither waits nor raises."""
        self.add_lazily(lambda: [batch], len(batch))

    def add_lazily(self, build: Callable[[], Sequence[StepBatch]], steps: int) -> None:
        """As `add`, for the batches of `steps` rows in all that `build` returns. It is called on the sink's thread."""
        self._tasks.put(lambda: self._store(build, steps))

    def abandon(self, lanes: Collection[int], *, keep: bool) -> None:
        """End the open episodes of `lanes`, as a reset does. They are stored as unfinished if `keep`."""

        def end_episodes() -> None:
            self._pass_on(unfinished=lanes if keep else False)
            self._assembler.discard(lanes)

        self._tasks.put(end_episodes)

    def join_midway(self, lanes: Collection[int]) -> None:
        """The next rows of `lanes` belong to episodes that began unseen. Their open ones are stored as unfinished."""

        def mark_lanes() -> None:
            self._pass_on(unfinished=lanes)
            self._assembler.join_midway(lanes)

        self._tasks.put(mark_lanes)

    def fail(self, error: BaseException) -> None:
        """Mark the run as failed, and have the next `check` raise `error`. Any thread may call this."""
        self._failure = self._failure or error
        self.untold.append(self._with_losses(error))

    def check(self, *, batch_bytes: int = 1) -> None:
        """Tell the caller what has gone wrong since the last check, and wait while the sink is far behind.

        Given the size of the caller's batches, it lets fewer of them wait if they are large.
        """
        most_tasks = min(_MOST_TASKS, _MOST_WAITING_BYTES // max(batch_bytes, 1))
        while self._tasks.qsize() > most_tasks and not self._is_closed:
            time.sleep(_POLL_SECONDS)
        errors = self._warn_of_untold()
        if errors:
            raise errors[-1]

    def close(self, status: str = "finished", *, keep_open: bool = True) -> None:
        """Store everything, with the open episodes as unfinished if `keep_open`, and wait until it is published.

        If the wait is interrupted, the work goes on, and another call waits for it again.
        """
        self._tasks.put(lambda: self._finish(status, keep_open))
        while not self._is_closed:
            time.sleep(_POLL_SECONDS)
        error, self._closing_error = self._closing_error, None
        if error is not None:
            raise error
        self._warn_of_untold()  # any error among them was a file's that has now been published

    def _warn_of_untold(self) -> list[BaseException]:
        """Give the untold warnings, and return the untold errors."""
        untold = [self.untold.pop(0) for _ in range(len(self.untold))]
        for message in untold:
            if isinstance(message, str):
                warn(message)
        return [error for error in untold if not isinstance(error, str)]

    def _with_losses(self, error: BaseException) -> BaseException:
        if not self._lost_steps:
            return error
        counting = StepsNotStored(f"{describe_error(error)} That lost {counted(self._lost_steps, 'step')}.")
        counting.__cause__ = error
        return counting

    # What follows runs on the sink's thread.

    def _work(self) -> None:
        while not self._is_closed:
            try:
                task = self._tasks.get(timeout=0.5)
            except queue.Empty:
                task = self._pass_on_if_due
            try:
                task()
            except BaseException as error:
                self.fail(error)

    def _store(self, build: Callable[[], Sequence[StepBatch]], steps: int) -> None:
        try:
            for batch in build():
                self._assemble(batch)
                steps -= len(batch)
        except BaseException:
            self._lost_steps, self._has_gap = self._lost_steps + steps, True
            raise
        if self._assembler.is_worth_taking:
            self._pass_on(unfinished=False, can_wait=True)
        self._pass_on_if_due()

    def _assemble(self, batch: StepBatch) -> None:
        rows = batch.to_arrow(*self._spaces)
        if self._lane_column:
            rows = rows.append_column(LANE_COLUMN, arrow.from_numpy(batch.lane.astype("int32", copy=False)))
        if rows.schema != self._schema:  # a column of a clashing type must fail here, and not along with earlier rows
            self._schema = pa.unify_schemas([self._schema, rows.schema], promote_options="permissive")
        if self._has_gap:
            self._pass_on(unfinished=True)
            self._has_gap, self._lanes_since_gap = False, set()
        if self._lanes_since_gap is not None:
            resumed = set(batch.lane.tolist()) - self._lanes_since_gap
            self._assembler.join_midway(resumed)
            self._lanes_since_gap |= resumed
        if self._store_every:
            self._assembler.add(rows, batch.lane, batch.closes_episode)
        else:  # only the schema is kept, for the file that carries the footer
            self._assembler.add(pa.Table.from_batches([], rows.schema), batch.lane[:0])
        self._has_unpublished = True

    def _pass_on_if_due(self) -> None:
        is_writing = self._writing is not None and self._writing.is_alive()
        if self._has_unpublished and not is_writing and self._destination.is_due:
            self._pass_on(unfinished=False)
            self._has_unpublished = self._destination.is_failing

    def _pass_on(self, *, unfinished: Collection[int] | bool, can_wait: bool = False) -> None:
        """Give the destination the episodes that have ended, and the open ones of the `unfinished` lanes.

        If that `can_wait`, it may leave a few for later, or return while they are being written.
        """
        if (episodes := self._assembler.take(unfinished=unfinished, can_wait=can_wait)) is None:
            return
        steps, split = episodes
        if self._store_every > 1:
            kept = self._assembler.rank(arrow.to_numpy(steps["episode"])) % self._store_every == 0
            steps = steps.filter(arrow.from_numpy(kept))
        steps, resets = split_resets(steps)
        self._wait_for_writing()
        if can_wait and steps.nbytes >= BACKGROUND_BYTES:
            with suppress(RuntimeError):  # at exit, Python 3.12 starts no thread
                writing = threading.Thread(target=self._write, args=(steps, split, resets), daemon=True)
                writing.start()
                self._writing = writing
                return
        self._write(steps, split, resets)

    def _wait_for_writing(self) -> None:
        if self._writing is not None:
            self._writing.join()

    def _write(self, steps: pa.Table, split: tuple[int, ...], resets: Mapping[int, bytes]) -> None:
        try:
            self._destination.add(steps, split=split, resets=resets)
        except Exception as error:
            self._tell_of_failed_write(error)
        if not self._destination.is_failing:
            self._failing_since = None

    def _tell_of_failed_write(self, error: Exception) -> None:
        message = f"{describe_error(error)} The steps are kept in memory, and tried again."
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            self.untold.append(message)
        elif not isinstance(error, RemoteError) or time.monotonic() - self._failing_since >= OUTAGE_SECONDS:
            self.untold.append(StepsNotStored(message))

    def _finish(self, status: str, keep_open: bool) -> None:
        try:
            self._pass_on(unfinished=keep_open or self._failure is not None)
        except Exception as error:
            self._lost_steps += self._assembler.held_rows
            self.fail(error)
        self._wait_for_writing()
        try:
            error_of_files = self._close_destination(status if self._failure is None else "failed")
            if cause := error_of_files or self._failure:
                self._closing_error = self._with_losses(cause)
        finally:
            self._is_closed = True

    def _close_destination(self, status: str) -> Exception | None:
        """Try twice. Returns the error that says what became of the steps, if they could not be published."""
        with suppress(Exception):
            self._destination.close(status)
            return None
        time.sleep(RETRY_SECONDS)
        try:
            self._destination.close(status)
        except Exception as error:
            return self._destination.give_up(error)
        return None
