"""Estimates from fitted Q evaluation: a value with its standard error and diagnostics, and Q for doubly robust."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.offline.fitted_q import QFunction, first_state_values, last_iterate, q_iterates
from trajframe.offline.intervals import Measured, mean_of, with_errors
from trajframe.offline.q_functions import RIDGES, NetworkQ, States
from trajframe.offline.q_table import TableQ
from trajframe.offline.targets import TargetPolicy
from trajframe.offline.transitions import Transitions
from trajframe.workers.threads import map_threads, usable_threads

NETWORKS = 3
FOLDS = 20
_FEW_OUTPUTS = 6
# How much of a value the jackknife may put down to luck: in standard errors, or as a share if that is more.
_MOST_LUCK, _NEGLIGIBLE = 1.5, 1e-3


@dataclass(frozen=True)
class Fit:
    """`unseen` is `TableQ.chance_of_straying`, and None for networks.

    `rests_on_luck` is true if a table's value falls whichever episodes are left out, by more than its error explains.
    `outlasts_data` is true if there is no horizon, and much of the value comes after the longest stored episode's end.
    """

    measured: Measured
    has_diverged: bool
    unseen: float | None
    rests_on_luck: bool
    outlasts_data: bool


def fitted_value(target: TargetPolicy, states: States, updates: int | None) -> Fit:
    """The mean of V over first states. With networks, it is the median of several such means."""
    steps, everything = target.steps, np.ones(len(target.steps), np.bool_)
    # A network's sums for one fold grow with the square of its outputs.
    is_wide = not states.is_tabular(target) and target.taken.weights.shape[1] > _FEW_OUTPUTS
    folds = min(FOLDS // 4 if is_wide else FOLDS, len(steps.last_rows))
    make = partial(_q_function, target, states, everything, steps.episode % folds, updates)
    functions = map_threads(make, range(1 if states.is_tabular(target) else NETWORKS), _threads(target, states))

    values, are_stable = zip(*(_regularized_values(q, steps) for q in functions), strict=True)
    means = np.array([each.mean() for each in values])
    median = int(np.argsort(means)[len(means) // 2])
    q, value = functions[median], float(np.clip(means[median], *steps.value_range))
    fits: Iterable[QFunction] = map(q.without, range(folds)) if folds > 1 else [q]
    left_out = np.array([first_state_values(fit, steps).mean() for fit in fits])
    measured = with_errors(value, *_errors(steps, values[median], left_out, means))
    optimism = (folds - 1) * (means[median] - left_out.mean())
    return Fit(
        measured._replace(limits=steps.value_range),
        has_diverged=sum(are_stable) <= len(functions) / 2,
        unseen=q.chance_of_straying() if isinstance(q, TableQ) else None,
        rests_on_luck=isinstance(q, TableQ) and optimism > max(_MOST_LUCK * measured.error, _NEGLIGIBLE * abs(value)),
        outlasts_data=steps.horizon == math.inf and _outlasts_data(q, steps, means[median]),
    )


def _plausible_range(steps: Transitions) -> tuple[float, float]:
    """The range of possible values, widened by about half of itself on each side. A fit outside it has diverged."""
    low, high = steps.value_range
    slack = (high - low) / 2 + 0.01 * max(abs(low), abs(high))
    return low - slack, high + slack


def _regularized_values(q: TableQ | NetworkQ, steps: Transitions) -> tuple[Floats, bool]:
    """The first states' values, and whether they are plausible with a weak ridge or none.

    A network is left with the weakest of `RIDGES` that gives a plausible mean.
    """
    low, high = _plausible_range(steps)
    if isinstance(q, TableQ):
        values = first_state_values(q, steps)
        return values, bool(low <= values.mean() <= high)
    for ridge in RIDGES:
        q.ridge = ridge
        values = first_state_values(q, steps)
        if low <= values.mean() <= high:
            return values, ridge <= RIDGES[1]
    return values, False


def _errors(steps: Transitions, values: Floats, left_out: Floats, means: Floats) -> list[Measured]:
    """The standard errors from the first states' `values`, the fits with a fold `left_out`, and networks' `means`."""

    def clipped(numbers: Floats) -> Floats:
        # The range is wider than the estimate's, so that fits which all overshoot do not seem to agree.
        return np.clip(np.nan_to_num(numbers, nan=steps.value_range[1]), *_plausible_range(steps))

    errors = [mean_of(clipped(values))]
    if len(left_out) > 1:
        errors.append(mean_of(clipped(left_out) * (len(left_out) - 1)))
    if len(means) > 1:
        # The networks share much of their bias, so their spread does not shrink with their number.
        errors.append(mean_of(clipped(means) * math.sqrt(len(means))))
    return errors


def cross_fitted(target: TargetPolicy, states: States, updates: int | None) -> tuple[Floats, Floats]:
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
        for rounds, (parameters, is_last) in enumerate(q_iterates(function.backup(), steps.horizon), 1):
            stop = len(own) if is_last else np.searchsorted(to_go, rounds, side="right")
            if len(places := own[start:stop]):
                q[places], v[places] = function.q_and_v(parameters, rows[places])
            start = int(stop)

    if len(steps.last_rows) > 1:
        map_threads(fill, range(2), _threads(target, states))
    return q, v


def _threads(target: TargetPolicy, states: States) -> int:
    """How many threads may fit. The policy's answers are cached first, as a user's model may not be thread-safe."""
    if states.is_tabular(target):
        return 1
    _ = target.chosen, target.taken, target.sample_weights, states.inputs
    return usable_threads()


def _q_function(
    target: TargetPolicy, states: States, used: Flags, fold: Integers, updates: int | None, number: int
) -> TableQ | NetworkQ:
    if states.is_tabular(target):
        return TableQ(target, states.numbers, used, fold)
    return NetworkQ(target, states.inputs, used, fold, updates, np.random.default_rng([target.seed, number, *b"fqe"]))


def _outlasts_data(q: TableQ | NetworkQ, steps: Transitions, value: float) -> bool:
    """Whether the value over as many steps as the longest stored episode has is more than 5% from `value`."""
    parameters, _ = last_iterate(q.backup(), int(steps.step.max()) + 1)
    return bool(abs(q.state_values(parameters, steps.first_rows).mean() - value) > 0.05 * abs(value))
