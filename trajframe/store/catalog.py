"""Stored runs as polars tables: their provenance and their training metrics."""

import json
from collections.abc import Mapping, Sequence

import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, phrase
from trajframe.store.info import RunInfo
from trajframe.store.metrics_log import read_metrics
from trajframe.store.parts import Source, StoredRun, located, source_text
from trajframe.store.reading import scan_parts as scan_parts
from trajframe.store.reading import scan_runs as scan_runs
from trajframe.store.reading import union as union
from trajframe.store.remote import StorageOptions
from trajframe.store.runs import run_folders

RUNS_SCHEMA = pl.Schema(
    {
        "run": pl.String(),
        "env": pl.String(),
        "seed": pl.Int64(),
        "group": pl.String(),
        "algo": pl.String(),
        "gamma": pl.Float64(),
        "lam": pl.Float64(),
        "steps": pl.Int64(),
        "status": pl.String(),
    }
)


def count_steps(run: StoredRun) -> int:
    if run.is_own:
        return sum(part.rows for part in run.parts)
    return sum(int(scan.select(pl.len()).collect().item()) for _, scan in scan_runs([run]))


def runs_table(entries: Sequence[tuple[RunInfo, int, str | None]]) -> pl.DataFrame:
    """A row for each (info, steps, status). `tags` and `settings` are Structs of every key that any run has."""
    rows = [
        (info.run, info.env, None, info.group, info.algo, info.gamma, info.lam, steps, status)
        for info, steps, status in entries
    ]
    seeds = _series("seed", [info.seed for info, _, _ in entries])  # text, if one does not fit in 64 bits
    return pl.DataFrame(rows, RUNS_SCHEMA, orient="row").with_columns(
        seeds.cast(pl.Int64) if seeds.dtype == pl.Null else seeds,
        tags=_struct([info.tags for info, _, _ in entries]),
        settings=_struct([info.settings for info, _, _ in entries]),
    )


def _struct(mappings: Sequence[Mapping[str, object]]) -> pl.Series:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    if not keys:
        return pl.Series([None] * len(mappings))
    return pl.DataFrame([_series(key, [mapping.get(key) for mapping in mappings]) for key in keys]).to_struct()


def _series(name: str, values: list[object]) -> pl.Series:
    """The values in their common type, or as text where they have none."""
    try:
        return pl.Series(name, pa.array(values))
    except (pa.ArrowException, OverflowError):
        return pl.Series(name, [x if x is None or isinstance(x, str) else json.dumps(x) for x in values], pl.String)


def metrics(source: Source, *, storage_options: StorageOptions = None) -> pl.DataFrame:
    """What training or a recorder logged: a row for each run and iteration. Other runs have no rows.

    It finds the runs that `tj.runs` does, and also one that has logged metrics but not yet stored a step.

    >>> run = tj.train("CartPole-v1", n_steps=400, batch_steps=200, lanes=2, out="runs")
    >>> tj.metrics(run)["iteration"].to_list()
    [0, 1]
    """
    source = located(source, storage_options)
    if not (folders := run_folders(source)):
        trainer = phrase(python="tj.train", shell="`trajframe train`")
        raise TrajframeError(f"no stored runs are in {source_text(source)}. Give the folder that {trainer} wrote to.")
    rows = [{"run": name, **row} for folder, name in folders.items() for row in read_metrics(folder)]
    if not rows:
        return pl.DataFrame(schema={"run": pl.String, "iteration": pl.Int32, "global_step": pl.Int64})
    table = pl.DataFrame([_series(key, [row.get(key) for row in rows]) for key in {k: 0 for r in rows for k in r}])
    return table.with_columns(pl.col(pl.Null).cast(pl.Float64), pl.col("iteration").cast(pl.Int32))
