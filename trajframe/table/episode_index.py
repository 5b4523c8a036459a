"""Where each episode's rows are in a table in memory, whatever their order.

This is the compiled form of the rules in `boundaries`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.kernels.keys import find_breaks, find_new_pairs
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Integers
from trajframe.table.boundaries import BrokenEpisode, NullColumn
from trajframe.table.chunks import Chunks, flags_at, map_blocks, merge_rows, true_rows
from trajframe.table.flags import FLAGS, WrongType, flags
from trajframe.table.schema import KEY

BOUNDARY_COLUMNS = (*KEY, *FLAGS)
_HIGHEST = 2**63 - 1


@dataclass(frozen=True)
class EpisodeIndex:
    """A table's episodes, once its rows are taken in `order`, which is None if they are in order as they stand.

    `last_rows` lists each episode's last row. A `done` row inside a numbered episode is taken for one too, and is among
    `early_ends`. `done` is true by any flag. It and `terminated` are null where the table cannot tell.
    """

    order: Integers | None
    last_rows: Integers
    early_ends: Integers
    done: pl.Series
    terminated: pl.Series

    def source_rows(self, rows: Integers) -> Integers:
        """Where these arranged rows are in the table."""
        return rows if self.order is None else self.order[rows]

    def arrange(self, column: pl.Series) -> pl.Series:
        return column if self.order is None else column.gather(self.order)

    def restore(self, arranged: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `arrange`."""
        if self.order is None:
            return arranged
        restored = np.empty_like(arranged)
        restored[self.order] = arranged
        return restored


class _Stretches(NamedTuple):
    """Rows that continue one another. `repeated` is one of the stretches whose episode an earlier one has too."""

    last_rows: Integers
    repeated: int | None


def find_episodes(columns: Mapping[str, pl.Series], length: int) -> EpisodeIndex:
    """The index given by whichever of `BOUNDARY_COLUMNS` there are. A hole or a repeated key is an error."""
    no_rows = np.empty(0, np.int64)
    if not length:
        return EpisodeIndex(None, no_rows, no_rows, pl.Series(dtype=pl.Boolean), pl.Series(dtype=pl.Boolean))
    keys = {name: _key(name, columns[name]) for name in KEY if name in columns}
    done, terminated = _endings(columns, length)
    order, found = None, _stretches(keys, length)
    if found.repeated is not None:
        sorting = [name for name in keys if name != "step" or "episode" in keys]
        order = pl.DataFrame(keys).select(pl.arg_sort_by(sorting, maintain_order=True)).to_series().to_numpy()
        keys = {name: key.gather(order) for name, key in keys.items()}
        done, terminated = done.gather(order), terminated.gather(order)
        found = _stretches(keys, length)
        if found.repeated is not None:
            raise _broken_episode(keys, int(found.last_rows[found.repeated - 1]), columns, order)

    last_rows, early_ends = found.last_rows, no_rows
    if done.has_nulls() and not keys.keys() - {"run"}:
        raise NullColumn.of("done", done, "Fill them, or add episode and step columns")
    if done.sum() != np.count_nonzero(flags_at(done, last_rows)):
        if "episode" in keys:
            early_ends = np.setdiff1d(true_rows(done), last_rows)
        last_rows = merge_rows(last_rows, true_rows(done))
    if "step" in keys and "episode" not in keys:
        rise = np.diff(keys["step"].to_numpy().astype(np.int64))
        last_rows = merge_rows(last_rows, np.flatnonzero(rise <= 0))
        if len(holes := np.setdiff1d(np.flatnonzero(rise > 1), last_rows)):
            raise _broken_episode(keys, int(holes[0]), columns, order, np.searchsorted(last_rows, holes[0]))
    return EpisodeIndex(order, last_rows, early_ends, done, terminated)


def _key(name: str, column: pl.Series) -> pl.Series:
    if name == "run":
        return column
    if column.has_nulls():
        raise NullColumn.of(name, column, "Fill them, filter those rows out, or drop the column to go by row order")
    if column.dtype == pl.Int64 or (name == "step" and column.dtype == pl.Int32):
        return column
    if name == "episode":
        return (column if column.dtype.is_signed_integer() else column.rank("dense")).cast(pl.Int64)
    if not column.dtype.is_numeric() or not (column.cast(pl.Int64, strict=False) == column).all(ignore_nulls=False):
        message = f"step must hold whole numbers, and this {column.dtype} column does not. Mend or drop it."
        raise WrongType(message, column=name)
    return column.cast(pl.Int64)


def _endings(columns: Mapping[str, pl.Series], length: int) -> tuple[pl.Series, pl.Series]:
    """Whether each row ends its episode by any flag, and whether it terminated."""
    given = {name: columns[name].rechunk() for name in FLAGS if name in columns}
    if not given:
        return (never := pl.Series(np.zeros(length, np.bool_))), never
    # Inside `over` this runs for each group, so the usual table is spared a query.
    if len(given) == len(FLAGS) and all(flag.dtype == pl.Boolean and not flag.has_nulls() for flag in given.values()):
        return given["done"] | given["terminated"] | given["truncated"], given["terminated"]
    table = pl.DataFrame(given)
    ending = flags(table.schema)
    table = table.select(done=pl.any_horizontal(ending.values()), terminated=ending["terminated"])
    return table["done"], table["terminated"]


def _stretches(keys: Mapping[str, pl.Series], length: int) -> _Stretches:
    episodes = Chunks(keys["episode"]) if "episode" in keys else None
    last_rows, rises = np.array([length - 1]), True
    if episodes is not None:
        last_rows, rises = _breaks(episodes, Chunks(keys["step"]) if "step" in keys else None)
    run_stops, run_codes = _run_stretches(keys["run"]) if "run" in keys else (np.array([length]), np.zeros(1, np.int64))
    if rises and len(run_stops) == 1:
        return _Stretches(last_rows, None)

    if not np.array_equal(last_rows[np.searchsorted(last_rows, run_stops - 1)], run_stops - 1):
        last_rows = merge_rows(last_rows, run_stops - 1)
    episode = np.zeros_like(last_rows) if episodes is None else episodes.take(last_rows)
    closers = np.searchsorted(last_rows, run_stops - 1)
    is_new = episode[1:] > episode[:-1]
    is_new[closers[:-1]] = True
    if is_new.all() and len(run_codes) == len(set(run_codes.tolist())):
        return _Stretches(last_rows, None)
    names = pl.DataFrame({"run": np.repeat(run_codes, np.diff(closers, prepend=-1)), "episode": episode})
    again = names.select(pl.struct("run", "episode").is_first_distinct().not_().arg_true().first()).item()
    return _Stretches(last_rows, again)


def _run_stretches(run: pl.Series) -> tuple[Integers, Integers]:
    """Where each stretch of rows of one run stops, and a number for its run.

    Comparing the text row by row would cost more than an estimator does.
    """
    chunks = [chunk for chunk in run.get_chunks() if len(chunk)]
    starts = map_blocks(lambda index, _: _possible_changes(chunks[index]), range(len(chunks) + 1), rows=len(run))
    if all(len(rows) == 1 for rows in starts) and len({chunk[0] for chunk in chunks}) == 1:
        return np.array([len(run)]), np.zeros(1, np.int64)
    shown = (
        chunk if len(rows) == len(chunk) else chunk.gather(rows) for chunk, rows in zip(chunks, starts, strict=True)
    )
    counts, names = pl.concat(shown).rle().struct.unnest()
    offsets = np.cumsum([0, *map(len, chunks)])
    rows = np.concatenate([*(rows + offset for rows, offset in zip(starts, offsets, strict=False)), offsets[-1:]])
    codes = names.cast(pl.String).rank("dense").fill_null(0).cast(pl.Int64)
    return rows[np.cumsum(counts.to_numpy(), dtype=np.int64)], codes.to_numpy()


def _possible_changes(chunk: pl.Series) -> Integers:
    """The first row, and at least every row that differs from the one before."""
    is_text = chunk.dtype == pl.String and not chunk.has_nulls()
    array = chunk.to_arrow(compat_level=pl.CompatLevel.newest()) if is_text else None
    if array is None or str(array.type) != "string_view":
        return np.arange(len(chunk))
    # Equal 16-byte views are equal strings, and a stored run repeats one view.
    words = np.frombuffer(array.buffers()[1], np.uint64, 2 * len(array), 16 * array.offset)
    rows = np.empty(len(chunk), np.int64)
    count = find_new_pairs(frozen(words), rows)
    return rows[:count].copy()


def _breaks(episode: Chunks, step: Chunks | None) -> tuple[Integers, bool]:
    """The rows that the next row does not continue, and whether the episode's number rises after each."""
    length = episode.edges[-1]

    def search(start: int, stop: int) -> tuple[Integers, int]:
        steps = step[start:stop] if step else frozen(np.arange(start, stop))
        after = slice(stop, stop + 1)
        # Nothing continues the table's last row.
        following = (
            (_HIGHEST, -_HIGHEST) if stop == length else (int(episode[after][0]), int(step[after][0]) if step else stop)
        )
        rows = np.empty(stop - start + 1, np.int64)
        count, falls = find_breaks(episode[start:stop], steps, following, start, rows)
        return rows[:count].copy(), falls

    found = map_blocks(search, episode.block_edges(), rows=length)
    return np.concatenate([rows for rows, _ in found]), not any(falls for _, falls in found)


def _broken_episode(
    keys: Mapping[str, pl.Series],
    row: int,
    columns: Mapping[str, pl.Series],
    order: Integers | None,
    episode: object = None,
) -> BrokenEpisode:
    """The error for an episode in which the row after `row` does not hold the next step."""
    source = row if order is None else int(order[row])
    episode = columns["episode"][source] if "episode" in columns else episode
    return BrokenEpisode.between(
        columns["run"][source] if "run" in columns else None, episode, *keys["step"][row : row + 2]
    )
