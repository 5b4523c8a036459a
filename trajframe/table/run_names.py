"""Where the `run` column changes. Comparing its text row by row would cost more than an estimator does."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.kernels.keys import find_new_pairs
from trajframe.kernels.scans import frozen
from trajframe.table.chunks import map_blocks

Integers = NDArray[np.int64]


def run_stretches(run: pl.Series) -> tuple[Integers, Integers]:
    """Where each stretch of rows of one run stops, and a number for its run."""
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
