"""Where each episode's rows are in a table in memory, whatever their order.

This is the compiled form of the rules in `boundaries`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.kernels.keys import count_earlier_rows, find_breaks, find_spans, place_rows
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Flags, Integers
from trajframe.table import arrow
from trajframe.table.boundaries import BrokenEpisode, NullColumn
from trajframe.table.chunks import BLOCK_ROWS, Bits, Chunks, map_blocks, merge_rows
from trajframe.table.flags import FLAGS, WrongType, flags
from trajframe.table.numbering import RunNumbers, number_episodes, number_rows
from trajframe.table.schema import KEY

BOUNDARY_COLUMNS = (*KEY, *FLAGS)
_HIGHEST = 2**63 - 1
_NO_ROWS = np.empty(0, np.int64)


class EpisodeIndex(NamedTuple):
    """A table's episodes, once its rows are arranged in `order`, which is None if they are in order as they stand.

    `last_rows` lists each episode's last arranged row. A `done` row inside a numbered episode is taken for one too, and
    is among `early_ends`. `done`, which is true by any flag, and `terminated` are in the table's own order, and null
    where it cannot tell.
    """

    order: Integers | None
    last_rows: Integers
    early_ends: Integers
    done: pl.Series
    terminated: pl.Series

    @property
    def first_rows(self) -> Integers:
        return np.append(0, self.last_rows[:-1] + 1)

    @property
    def lengths(self) -> Integers:
        return np.diff(self.last_rows, prepend=-1)

    def source_rows(self, rows: Integers) -> Integers:
        """Where these arranged rows are in the table."""
        return rows if self.order is None else self.order[rows]

    def arrange(self, entries: NDArray[Any]) -> NDArray[Any]:
        return entries if self.order is None else entries[self.order]

    def restore(self, arranged: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `arrange`."""
        if self.order is None:
            return arranged
        restored = np.empty_like(arranged)
        restored[self.order] = arranged
        return restored

    def flags_at(self, bits: Bits, rows: Integers) -> Flags:
        return bits.at(self.source_rows(rows))

    def true_inside(self, bits: Bits) -> Integers:
        """The arranged rows on which a flag is true, but for `last_rows`."""
        if bits.count == np.count_nonzero(self.flags_at(bits, self.last_rows)):
            return _NO_ROWS
        inside = bits.unpacked() if self.order is None else bits.at(self.order)
        inside[self.last_rows] = False
        return np.flatnonzero(inside)


def find_episodes(columns: Mapping[str, pl.Series], length: int) -> EpisodeIndex:
    """The index given by whichever of `BOUNDARY_COLUMNS` there are. A hole or a repeated key is an error."""
    if not length:
        return EpisodeIndex(None, _NO_ROWS, _NO_ROWS, pl.Series(dtype=pl.Boolean), pl.Series(dtype=pl.Boolean))
    episode, step = (_key(name, columns[name]) if name in columns else None for name in ("episode", "step"))
    runs = RunNumbers.of(columns["run"]) if "run" in columns else RunNumbers.of_one_run(length)
    done, terminated = _endings(columns, length)
    ends = Bits.true_in(done)

    order, last_rows = None, _last_rows_if_in_order(runs, episode, step)
    if last_rows is None:
        order, last_rows = _place(columns, runs, episode, step, expected=ends.count)
    index = EpisodeIndex(order, last_rows, _NO_ROWS, done, terminated)

    if episode is None and step is None and done.has_nulls():
        raise NullColumn.of("done", done, "Fill them, or add episode and step columns")
    if len(inside := index.true_inside(ends)):
        early_ends = _NO_ROWS if episode is None else inside
        index = index._replace(last_rows=merge_rows(last_rows, inside), early_ends=early_ends)
    return _cut_by_step(index, step, columns) if episode is None and step is not None else index


def _key(name: str, column: pl.Series) -> pl.Series:
    if column.has_nulls():
        raise NullColumn.of(name, column, "Fill them, filter those rows out, or drop the column to go by row order")
    dtype = column.dtype
    if dtype == pl.Int64 or (name == "step" and dtype == pl.Int32):
        return column
    if name == "episode":
        fits = dtype.is_integer() and not (whole := column.cast(pl.Int64, strict=False)).has_nulls()
        return whole if fits else pl.Series(number_rows(column.to_frame()), dtype=pl.Int64)
    if not dtype.is_numeric() or not (column.cast(pl.Int64, strict=False) == column).all(ignore_nulls=False):
        raise WrongType(
            f"step must hold whole numbers, and this {dtype} column does not. Mend or drop it.", column=name
        )
    return column.cast(pl.Int64)


def _endings(columns: Mapping[str, pl.Series], length: int) -> tuple[pl.Series, pl.Series]:
    """Whether each row ends its episode by any flag, and whether it terminated."""
    given = {name: columns[name] for name in FLAGS if name in columns}
    if not given:
        return (never := pl.Series(np.zeros(length, np.bool_))), never
    # Inside `over` this runs for each group, so the usual table is spared a query.
    if len(given) == len(FLAGS) and all(flag.dtype == pl.Boolean and not flag.has_nulls() for flag in given.values()):
        return given["done"] | given["terminated"] | given["truncated"], given["terminated"]
    table = pl.DataFrame(given)
    ending = flags(table.schema)
    table = table.select(done=pl.any_horizontal(ending.values()), terminated=ending["terminated"])
    return table["done"], table["terminated"]


def _last_rows_if_in_order(runs: RunNumbers, episode: pl.Series | None, step: pl.Series | None) -> Integers | None:
    """Each episode's last row, if the runs lie one after another, and the keys rise within each."""
    if (starts := runs.starts()) is None:
        return None
    if episode is None:
        return np.array([stop - 1 for stop in (*starts, runs.edges[-1])])
    last_rows, falls = _breaks(Chunks(episode), None if step is None else Chunks(step), most_falls=len(starts))
    if not starts or falls > len(starts):
        return None if falls else last_rows
    closers = np.array(starts) - 1
    is_break = last_rows[np.searchsorted(last_rows, closers)] == closers
    if falls > np.count_nonzero(is_break & (episode[closers + 1] <= episode[closers]).to_numpy()):
        return None
    return last_rows if is_break.all() else merge_rows(last_rows, closers)


def _breaks(episode: Chunks, step: Chunks | None, *, most_falls: int) -> tuple[Integers, int]:
    """The rows that the next row does not continue, and after how many the episode's number fails to rise.

    If that is over `most_falls`, neither is complete.
    """
    length = episode.edges[-1]

    def search(start: int, stop: int) -> tuple[Integers, int]:
        steps = step[start:stop] if step else frozen(np.arange(start, stop))
        after = slice(stop, stop + 1)
        # Nothing continues the table's last row.
        following = (
            (_HIGHEST, -_HIGHEST) if stop == length else (int(episode[after][0]), int(step[after][0]) if step else stop)
        )
        rows = np.empty(stop - start + 1, np.int64)
        count, falls = find_breaks(episode[start:stop], steps, following, start, most_falls, rows)
        return rows[:count].copy(), falls

    rows, falls = zip(*map_blocks(search, episode.block_edges(), rows=length), strict=True)
    return np.concatenate(rows), sum(falls)


def _place(
    columns: Mapping[str, pl.Series],
    runs: RunNumbers,
    episode: pl.Series | None,
    step: pl.Series | None,
    *,
    expected: int,
) -> tuple[Integers | None, Integers]:
    """The order and the last rows. A row's place is its episode's start plus its step, so nothing is sorted."""
    length = runs.edges[-1]
    numbers, count = runs.of_rows(), runs.runs
    if episode is not None:
        numbers, count = number_episodes(numbers, count, frozen(episode.to_numpy()), expected=expected)
    if episode is None or step is None:
        count_earlier_rows(numbers, count, steps := np.empty(length, np.int64))
    else:
        steps = step.to_numpy()
    steps, spans, order = frozen(steps), np.empty((count + 1, 2), np.int64), arrow.empty(length, np.int64)
    order.fill(-1)
    find_spans(numbers, steps, spans)

    def place(start: int, stop: int) -> int:
        return place_rows(numbers[start:stop], steps[start:stop], spans, start, order)

    moved = sum(map_blocks(place, [*range(0, length, BLOCK_ROWS), length], rows=length))
    if order.min() < 0:
        rows = np.flatnonzero(numbers == np.searchsorted(spans[:, 1], order.argmin(), "right") - 1)
        found = np.sort(steps[rows]).astype(np.int64)
        wrong = np.flatnonzero(np.diff(found) != 1)[0]
        raise _broken_episode(columns, int(rows[0]), columns["episode"][int(rows[0])], found[wrong : wrong + 2])
    edges = spans[:, 1]
    return order if moved else None, edges[1:][np.diff(edges) > 0] - 1


def _cut_by_step(index: EpisodeIndex, step: pl.Series, columns: Mapping[str, pl.Series]) -> EpisodeIndex:
    """Without episode numbers, an episode also ends wherever `step` does not rise."""
    steps = index.arrange(step.to_numpy().astype(np.int64))
    rise = np.diff(steps)
    last_rows = merge_rows(index.last_rows, np.flatnonzero(rise <= 0))
    if len(holes := np.setdiff1d(np.flatnonzero(rise > 1), last_rows)):
        row, episode = int(index.source_rows(holes)[0]), np.searchsorted(last_rows, holes[0])
        raise _broken_episode(columns, row, episode, steps[holes[0] : holes[0] + 2])
    return index._replace(last_rows=last_rows)


def _broken_episode(columns: Mapping[str, pl.Series], row: int, episode: object, steps: Integers) -> BrokenEpisode:
    """The error for the episode of `row`, in which the second of two `steps` follows the first and should not."""
    return BrokenEpisode.between(columns["run"][row] if "run" in columns else None, episode, *steps.tolist())
