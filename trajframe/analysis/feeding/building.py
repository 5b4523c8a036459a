"""From a table to `StepArrays`, in one pass that holds a chunk of rows at a time."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.analysis.feeding.step_arrays import UNKNOWN, ArrayLayout
from trajframe.analysis.reshape import exported, to_numpy
from trajframe.errors import TrajframeError
from trajframe.estimators.next_states import as_states
from trajframe.store.nullable_arrays import has_nulls
from trajframe.table.boundaries import BrokenEpisode, NullColumn, continues_episode
from trajframe.table.endings import is_stored
from trajframe.table.schema import KEY

# Chunks have what the index is made from under these names, beside the user's columns.
INDEX_PREFIX = "="
_BLOCK_ROWS = 2**20


class _ArrayWriter:
    """An array that grows at its end, as bytes in a file."""

    def __init__(self, path: tuple[str, ...], file: IO[bytes]) -> None:
        self.path, self.file, self.rows = path, file, 0
        self.words: dict[str, int] = {}
        self.row_type: tuple[np.dtype[Any], tuple[int, ...]] | None = None

    def append(self, values: NDArray[Any]) -> None:
        if values.dtype.kind == "U":
            words, codes = np.unique(values, return_inverse=True)
            numbers = [self.words.setdefault(word, len(self.words)) for word in words.tolist()]
            values = np.array(numbers, np.int32)[codes].reshape(values.shape)
        self.row_type = self.row_type or (values.dtype, values.shape[1:])
        if values.shape[1:] != self.row_type[1]:
            raise TrajframeError(
                f"{'.'.join(self.path)} has the shape {self.row_type[1]} on some rows and {values.shape[1:]} on "
                "others, which no array can hold. Choose rows of one environment, or pad its lists."
            )
        self.file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self.rows += len(values)

    def continuation(self, file: IO[bytes]) -> "_ArrayWriter":
        """A writer for rows that are to come after all of this one's."""
        writer = _ArrayWriter(self.path, file)
        writer.words, writer.row_type = self.words, self.row_type
        return writer

    def layout(self) -> ArrayLayout:
        assert self.row_type is not None
        dtype, shape = self.row_type
        return ArrayLayout(list(self.path), dtype.str, [self.rows, *shape], list(self.words) or None)


def write_arrays(
    chunks: Iterable[pl.DataFrame], new_file: Callable[[], IO[bytes]], scratch: Callable[[], IO[bytes]]
) -> list[ArrayLayout]:
    """Write each array of `StepArrays` to a `new_file`. The final states wait in `scratch` files until the end."""
    writers: dict[tuple[str, ...], _ArrayWriter] = {}
    final_writers: dict[tuple[str, ...], _ArrayWriter] = {}
    pieces, rows, finals = [], 0, 0
    for chunk in filter(len, chunks):
        columns = chunk.drop(pl.selectors.starts_with(INDEX_PREFIX))
        index = chunk.drop(columns.columns).rename(lambda name: name.removeprefix(INDEX_PREFIX))
        for path, values in _arrays(columns):
            if path not in writers:
                writers[path] = _ArrayWriter(path, new_file())
            writers[path].append(values)
        found = _pieces(index)
        final = np.full(len(found), UNKNOWN)
        if "final_state" in index:
            stored = index["final_state"].gather(found["place"] + found["last"] - found["step"])
            if count := int((has_final := is_stored(stored)).sum()):
                final[has_final], finals = np.arange(finals, finals + count), finals + count
                states = as_states(stored.filter(has_final), columns["state"].dtype)
                for (_, *keys), values in _arrays(states.to_frame()):
                    if (path := ("state", *keys)) not in final_writers:
                        final_writers[path] = writers[path].continuation(scratch())
                    final_writers[path].append(values)
        pieces.append(found.with_columns(pl.col("place") + rows, final=pl.Series(final)))
        rows += chunk.height
    if not rows:
        raise TrajframeError("the table has no rows. Check the filter that made it.")
    for path, waiting in final_writers.items():
        waiting.file.seek(0)
        shutil.copyfileobj(waiting.file, writers[path].file)
        writers[path].rows += waiting.rows
    stretches, places = _ArrayWriter((), new_file()), _ArrayWriter((), new_file())
    _write_index(pl.concat(pieces).sort(KEY), stretches, places)
    return [writer.layout() for writer in (*writers.values(), stretches, places)]


def _arrays(columns: pl.DataFrame) -> Iterator[tuple[tuple[str, ...], NDArray[Any]]]:
    for column in columns:
        if column.has_nulls() or (column.dtype.is_nested() and has_nulls(exported(column))):
            remedy = "Fill them, or filter out their rows"
            raise NullColumn(f"{column.name} has nulls, which a batch cannot hold. {remedy}.", column=column.name)
    return _leaves(to_numpy(columns), ())


def _leaves(values: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], NDArray[Any]]]:
    if isinstance(values, dict):
        for key, part in values.items():
            yield from _leaves(part, (*path, key))
    else:
        yield path, values


def _pieces(index: pl.DataFrame) -> pl.DataFrame:
    """A row for each stretch of consecutive steps that lie together in a chunk.

    It has the keys and the `place` of its first row, its `last` step, and whether that is `done`.
    """
    for name in ("episode", "step"):
        if index[name].has_nulls():
            raise NullColumn(f"{name} has nulls. Fill them, or filter out their rows.", column=name)
    starts = ~continues_episode(index.schema)
    ends = starts.shift(-1, fill_value=True)
    pieces = index.select(
        pl.col(*KEY).filter(starts),
        pl.col("done").filter(ends),
        last=pl.col("step").filter(ends),
        place=starts.arg_true().cast(pl.Int64),
    )
    # Text is copied, since it would keep that of all the chunk's rows in memory.
    return pieces.with_columns(pl.Series(key.name, key.to_arrow()) for key in pieces if key.dtype == pl.String)


def _write_index(pieces: pl.DataFrame, stretches: _ArrayWriter, places: _ArrayWriter) -> None:
    """Join `pieces`, which are in key order, into stretches."""
    same_episode = pl.all_horizontal(pl.col("run", "episode").eq_missing(pl.col("run", "episode").shift()))
    if len(repeats := pieces.filter(same_episode, pl.col("step") <= pl.col("last").shift())):
        run, episode, step = repeats.select(KEY).row(0)
        raise BrokenEpisode.between(run, episode, step, step)
    lengths = (pieces["last"] - pieces["step"] + 1).to_numpy()
    stops = np.cumsum(lengths)
    starts, rows = stops - lengths, int(stops[-1])
    is_first = ~pieces.select(continues_episode(pieces.schema, last_step="last")).to_series().to_numpy()
    is_last = np.roll(is_first, -1)
    final = pieces["final"].to_numpy()[is_last]
    final = np.where(final == UNKNOWN, UNKNOWN, rows + final)
    stretches.append(np.stack([starts[is_first], stops[is_last], final, pieces["done"].to_numpy()[is_last]], 1))

    shifts = pieces["place"].to_numpy() - starts
    places.append(shifts[:0])
    if shifts.any():
        for start in range(0, rows, _BLOCK_ROWS):
            block = np.arange(start, min(start + _BLOCK_ROWS, rows))
            places.append(block + shifts[stops.searchsorted(block, "right")])
