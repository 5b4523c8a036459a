"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv 1903.08738), over a finite or an infinite horizon.

With Q[0] = 0, Q[k] is the least-squares fit to r + γ·E_π Q[k−1](s′, ·), where the second term is 0 after a termination.
Q[k] is then the value with k steps to go, so a time limit is honoured exactly, and is never taken for an ending.

Q is linear in its parameters, which makes each round one product: a table where states are few, and otherwise the last
layer of a network that was trained for this policy.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.offline.intervals import Measured, mean_of, with_errors
from trajframe.offline.q_functions import RIDGES, Backup, NetworkQ, States, TableQ
from trajframe.offline.targets import Target
from trajframe.offline.transitions import Transitions
from trajframe.workers.threads import map_threads, usable_threads

NETWORKS = 3
FOLDS = 20
MOST_ROUNDS = 100_000
_FEW_OUTPUTS = 6


@dataclass(frozen=True)
class Fit:
    """`unseen` is how much of the policy's play lies where the data have none, if a table can tell.

    It `outlasts_data` if, with no horizon, much of the value comes after the end of the longest stored episode.
    """

    measured: Measured
    has_diverged: bool
    unseen: float | None
    outlasts_data: bool


def fitted_value(target: Target, states: States, updates: int | None) -> Fit:
    """The mean of V over first states; with networks, the median of several.

    Its error adds those of the first states, of the transitions (a jackknife over episodes) and of the training.
    """
    steps, everything = target.steps, np.ones(len(target.steps), np.bool_)
    # A network's sums for one fold grow with the square of its outputs.
    is_wide = not states.are_few(target) and target.taken.weights.shape[1] > _FEW_OUTPUTS
    folds = min(FOLDS // 4 if is_wide else FOLDS, len(steps.last_rows))
    make = partial(_q_function, target, states, everything, steps.episode % folds, updates)
    functions = map_threads(make, range(1 if states.are_few(target) else NETWORKS), _threads(target, states))

    def first_values(q: TableQ | NetworkQ, without: int | None = None) -> Floats:
        parameters, has_settled = deque(_rounds(q.backup(without), steps), maxlen=1)[0]
        return q.expected(parameters, steps.first_rows) if has_settled else np.full(len(steps.first_rows), np.nan)

    low, high = steps.value_range
    slack = (high - low) / 2 + 0.01 * max(abs(low), abs(high))

    def stable_values(q: TableQ | NetworkQ) -> tuple[Floats, bool]:
        """The first values, and whether they came without much restraint."""
        for ridge in RIDGES:
            if isinstance(q, NetworkQ):
                q.ridge = ridge
            found = first_values(q)
            if low - slack <= found.mean() <= high + slack:
                return found, ridge <= RIDGES[1]
            if isinstance(q, TableQ):
                break
        return found, False

    values, are_stable = zip(*map(stable_values, functions), strict=True)
    means = np.array([each.mean() for each in values])
    middle = int(np.argsort(means)[len(means) // 2])
    has_diverged = sum(are_stable) <= len(functions) / 2

    def tamed(numbers: Floats) -> Floats:
        """Held to a wider range than the estimate is, so that fits which all overshoot do not seem to agree."""
        return np.clip(np.nan_to_num(numbers, nan=high), low - slack, high + slack)

    errors = [mean_of(tamed(values[middle]))]
    if folds > 1:
        left_out = np.array([first_values(functions[middle], fold).mean() for fold in range(folds)])
        errors.append(mean_of(tamed(left_out) * (folds - 1)))
    if len(functions) > 1:
        errors.append(mean_of(tamed(means)))
    table = functions[0]
    unseen = _unseen_share(table, steps) if isinstance(table, TableQ) else None
    measured = with_errors(float(np.clip(means[middle], low, high)), *errors)._replace(limits=(low, high))
    outlasts = steps.horizon == math.inf and _outlasts_data(functions[middle], steps, means[middle])
    return Fit(measured, has_diverged, unseen, outlasts)


def cross_fitted(target: Target, states: States, updates: int | None) -> tuple[Floats, Floats]:
    """Q and V on the `counted_rows`, each from a fit to the other half of the episodes."""
    steps = target.steps
    rows = steps.counted_rows
    q, v = np.zeros(len(rows)), np.zeros(len(rows))

    def fill(half: int) -> None:
        others = steps.episode % 2 != half
        function = _q_function(target, states, others, np.zeros(len(steps), np.int64), updates, half)
        own = np.flatnonzero(~others[rows])
        own = own[np.argsort(-steps.step[rows[own]], kind="stable")]
        to_go, start = steps.horizon - steps.step[rows[own]], 0
        for rounds, (parameters, is_last) in enumerate(_rounds(function.backup(None), steps), 1):
            stop = len(own) if is_last else np.searchsorted(to_go, rounds, side="right")
            if len(places := own[start:stop]):
                q[places], v[places] = function.bounded(parameters, rows[places])
            start = int(stop)

    if len(steps.last_rows) > 1:
        map_threads(fill, range(2), _threads(target, states))
    return q, v


def _threads(target: Target, states: States) -> int:
    """The policy is asked everything here, as a user's model may not allow calls from several threads."""
    if states.are_few(target):
        return 1
    _ = target.chosen, target.taken, target.emphasis, states.inputs
    return usable_threads()


def _q_function(
    target: Target, states: States, used: Flags, fold: Integers, updates: int | None, number: int
) -> TableQ | NetworkQ:
    if states.are_few(target):
        return TableQ(target, states.numbers, used, fold)
    return NetworkQ(target, states.inputs, used, fold, updates, np.random.default_rng([target.seed, number, *b"fqe"]))


def _rounds(backup: Backup, steps: Transitions) -> Iterator[tuple[Floats, bool]]:
    """The parameters of Q[1], Q[2], … Each comes with whether it is the answer: at the horizon, or no longer moving."""
    parameters = backup(None)
    for rounds in range(1, MOST_ROUNDS):
        with np.errstate(all="ignore"):
            following = backup(parameters)
            change, size = np.abs(following - parameters).max(), np.abs(parameters).max()
        is_last = rounds >= steps.horizon or change <= 1e-9 * size
        yield parameters, bool(is_last)
        if is_last or not change < 1e30:
            return
        parameters = following


def _outlasts_data(q: TableQ | NetworkQ, steps: Transitions, value: float) -> bool:
    parameters, _ = deque(islice(_rounds(q.backup(None), steps), int(steps.step.max()) + 1), maxlen=1)[0]
    return bool(abs(q.expected(parameters, steps.first_rows).mean() - value) > 0.05 * abs(value))


def _unseen_share(table: TableQ, steps: Transitions) -> float:
    """The discounted probability that an episode of the policy reaches an action never taken in its state."""
    parameters, _ = deque(_rounds(table.backup_of_unseen(), steps), maxlen=1)[0]
    return float(table.expected(parameters, steps.first_rows).mean())
