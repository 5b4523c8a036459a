"""Polars columns as NumPy arrays, a stretch of rows at a time.

A scan returns many chunks. Joining them costs more than an estimator does, so they are read where they lie.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.kernels.keys import read_bits
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Flags, Integers
from trajframe.workers.pool import Result
from trajframe.workers.threads import map_threads

BLOCK_ROWS = 2**17
_THREADED_ROWS = 2**19


class Chunks:
    """A column of numbers, or of Arrays of numbers, with no nulls. A slice of it is a read-only NumPy array.

    With an `order`, the slices are of the rows taken in that order.
    """

    def __init__(self, column: pl.Series, order: Integers | None = None) -> None:
        chunks = column.get_chunks() if order is None else [column.rechunk()]
        self._arrays, self._order = [frozen(chunk.to_numpy()) for chunk in chunks if len(chunk)], order
        self.edges = [0, *accumulate(map(len, self._arrays))]

    @property
    def width(self) -> int:
        """The numbers on a row."""
        return math.prod(self._arrays[0].shape[1:]) if self._arrays else 1

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._order is not None:
            return frozen(self._arrays[0].take(self._order[rows], axis=0))
        first, last = bisect_right(self.edges, rows.start) - 1, bisect_right(self.edges, rows.stop - 1)
        if last == first + 1:
            return self._arrays[first][rows.start - self.edges[first] : rows.stop - self.edges[first]]
        pieces = [
            array[max(rows.start - edge, 0) : rows.stop - edge]
            for array, edge in zip(self._arrays[first:last], self.edges[first:last], strict=True)
        ]
        return frozen(np.concatenate(pieces))

    def block_edges(self) -> list[int]:
        """Edges that keep long chunks apart, so that none is copied, and cut the longest to share them out."""
        edges = [0]
        for start, stop in pairwise(self.edges):
            if stop - edges[-1] >= BLOCK_ROWS // 8 or stop == self.edges[-1]:
                edges += [*range(start + BLOCK_ROWS, stop - BLOCK_ROWS, BLOCK_ROWS), stop]
        return edges


class Bits:
    """A flag for each row, left packed as Arrow holds it. Estimators need only the few at the ends of episodes."""

    def __init__(self, flags: pa.Array, count: int) -> None:
        self._bytes = frozen(np.frombuffer(flags.buffers()[1], np.uint8))
        self._offset, self._length, self.count = flags.offset, len(flags), count

    @classmethod
    def true_in(cls, column: pl.Series) -> "Bits":
        """A Boolean column, with False for null."""
        flags = (column.fill_null(False) if column.has_nulls() else column).rechunk()
        return cls(flags.to_arrow(), int(flags.sum()))

    @classmethod
    def present_in(cls, column: pl.Series) -> "Bits":
        """Where a column is not null. This is `is_not_null`, without the query that polars would run for it."""
        pieces = [_presence(chunk.to_arrow()) for chunk in column.get_chunks()]
        return cls(pa.concat_arrays(pieces), len(column) - column.null_count())

    def at(self, rows: Integers) -> Flags:
        out = np.empty(len(rows), np.bool_)
        read_bits(self._bytes, self._offset, rows, out)
        return out

    def unpacked(self) -> Flags:
        bits = np.unpackbits(self._bytes, count=self._offset + self._length, bitorder="little")
        return bits[self._offset :].view(np.bool_)


def _presence(array: pa.Array) -> pa.Array:
    bits, offset = array.buffers()[0], array.offset
    if bits is None:
        bits, offset = pa.py_buffer((b"\x00" if array.null_count else b"\xff") * (len(array) // 8 + 1)), 0
    return pa.Array.from_buffers(pa.bool_(), len(array), [None, bits], offset=offset)


def merge_rows(*rising: Integers) -> Integers:
    """The union of lists of rows that each rise."""
    rows = np.sort(np.concatenate(rising), kind="stable")
    return rows[np.diff(rows, prepend=-1) > 0]


def map_blocks(work: Callable[[int, int], Result], edges: Sequence[int], *, rows: int) -> list[Result]:
    """`work(start, stop)` between neighbouring edges, on as many threads as polars has if there are many rows."""
    blocks = list(pairwise(edges))
    threads = min(pl.thread_pool_size(), len(blocks), rows // _THREADED_ROWS + 1)
    if threads <= 1:
        return list(starmap(work, blocks))
    # Long shares, because threads that fill neighbouring blocks wait for each other's page faults.
    size = -(-len(blocks) // (4 * threads))
    shares = [blocks[first : first + size] for first in range(0, len(blocks), size)]
    done = map_threads(lambda share: list(starmap(work, share)), shares, threads)
    return [result for results in done for result in results]


def collect_batches(query: pl.LazyFrame, chunk_size: int | None = None) -> Iterator[pl.DataFrame]:
    """`query.collect_batches`, also on a thread that outlives the main one.

    Before version 2, polars streams through a pool that Python has then shut down, so the whole result is collected.
    """
    if pl.__version__.startswith("1.") and not threading.main_thread().is_alive():
        rows = query.collect()
        return rows.iter_slices(chunk_size or max(1, rows.height))
    return query.collect_batches(chunk_size=chunk_size)
