"""A table of runs: how much each holds, how its episodes ended and what they earned."""

import numpy as np
import polars as pl

from trajframe.analysis.inputs import StepsOrSource, opened, runs_of
from trajframe.analysis.progress import episodes_of, last_return, read_episodes, timed_episodes
from trajframe.analysis.statistics import iqm
from trajframe.errors import counted, phrase, warn
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run
from trajframe.store.parts import Names, located
from trajframe.store.remote import StorageOptions
from trajframe.table.boundaries import Table, episode_name, is_broken

LATEST_EPISODES = 100
ENDINGS = ("terminated", "truncated", "unfinished")


def describe(
    steps: StepsOrSource,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """A row for each run of a table or a source: its environment, steps, episodes, endings and returns.

    `mean_length` and the statistics of returns are of complete episodes; `incomplete` counts those left out.
    `last_100_return` is the mean of the 100 that ended last, or of all in a `collect` run, whose last are its longest.
    Episodes with a hole, a repeated step or a step after their end get a warning. The keywords are those of `tj.scan`.

    >>> steps = pl.DataFrame({"reward": [1, 1, 5, 2], "done": [False, True, True, False]})
    >>> tj.describe(steps).select("steps", "episodes", "incomplete", "mean_return").row(0)
    (4, 3, 1, 3.5)
    """
    steps = located(steps, storage_options)
    steps = opened(steps, columns, time_limit, layout)
    if isinstance(steps, Table) and run is None and env is None:
        summary = _of_table(steps.lazy())
    else:
        summary = _of_runs(runs_of(steps, run=run, env=env))
    if len(broken := summary.filter(pl.col("broken") > 0)):
        warn(
            f"left out of the returns: {counted(int(broken['broken'].sum()), 'episode')} with a hole, a repeated step, "
            f"a null key or a step after done, such as {episode_name(*broken.select('run', 'example').row(0))}. "
            f"See {phrase(python='tj.check', shell='trajframe check')}."
        )
    return summary.drop("broken", "example")


def _of_table(steps: pl.LazyFrame) -> pl.DataFrame:
    # `first` would make `episodes` sort the steps.
    env = pl.col("env").cast(pl.String).max() if "env" in steps.collect_schema() else pl.lit(None, pl.String)
    table = timed_episodes(steps, env=env, is_broken=is_broken())
    return table.group_by("run", maintain_order=True).agg(pl.max("env"), *_statistics()).collect()


def _of_runs(runs: list[Run]) -> pl.DataFrame:
    names = pl.DataFrame(
        [(run.info.run, run.info.env) for run in runs], dict.fromkeys(("run", "env"), pl.String), orient="row"
    )
    read_episodes(runs)
    tables = [episodes_of(run) for run in runs]
    place = pl.Series("place", np.repeat(np.arange(len(runs), dtype=np.uint32), list(map(len, tables))))
    found = pl.concat(tables, how="vertical_relaxed").with_columns(place).group_by("place").agg(_statistics())
    table = names.with_row_index("place").join(found, on="place", how="left", maintain_order="left").drop("place")
    return table.with_columns(pl.col(pl.Int64).fill_null(0))


def _statistics() -> list[pl.Expr]:
    complete = pl.col("complete")
    earned = pl.col("episode_return").filter(complete)
    counts = {
        "steps": pl.col("length").cast(pl.Int64).sum(),
        "episodes": pl.len(),
        **{ending: (pl.col("ending") == ending).sum() for ending in ENDINGS},
        "incomplete": (~complete).sum(),
        "broken": pl.sum("is_broken"),
    }
    measures = {
        "mean_length": pl.col("length").filter(complete).mean(),
        "mean_return": earned.mean(),
        "std_return": earned.std(),
        "min_return": earned.nan_min(),
        "iqm_return": iqm(earned),
        "max_return": earned.nan_max(),
        "last_100_return": last_return(LATEST_EPISODES),
        "example": pl.col("episode").cast(pl.String).filter("is_broken").first(),
    }
    return [count.cast(pl.Int64).alias(name) for name, count in counts.items()] + [
        measure.alias(name) for name, measure in measures.items()
    ]
