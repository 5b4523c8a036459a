"""`estimate`: the return that other policies would get, from stored steps alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError, argument, counted, note, option, require_between, require_whole, warn
from trajframe.formats.names import ColumnNames
from trajframe.in_memory import runs_from
from trajframe.kernels.types import Integers
from trajframe.offline.intervals import Measured
from trajframe.offline.q_estimates import cross_fitted, fitted_value
from trajframe.offline.q_functions import States
from trajframe.offline.support import neighborhoods, unsupported_share
from trajframe.offline.targets import TargetPolicy, named_policies
from trajframe.offline.transitions import ROLES_READ, Transitions, read_transitions, with_starts_and_ends
from trajframe.offline.weighting import Weights, behavior_returns
from trajframe.rollout.behaviors import PolicySource
from trajframe.store.parts import Names, Source, located
from trajframe.store.remote import StorageOptions
from trajframe.table.boundaries import Table
from trajframe.workers.threads import one_blas_thread

METHODS = ("fqe", "is", "wis", "dr")
# How much of a policy may lie outside the data: of its episodes in a table, and of its actions otherwise.
MOST_UNSEEN, MOST_UNSUPPORTED = 0.05, 0.1
MOST_CUT_SHORT = 0.01

_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("policy", "method"), pl.String()),
        **dict.fromkeys(("estimate", "low", "high", "ess", "behavior"), pl.Float64()),
        "reliable": pl.Boolean(),
    }
)


@dataclass(frozen=True)
class Progress:
    """`done` of the `total` rows are ready. They are returns at `gamma` over `horizon` steps."""

    done: int
    total: int
    gamma: float
    horizon: float


def estimate(
    source: Source | Table,
    policy: PolicySource | Sequence[PolicySource] | Mapping[str, PolicySource],
    *,
    gamma: float | None = None,
    method: str | Sequence[str] = "fqe",
    confidence: float = 0.95,
    seed: int = 0,
    horizon: float | None = None,
    deterministic: bool = False,
    checkpoints: bool = False,
    reward: str = "reward",
    updates: int | None = None,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
    progress: Callable[[Progress], None] | None = None,
) -> pl.DataFrame:
    """The discounted return that each policy would get in an episode, from the steps in `source` alone.

    The result has a row for each policy and method: `policy`, `method`, `estimate`, its interval `low` to `high`,
    `ess` (how many episodes the importance weights are worth), `behavior` (the stored episodes' own mean discounted
    return) and `reliable`. A row that is not reliable also gets a warning that says why.

    source: a table, or folders and files. Its episodes may differ in length, and come from many policies.
    policy: a `Policy`, a trained run, a checkpoint, "random", an `Agent` or a Stable-Baselines3 model; or a function,
        as `tj.collect` or `tj.with_logprobs` takes it. Give several as a list, or as a dict by name.
    gamma: the discount. By default it is the one that the runs record, or else 0.99.
    method: one or several of "fqe" (fitted Q evaluation), "is" (per-decision importance sampling), "wis" (its weighted
        form) and "dr" (doubly robust). All but "fqe" need `logprob`.
    confidence: the intervals' level. They cover sampling error, and not the bias of a fitted Q.
    seed: for the networks, and for the actions that are sampled.
    horizon: how many steps a return is summed over. By default it is the time limit. `math.inf` ignores the limit.
    deterministic: whether the policies take their likeliest action. By default they sample, as in training.
    checkpoints: whether a trained run stands for every checkpoint that it kept.
    reward: the column to sum.
    updates: the gradient steps of each network. By default there are up to 8,000, and fewer for a small table.
    run, env, columns, time_limit, layout: as for `tj.scan`.
    progress: a function that is told how many rows are `done`, of what `total`, and the `gamma` and `horizon`.

    >>> steps = tj.collect("FrozenLake-v1", n_steps=5000, env_args={"desc": ["SFG"], "is_slippery": False})
    >>> go_right = tj.Agent(lambda states: np.full(len(states), 2))
    >>> tj.estimate(steps, {"right": go_right}, gamma=0.9).select("policy", pl.col("estimate").round(3)).rows()
    [('right', 0.9)]
    """
    source, policy = located(source, storage_options), located(policy, storage_options)
    methods = _methods(method)
    if not 0 < require_between("confidence", confidence, 0, 1) < 1:
        raise TrajframeError(f"{argument('confidence')} must be above 0 and below 1, as 0.95 is.")
    seed = require_whole("seed", seed, least=0, most=2**63 - 1)
    updates = None if updates is None else require_whole("updates", updates, most=10**8)
    policies = named_policies(policy, checkpoints=checkpoints)
    reading = {"columns": columns, "time_limit": time_limit, "layout": layout}
    runs = runs_from(source, run=run, env=env, needs=ROLES_READ, prepare=with_starts_and_ends, **reading)
    steps = read_transitions(runs, reward=reward, gamma=gamma, horizon=horizon, seed=seed)
    targets = [
        TargetPolicy.of(name, each, steps, deterministic=deterministic, seed=seed) for name, each in policies.items()
    ]
    _require_ratios(targets, methods)

    judge = _Judge(steps, States(steps.states, targets[0].observation_space), updates, seed, horizon is None)
    behavior = float(behavior_returns(steps).mean()) if steps.is_complete.any() else None
    rows: list[tuple[Any, ...]] = []
    total, tell = len(targets) * len(methods), progress or (lambda _: None)
    tell(Progress(0, total, steps.gamma, steps.horizon))
    with one_blas_thread(), np.errstate(all="ignore"):
        while targets:
            target = targets.pop(0)  # and with it goes what it has cached
            weights = None if target.missing_for_ratios() else Weights.of(steps, target.log_ratios)
            ess = None if weights is None else weights.effective_episodes
            doubted: dict[str, list[str]] = {}
            for name in methods:
                measured, doubt = judge.measure(name, target, weights)
                if doubt:
                    doubted.setdefault(doubt, []).append(name)
                rows.append(
                    (target.name, name, measured.value, *measured.interval(confidence), ess, behavior, not doubt)
                )
                tell(Progress(len(rows), total, steps.gamma, steps.horizon))
            for doubt, names in doubted.items():
                warn(f"the estimate of {target.name} by {', '.join(names)} is not reliable: {doubt}.")
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _methods(given: str | Sequence[str]) -> list[str]:
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not names or any(name not in METHODS for name in names):
        raise TrajframeError(f"{argument('method')} must be one or more of {', '.join(METHODS)}, not {given!r}.")
    return list(dict.fromkeys(map(str, names)))


def _require_ratios(targets: Sequence[TargetPolicy], methods: Sequence[str]) -> None:
    for target in targets:
        if (weighted := [name for name in methods if name != "fqe"]) and (needed := target.missing_for_ratios()):
            raise TrajframeError(f"{weighted[0]} needs {needed}. Use {option('method', 'fqe')}, which does not.")


@dataclass(frozen=True)
class _Judge:
    """Each method's answer for a policy, with the reason to doubt it if there is one."""

    steps: Transitions
    states: States
    updates: int | None
    seed: int
    is_horizon_assumed: bool

    def measure(self, method: str, target: TargetPolicy, weights: Weights | None) -> tuple[Measured, str | None]:
        if method == "fqe":
            return self._fitted(target)
        assert weights is not None
        if method == "dr":
            measured = weights.doubly_robust(*cross_fitted(target, self.states, self.updates))
        else:
            measured = weights.plain() if method == "is" else weights.weighted()
        return measured, self._doubt_of(weights, method) or _too_few(measured)

    @cached_property
    def _neighborhoods(self) -> tuple[Integers, Integers]:
        return neighborhoods(self.states.inputs, len(self.steps), self.seed)

    @property
    def _most_unseen(self) -> float:
        """More episodes narrow the interval, so a smaller share can bias the estimate out of it."""
        return float(np.clip(5 / math.sqrt(len(self.steps.first_rows)), MOST_UNSEEN / 5, MOST_UNSEEN))

    def _fitted(self, target: TargetPolicy) -> tuple[Measured, str | None]:
        fit, remedy = fitted_value(target, self.states, self.updates), "Collect steps from a policy nearer to it"
        if fit.outlasts_data and self.is_horizon_assumed:
            note(
                f"the episodes of {target.name} would outlast the stored ones, and the steps do not tell a time limit, "
                f"so none is assumed. If there is one, pass {option('horizon')}, or a stored run's folder."
            )
        if fit.unseen is not None and fit.unseen > self._most_unseen:
            doubt = f"in about {fit.unseen:.0%} of its episodes it acts where the data never did. {remedy}"
        elif fit.unseen is None and (share := unsupported_share(target, *self._neighborhoods)) > MOST_UNSUPPORTED:
            doubt = f"on about {share:.0%} of steps it acts where the data never did. {remedy}"
        elif fit.has_diverged and self.steps.gamma == 1 and self.steps.horizon == math.inf:
            doubt = f"the fit does not settle, as when episodes need not end. Pass {option('horizon')}"
        elif fit.has_diverged:
            doubt = f"the fit diverged, as when the policy leads to states that the data lack. {remedy}"
        elif fit.rests_on_luck:
            doubt = (
                "it favours actions that were seldom taken and turned out well, as a policy learnt from these steps "
                "does. Estimate it from other steps, or from more"
            )
        elif _is_vague(fit.measured):
            doubt = f"its interval spans most of the returns that are possible. Use more steps or {argument('updates')}"
        else:
            return fit.measured, _too_few(fit.measured)
        return fit.measured, doubt

    def _doubt_of(self, weights: Weights, method: str) -> str | None:
        if weights.have_collapsed:
            episodes = counted(int(self.steps.is_complete.sum()), "episode")
            return (
                f"the weights have collapsed to an effective sample of {weights.effective_episodes:.1f} in {episodes}. "
                f"Use {option('method', 'fqe')}, or collect steps from a policy nearer to it"
            )
        if (mean := weights.mean_if_not_one(is_plain=method == "is")) is not None:
            return (
                f"the weights average {mean:.3g} and not 1. Either it acts where the data never did or seldom did, or "
                "logprob is not the acting policy's"
            )
        if self.steps.share_cut_short > MOST_CUT_SHORT:
            return (
                "some episodes were truncated before the horizon, and their later rewards are missing. "
                f"Use {option('method', 'fqe')}, or a shorter {argument('horizon')}"
            )
        if weights.have_heavy_tail:
            return (
                "the weights have a heavy tail, so episodes too rare to have been stored may carry much of its value. "
                f"Use {option('method', 'fqe')}, or collect steps from a policy nearer to it"
            )
        return None


def _is_vague(measured: Measured) -> bool:
    (low, high), (least, most) = measured.interval(0.95), measured.limits
    return low is not None and high is not None and high - low > (most - least) / 2


def _too_few(measured: Measured) -> str | None:
    return None if math.isfinite(measured.error) else "there are too few episodes for an interval"
