"""Groups of runs compared as in Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice".

arXiv 2108.13264. The run is the unit: a run's episodes share its luck, so resampling them would overstate certainty.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from trajframe.analysis.inputs import MOST_STEPS, StepsOrSource, name_of_check, runs_of
from trajframe.analysis.progress import Label, label_keys, labels, last_return, progress
from trajframe.errors import TrajframeError, note, option, require_between, require_whole, warn
from trajframe.formats.sources import Run
from trajframe.kernels.types import Floats, Integers
from trajframe.store.parts import Names

Labels: TypeAlias = tuple[Label, ...]
Scales: TypeAlias = Mapping[str, tuple[float, float]] | Literal["range"] | None
Interval: TypeAlias = tuple[float | None, float | None]

_RESULTS = {
    **dict.fromkeys(("runs", "envs"), pl.Int64()),
    **dict.fromkeys(("mean", "iqm", "iqm_low", "iqm_high"), pl.Float64()),
    "baseline": pl.String(),
    **dict.fromkeys(("p_improvement", "p_low", "p_high"), pl.Float64()),
}
_MOST_RESAMPLES = 1_000_000


@dataclass
class _Group:
    """A group's scores by environment, and for each environment a row of resampled scores for each replicate."""

    scores: dict[str | None, Floats]
    draws: dict[str | None, Integers] = field(default_factory=dict)

    @property
    def can_vary(self) -> bool:
        return any(len(scores) > 1 for scores in self.scores.values())


def compare(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    at_step: int | None = None,
    last: int = 100,
    baseline: object = None,
    normalize: Scales = None,
    run: Names = None,
    env: Names = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> pl.DataFrame:
    """A row for each group of runs: the IQM of their scores, and the probability that one beats a `baseline` run.

    A run's score is the mean return of the `last` episodes that it completed by `at_step` (default: its end).
    All count if one policy made them side by side, as in `tj.collect`, where those that end last are the long ones.
    `by` names columns of `tj.runs`, tags, settings or a table's own columns; with "env", each is compared apart.
    `baseline` defaults to the first group. `normalize` maps each environment to the returns that score 0 and 1, or is
    "range" for its worst and best run. Intervals are bootstrap percentiles over runs, stratified by environment.
    """
    keys, last = label_keys(by), require_whole("last", last, most=MOST_STEPS)
    if taken := [key for key in keys if key in _RESULTS]:
        raise TrajframeError(f"cannot group by {taken[0]!r}, which names a column of the result. Rename the key.")
    resamples = require_whole("resamples", resamples, most=_MOST_RESAMPLES)
    at_step = None if at_step is None else require_whole("at_step", at_step, most=MOST_STEPS)
    tail = (1 - require_between("confidence", confidence, 0, 1)) / 2
    generator = np.random.default_rng(require_whole("seed", seed, least=0))
    runs, scores = _scored(runs_of(source, run=run, env=env), at_step, last)
    envs = [found.info.env for found in runs]
    members = pl.DataFrame([pl.Series(key, labels(runs, key), strict=False) for key in keys])
    groups = _groups(members, envs, _normalized(scores, envs, normalize))
    for group in groups.values():
        group.draws = {name: generator.integers(len(x), size=(resamples, len(x))) for name, x in group.scores.items()}
    _warn_of_pooling(list(groups.values()), is_normalized=normalize is not None, is_by_env="env" in keys)

    rows = []
    for label, group in groups.items():
        rival = _baseline_for(label, list(groups), keys, baseline)
        improvement = (None,) * 3 if rival is None or rival == label else _improvement(group, groups[rival], tail)
        rows.append((*label, *_summary(group, tail), rival and _name(rival, keys), *improvement))
    return pl.DataFrame(rows, {**members.schema, **_RESULTS}, orient="row")


def _scored(runs: Sequence[Run], at_step: int | None, last: int) -> tuple[list[Run], Floats]:
    """The runs that have a score, and those scores."""
    kept, scores, unscored, short = [], [], [], []
    for run in runs:
        episodes = progress(run)
        so_far = episodes if at_step is None else episodes.filter(pl.col("clock") <= at_step)
        if not so_far.height:
            unscored.append(run)
            continue
        kept.append(run)
        scores.append(so_far.select(last_return(last)).item())
        if not math.isfinite(scores[-1]):
            raise TrajframeError(f"the returns of {run.info.run} are not finite. {name_of_check()} finds the place.")
        # The last episode seldom ends on the run's last step.
        if at_step is not None and (episodes["ended"] < 0.9 * at_step).all():
            short.append(run)
    when = "" if at_step is None else f" by step {at_step:,}"
    if not kept:
        raise TrajframeError(f"no run has a complete episode with a return{when}, so there is nothing to compare.")
    if unscored:
        warn(f"left out {_listed(unscored)}, which completed no episode{when}.")
    if short:
        warn(f"{_listed(short)} stopped before step {at_step:,}, so the score there is the last one reached.")
    return kept, np.array(scores)


def _listed(runs: Sequence[Run]) -> str:
    return ", ".join(str(run.info.run) for run in runs[:3]) + (f" and {len(runs) - 3} more" if len(runs) > 3 else "")


def _normalized(scores: Floats, envs: Sequence[str | None], normalize: Scales) -> Floats:
    if normalize is None:
        return scores
    if normalize != "range" and not isinstance(normalize, Mapping):
        raise TrajframeError(f'normalize is "range" or a dict from env to (low, high), not {normalize!r}.')
    scaled = np.empty_like(scores)
    for env in dict.fromkeys(envs):
        own = np.array([name == env for name in envs])
        low, high = (scores[own].min(), scores[own].max()) if isinstance(normalize, str) else _scale(normalize, env)
        scaled[own] = (scores[own] - low) / (high - low) if high > low else 0.5
    return scaled


def _scale(normalize: Mapping[str, tuple[float, float]], env: str | None) -> tuple[float, float]:
    with suppress(LookupError, TypeError, ValueError):
        low, high = map(float, normalize[str(env)])
        if -math.inf < low < high < math.inf:
            return low, high
    raise TrajframeError(f"normalize needs an entry {env!r}: (low, high), with low below high.")


def _groups(members: pl.DataFrame, envs: Sequence[str | None], scores: Floats) -> dict[Labels, _Group]:
    """By label, in order."""
    found: dict[Labels, dict[str | None, list[float]]] = {
        label: {} for label in members.sort(pl.all(), nulls_last=True).iter_rows()
    }
    for label, env, score in zip(members.iter_rows(), envs, scores, strict=True):
        found[label].setdefault(env, []).append(score)
    # Sorted, so that the intervals do not depend on what the runs are called.
    return {
        label: _Group({env: np.sort(by_env[env]) for env in sorted(by_env, key=str)}) for label, by_env in found.items()
    }


def _warn_of_pooling(groups: Sequence[_Group], *, is_normalized: bool, is_by_env: bool) -> None:
    apart = f"compare each apart with {option('by', ['env', 'group'])}"
    if not is_by_env and len({frozenset(group.scores) for group in groups}) > 1:
        remedy = f"Pass {option('env')}, or {apart}"
        warn(f"the groups did not all run the same environments, so their IQMs differ in meaning. {remedy}.")
    elif not is_normalized and any(len(group.scores) > 1 for group in groups):
        remedy = f"Put them on one scale with {option('normalize')}, or {apart}"
        warn(f"the IQM pools the raw returns of several environments. {remedy}.")
    if not any(group.can_vary for group in groups):
        note(
            f"an interval needs several runs in a group. Give the seeds of an experiment one {option('group')}, or "
            f"pass {option('by')}. A table does not hold its runs' groups: pass their folder, or add the column."
        )


def _name(label: Labels, keys: Sequence[str]) -> str:
    parts = [part for part, key in zip(label, keys, strict=True) if key != "env"]
    return ", ".join(map(str, parts))


def _baseline_for(label: Labels, everyone: Sequence[Labels], keys: list[str], baseline: object) -> Labels | None:
    """The label of the group that this one is measured against, if there is one."""
    if keys == ["env"]:
        return None
    if baseline is not None:
        wanted = ", ".join(map(str, baseline)) if isinstance(baseline, tuple | list) else str(baseline)
        names = [_name(other, keys) for other in everyone]
        if wanted not in names:
            raise TrajframeError(f"no group is called {wanted!r}. There are: {'; '.join(dict.fromkeys(names))}.")
        everyone = [other for other, name in zip(everyone, names, strict=True) if name == wanted]
    if "env" in keys:
        everyone = [other for other in everyone if other[keys.index("env")] == label[keys.index("env")]]
    return next(iter(everyone), None)


def _iqm(scores: Floats) -> Floats:
    cut = scores.shape[-1] // 4
    return np.asarray(np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1))


def _interval(replicates: Floats, tail: float) -> Interval:
    low, high = np.quantile(replicates, [tail, 1 - tail])
    return float(low), float(high)


def _summary(group: _Group, tail: float) -> tuple[float | None, ...]:
    scores = np.concatenate(list(group.scores.values()))
    replicates = np.concatenate([group.scores[env][draws] for env, draws in group.draws.items()], axis=1)
    interval = _interval(_iqm(replicates), tail) if group.can_vary else (None, None)
    return len(scores), len(group.scores), float(scores.mean()), float(_iqm(scores)), *interval


def _improvement(group: _Group, rival: _Group, tail: float) -> tuple[float | None, ...]:
    """P(a run of `group` beats a run of `rival`), ties counting half, averaged over the environments that both ran."""
    estimates, replicates = [], []
    for env in [env for env in group.scores if env in rival.scores]:
        wins = (np.sign(group.scores[env][:, None] - rival.scores[env]) + 1) / 2
        estimates.append(wins.mean())
        replicates.append(((_shares(group.draws[env]) @ wins) * _shares(rival.draws[env])).sum(1))
    if not estimates:
        return None, None, None
    interval = _interval(np.mean(replicates, 0), tail) if group.can_vary and rival.can_vary else (None, None)
    return float(np.mean(estimates)), *interval


def _shares(draws: Integers) -> Floats:
    """For each replicate, the share of its draws that fell on each run."""
    counts = np.zeros(draws.shape)
    np.add.at(counts, (np.arange(len(draws))[:, None], draws), 1)
    return counts / int(draws.shape[1])
