"""The episodes table: a row for each episode."""

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.table.boundaries import Frame, is_broken, require_table, with_keys
from trajframe.table.flags import ends_episode


def episodes(steps: Frame, **aggregations: pl.Expr) -> Frame:
    """A row for each episode, sorted by run and episode. Lazy in, lazy out; the order of the steps does not matter.

    The columns are `run`, `episode`, `length`, `episode_return`, `ending` (terminated, truncated or unfinished),
    `complete`, `iteration` and `global_step` (both of the last row) and `first_iteration`; what the table cannot tell
    is null. An episode is complete if the table holds each step once, from 0 to its only `done` row: filter on that
    before averaging returns. Each of `aggregations` adds or replaces a column, and sees its episode's rows in step
    order.

    >>> steps = pl.DataFrame({"reward": [1.0, 2.0, 5.0], "done": [False, True, False]})
    >>> tj.episodes(steps).select("length", "episode_return", "complete").rows()
    [(2, 3.0, True), (1, 5.0, False)]
    """
    require_table(steps, "episodes")
    for name, aggregation in aggregations.items():
        if name in ("run", "episode") or not isinstance(aggregation, pl.Expr):
            raise TrajframeError(f'{name}= must be an aggregation under a name of its own, as in top=pl.max("reward").')
    rows = with_keys(steps.lazy())
    own = _columns(rows.collect_schema())
    if aggregations:
        # polars drops this sort, and streams, if no aggregation depends on the order.
        rows = rows.sort("step")
    table = rows.group_by("run", "episode").agg(**(own | aggregations)).sort("run", "episode")
    return table if isinstance(steps, pl.LazyFrame) else table.collect()


def _columns(schema: pl.Schema) -> dict[str, pl.Expr]:
    def column(name: str, dtype: type[pl.DataType]) -> pl.Expr:
        return pl.col(name).cast(dtype) if name in schema else pl.lit(None, dtype)

    step, reward, iteration = pl.col("step"), column("reward", pl.Float64), column("iteration", pl.Int32)
    terminated, done = pl.col("terminated").any(), ends_episode(schema).any()
    ending = pl.when(terminated).then(pl.lit("terminated")).when(done).then(pl.lit("truncated"))
    return {
        "length": pl.len().cast(pl.Int64),
        # A sum skips nulls, which would pass off part of a return as the whole.
        "episode_return": pl.when(reward.null_count() == 0).then(reward.sum()),
        "ending": ending.otherwise(pl.lit("unfinished")),
        "complete": done & (step.min() == 0) & ~is_broken(),
        # Both clocks only rise along an episode.
        "iteration": iteration.max(),
        "global_step": column("global_step", pl.Int64).max(),
        "first_iteration": iteration.min(),
    }
