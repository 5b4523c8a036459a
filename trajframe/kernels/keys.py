"""Loops over a table's key columns."""

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import kernel


@kernel
def mark_breaks(episode: NDArray[np.int64], step: NDArray[np.integer], last: NDArray[np.bool_]) -> None:
    """Mark each row that the next does not continue. `last` is one shorter than the keys."""
    next_episode, next_step = episode[1:], step[1:]
    for row in range(len(last)):
        last[row] = (next_episode[row] != episode[row]) | (next_step[row] != step[row] + 1)


@kernel
def pairs_are_alike(words: NDArray[np.uint64]) -> bool:
    """Whether every pair of words equals the first pair."""
    later, differences = words[2:], np.uint64(0)
    for index in range(len(later)):
        differences |= later[index] ^ words[index]
    return bool(differences == 0)
