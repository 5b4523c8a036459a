"""Polars columns as NumPy arrays, a stretch of rows at a time.

A scan returns many chunks. Joining them costs more than an estimator does, so they are read where they lie.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.kernels.keys import read_bits
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Flags, Integers
from trajframe.workers.pool import Result
from trajframe.workers.threads import map_threads

BLOCK_ROWS = 2**17
_THREADED_ROWS = 2**19


class Chunks:
    """A column of numbers, or of Arrays of numbers, with no nulls. A slice of it is a read-only NumPy array."""

    def __init__(self, column: pl.Series) -> None:
        self._arrays = [frozen(chunk.to_numpy()) for chunk in column.get_chunks() if len(chunk)]
        self.edges = [0, *accumulate(map(len, self._arrays))]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        first, last = bisect_right(self.edges, rows.start) - 1, bisect_right(self.edges, rows.stop - 1)
        if last == first + 1:
            return self._arrays[first][rows.start - self.edges[first] : rows.stop - self.edges[first]]
        pieces = [
            array[max(rows.start - edge, 0) : rows.stop - edge]
            for array, edge in zip(self._arrays[first:last], self.edges[first:last], strict=True)
        ]
        return frozen(np.concatenate(pieces))

    def take(self, rows: Integers) -> NDArray[Any]:
        """The entries at `rows`, which must rise."""
        shares = pairwise(np.searchsorted(rows, self.edges).tolist())
        chunks = zip(self._arrays, self.edges, shares, strict=False)
        return np.concatenate([array[rows[first:stop] - edge] for array, edge, (first, stop) in chunks])

    def block_edges(self) -> list[int]:
        """Edges that keep long chunks apart, so that none is copied, and cut the longest to share them out."""
        edges = [0]
        for start, stop in pairwise(self.edges):
            if stop - edges[-1] >= BLOCK_ROWS // 8 or stop == self.edges[-1]:
                edges += [*range(start + BLOCK_ROWS, stop - BLOCK_ROWS, BLOCK_ROWS), stop]
        return edges


def flags_at(column: pl.Series, rows: Integers) -> Flags:
    """The entries at `rows` of a Boolean column, with False for null. Nothing is unpacked but those."""
    array = (column.fill_null(False) if column.has_nulls() else column).rechunk().to_arrow()
    out = np.empty(len(rows), np.bool_)
    read_bits(frozen(np.frombuffer(array.buffers()[1], np.uint8)), array.offset, rows, out)
    return out


def true_rows(column: pl.Series) -> Integers:
    return column.arg_true().to_numpy().astype(np.int64)


def merge_rows(*rising: Integers) -> Integers:
    """The union of lists of rows that each rise."""
    rows = np.sort(np.concatenate(rising), kind="stable")
    return rows[np.diff(rows, prepend=-1) > 0]


def map_blocks(work: Callable[[int, int], Result], edges: Sequence[int], *, rows: int) -> list[Result]:
    """`work(start, stop)` between neighbouring edges, on as many threads as polars has if there are many rows."""
    blocks = list(pairwise(edges))

    def work_through(share: Sequence[tuple[int, int]]) -> list[Result]:
        return [work(start, stop) for start, stop in share]

    threads = min(pl.thread_pool_size(), len(blocks), rows // _THREADED_ROWS + 1)
    if threads <= 1:
        return work_through(blocks)
    # Long shares, because threads that fill neighbouring blocks wait for each other's page faults.
    size = -(-len(blocks) // (4 * threads))
    shares = [blocks[first : first + size] for first in range(0, len(blocks), size)]
    return [result for results in map_threads(work_through, shares, threads) for result in results]
