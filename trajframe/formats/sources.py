"""Any source as a steps table."""

from dataclasses import dataclass

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.table.catalog import count_steps, runs_table, scan_runs, union
from trajframe.table.info import RunInfo
from trajframe.table.store import Names, Source, StoredRun, read_part, select_runs, stored_runs


@dataclass(frozen=True)
class Run:
    """One run of a source. `stored` has its Parquet files, and is None if it came from another tool's files."""

    info: RunInfo
    steps: pl.LazyFrame
    stored: StoredRun | None


def open_runs(source: Source, *, run: Names = None, env: Names = None) -> list[Run]:
    """Each run in `source`, with its provenance beside its lazy steps. There is at least one."""
    return [Run(found.info, union(scan_runs([found])), found) for found in _find(source, run, env)]


def _find(source: Source, run: Names, env: Names) -> list[StoredRun]:
    if not (found := stored_runs(source)):
        raise TrajframeError(f"no runs are in {source}. Make one with `trajframe collect --env CartPole-v1 --out DIR`.")
    return select_runs(found, run=run, env=env)


def scan(source: Source, *, run: Names = None, env: Names = None) -> pl.LazyFrame:
    """The steps in a folder, file, glob or list of them, lazily. `run` and `env` choose among the runs."""
    return union(scan_runs(_find(source, run, env)))


def read(source: Source, *, run: Names = None, env: Names = None) -> pl.DataFrame:
    """`scan`, collected."""
    found = _find(source, run, env)
    try:
        return union(scan_runs(found)).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        for part in (part for stored in found for part in stored.parts):
            read_part(part.path)  # names the damaged file, which polars does not
        raise


def runs(source: Source) -> pl.DataFrame:
    """A row for each run: run, env, seed, group, algo, gamma, lam, steps, status, tags, settings."""
    return runs_table([(found.info, count_steps(found), found.status) for found in _find(source, None, None)])
