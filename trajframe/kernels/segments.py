"""Reverse scans over rows that are laid out segment after segment.

Segment s ends before row stops[s], and ahead[s] is the value of what follows it. Nothing crosses from one segment to
another, so a NaN stays in its own.
"""

import numpy as np

from trajframe.kernels.jit import fused_kernel
from trajframe.kernels.types import Floats, Integers


@fused_kernel
def gae_segments(
    reward: Floats, value: Floats, stops: Integers, ahead: Floats, gamma: float, lam: float, out: Floats
) -> None:
    """y[t] = reward[t] + γ·value[t+1] − value[t] + γ·λ·y[t+1]."""
    decay = gamma * lam
    for segment in range(len(stops) - 1, -1, -1):
        next_value, y = ahead[segment], 0.0
        for row in range(stops[segment] - 1, (stops[segment - 1] if segment else 0) - 1, -1):
            t = np.uint64(row)  # spares numba's check for a negative index
            delta = reward[t] + gamma * next_value - value[t]
            y = delta + decay * y if lam else delta
            out[t], next_value = y, value[t]


@fused_kernel
def gae_discounts(
    reward: Floats, value: Floats, stops: Integers, ahead: Floats, gamma: Floats, lam: float, out: Floats
) -> None:
    """`gae_segments` with a column of `out` for each column of `gamma`, which has one row or one for each step.

    `value` and `ahead` have one column, or one for each discount.
    """
    width, last_gamma = out.shape[1], len(gamma) - 1
    head = np.uint64(value.shape[1] > 1)
    for segment in range(len(stops) - 1, -1, -1):
        start, end = stops[segment - 1] if segment else 0, stops[segment] - 1
        # A segment at a time for each discount: the sum stays in a register, and short segments stay in the cache.
        for column in range(width):
            g = np.uint64(column)
            next_value, y = ahead[segment, g * head], 0.0
            for row in range(end, start - 1, -1):
                t = np.uint64(row)
                discount, here = gamma[np.uint64(min(row, last_gamma)), g], value[t, g * head]
                delta = reward[t] + discount * next_value - here
                y = delta + discount * lam * y if lam else delta
                out[t, g], next_value = y, here
