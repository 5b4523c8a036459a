"""Reverse scans over rows that are laid out segment after segment.

Segment s ends before row stops[s], and ahead[s] is the value of what follows it. Nothing crosses from one segment to
another, so a NaN stays in its own.
"""

import numpy as np

from trajframe.kernels.jit import fused_kernel, kernel
from trajframe.kernels.types import Flags, Floats, Integers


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


@fused_kernel
def nstep_segments(
    reward: Floats, next_value: Floats, stops: Integers, ahead: Floats, gamma: Floats, n: int, out: Floats
) -> None:
    """The discounted sum of up to `n` rewards, plus the discounted value that follows the last of them.

    The time does not grow with `n`. A segment is cut into blocks of `n` steps, so a window is the tail of one block
    and the head of the next. Nothing is subtracted, which would lose precision and spread a NaN beyond its windows.
    `gamma` has one entry, or one for each step. `next_value` is not read on a segment's last row.
    """
    head, varies = np.empty(n), np.uint64(len(gamma) > 1)
    start = 0
    for segment in range(len(stops)):
        stop, final = stops[segment], ahead[segment]
        edge = start
        while edge < stop:
            block, edge = edge, min(edge + n, stop)
            # head[k] is the k-step return from `edge`, for as many steps as the segment has left.
            head[0] = next_value[np.uint64(edge - 1)] if edge < stop else final
            total, weight, reach = 0.0, 1.0, min(n - 1, stop - edge)
            for k in range(reach):
                t = np.uint64(edge + k)
                total += weight * reward[t]
                weight *= gamma[t * varies]
                head[np.uint64(k + 1)] = total + weight * (next_value[t] if edge + k + 1 < stop else final)
            total, weight = 0.0, 1.0
            for k in range(edge - block - 1, -1, -1):
                t = np.uint64(block + k)
                discount = gamma[t * varies]
                total, weight = reward[t] + discount * total, discount * weight
                out[t] = total + weight * head[np.uint64(min(k, reach))]
        start = stop


@fused_kernel
def vtrace_segments(
    reward: Floats,
    value: Floats,
    next_value: Floats,
    ratio: Floats,
    stops: Integers,
    ahead: Floats,
    gamma: Floats,
    lam: float,
    rho_max: float,
    c_max: float,
    value_target: Floats,
    advantage: Floats,
) -> None:
    """e[t] = ρ[t]·δ[t] + γ·λ·c[t]·e[t+1]. The target is value + e, and the advantage ρ[t]·(δ[t] + γ·λ·e[t+1]).

    `gamma` has one entry, or one for each step. `next_value` is not read on a segment's last row.
    """
    varies = np.uint64(len(gamma) > 1)
    for segment in range(len(stops) - 1, -1, -1):
        error, last = 0.0, stops[segment] - 1
        for row in range(last, (stops[segment - 1] if segment else 0) - 1, -1):
            t = np.uint64(row)
            discount, following = gamma[t * varies], next_value[t] if row < last else ahead[segment]
            rho, c = rho_max if ratio[t] > rho_max else ratio[t], c_max if ratio[t] > c_max else ratio[t]
            delta, decay = reward[t] + discount * following - value[t], discount * lam
            advantage[t] = rho * (delta + decay * error)
            error = rho * delta + (decay * c if row < last else 0.0) * error
            value_target[t] = value[t] + error


@kernel
def pass_over_masked(
    reward: Floats, mask: Flags, stops: Integers, credited: Floats, span_ends: Integers, is_unclaimed: Flags
) -> None:
    """Take each chosen row together with the masked rows that follow it in its segment.

    For each such span, `credited` gets its rewards' sum and `span_ends` its last row. A segment `is_unclaimed` if it
    has a reward before its first chosen row.
    """
    span, start = -1, 0
    for segment in range(len(stops)):
        has_chosen = is_unclaimed[segment] = False
        for row in range(start, stops[segment]):
            if mask[row]:
                span, has_chosen = span + 1, True
                credited[span] = 0
            if has_chosen:
                credited[span] += reward[row]
                span_ends[span] = row
            elif reward[row] != 0:
                is_unclaimed[segment] = True
        start = stops[segment]
