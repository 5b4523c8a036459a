"""Assembling and writing on a thread of their own, so that the environments need not wait."""

import queue
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

import pyarrow as pa

from trajframe.table import arrow
from trajframe.table.assembler import Assembler
from trajframe.table.batch import StepBatch, split_resets
from trajframe.table.schema import LANE_COLUMN
from trajframe.table.spaces import Space


class Destination(Protocol):
    """A `RunWriter`, or anything else that takes whole episodes."""

    @property
    def is_due(self) -> bool: ...
    @property
    def failure(self) -> Exception | None:
        """What the caller must be told, although later episodes are still taken."""

    def add(self, episodes: pa.Table, *, split: tuple[int, ...], resets: Mapping[int, bytes]) -> None: ...
    def close(self, status: str) -> None: ...


class InMemory:
    """A destination that keeps the episodes."""

    is_due, failure = False, None

    def __init__(self) -> None:
        self.tables: list[pa.Table] = []

    def add(self, episodes: pa.Table, *, split: tuple[int, ...], resets: Mapping[int, bytes]) -> None:
        self.tables.append(episodes)

    def close(self, status: str) -> None:
        pass


class Sink:
    """Turns lanes' rows into stored episodes, keeping every `store_every`th (0 for none).

    Finished episodes are published on time even while no rows arrive. A failure to write is raised by the next call.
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
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(maxsize=4)
        self._failure: BaseException | None = None
        self._has_news = self._has_told = False
        self._thread = threading.Thread(target=self._work, name="trajframe-sink", daemon=True)
        self._thread.start()

    @property
    def is_behind(self) -> bool:
        """Whether work is waiting for the sink's thread."""
        return not self._tasks.empty()

    def add(self, build: Callable[[], list[StepBatch]]) -> None:
        """Take the batches that `build` returns. It is called on the sink's thread."""
        self._submit(lambda: self._add(build()))

    def abandon(self, lanes: Collection[int], *, keep: bool) -> None:
        """End the open episodes of `lanes`, as a reset does. They are stored as unfinished if `keep`."""

        def end_episodes() -> None:
            self._pass_on(unfinished=lanes if keep else False)
            self._assembler.discard(lanes)

        self._submit(end_episodes)

    def join_midway(self, lanes: Collection[int]) -> None:
        """The next rows of `lanes` belong to episodes that began unseen. Their earlier ones must all have ended."""

        def mark_lanes() -> None:
            self._pass_on(unfinished=False)
            self._assembler.join_midway(lanes)

        self._submit(mark_lanes)

    def close(self, status: str = "finished", *, keep_open: bool = True) -> None:
        """Store everything, with the open episodes as unfinished if `keep_open`, and wait until it is published."""
        self._tasks.put(None)
        self._thread.join()
        self._raise_failure()
        self._pass_on(unfinished=keep_open)
        self._destination.close(status)

    def _submit(self, task: Callable[[], None]) -> None:
        self._raise_failure()
        self._tasks.put(task)
        if self._destination.failure is not None and not self._has_told:
            self._has_told = True
            raise self._destination.failure

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=0.5)
            except queue.Empty:
                task = self._pass_on_if_due
            if task is None:
                return
            try:
                if self._failure is None:
                    task()
            except BaseException as failure:
                self._failure = failure

    def _add(self, batches: list[StepBatch]) -> None:
        for batch in batches:
            rows = batch.to_arrow(*self._spaces)
            if self._lane_column:
                rows = rows.append_column(LANE_COLUMN, arrow.from_numpy(batch.lane.astype("int32", copy=False)))
            if self._store_every:
                self._assembler.add(rows, batch.lane, batch.closes_episode)
            else:  # only the schema is kept, for the file that carries the footer
                self._assembler.add(pa.Table.from_batches([], rows.schema), batch.lane[:0])
        self._has_news = True
        if self._assembler.is_ripe:
            self._pass_on(unfinished=False)
        self._pass_on_if_due()

    def _pass_on_if_due(self) -> None:
        if self._has_news and self._destination.is_due:
            self._pass_on(unfinished=False)
            self._has_news = False

    def _pass_on(self, *, unfinished: Collection[int] | bool) -> None:
        if (episodes := self._assembler.take(unfinished=unfinished)) is None:
            return
        steps, split = episodes
        if self._store_every > 1:
            kept = self._assembler.rank(arrow.to_numpy(steps["episode"])) % self._store_every == 0
            steps = steps.filter(arrow.from_numpy(kept))
        steps, resets = split_resets(steps)
        self._destination.add(steps, split=split, resets=resets)
