"""Loops over rows that arrive interleaved from several lanes, each lane in time order."""

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import kernel


@kernel
def label_episodes(
    lane: NDArray[np.int32],
    done: NDArray[np.bool_],
    current: NDArray[np.int64],
    label: NDArray[np.int64],
    length: NDArray[np.int64],
    last_row: NDArray[np.int64],
) -> int:
    """Label each row with its episode, counted in order of appearance, and return how many there are.

    `current` is scratch space with −1 for each lane. `length` and `last_row` are filled for each episode.
    """
    count = 0
    for row in range(len(lane)):
        episode = current[lane[row]]
        if episode < 0:
            episode = count
            length[episode] = 0
            count += 1
        label[row] = episode
        length[episode] += 1
        last_row[episode] = row
        current[lane[row]] = -1 if done[row] else episode
    return count


@kernel
def gather_episodes(
    label: NDArray[np.int64], position: NDArray[np.int64], stop: NDArray[np.int64], order: NDArray[np.int64]
) -> None:
    """Put each episode's rows at order[position:stop], and the rows left over after them all, as they came."""
    left_over = 0
    for end in stop:  # loading a kernel that calls `stop.max()` imports SciPy
        left_over = max(left_over, end)
    for row in range(len(label)):
        episode = label[row]
        if position[episode] < stop[episode]:
            order[position[episode]] = row
            position[episode] += 1
        else:
            order[left_over] = row
            left_over += 1


@kernel
def run_counters(
    valid: NDArray[np.bool_],
    done: NDArray[np.bool_],
    reward: NDArray[np.float64],
    length: NDArray[np.int32],
    total: NDArray[np.float64],
    step: NDArray[np.int32],
    return_so_far: NDArray[np.float64],
) -> None:
    """Fill `step` and `return_so_far` on a [ticks, lanes] grid. `length` and `total` carry each lane between calls."""
    for tick in range(valid.shape[0]):
        for lane in range(valid.shape[1]):
            step[tick, lane] = length[lane]
            if valid[tick, lane]:
                return_so_far[tick, lane] = total[lane] + reward[tick, lane]
                length[lane] = 0 if done[tick, lane] else length[lane] + 1
                total[lane] = 0.0 if done[tick, lane] else return_so_far[tick, lane]
