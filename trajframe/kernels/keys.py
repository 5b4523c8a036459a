"""Loops over a table's key columns."""

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import kernel
from trajframe.kernels.types import Floats, Integers

_TILE = 4096
_HIGHEST = 2**63 - 1
# 2⁶⁴ over the golden ratio. Its multiples spread consecutive numbers evenly over a hash table.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_MIX = np.uint64(0xD6E8FEB86659FD93)


@kernel
def find_breaks(
    episode: NDArray[np.int64],
    step: NDArray[np.integer],
    following: tuple[int, int],
    offset: int,
    most_falls: int,
    rows: NDArray[np.int64],
) -> tuple[int, int]:
    """Fill `rows`, counting from `offset`, with those that the next row does not continue.

    `following` is the episode and step after the last row. `rows` needs room for one more than there are. Returns how
    many were found, and after how many of them the episode's number fails to rise. Past `most_falls` it gives up.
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
        if falls > most_falls:
            return found, falls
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
def repeats_one_pair(words: NDArray[np.int64]) -> bool:
    """Whether each pair of words equals the pair before."""
    later, differences = words[2:], 0
    for index in range(len(later)):
        differences |= later[index] ^ words[index]
    return differences == 0


@kernel
def number_pairs(
    left: NDArray[np.integer], right: Integers, bits: int, numbers: NDArray[np.uint32], first_rows: Integers
) -> int:
    """Number the distinct pairs in the order in which they appear, and return how many there are.

    `left` may have one entry for all rows. The hash table has 2^`bits` slots. If the pairs outnumber `first_rows`,
    which must be shorter than that, the answer is -1.
    """
    table = np.zeros((1 << bits, 3), np.int64)  # a pair, and its number plus one
    shift, last_slot, count = np.uint64(64 - bits), np.uint64((1 << bits) - 1), 0
    for row in range(len(right)):
        a, b = left[np.uint64(min(row, len(left) - 1))], right[row]
        slot = (np.uint64(a) * _MIX + np.uint64(b) * _SPREAD) >> shift
        while table[slot, 2] and (table[slot, 0] != a or table[slot, 1] != b):
            slot = (slot + np.uint64(1)) & last_slot
        if not table[slot, 2]:
            if count == len(first_rows):
                return -1
            first_rows[count] = row
            count += 1
            table[slot, 0], table[slot, 1], table[slot, 2] = a, b, count
        numbers[row] = table[slot, 2] - 1
    return count


@kernel
def find_ranges(run: NDArray[np.uint32], episode: Integers, low: Integers, high: Integers) -> None:
    """Each run's least and greatest episode. `run` may have one entry for all rows."""
    low[:], high[:] = _HIGHEST, -_HIGHEST - 1
    for row in range(len(episode)):
        own = run[np.uint64(min(row, len(run) - 1))]
        if episode[row] < low[own]:
            low[own] = episode[row]
        if episode[row] > high[own]:
            high[own] = episode[row]


@kernel
def number_by_offset(
    run: NDArray[np.uint32], episode: Integers, low: Integers, starts: Integers, numbers: NDArray[np.uint32]
) -> None:
    """Number each run's episodes from its entry of `starts`, keeping the gaps between them."""
    for row in range(len(episode)):
        own = run[np.uint64(min(row, len(run) - 1))]
        numbers[row] = starts[own] + (episode[row] - low[own])


@kernel
def count_earlier_rows(numbers: NDArray[np.uint32], count: int, out: Integers) -> None:
    """For each row, how many rows above it have its number."""
    seen = np.zeros(count, np.int64)
    for row in range(len(numbers)):
        out[row] = seen[numbers[row]]
        seen[numbers[row]] += 1


@kernel
def find_spans(numbers: NDArray[np.uint32], step: NDArray[np.integer], spans: Integers) -> None:
    """Fill spans[e] with episode e's first step, and with where it starts once the episodes are laid end to end.

    `spans` has one more row than there are episodes, for where the last one stops.
    """
    spans[:, 0], spans[:, 1] = _HIGHEST, 0
    for row in range(len(numbers)):
        episode = numbers[row]
        spans[episode, 0] = min(spans[episode, 0], step[row])
        spans[episode, 1] += 1
    start = 0
    for span in spans:
        span[1], start = start, start + span[1]


@kernel
def place_rows(
    numbers: NDArray[np.uint32], step: NDArray[np.integer], spans: Integers, offset: int, order: Integers
) -> int:
    """Write each row, counting from `offset`, at its episode's start plus its step, and return how many have moved.

    A step beyond its episode's span is left out. So a hole, like a repeated step, leaves a place unwritten.
    """
    moved = 0
    for row in range(len(numbers)):
        episode = numbers[row]
        start, ahead = spans[episode, 1], step[row] - spans[episode, 0]
        if 0 <= ahead < spans[episode + 1, 1] - start:
            order[np.uint64(start + ahead)] = offset + row
            moved += start + ahead != offset + row
    return moved


@kernel
def scatter_rows(arranged: Floats, rows: Integers, out: Floats) -> None:
    """out[rows] = arranged, several times quicker than NumPy where the rows are short."""
    for column in range(out.shape[1]):
        for index in range(len(rows)):
            out[np.uint64(rows[index]), column] = arranged[index, column]
