"""Groups of runs compared as in Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice".

arXiv 2108.13264. The run is the unit for judging a learner: a run's episodes share its luck, so resampling them would
overstate certainty. Only for judging a fixed policy is the episode the unit.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from trajframe.analysis.bootstrap import Resampled, Strata, can_vary, improvement, trimmed_mean
from trajframe.analysis.inputs import MOST_STEPS, StepsOrSource, name_of_check, opened, runs_of
from trajframe.analysis.progress import Label, label_keys, labels, last_return, last_shares, progress, read_episodes
from trajframe.analysis.summary import LATEST_EPISODES
from trajframe.analysis.tables import WRITERS
from trajframe.errors import (
    TrajframeError,
    argument,
    note,
    option,
    phrase,
    require_between,
    require_whole,
    short_number,
    warn,
)
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run
from trajframe.kernels.types import Floats
from trajframe.store.files import StrPath, file_to_write, replace_file
from trajframe.store.parts import Names, located
from trajframe.store.remote import StorageOptions

Labels: TypeAlias = tuple[Label, ...]
Scales: TypeAlias = Mapping[str, tuple[float, float]] | Literal["range"] | None

_RESULTS = {
    **dict.fromkeys(("runs", "envs", "episodes"), pl.Int64()),
    **dict.fromkeys(("mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high"), pl.Float64()),
    "baseline": pl.String(),
    **dict.fromkeys(("p_improvement", "p_low", "p_high"), pl.Float64()),
}
_OF_EPISODES = ("episodes", "mean_low", "mean_high")
_MOST_RESAMPLES = 1_000_000
# A rise of this many standard errors is not luck, even in one of thousands of runs.
_SURE_RISE = 5


def compare(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    unit: Literal["run", "episode"] = "run",
    at_step: int | None = None,
    last: int = 100,
    baseline: object = None,
    normalize: Scales = None,
    run: Names = None,
    env: Names = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    out: StrPath | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """A row for each group of runs: the mean and IQM of its scores, and the probability of beating a `baseline`.

    Intervals are bootstrap percentiles, with the scores resampled within each environment.

    source: a table, or folders and files.
    by: columns of `tj.runs`, tags, settings or a table's own columns. With "env", each environment is compared apart.
    unit: "run" scores each run by the mean return of its last episodes. "episode" takes those episodes themselves as
        the scores, which suits fixed policies, and adds the columns `episodes`, `mean_low` and `mean_high`.
    at_step, last: a run's `last` episodes that were complete by `at_step` count; by default, by its end. All count if
        one policy made them side by side, as in `tj.collect`, where those that end last are the long ones.
    baseline: the group to beat. By default it is the first.
    normalize: for each environment, the returns that score 0 and 1; or "range" for its worst and best score.
    confidence, resamples, seed: of the bootstrap.
    out: a .csv, .md or .tex file to write the table to. An existing file is replaced.
    run, env, columns, time_limit, layout: as for `tj.scan`.

    >>> steps = pl.DataFrame({"run": list("aaabbb"), "reward": [1, 2, 3, 3, 4, 5], "done": True})
    >>> tj.compare(steps, unit="episode").select("group", "episodes", "mean", "mean_low", "mean_high").rows()
    [('a', 3, 2.0, 1.0, 3.0), ('b', 3, 4.0, 3.0, 5.0)]
    """
    source, out = located(source, storage_options), located(out, storage_options)
    if unit not in ("run", "episode"):
        raise TrajframeError(f"{argument('unit')} is 'run' or 'episode', not {unit!r}.")
    results = {name: kind for name, kind in _RESULTS.items() if unit == "episode" or name not in _OF_EPISODES}
    keys, last = label_keys(by), require_whole("last", last, most=MOST_STEPS)
    if taken := [key for key in keys if key in results]:
        raise TrajframeError(f"cannot group by {taken[0]!r}, which names a column of the result. Rename the key.")
    resamples = require_whole("resamples", resamples, most=_MOST_RESAMPLES)
    at_step = None if at_step is None else require_whole("at_step", at_step, most=MOST_STEPS)
    tail = (1 - require_between("confidence", confidence, 0, 1)) / 2
    generator = np.random.default_rng(require_whole("seed", seed, least=0))
    path = None if out is None else file_to_write(out, "a table", WRITERS)

    chosen = runs_of(opened(source, columns, time_limit, layout), run=run, env=env)
    runs, scores = _scored(chosen, at_step, last, by_episode=unit == "episode")
    envs = [found.info.env for found in runs]
    members = pl.DataFrame([pl.Series(key, labels(runs, key), strict=False) for key in keys])
    gathered = _groups(members, envs, _normalized(scores, envs, normalize))
    groups = {
        label: {name: Resampled.of(np.concatenate(each), resamples, generator) for name, each in by_env.items()}
        for label, by_env in gathered.items()
    }
    _warn_of_pooling(list(groups.values()), is_normalized=normalize is not None, is_by_env="env" in keys)
    if unit == "run" and not any(map(can_vary, groups.values())):
        note(
            f"an interval needs several runs in a group. For fixed policies, pass {option('unit', 'episode')}. "
            f"Otherwise give the seeds of an experiment one group, or pass {option('by')}."
            + phrase(python=" A table does not hold its runs' groups: pass their folder, or add the column.", shell="")
        )

    rows = []
    for (label, group), rival in zip(groups.items(), _baselines(list(groups), keys, baseline), strict=True):
        counts = sum(map(len, gathered[label].values())), len(group), sum(len(each.scores) for each in group.values())
        chance = (None,) * 3 if rival is None or rival == label else improvement(group, groups[rival], tail)
        centers = *trimmed_mean(group, 0, tail), *trimmed_mean(group, 0.25, tail)
        row = dict(zip(_RESULTS, (*counts, *centers, rival and _name(rival, keys), *chance), strict=True))
        rows.append((*label, *(row[name] for name in results)))
    table = pl.DataFrame(rows, {**members.schema, **results}, orient="row")
    if path is not None:
        replace_file(path, WRITERS[path.suffix.lower()](table).encode(errors="replace"))
    return table


def _scored(runs: Sequence[Run], at_step: int | None, last: int, *, by_episode: bool) -> tuple[list[Run], list[Floats]]:
    """The runs that have scores, and those scores: one, or one for each episode."""
    kept, scores, unscored, short, learning, trimmed = [], [], [], [], [], []
    read_episodes(runs)
    for run in runs:
        episodes = progress(run, stored_only=by_episode)
        so_far = episodes if at_step is None else episodes.filter(pl.col("clock") <= at_step)
        if not so_far.height:
            unscored.append(run)
            continue
        kept.append(run)
        returns = so_far["episode_return"].to_numpy()
        shares, score = (column.to_numpy() for column in so_far.select(share=last_shares(last), mean=last_return(last)))
        scores.append(returns[shares > 0] if by_episode else score[:1])
        if not math.isfinite(score[0]):
            raise TrajframeError(f"the returns of {run.info.run} are not finite. {name_of_check()} finds the place.")
        if by_episode and last == LATEST_EPISODES and not shares.all():
            trimmed.append(run)
        # The last episode seldom ends on the run's last step.
        if at_step is not None and (episodes["ended"] < 0.9 * at_step).all():
            short.append(run)
        if not so_far["is_sample"][0] and (end := _end_of_learning(returns, returns[shares > 0])) is not None:
            learning.append((run, score[0], end))
    when = "" if at_step is None else f" by step {at_step:,}"
    if not kept:
        raise TrajframeError(f"no run has a complete episode with a return{when}, so there is nothing to compare.")
    if unscored:
        warn(f"left out {_listed(unscored)}, which completed no episode{when}.")
    if short:
        warn(f"{_listed(short)} stopped before step {at_step:,}, so the score there is the last one reached.")
    if trimmed:
        note(f"only the last {last} episodes of {_listed(trimmed)} count. For more, pass a larger {argument('last')}.")
    if learning:
        example, mean, end = max(learning, key=lambda each: abs(each[2] - each[1]))
        warn(
            f"{option('last', last)} spans most of the learning of {_listed([each[0] for each in learning])}: "
            f"{example.info.run} scores {short_number(mean)} but ends near {short_number(end)}. "
            f"To compare where the runs ended, pass a smaller {argument('last')}."
        )
    return kept, scores


def _end_of_learning(returns: Floats, counted: Floats) -> float | None:
    """The last few returns' mean, if over half of the run's whole change came during the episodes that are counted."""
    if (third := len(counted) // 3) < 3:
        return None
    opening, closing, start = counted[:third], counted[-third:], returns[: max(len(returns) // 10, 3)].mean()
    # Neighbours' differences measure the noise without the trend.
    noise = math.sqrt(np.square(np.diff(counted)).mean() / third)
    rise = abs(closing.mean() - opening.mean())
    if rise > _SURE_RISE * noise and rise > abs(closing.mean() - start) / 2:
        return float(counted[-max(len(counted) // 20, 3) :].mean())
    return None


def _listed(runs: Sequence[Run]) -> str:
    return ", ".join(str(run.info.run) for run in runs[:3]) + (f" and {len(runs) - 3} more" if len(runs) > 3 else "")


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
    members: pl.DataFrame, envs: Sequence[str | None], scores: list[Floats]
) -> dict[Labels, dict[str | None, list[Floats]]]:
    """Each run's scores, by label and then by environment, both in order."""
    found: dict[Labels, dict[str | None, list[Floats]]] = {
        label: {} for label in members.sort(pl.all(), nulls_last=True).iter_rows()
    }
    for label, env, own in zip(members.iter_rows(), envs, scores, strict=True):
        found[label].setdefault(env, []).append(own)
    return {label: {env: by_env[env] for env in sorted(by_env, key=str)} for label, by_env in found.items()}


def _warn_of_pooling(groups: Sequence[Strata], *, is_normalized: bool, is_by_env: bool) -> None:
    apart = "compare each apart with " + phrase(python="by=['env', 'group']", shell="--by env --by group")
    if not is_by_env and len({frozenset(group) for group in groups}) > 1:
        remedy = f"Pass {option('env')}, or {apart}"
        warn(f"the groups did not all run the same environments, so their IQMs differ in meaning. {remedy}.")
    elif not is_normalized and any(len(group) > 1 for group in groups):
        remedy = f"Put them on one scale with {option('normalize')}, or {apart}"
        warn(f"the IQM pools the raw returns of several environments. {remedy}.")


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
