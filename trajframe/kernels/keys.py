"""Loops over a table's key columns."""

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import kernel

_TILE = 4096


@kernel
def find_breaks(
    episode: NDArray[np.int64],
    step: NDArray[np.integer],
    following: tuple[int, int],
    offset: int,
    rows: NDArray[np.int64],
) -> tuple[int, int]:
    """Fill `rows`, counting from `offset`, with those that the next row does not continue.

    `following` is the episode and step after the last row. `rows` needs room for one more than there are. Returns how
    many were found, and after how many of them the episode's number fails to rise.
    """
    marks, marked = np.empty(_TILE, np.uint8), np.empty(_TILE // 8 + 1, np.int64)
    found = falls = 0
    for start in range(0, len(episode) - 1, _TILE):
        size = min(_TILE, len(episode) - 1 - start)
        here, after, steps, next_steps = episode[start:], episode[start + 1 :], step[start:], step[start + 1 :]
        # Marking needs no branch, and the marks are then skipped eight at a time.
        for row in range(size):
            marks[row] = (after[row] != here[row]) | (next_steps[row] != steps[row] + 1)
            falls += marks[row] & (after[row] <= here[row])
        marks[size:] = 0
        words, count = marks.view(np.uint64), 0
        for word in range(len(words)):
            marked[np.uint64(count)] = word
            count += words[word] != 0
        for word in marked[:count]:
            for bit in range(8):
                rows[np.uint64(found)] = offset + start + 8 * word + bit
                found += marks[np.uint64(8 * word + bit)]
    if following[0] != episode[-1] or following[1] != step[-1] + 1:
        rows[found] = offset + len(episode) - 1
        found, falls = found + 1, falls + (following[0] <= episode[-1])
    return found, falls


@kernel
def read_bits(bits: NDArray[np.uint8], offset: int, rows: NDArray[np.int64], out: NDArray[np.bool_]) -> None:
    """The entries at `rows` of an Arrow bitmap."""
    for index in range(len(rows)):
        place = np.uint64(rows[index] + offset)
        out[index] = (bits[place >> np.uint8(3)] >> (place & np.uint8(7))) & np.uint8(1)


@kernel
def find_new_pairs(words: NDArray[np.uint64], rows: NDArray[np.int64]) -> int:
    """Fill `rows` with the first pair of words and each that differs from the one before, and return how many."""
    rows[0], count = 0, 1
    for start in range(1, len(rows), 1024):
        stop = min(start + 1024, len(rows))
        these, earlier, differences = words[2 * start : 2 * stop], words[2 * start - 2 :], np.uint64(0)
        for index in range(len(these)):
            differences |= these[index] ^ earlier[index]
        if differences:
            for row in range(start, stop):
                rows[count] = row
                count += (words[2 * row] != words[2 * row - 2]) | (words[2 * row + 1] != words[2 * row - 1])
    return count
