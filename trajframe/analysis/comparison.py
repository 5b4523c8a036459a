"""Groups of runs compared as in Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice".

arXiv 2108.13264. The run is the unit for judging a learner: a run's episodes share its luck, so resampling them would
overstate certainty. Only for judging a fixed policy is the episode the unit.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from trajframe.analysis.bootstrap import Resampled, improvement_percentiles, trimmed_mean_percentiles
from trajframe.analysis.continuations import joined
from trajframe.analysis.inputs import MOST_STEPS, StepsOrSource, opened, runs_of
from trajframe.analysis.progress import Label, label_keys, labels
from trajframe.analysis.scores import Scores, score_runs
from trajframe.analysis.summary import LATEST_EPISODES
from trajframe.analysis.tables import INTERVALS, WRITERS
from trajframe.errors import (
    TrajframeError,
    argument,
    counted,
    note,
    option,
    phrase,
    require_between,
    require_whole,
    warn,
)
from trajframe.formats.errors import listed
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run
from trajframe.intervals import (
    Interval,
    difference_interval,
    improvement,
    improvement_interval,
    iqm_interval,
    mean_interval,
)
from trajframe.kernels.types import Floats
from trajframe.store.files import StrPath, file_to_write, replace_file
from trajframe.store.parts import Names, located
from trajframe.store.remote import StorageOptions

Labels: TypeAlias = tuple[Label, ...]
# A group's scores by environment.
Group: TypeAlias = Mapping[str | None, Floats]
Scales: TypeAlias = Mapping[str, tuple[float, float]] | Literal["range"] | None

_RESULTS = {
    **dict.fromkeys(("runs", "envs", "episodes"), pl.Int64()),
    **dict.fromkeys(("mean", "mean_low", "mean_high", "std", "iqm", "iqm_low", "iqm_high"), pl.Float64()),
    "baseline": pl.String(),
    **dict.fromkeys(("p_improvement", "p_low", "p_high"), pl.Float64()),
    "pairs": pl.Int64(),
    **dict.fromkeys(("difference", "difference_low", "difference_high"), pl.Float64()),
}
_OF_PAIRS = ("pairs", "difference", "difference_low", "difference_high")
_MOST_RESAMPLES = 1_000_000


def compare(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    unit: Literal["run", "episode"] = "run",
    score: str | pl.Expr = "episode_return",
    pair_by: str | None = None,
    at_step: int | None = None,
    last: int = 100,
    baseline: object = None,
    normalize: Scales = None,
    run: Names = None,
    env: Names = None,
    confidence: float = 0.95,
    interval: Literal["auto", "percentile"] = "auto",
    resamples: int = 10_000,
    seed: int = 0,
    std: bool = False,
    out: StrPath | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """A row for each group of runs: the mean and IQM of its scores, and the probability of beating a `baseline`.

    Each comes with an interval, `_low` to `_high`. Where none can be given it is null, and a note says why.

    source: a table, or folders and files.
    by: columns of `tj.runs`, tags, settings or a table's own columns. With "env", each environment is compared apart.
    unit: "run" scores each run by the mean of its last episodes' scores. "episode" takes those episodes themselves,
        which suits fixed policies, and adds the column `episodes`.
    score: an episode's score. It is a column of `tj.episodes`, such as "length"; a column of the steps, read at its
        last value; or an aggregation over the episode's rows, such as `pl.max("success")` or "sum(cost)".
    pair_by: adds `pairs` and their mean `difference` from the baseline. A key of runs, such as "seed", pairs runs. A
        column that differs within a run, such as "reset_seed", pairs episodes: they are then the unit, and all count.
    at_step, last: a run's `last` episodes that were complete by `at_step` count; by default, by its end. All count if
        one policy made them side by side, as in `tj.collect`, where those that end last are the long ones.
    baseline: the group to beat. By default it is the first.
    normalize: for each environment, the returns that score 0 and 1; or "range" for its worst and best score.
    confidence: the intervals' level.
    interval: "auto" suits each interval to its scores, so that it holds for few runs, skewed scores and rates.
        "percentile" is the stratified bootstrap of Agarwal et al., which is too narrow for those.
    resamples, seed: of that bootstrap.
    std: adds `std`, the scores' sample standard deviation. Written tables then show mean ± std.
    out: a .csv, .md or .tex file to write the table to. An existing file is replaced.
    run, env, columns, time_limit, layout: as for `tj.scan`.

    >>> steps = pl.DataFrame({"run": list("aaabbb"), "reward": [1, 2, 3, 3, 4, 5], "done": True})
    >>> tj.compare(steps, unit="episode").select("group", "mean", pl.col("mean_low", "mean_high").round(1)).rows()
    [('a', 2.0, -0.7, 4.7), ('b', 4.0, 1.3, 6.7)]
    """
    source, out = located(source, storage_options), located(out, storage_options)
    if unit not in ("run", "episode"):
        raise TrajframeError(f"{argument('unit')} is 'run' or 'episode', not {unit!r}.")
    if interval not in ("auto", "percentile"):
        raise TrajframeError(f"{argument('interval')} is 'auto' or 'percentile', not {interval!r}.")
    if not isinstance(pair_by, str | None):
        raise TrajframeError(f'{argument("pair_by")} is one name, such as "reset_seed" or "seed", not {pair_by!r}.')
    keys, last, measure = label_keys(by), require_whole("last", last, most=MOST_STEPS), _measure(score)
    resamples = require_whole("resamples", resamples, most=_MOST_RESAMPLES)
    at_step = None if at_step is None else require_whole("at_step", at_step, most=MOST_STEPS)
    confidence = require_between("confidence", confidence, 0, 1)
    generator = np.random.default_rng(require_whole("seed", seed, least=0))
    path = None if out is None else file_to_write(out, "a table", WRITERS)

    runs = runs_of(opened(source, columns, time_limit, layout), run=run, env=env)
    pair_column = pair_by if pair_by is not None and _pairs_episodes(runs, pair_by) else None
    by_episode = unit == "episode" or pair_column is not None
    is_shown = {"episodes": by_episode, "std": std, **dict.fromkeys(_OF_PAIRS, pair_by is not None)}
    results = {name: kind for name, kind in _RESULTS.items() if is_shown.get(name, True)}
    if taken := [key for key in keys if key in results]:
        raise TrajframeError(f"cannot group by {taken[0]!r}, which names a column of the result. Rename the key.")
    members = pl.DataFrame([pl.Series(key, labels(runs, key), strict=False) for key in keys])
    partners = labels(runs, pair_by, "pair") if pair_by is not None and pair_column is None else None
    models = joined(runs, members.rows())
    last = MOST_STEPS if pair_column and last == LATEST_EPISODES else last
    scored = score_runs(list(models.values()), measure, at_step, last, by_episode=by_episode, pair_column=pair_column)
    places = [place for place, model in models.items() if model in scored]
    members, envs = members[places], [runs[place].info.env for place in places]
    scores = [scored[models[place]] for place in places]
    scores = [
        each._replace(values=values, pairs=[partners[place]] * len(values) if partners else each.pairs)
        for place, each, values in zip(
            places, scores, _normalized([each.values for each in scores], envs, normalize), strict=True
        )
    ]
    gathered = _groups(members, envs, scores)
    groups = {
        label: {name: np.concatenate([each.values for each in own]) for name, own in by_env.items()}
        for label, by_env in gathered.items()
    }
    _warn_of_pooling(list(groups.values()), is_normalized=normalize is not None, is_by_env="env" in keys)
    are_rates = normalize is None and all(each.are_rates for each in scores)
    method = (
        _Auto(groups, confidence, are_rates)
        if interval == "auto"
        else _Percentile(groups, confidence, resamples, generator)
    )

    rows, withheld = [], []
    for (label, group), rival in zip(groups.items(), _baselines(list(groups), keys, baseline), strict=True):
        row: dict[str, object] = {"runs": sum(map(len, gathered[label].values())), **_statistics(group)}
        found = method.of_group(label)
        row["baseline"] = rival and _name(rival, keys)
        if rival is not None and rival != label and (shared := [name for name in group if name in groups[rival]]):
            own, other = ([groups[each][name] for name in shared] for each in (label, rival))
            row["p_improvement"], found["p_improvement"] = improvement(own, other), method.of_improvement(label, rival)
            if pair_by is not None:
                own, other = _paired(gathered[label], gathered[rival], pair_by, f"{_title(label)} and {_title(rival)}")
                row["pairs"] = sum(map(len, own))
                if own:
                    row["difference"] = float((np.concatenate(own) - np.concatenate(other)).mean())
                    found["difference"] = method.of_difference(own, other)
        for name, (low, high, reason) in found.items():
            row |= dict(zip(INTERVALS[name], (low, high), strict=True))
            withheld += [(_title(label), reason)] if reason else []
        rows.append((*label, *(row.get(name) for name in results)))
    table = pl.DataFrame(rows, {**members.schema, **results}, orient="row")
    _note_withheld(withheld, lacks_runs=not by_episode and (table["runs"] == table["envs"]).all())
    if path is not None:
        replace_file(path, WRITERS[path.suffix.lower()](table).encode(errors="replace"))
    return table


class _Auto:
    """The intervals of `trajframe.intervals`. `are_rates` says that every episode scored 0 or 1."""

    def __init__(self, groups: Mapping[Labels, Group], confidence: float, are_rates: bool) -> None:
        self._groups, self._confidence = groups, confidence
        self._least = 0 if are_rates else -math.inf
        self._most = 1 if are_rates else math.inf

    def of_group(self, label: Labels) -> dict[str, Interval]:
        strata = list(self._groups[label].values())
        found = {"mean": mean_interval(strata, self._confidence), "iqm": iqm_interval(strata, self._confidence)}
        return {name: each.within(self._least, self._most) for name, each in found.items()}

    def of_improvement(self, label: Labels, rival: Labels) -> Interval:
        own, other = self._groups[label], self._groups[rival]
        shared = [env for env in own if env in other]
        return improvement_interval([own[env] for env in shared], [other[env] for env in shared], self._confidence)

    def of_difference(self, own: list[Floats], other: list[Floats]) -> Interval:
        span = self._most - self._least
        return difference_interval(own, other, self._confidence).within(-span, span)


class _Percentile:
    """The same intervals by the bootstrap. A group is resampled once, for all of its intervals."""

    def __init__(
        self, groups: Mapping[Labels, Group], confidence: float, resamples: int, generator: np.random.Generator
    ) -> None:
        self._confidence = confidence
        self._resample = partial(Resampled.of, resamples=resamples, generator=generator)
        self._groups = {label: {env: self._resample(own[env]) for env in own} for label, own in groups.items()}

    def of_group(self, label: Labels) -> dict[str, Interval]:
        shares = {"mean": 0, "iqm": 0.25}
        return {name: trimmed_mean_percentiles(self._groups[label], shares[name], self._confidence) for name in shares}

    def of_improvement(self, label: Labels, rival: Labels) -> Interval:
        return improvement_percentiles(self._groups[label], self._groups[rival], self._confidence)

    def of_difference(self, own: list[Floats], other: list[Floats]) -> Interval:
        differences = [self._resample(ours - theirs) for ours, theirs in zip(own, other, strict=True)]
        return trimmed_mean_percentiles({str(env): each for env, each in enumerate(differences)}, 0, self._confidence)


def _measure(score: object) -> str | pl.Expr | None:
    """`score` as `score_runs` takes it."""
    if isinstance(score, pl.Expr):
        if not score.meta.is_column():
            return score
        score = score.meta.output_name()
    if not isinstance(score, str):
        raise TrajframeError(
            f'score is the name of a column, or an aggregation such as pl.max("success"), not {score!r}.'
        )
    return None if score in ("episode_return", "reward") else score


def _pairs_episodes(runs: Sequence[Run], key: str) -> bool:
    """Whether `key` is a column with several values in some run."""
    having = (run.steps for run in runs if key in run.steps.collect_schema())
    return any(steps.select(pl.col(key).drop_nulls().n_unique()).collect().item() > 1 for steps in having)


def _statistics(group: Group) -> dict[str, object]:
    scores = np.sort(np.concatenate(list(group.values())))
    count, cut = len(scores), len(scores) // 4
    centres = {"mean": float(scores.mean()), "iqm": float(scores[cut : count - cut].mean())}
    return {"envs": len(group), "episodes": count, "std": float(scores.std(ddof=1)) if count > 1 else None, **centres}


def _paired(
    own: Mapping[str | None, list[Scores]], other: Mapping[str | None, list[Scores]], key: str, names: str
) -> tuple[list[Floats], list[Floats]]:
    """Two groups' scores for the values of `key` that both have, with an array for each environment."""
    ours, theirs = _by_pair(own), _by_pair(other)
    shared = [pair for pair in ours if pair in theirs and pair[1] is not None]
    if missing := [pair for pair in ours | theirs if pair not in ours or pair not in theirs or pair[1] is None]:
        warn(
            f"{names} share {counted(len(shared), 'pair')}. The difference leaves out {len(missing):,} whose "
            f"partner is missing: {key} {listed((value for _, value in missing), 5)}."
        )
    if repeated := [pair for pair in shared if len(ours[pair]) > 1 or len(theirs[pair]) > 1]:
        warn(
            f"{key} {listed((value for _, value in repeated), 5)} is repeated within a group, in pairing {names}. "
            "The scores of each are averaged, and count as one pair."
        )
    by_env = [[pair for pair in shared if pair[0] == env] for env in dict.fromkeys(env for env, _ in shared)]
    first, second = ([np.array([fmean(side[pair]) for pair in pairs]) for pairs in by_env] for side in (ours, theirs))
    return first, second


def _by_pair(group: Mapping[str | None, list[Scores]]) -> dict[tuple[str | None, object], list[float]]:
    found: dict[tuple[str | None, object], list[float]] = {}
    for env, runs in group.items():
        for scores in runs:
            for pair, value in zip(scores.pairs, scores.values, strict=True):
                found.setdefault((env, pair), []).append(value)
    return found


def _note_withheld(withheld: Sequence[tuple[str, str]], *, lacks_runs: bool) -> None:
    """`withheld` has the group and the reason for each interval that is not given."""
    if lacks_runs:
        note(
            f"an interval needs several runs in a group. For fixed policies, pass {option('unit', 'episode')}. "
            f"Otherwise give the seeds of an experiment one group, or pass {option('by')}."
            + phrase(python=" A table does not hold its runs' groups: pass their folder, or add the column.", shell="")
        )
    elif withheld:
        names = {reason: dict.fromkeys(name for name, own in withheld if own == reason) for _, reason in withheld}
        cases = (f"for {listed(own, 5)}, since {reason}" for reason, own in names.items())
        note(f"an interval is withheld {'; and '.join(cases)}.")


def _normalized(scores: list[Floats], envs: Sequence[str | None], normalize: Scales) -> list[Floats]:
    if normalize is None:
        return scores
    if normalize != "range" and not isinstance(normalize, Mapping):
        raise TrajframeError(f'normalize is "range" or a dict from env to (low, high), not {normalize!r}.')
    scaled = list(scores)
    for env in dict.fromkeys(envs):
        own = [place for place, name in enumerate(envs) if name == env]
        pooled = np.concatenate([scores[place] for place in own])
        low, high = (pooled.min(), pooled.max()) if isinstance(normalize, str) else _scale(normalize, env)
        for place in own:
            scaled[place] = (scores[place] - low) / (high - low) if high > low else np.full(len(scores[place]), 0.5)
    return scaled


def _scale(normalize: Mapping[str, tuple[float, float]], env: str | None) -> tuple[float, float]:
    with suppress(LookupError, TypeError, ValueError):
        low, high = map(float, normalize[str(env)])
        if -math.inf < low < high < math.inf:
            return low, high
    raise TrajframeError(f"{argument('normalize')} needs an entry {env!r}: (low, high), with low below high.")


def _groups(
    members: pl.DataFrame, envs: Sequence[str | None], scores: list[Scores]
) -> dict[Labels, dict[str | None, list[Scores]]]:
    """Each run's scores, by label and then by environment, both in order."""
    found: dict[Labels, dict[str | None, list[Scores]]] = {
        label: {} for label in members.sort(pl.all(), nulls_last=True).iter_rows()
    }
    for label, env, own in zip(members.iter_rows(), envs, scores, strict=True):
        found[label].setdefault(env, []).append(own)
    return {label: {env: by_env[env] for env in sorted(by_env, key=str)} for label, by_env in found.items()}


def _warn_of_pooling(groups: Sequence[Group], *, is_normalized: bool, is_by_env: bool) -> None:
    apart = "compare each apart with " + phrase(python="by=['env', 'group']", shell="--by env --by group")
    if not is_by_env and len({frozenset(group) for group in groups}) > 1:
        remedy = f"Pass {option('env')}, or {apart}"
        warn(f"the groups did not all run the same environments, so their IQMs differ in meaning. {remedy}.")
    elif not is_normalized and any(len(group) > 1 for group in groups):
        remedy = f"Put them on one scale with {option('normalize')}, or {apart}"
        warn(f"the IQM pools the raw returns of several environments. {remedy}.")


def _title(label: Labels) -> str:
    return ", ".join(map(str, label))


def _name(label: Labels, keys: Sequence[str]) -> str:
    parts = [part for part, key in zip(label, keys, strict=True) if key != "env"]
    return ", ".join(map(str, parts))


def _baselines(everyone: Sequence[Labels], keys: list[str], baseline: object) -> list[Labels | None]:
    """For each group, the one that it is measured against, if there is one."""
    candidates = [] if keys == ["env"] else everyone
    if candidates and baseline is not None:
        wanted = ", ".join(map(str, baseline)) if isinstance(baseline, tuple | list) else str(baseline)
        names = [_name(other, keys) for other in everyone]
        if wanted not in names:
            raise TrajframeError(f"no group is called {wanted!r}. There are: {'; '.join(dict.fromkeys(names))}.")
        candidates = [other for other, name in zip(everyone, names, strict=True) if name == wanted]

    def env_of(label: Labels) -> Label:
        return label[keys.index("env")] if "env" in keys else None

    firsts = {env_of(label): label for label in reversed(candidates)}
    return [firsts.get(env_of(label)) for label in everyone]
