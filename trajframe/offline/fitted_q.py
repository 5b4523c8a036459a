"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv 1903.08738), over a finite or an infinite horizon.

    Q[0] = 0
    for k = 1, 2, …, K:
        y = r + γ·E_π Q[k−1](s′, ·) on every step          bellman_target
        Q[k] = the least-squares fit of Q(s, a) to y       QFunction.backup
    return E_π Q[K](s, ·) on the first states              first_state_values

Q[k] is the value with k steps to go. K is the horizon, so a time limit is honoured exactly, and is never taken for a
termination. `q_table.py` and `q_functions.py` have the two kinds of Q. `q_estimates.py` adds intervals and diagnostics.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeAlias

import numpy as np

from trajframe.kernels.types import Floats, Integers
from trajframe.offline.transitions import Transitions

# One round: the parameters of Q[k] from those of Q[k−1], or from None for Q[0] = 0.
Backup: TypeAlias = Callable[[Floats | None], Floats]
MOST_ROUNDS = 100_000
_TOLERANCE, _DIVERGED = 1e-9, 1e30


class QFunction(Protocol):
    def without(self, fold: int) -> Self:
        """The same Q, fitted to all of its steps but one fold."""

    def backup(self) -> Backup:
        """The least-squares fit to the `bellman_target`."""

    def state_values(self, parameters: Floats, rows: Integers) -> Floats:
        """V(s) = E_π Q(s, ·) for these rows of the states."""


def bellman_target(reward: Floats, gamma: float, next_value: Floats) -> Floats:
    """r + γ·V(s′), where `next_value` is the target policy's V(s′) = E_π Q(s′, ·), and 0 after a termination."""
    return reward + gamma * next_value


def q_iterates(backup: Backup, horizon: float) -> Iterator[tuple[Floats, bool]]:
    """The parameters of Q[1], Q[2], …, each with whether it is the answer: Q[horizon], or a fixed point.

    If the rounds diverge, or do not converge in `MOST_ROUNDS`, they end without an answer.
    """
    parameters = backup(None)
    for k in range(1, MOST_ROUNDS):
        with np.errstate(all="ignore"):
            following = backup(parameters)
            change, size = np.abs(following - parameters).max(), np.abs(parameters).max()
        is_answer = bool(k >= horizon or change <= _TOLERANCE * size)
        yield parameters, is_answer
        if is_answer or not change < _DIVERGED:
            return
        parameters = following


def last_iterate(backup: Backup, horizon: float) -> tuple[Floats, bool]:
    return deque(q_iterates(backup, horizon), maxlen=1)[0]


def first_state_values(q: QFunction, steps: Transitions) -> Floats:
    """The target policy's value in each episode's first state, or NaN if the rounds give no answer."""
    parameters, is_answer = last_iterate(q.backup(), steps.horizon)
    return q.state_values(parameters, steps.first_rows) if is_answer else np.full(len(steps.first_rows), np.nan)
