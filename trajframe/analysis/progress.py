"""How a run's returns moved over its clock, which of its episodes are the last, and which runs belong together.

Episodes are placed by the steps alone, so that a folder and the table read from it agree.
"""

from collections.abc import Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError, note, warn
from trajframe.formats.sources import Run
from trajframe.store.metrics_log import read_metrics
from trajframe.store.parts import Part
from trajframe.store.reading import scan_parts
from trajframe.table.boundaries import is_broken
from trajframe.table.episodes import episodes
from trajframe.table.flags import FLAGS

Label: TypeAlias = str | int | float | None

_LOGGED = pl.Schema({"global_step": pl.Int64(), "episodes": pl.Int64(), "mean_return": pl.Float64()})
_INFO_LABELS = ("run", "env", "seed", "group", "algo", "gamma", "lam")
# A table that holds less of its clock than this lacks more than a few unfinished episodes.
_LEAST_SHARE_STORED = 0.6
_SMALL_RUN, _RUNS_AT_ONCE = 20_000, 100
_OF_EPISODES = ("episode", "step", "reward", *FLAGS, "iteration", "global_step")
_episodes: WeakKeyDictionary[Run, pl.DataFrame] = WeakKeyDictionary()


def timed_episodes(steps: pl.LazyFrame, **aggregations: pl.Expr) -> pl.LazyFrame:
    """`episodes`, sorted by run and `clock`, with the columns that `last_return` needs.

    `clock` is the number of steps that the run had taken when the episode ended. Without `global_step`, episodes are
    taken to have run one after another, in the order of their numbers. `weight` is 1 for a complete episode with a
    return, and else 0. `is_sample` marks the runs that `_is_sample` describes. Their `clock` is that of the episode's
    first step, which unlike its last does not depend on its length.
    """
    global_step = pl.col("global_step") if "global_step" in steps.collect_schema() else pl.lit(None)
    table = episodes(steps, began=global_step.cast(pl.Int64).min(), **aggregations)
    has_clock = pl.col("global_step").is_not_null().all().over("run")
    ended = pl.when(has_clock).then(pl.col("global_step") + 1).otherwise(pl.col("length").cum_sum().over("run"))
    return (
        table.with_columns(ended=ended, is_sample=has_clock & _is_sample().over("run"))
        .with_columns(
            clock=pl.when("is_sample").then(pl.col("began") + 1).otherwise("ended"),
            weight=(pl.col("complete") & pl.col("episode_return").is_not_null()).cast(pl.Int64),
        )
        .sort("run", "clock", "episode")
    )


def episodes_of(run: Run) -> pl.DataFrame:
    """A run's `timed_episodes`, with `is_broken` and without `run`. They are read once, however often asked for."""
    if run not in _episodes:
        _episodes[run] = timed_episodes(run.steps, is_broken=is_broken()).collect().drop("run")
    return _episodes[run]


def read_episodes(runs: Sequence[Run]) -> None:
    """Have `episodes_of` ready for many small runs. One query for them all costs far less than one for each."""
    alike: dict[object, list[Run]] = {}
    for run in runs:
        if run not in _episodes and run.stored and 0 < sum(part.rows for part in run.stored.parts) <= _SMALL_RUN:
            alike.setdefault(_schema_key(run), []).append(run)
    for members in alike.values():
        for start in range(0, len(members), _RUNS_AT_ONCE):
            batch = members[start : start + _RUNS_AT_ONCE]
            table = timed_episodes(_numbered_steps(batch).lazy(), is_broken=is_broken()).collect()
            for (place,), own in table.partition_by("run", as_dict=True, include_key=False).items():
                _episodes[batch[place]] = own


def _uniform_parts(run: Run) -> Sequence[Part]:
    """The run's files if they hold it alone and have one schema, and else none."""
    parts = run.stored.parts if run.stored and run.stored.is_own else ()
    return parts if len({part.schema_key for part in parts}) == 1 else ()


def _schema_key(run: Run) -> object:
    if parts := _uniform_parts(run):
        return parts[0].schema_key
    return tuple((name, kind) for name, kind in run.steps.collect_schema().items() if name in _OF_EPISODES)


def _numbered_steps(runs: Sequence[Run]) -> pl.DataFrame:
    """What `timed_episodes` reads of runs with one `_schema_key`. `run` is the place of each row's run."""
    needed, files = pl.selectors.by_name(_OF_EPISODES, require_all=False), [_uniform_parts(run) for run in runs]
    if not all(files):
        return pl.concat(run.steps.select(needed).collect().with_columns(run=place) for place, run in enumerate(runs))
    (steps,) = scan_parts([part for parts in files for part in parts])
    places = np.repeat(np.arange(len(runs)), [sum(part.rows for part in parts) for parts in files])
    return steps.select(needed).collect().with_columns(run=places)


def count_lanes() -> pl.Expr:
    """The most episodes that were under way at once, among one run's `timed_episodes`."""
    return (pl.int_range(1, pl.len() + 1) - pl.col("global_step").sort().search_sorted(pl.col("began").sort())).max()


def _is_sample() -> pl.Expr:
    """Whether a run's episodes sample one policy, in lanes that each stopped when its own last episode ended.

    That is how `collect` ends, and the episodes that end last are then the long ones. A loop that learns stops its
    lanes together: it leaves unfinished episodes, or else each lane ends one within the last two steps of the lanes.
    """
    began, ended = pl.col("began").sort(), pl.col("global_step").sort()
    lanes = count_lanes()
    stopped_apart = (ended > ended.max() - 2 * lanes).sum() < lanes
    is_whole = pl.col("complete").all() & (pl.col("length").sum() == ended.max() - began.min() + 1)
    return ((pl.col("first_iteration").min() == pl.col("iteration").max()) & is_whole & stopped_apart).fill_null(False)


def last_shares(last: int) -> pl.Expr:
    """How many of each row's episodes are among those that `last_return` averages."""
    weight = pl.col("weight")
    later = weight.cum_sum(reverse=True) - weight
    return pl.when("is_sample").then(weight).otherwise((last - later).clip(0, weight))


def last_return(last: int) -> pl.Expr:
    """The mean return of a run's `last` complete episodes, or of all of them if they sample one policy.

    It aggregates one run's rows of `timed_episodes` or `progress`, and is null if no episode counts.
    """
    weight, share = pl.col("weight"), last_shares(last)
    return pl.when(weight.sum() > 0).then((pl.col("episode_return") * share).filter(share > 0).sum() / share.sum())


def progress(run: Run) -> pl.DataFrame:
    """A run's complete episodes in order: `clock`, `ended`, `episode_return`, `weight` and `is_sample`.

    Where the training metrics know of episodes that were not stored, a row stands for an iteration's `weight` of them.
    """
    table = episodes_of(run)
    stored = table["clock", "ended", "episode_return", "weight", "is_sample"].filter(table["weight"] > 0)
    if len(metrics := logged(run, _LOGGED)):
        metrics = metrics.filter(pl.col("episodes") > 0).drop_nulls().sort("global_step")
    if metrics["episodes"].sum() > stored.height:
        clocks = {"clock": "global_step", "ended": "global_step"}
        return metrics.select(**clocks, episode_return="mean_return", weight="episodes", is_sample=False)
    if metrics.is_empty() and _lacks_episodes(table):
        note(
            "only some of a training run's episodes are here, and the result is of those. "
            "Pass the run's own folder, whose metrics cover them all."
        )
    return stored


def _lacks_episodes(table: pl.DataFrame) -> bool:
    if table["iteration"].n_unique() == table["first_iteration"].n_unique() == 1:
        return False
    span = pl.col("ended").max() - pl.col("began").min()
    is_trained = pl.col("first_iteration").min() < pl.col("iteration").max()
    return bool(table.select(is_trained & (pl.col("length").sum() < _LEAST_SHARE_STORED * span)).item())


def logged(run: Run, schema: pl.Schema) -> pl.DataFrame:
    """These columns of a run's training metrics, null where it did not log them. Other runs have no rows."""
    rows = read_metrics(run.stored.folder) if run.stored else []
    return pl.DataFrame(
        pl.Series(name, [row.get(name) for row in rows], kind, strict=False) for name, kind in schema.items()
    )


def label_keys(by: str | Sequence[str]) -> list[str]:
    keys = list(dict.fromkeys(by)) if isinstance(by, Sequence) and not isinstance(by, str) else [by]
    if not keys or not all(isinstance(key, str) for key in keys):
        raise TrajframeError(f'runs are grouped by a name or a list of names, such as "group", not by {by!r}.')
    return keys


def labels(runs: Sequence[Run], key: str, purpose: str = "group") -> list[Label]:
    """Each run's `key`: a column of `tj.runs`, a tag, a setting, or else a column that has one value in each run.

    A run with no group is a group of its own.
    """
    values = [_label(run, key) for run in runs]
    if key == "group":
        return [run.info.run if value is None else value for run, value in zip(runs, values, strict=True)]
    if all(value is None for value in values):
        if not any(key in _declared(run) or key in run.steps.collect_schema() for run in runs):
            raise _unknown_key(runs, key, purpose)
        warn(f"no run has a value for {key!r}, so it does not tell them apart.")
    return values


def _declared(run: Run) -> dict[str, object]:
    """What a run says of itself. Only a footer can say that a run has no seed, algorithm or λ."""
    own = {name: getattr(run.info, name) for name in _INFO_LABELS}
    known = {name: value for name, value in own.items() if value is not None}
    return (own if _has_footer(run) else {}) | run.info.settings | run.info.tags | known


def _has_footer(run: Run) -> bool:
    return run.stored is not None and any(part.footer for part in run.stored.parts)


def _label(run: Run, key: str) -> Label:
    value = _declared(run).get(key)
    if value is None and key in run.steps.collect_schema():
        values = run.steps.select(pl.col(key).drop_nulls().unique().head(2)).collect().to_series().to_list()
        if len(values) > 1:
            raise TrajframeError(f"{key!r} changes within {run.info.run}. Group by what has one value in each run.")
        value = values[0] if values else None
    return value if isinstance(value, Label) else str(value)


def _unknown_key(runs: Sequence[Run], key: str, purpose: str) -> TrajframeError:
    if any(map(_has_footer, runs)):
        choices = ", ".join(dict.fromkeys(name for run in runs for name in _declared(run)))
        return TrajframeError(
            f"no run has a column, tag or setting called {key!r} to {purpose} by. There are: {choices}."
        )
    return TrajframeError(
        f"the steps have no column {key!r} to {purpose} by, and only a stored run's files hold its settings and tags. "
        "Pass the runs' folder, or add the column."
    )
