"""Numbers 0, 1, 2, … for the distinct keys of a table's rows, found without sorting."""

from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.kernels.keys import find_ranges, number_by_offset, number_pairs, repeats_one_pair
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Integers
from trajframe.table import arrow
from trajframe.table.chunks import BLOCK_ROWS, map_blocks

Numbers: TypeAlias = NDArray[np.uint32]

ONE_NUMBER: Numbers = frozen(np.zeros(1, np.uint32))
_WITH_VIEWS = pl.CompatLevel.newest()
_VIEW_BITS = 13


def number_rows(keys: pl.DataFrame) -> Numbers:
    """A number for each row, in order of appearance, which equal rows share. The columns may have any types."""
    named = pl.DataFrame({f"key {place}": column for place, column in enumerate(keys)})
    first = named.with_row_index().select(pl.col("index").min().over(named.columns)).to_series().to_numpy()
    numbers: Numbers = np.cumsum(first == np.arange(len(first)), dtype=np.uint32)[first] - 1
    return numbers


def number_episodes(run: Numbers, runs: int, episode: Integers, *, expected: int) -> tuple[Numbers, int]:
    """A number for each row, which the rows of one episode share, and a bound on the numbers. Some may be unused.

    `run` may have one entry for all rows. `expected` is a guess at the count of episodes.
    """
    numbers, ranges = arrow.empty(len(episode), np.uint32), np.empty((2, runs), np.int64)
    find_ranges(run, episode, *ranges)
    # As Python's integers, which cannot overflow.
    starts = [0, *accumulate(high - low + 1 for low, high in zip(*ranges.tolist(), strict=True))]
    if (count := starts[-1]) <= len(episode):
        number_by_offset(run, episode, ranges[0], np.array(starts), numbers)
        return frozen(numbers), count
    bits = (2 * expected + 4096).bit_length()
    while (count := number_pairs(run, episode, bits, numbers, np.empty(1 << (bits - 1), np.int64))) < 0:
        bits += 2
    return frozen(numbers), count


class RunNumbers(NamedTuple):
    """The number of each row's run, among so many `runs`. The block between two `edges` may have one for all rows."""

    runs: int
    edges: list[int]
    blocks: list[Numbers]

    @classmethod
    def of_one_run(cls, length: int) -> "RunNumbers":
        return cls(1, [0, length], [ONE_NUMBER])

    @classmethod
    def of(cls, run: pl.Series) -> "RunNumbers":
        """Comparing the text row by row would cost more than an estimator does, so only a few rows' is read."""
        chunks = [chunk for chunk in run.get_chunks() if len(chunk)]
        size = 2 * BLOCK_ROWS
        pieces = [
            chunk[at : at + size] if len(chunk) > size else chunk
            for chunk in chunks
            for at in range(0, len(chunk), size)
        ]
        found = map_blocks(lambda index, _: _examples(pieces[index]), range(len(pieces) + 1), rows=len(run))
        if all(len(names) == 1 for names, _ in found) and len({names[0] for names, _ in found}) == 1:
            return cls.of_one_run(len(run))
        counts, names = pl.concat([names for names, _ in found]).rle().struct.unnest()
        numbers = np.repeat(number_rows(names.to_frame()), counts.to_numpy())
        if not numbers.any():
            return cls.of_one_run(len(run))
        shares = np.split(numbers, np.cumsum([len(names) for names, _ in found[:-1]], dtype=np.int64))
        blocks = [share.take(which) for share, (_, which) in zip(shares, found, strict=True)]
        return cls(int(numbers.max()) + 1, [0, *accumulate(map(len, pieces))], blocks)

    def starts(self) -> list[int] | None:
        """The first row of each run but the first, or None if some run's rows are not all together."""
        starts, latest = [], 0
        for edge, block in zip(self.edges, self.blocks, strict=False) if self.runs > 1 else ():
            starts += (edge + np.flatnonzero(np.diff(block, prepend=latest))[: self.runs]).tolist()
            if len(starts) >= self.runs:
                return None
            latest = block[-1]
        return starts

    def of_rows(self) -> Numbers:
        """A number for each row, or one for them all."""
        if self.runs == 1:
            return ONE_NUMBER
        sized = zip(self.blocks, np.diff(self.edges).tolist(), strict=True)
        return frozen(np.concatenate([np.broadcast_to(block, size) for block, size in sized]))


def _examples(text: pl.Series) -> tuple[pl.Series, Numbers]:
    """Entries of a column, among which is each distinct one, and which of them each row has, or all rows have."""
    if text.dtype == pl.String and not text.has_nulls():
        # Equal 16-byte views are equal strings, and a stored run repeats one view.
        array = text.to_arrow(compat_level=_WITH_VIEWS)
        words = frozen(np.frombuffer(array.buffers()[1], np.int64, 2 * len(array), 16 * array.offset))
        if repeats_one_pair(words):
            return text.slice(0, 1), ONE_NUMBER
        which, first_rows = np.empty(len(text), np.uint32), np.empty(1 << (_VIEW_BITS - 1), np.int64)
        if (count := number_pairs(words[::2], words[1::2], _VIEW_BITS, which, first_rows)) > 0:
            return text[first_rows[:count]], which
    counts, names = text.rle().struct.unnest()
    return names, np.repeat(np.arange(len(names), dtype=np.uint32), counts.to_numpy()) if len(names) > 1 else ONE_NUMBER
