"""How a run's returns moved over its clock, and which runs belong together."""

from collections.abc import Sequence

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.formats.sources import Run
from trajframe.store.metrics_log import read_metrics
from trajframe.table.episodes import episodes

PROGRESS_SCHEMA = pl.Schema({"global_step": pl.Int64(), "episodes": pl.Int64(), "mean_return": pl.Float64()})
_INFO_LABELS = ("run", "env", "seed", "group", "algo", "gamma", "lam")


def logged(run: Run, schema: pl.Schema) -> pl.DataFrame:
    """These columns of a run's training metrics, null where it did not log them. Other runs have no rows."""
    rows = read_metrics(run.stored.folder) if run.stored else []
    return pl.DataFrame(
        pl.Series(name, [row.get(name) for row in rows], kind, strict=False) for name, kind in schema.items()
    )


def logged_progress(run: Run) -> pl.DataFrame:
    """A row for each training iteration in which episodes ended."""
    return logged(run, PROGRESS_SCHEMA).filter(pl.col("episodes") > 0).drop_nulls().sort("global_step")


def stored_progress(run: Run) -> pl.DataFrame:
    """A row for each complete episode, with the steps that the run had taken when it ended.

    Without `global_step`, episodes are taken to have run one after another, in the order of their numbers.
    """
    table = episodes(run.steps).select("episode", "length", "episode_return", "complete", "global_step").collect()
    if table["global_step"].has_nulls():
        table = table.sort("episode").with_columns(global_step=pl.col("length").cast(pl.Int64).cum_sum() - 1)
    return (
        table.filter("complete")
        .sort("global_step", maintain_order=True)
        .select(pl.col("global_step") + 1, episodes=1, mean_return="episode_return")
        .drop_nulls()
        .cast(PROGRESS_SCHEMA)
    )


def label_keys(by: str | Sequence[str]) -> list[str]:
    return [by] if isinstance(by, str) else list(dict.fromkeys(by))


def labels(runs: Sequence[Run], key: str) -> list[object]:
    """Each run's `key`: a column of `tj.runs`, a tag or a setting. A run with no group is a group of its own."""
    found = [_labels_of(run) for run in runs]
    if not any(key in known for known in found):
        choices = ", ".join(dict.fromkeys(name for known in found for name in known))
        raise TrajframeError(f"no run has a column, tag or setting called {key!r} to group by. There are: {choices}.")
    values = [known.get(key) for known in found]
    return [value if isinstance(value, str | int | float | None) else str(value) for value in values]


def _labels_of(run: Run) -> dict[str, object]:
    own = {name: getattr(run.info, name) for name in _INFO_LABELS}
    known = own | run.info.settings | run.info.tags | {name: x for name, x in own.items() if x is not None}
    return known | {"group": run.info.run if known["group"] is None else known["group"]}
