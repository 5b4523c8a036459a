"""A table of runs: how much each holds, how its episodes ended and what they earned."""

import polars as pl

from trajframe.analysis.inputs import StepsOrSource, Table, opened, reading, runs_of
from trajframe.analysis.statistics import iqm
from trajframe.formats.names import ColumnNames
from trajframe.store.parts import Names
from trajframe.table.episodes import episodes

LATEST_EPISODES = 100
ENDINGS = ("terminated", "truncated", "unfinished")


def describe(
    steps: StepsOrSource,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
) -> pl.DataFrame:
    """A row for each run of a table or a source: its environment, steps, episodes, endings and returns.

    `mean_length` and the statistics of returns are of complete episodes; `incomplete` counts those left out.
    `last_100_return` is the mean of the 100 that ended last. The keywords are those of `tj.scan`.
    """
    steps = opened(steps, columns, time_limit)
    if isinstance(steps, Table) and run is None and env is None:
        # `first` would make `episodes` sort the steps.
        envs = {"env": pl.col("env").cast(pl.String).max()} if "env" in steps.collect_schema() else {}
        table = episodes(steps.lazy(), **envs)
        name = pl.col("env").max() if envs else pl.lit(None, pl.String)
        return table.group_by("run", maintain_order=True).agg(name.alias("env"), *_statistics()).collect()
    with reading(steps):
        return pl.concat(
            episodes(found.steps)
            .select(
                pl.lit(found.info.run, pl.String).alias("run"),
                pl.lit(found.info.env, pl.String).alias("env"),
                *_statistics(),
            )
            .collect()
            for found in runs_of(steps, run=run, env=env)
        )


def _statistics() -> list[pl.Expr]:
    complete = pl.col("complete")
    earned = pl.col("episode_return").filter(complete)
    latest = earned.top_k_by([pl.col(name).filter(complete) for name in ("global_step", "episode")], LATEST_EPISODES)
    counts = {
        "steps": pl.col("length").cast(pl.Int64).sum(),
        "episodes": pl.len(),
        **{ending: (pl.col("ending") == ending).sum() for ending in ENDINGS},
        "incomplete": (~complete).sum(),
    }
    measures = {
        "mean_length": pl.col("length").filter(complete).mean(),
        "mean_return": earned.mean(),
        "std_return": earned.std(),
        "min_return": earned.nan_min(),
        "iqm_return": iqm(earned),
        "max_return": earned.nan_max(),
        "last_100_return": latest.mean(),
    }
    return [count.cast(pl.Int64).alias(name) for name, count in counts.items()] + [
        measure.alias(name) for name, measure in measures.items()
    ]
