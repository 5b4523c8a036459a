"""Reverse scans over time-major [T, N] arrays, in which any entry may end its lane's episode.

Each accumulates in float64, and selects where it could multiply by a mask, so that a NaN stays in its own episode.
`gamma` has one row, or one for each step.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import fused_kernel
from trajframe.kernels.types import Flags, Floats


def frozen(array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
    """A contiguous, read-only view. numba compiles a kernel once more for each mix of writable arguments."""
    array = np.ascontiguousarray(array, dtype)
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array


@fused_kernel
def reverse_scan(x: Floats, c: Floats, last: Flags, out: Floats) -> None:
    """y[t] = x[t] + c[t]·y[t+1], or x[t] alone where `last`."""
    y = np.zeros(x.shape[1])
    for t in range(len(x) - 1, -1, -1):
        for lane in range(len(y)):
            y[lane] = x[t, lane] + (0.0 if last[t, lane] else c[t, lane] * y[lane])
            out[t, lane] = y[lane]


@fused_kernel
def gae_lanes(
    reward: Floats,
    value: Floats,
    next_value: Floats,
    terminated: Flags,
    truncated: Flags,
    gamma: Floats,
    lam: float,
    first: int,
    stop: int,
    out: Floats,
) -> None:
    """`reverse_scan` of the TD errors with c = γλ, for the lanes from `first` to before `stop`."""
    y = np.zeros(stop - first)
    # Under a falling `range`, LLVM's check for overlapping arrays fails, and no vector code runs.
    for step in np.arange(len(reward) - 1, -1, -1):
        t, g = np.uint64(step), np.uint64(min(int(step), len(gamma) - 1))
        for own in range(len(y)):
            lane = np.uint64(first + own)
            following, trace = np.float64(next_value[t, lane]), gamma[g, lane] * lam * y[own]
            ahead = 0.0 if terminated[t, lane] else following
            delta = np.float64(reward[t, lane]) - value[t, lane] + gamma[g, lane] * ahead
            y[own] = delta + (0.0 if terminated[t, lane] | truncated[t, lane] | (lam == 0) else trace)
        for own in range(len(y)):
            out[t, np.uint64(first + own)] = y[own]


@fused_kernel
def gae_lane(
    reward: Floats,
    value: Floats,
    next_value: Floats,
    terminated: Flags,
    truncated: Flags,
    gamma: Floats,
    lam: float,
    out: Floats,
) -> None:
    """`gae_lanes` for a single lane, whose sum stays in a register."""
    y = 0.0
    for t in range(len(reward) - 1, -1, -1):
        discount = gamma[min(t, len(gamma) - 1), 0]
        ahead = 0.0 if terminated[t, 0] else np.float64(next_value[t, 0])
        delta = np.float64(reward[t, 0]) - value[t, 0] + discount * ahead
        y = delta if terminated[t, 0] | truncated[t, 0] | (lam == 0) else delta + discount * lam * y
        out[t, 0] = y
