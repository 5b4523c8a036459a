"""Loops over a table's key columns."""

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import kernel


@kernel
def find_breaks(episode: NDArray[np.int64], step: NDArray[np.integer]) -> NDArray[np.int64]:
    """The rows that the next row does not continue. The last row has no next, and is not among them."""
    next_episode, next_step = episode[1:], step[1:]
    # Marking needs no branch, and the marks are then skipped eight at a time.
    marks = np.zeros(-(-len(episode) // 8) * 8, np.uint8)
    total = 0
    for row in range(len(next_episode)):
        marks[row] = (next_episode[row] != episode[row]) | (next_step[row] != step[row] + 1)
        total += marks[row]
    words, count = marks.view(np.uint64), 0
    marked = np.empty(len(words) + 1, np.int64)
    for word in range(len(words)):
        marked[count] = word
        count += words[word] != 0
    rows, found = np.empty(total + 1, np.int64), 0
    for word in marked[:count]:
        for row in range(8 * word, 8 * word + 8):
            rows[np.uint64(found)] = row
            found += marks[np.uint64(row)]
    return rows[:total]


@kernel
def read_bits(bits: NDArray[np.uint8], offset: int, rows: NDArray[np.int64], out: NDArray[np.bool_]) -> None:
    """The entries at `rows` of an Arrow bitmap."""
    for index in range(len(rows)):
        place = np.uint64(rows[index] + offset)
        out[index] = (bits[place >> np.uint8(3)] >> (place & np.uint8(7))) & np.uint8(1)


@kernel
def pairs_are_alike(words: NDArray[np.uint64]) -> bool:
    """Whether every pair of words equals the first pair."""
    later, differences = words[2:], np.uint64(0)
    for index in range(len(later)):
        differences |= later[index] ^ words[index]
    return bool(differences == 0)
