"""From the interleaved rows of several lanes to whole, numbered episodes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.kernels.lanes import gather_episodes, label_episodes
from trajframe.table import arrow
from trajframe.table.schema import FINAL_COLUMNS

MEMORY_BUDGET = 256 * 2**20
_LARGE_CHUNK_BYTES = 2**20
_LEAST_SHARE = 0.25


class Assembled(NamedTuple):
    """Episodes, each contiguous. `split` names those that have more rows in another such table."""

    steps: pa.Table
    split: tuple[int, ...] = ()


@dataclass
class _Head:
    """The first rows of a lane's open episode, which were given out already or, if `episode` is −1, never seen."""

    episode: int
    length: int


class Assembler:
    """Holds rows until their episode ends, then gives it out contiguous, with `episode` and `step`.

    Episodes are numbered as they are given out, which is in the order that they ended: by `global_step` where the rows
    have it, else as the rows came. A lane's latest row may carry final columns in case nothing follows it. With an
    `iteration` column, they are cleared if the episode goes on within the same iteration.

    The first episode of each of the `midway_lanes` began before its first row. It starts at step 1, so that it does not
    count as complete.
    """

    def __init__(
        self,
        *,
        first_episode: int = 0,
        stride: int = 1,
        midway_lanes: Collection[int] = (),
        memory_budget: int = MEMORY_BUDGET,
    ) -> None:
        self.next_episode, self._stride, self._budget = first_episode, stride, memory_budget
        self._tables: list[pa.Table] = []
        self._lanes: list[NDArray[np.int32]] = []
        self._closes: list[NDArray[np.bool_]] = []
        self._heads: dict[int, _Head] = {}
        self._held_bytes = self._new_bytes = 0
        self.join_midway(midway_lanes)

    def join_midway(self, lanes: Collection[int]) -> None:
        """Make these `midway_lanes` from their next rows on. None of their rows may be held."""
        self._heads |= {lane: _Head(episode=-1, length=1) for lane in lanes}

    def add(self, rows: pa.Table, lane: NDArray[np.int32], closes_episode: NDArray[np.bool_] | None = None) -> None:
        """Take rows, each lane's in time order. A column absent from some rows is null there.

        `closes_episode` marks each episode's last row. By default it is the rows' Boolean `done`.
        """
        self._closes.append(arrow.to_numpy(rows["done"]) if closes_episode is None else closes_episode)
        self._tables.append(rows)
        self._lanes.append(lane.astype(np.int32, copy=False))
        self._new_bytes += rows.nbytes

    @property
    def is_worth_taking(self) -> bool:
        """Whether `take` is worth its cost now. Waiting for this keeps the time linear in rows."""
        return self._new_bytes >= min(max(self._held_bytes, 2**21), self._budget / 4)

    @property
    def held_rows(self) -> int:
        return sum(map(len, self._lanes))

    def take(self, *, unfinished: Collection[int] | bool = False, can_wait: bool = False) -> Assembled | None:
        """Give out the episodes that have ended, and the open ones of the `unfinished` lanes (True for all).

        Past the memory budget the longest open episodes are given out in pieces, and named in `split`.
        Returns None if no table was ever added, or if the caller `can_wait` and few rows are ready: taking any copies
        all that stay. If the rows cannot be copied, as when memory runs out, they stay held.
        """
        if not self._tables:
            return None
        rows, lane = pa.concat_tables(self._tables, promote_options="permissive"), np.concatenate(self._lanes)
        if not len(lane):
            return Assembled(_with_keys(rows, np.empty(0, np.int64), np.empty(0, np.int32)))
        done = np.concatenate(self._closes)
        label, length, last_row = _label(lane, done)
        closing = done[last_row] | (
            unfinished if isinstance(unfinished, bool) else np.isin(lane[last_row], [*unfinished])
        )
        given = np.where(closing, length, 0)
        self._make_room(given, length, closing, row_bytes=rows.nbytes / len(lane))
        if can_wait and given.sum() < _LEAST_SHARE * len(lane):
            self._held_bytes, self._new_bytes = rows.nbytes, 0
            return None

        ended_at = last_row
        if "global_step" in rows.column_names and not rows["global_step"].null_count:
            ended_at = arrow.to_numpy(rows["global_step"])[last_row]
        chosen = np.flatnonzero(given)
        chosen = chosen[np.lexsort((ended_at[chosen], ~done[last_row[chosen]]))]
        sizes = given[chosen]
        stop, order = np.zeros_like(given), np.empty_like(label)
        stop[chosen] = np.cumsum(sizes)
        gather_episodes(label, stop - given, stop, order)
        total = int(sizes.sum())

        stale = _stale_finals(rows, lane, done, label, last_row)
        held, taken = order[total:], _take(rows, order[:total], stale)
        self._tables, self._lanes, self._closes = [_take(rows, held, stale)], [lane[held]], [done[held]]
        self._held_bytes, self._new_bytes = self._tables[0].nbytes, 0
        number, first_step, split = self._number(lane[last_row[chosen]], sizes, closing[chosen])
        step = np.arange(total, dtype=np.int32) - np.repeat((stop[chosen] - sizes - first_step).astype(np.int32), sizes)
        return Assembled(_with_keys(taken, np.repeat(number, sizes), step), split)

    def rank(self, episode: NDArray[np.int64]) -> NDArray[np.int64]:
        """The place of each episode number among those that this assembler gives."""
        return episode // self._stride

    def discard(self, lanes: Collection[int]) -> None:
        """Forget the open episodes of `lanes`. Call it straight after `take`."""
        if self._tables:
            kept = np.flatnonzero(~np.isin(self._lanes[0], list(lanes)))
            self._tables, self._lanes = [self._tables[0].take(arrow.from_numpy(kept))], [self._lanes[0][kept]]
            self._closes = [self._closes[0][kept]]
        self._heads = {lane: head for lane, head in self._heads.items() if lane not in lanes}

    def _make_room(
        self, given: NDArray[np.int64], length: NDArray[np.int64], closing: NDArray[np.bool_], *, row_bytes: float
    ) -> None:
        still_open = np.flatnonzero(~closing)
        held = int(length[still_open].sum())
        if held * row_bytes <= self._budget:
            return
        for episode in still_open[np.argsort(-length[still_open], kind="stable")]:
            # The latest row stays: only the next one can tell whether its final columns hold.
            given[episode] = length[episode] - 1
            held -= int(given[episode])
            if held * row_bytes <= self._budget / 2:
                return

    def _number(
        self, lane: NDArray[np.int32], sizes: NDArray[np.int64], closing: NDArray[np.bool_]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], tuple[int, ...]]:
        """Each piece's episode number and first step, and the numbers of those that are not whole."""
        number, first_step = np.full(len(lane), -1), np.zeros_like(sizes)
        for piece, own_lane in enumerate(lane.tolist() if self._heads else ()):
            if (head := self._heads.pop(own_lane, None)) is not None:
                number[piece], first_step[piece] = head.episode, head.length
        fresh = number < 0
        number[fresh] = self.next_episode + self._stride * np.arange(fresh.sum())
        self.next_episode += self._stride * int(fresh.sum())
        for piece in np.flatnonzero(~closing).tolist():
            self._heads[int(lane[piece])] = _Head(int(number[piece]), int(first_step[piece] + sizes[piece]))
        return number, first_step, tuple(number[~fresh | ~closing].tolist())


def _label(
    lane: NDArray[np.int32], done: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    lanes = int(lane.max()) + 1
    label = np.empty(len(lane), np.int64)
    length, last_row = np.empty((2, np.count_nonzero(done) + lanes), np.int64)
    count = label_episodes(lane, done, np.full(lanes, -1), label, length, last_row)
    return label, length[:count], last_row[:count]


def order_by_lane(
    lane: NDArray[np.integer[Any]], closes_episode: NDArray[np.bool_], iteration: NDArray[np.int32] | None
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The order that puts each lane's rows together, and which rows in that order are ends.

    A row is an end unless the next one continues its episode within its iteration. Only an end keeps final columns.
    """
    # NumPy sorts 16-bit numbers in linear time.
    order = np.argsort(lane.astype(np.uint16) if lane.max(initial=0) < 2**16 else lane, kind="stable")
    ends = closes_episode[order] | (np.diff(lane[order], append=-1) != 0)
    if iteration is not None:
        ends[:-1] |= np.diff(iteration[order]) != 0
    return order, ends


def _stale_finals(
    rows: pa.Table,
    lane: NDArray[np.int32],
    closes_episode: NDArray[np.bool_],
    label: NDArray[np.int64],
    last_row: NDArray[np.int64],
) -> NDArray[np.bool_] | None:
    """Which rows may have final columns that a later row outdates; None if no row has."""
    finals = [name for name in FINAL_COLUMNS if name in rows.column_names]
    if not finals or "iteration" not in rows.column_names or rows["iteration"].null_count:
        return None
    marked = np.flatnonzero(np.logical_or.reduce([arrow.to_numpy(rows[name].is_valid()) for name in finals]))
    followed = marked[last_row[label[marked]] != marked]
    if not len(followed):
        return None
    # Only the episodes that go on after a marked row are sorted.
    is_followed = np.zeros(len(last_row), np.bool_)
    is_followed[label[followed]] = True
    members = np.flatnonzero(is_followed[label])
    order, ends = order_by_lane(lane[members], closes_episode[members], arrow.to_numpy(rows["iteration"])[members])
    stale = np.zeros(len(label), np.bool_)
    stale[members[order]] = ~ends
    return stale


def _take(rows: pa.Table, order: NDArray[np.int64], stale: NDArray[np.bool_] | None) -> pa.Table:
    """The rows in `order`, with null in the final columns of those that are `stale`."""
    every = arrow.from_numpy(order)
    fresh = every if stale is None else arrow.masked(order, ~stale[order])
    columns = [
        rows[name].take(fresh) if name in FINAL_COLUMNS else _take_column(rows[name], order, every)
        for name in rows.column_names
    ]
    return pa.table(columns, rows.column_names)


def _take_column(column: pa.ChunkedArray, order: NDArray[np.int64], indices: pa.Array) -> Any:
    """`column.take(indices)`, which would first join the chunks. Large Arrays of numbers are spared that copy."""
    if column.num_chunks < 2 or column.nbytes < _LARGE_CHUNK_BYTES * column.num_chunks or column.null_count:
        return column.take(indices)
    if pa.types.is_struct(column.type):
        parts = [_take_column(part, order, indices) for part in column.flatten()]
        return pa.chunked_array([pa.StructArray.from_arrays([x.chunk(0) for x in parts], fields=list(column.type))])
    if not (pa.types.is_fixed_size_list(column.type) and all(map(_holds_only_numbers, column.chunks))):
        return column.take(indices)
    chunks = [arrow.to_numpy(chunk) for chunk in column.chunks if len(chunk)]
    return pa.chunked_array([arrow.from_numpy(_gathered(chunks, order))])


def _gathered(chunks: list[NDArray[Any]], order: NDArray[np.int64]) -> NDArray[Any]:
    """`np.concatenate(chunks)[order]`, for an `order` that repeats no row."""
    example, stops = chunks[0][0], np.cumsum([*map(len, chunks)])
    # The rows that are not wanted all go to one spare place at the end.
    places = np.full(stops[-1], len(order))
    places[order] = np.arange(len(order))
    whole_row = np.dtype((np.void, example.nbytes))
    gathered = arrow.empty((len(order) + 1) * example.nbytes, np.uint8).view(whole_row)
    for chunk, own_places in zip(chunks, np.split(places, stops[:-1]), strict=True):
        gathered[own_places] = chunk.reshape(-1).view(whole_row)
    return np.asarray(gathered[:-1].view(example.dtype).reshape(len(order), *example.shape))


def _holds_only_numbers(array: pa.Array) -> bool:
    if pa.types.is_fixed_size_list(array.type):
        return not array.null_count and _holds_only_numbers(array.flatten())
    return not array.null_count and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def _with_keys(rows: pa.Table, episode: NDArray[np.int64], step: NDArray[np.int32]) -> pa.Table:
    return rows.add_column(0, "episode", arrow.from_numpy(episode)).add_column(1, "step", arrow.from_numpy(step))
