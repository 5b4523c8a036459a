"""Polars columns as NumPy arrays, a stretch of rows at a time.

A scan returns many chunks. Joining them costs more than an estimator does, so they are read where they lie.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.kernels.scans import frozen
from trajframe.table import arrow

BLOCK_ROWS = 2**17
_THREADED_ROWS = 2**19


class Chunks:
    """A column of numbers, or of Arrays of numbers, with no nulls. A slice of it is a read-only NumPy array."""

    def __init__(self, column: pl.Series) -> None:
        self._arrays = [chunk.to_numpy() for chunk in column.get_chunks() if len(chunk)] or [column.to_numpy()]
        self.edges = [0, *accumulate(map(len, self._arrays))]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        first, last = bisect_right(self.edges, rows.start) - 1, bisect_right(self.edges, rows.stop - 1)
        pieces = [
            array[max(rows.start - edge, 0) : rows.stop - edge]
            for array, edge in zip(self._arrays[first:last], self.edges[first:last], strict=True)
        ]
        return frozen(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    def take(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """The entries at `rows`, which must rise."""
        shares = pairwise(np.searchsorted(rows, self.edges).tolist())
        chunks = zip(self._arrays, self.edges, shares, strict=False)
        return np.concatenate([array[rows[first:stop] - edge] for array, edge, (first, stop) in chunks])


def to_flags(column: pl.Series) -> NDArray[np.bool_]:
    """A Boolean column with no nulls. NumPy unpacks a long one several times faster than polars does."""
    return arrow.to_numpy(column.rechunk().to_arrow()) if len(column) > 2**14 else column.to_numpy()


def for_each_block(work: Callable[[int, int], None], edges: Sequence[int], *, rows: int) -> None:
    """Call `work(start, stop)` between neighbouring edges, on as many threads as polars has if there are many rows."""
    blocks = list(pairwise(edges))

    def work_through(share: Sequence[tuple[int, int]]) -> None:
        for start, stop in share:
            work(start, stop)

    threads = min(pl.thread_pool_size(), len(blocks), rows // _THREADED_ROWS + 1)
    if threads <= 1:
        return work_through(blocks)
    # Long shares, because threads that fill neighbouring blocks wait for each other's page faults.
    size = -(-len(blocks) // (2 * threads))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work_through, [blocks[first : first + size] for first in range(0, len(blocks), size)]))
