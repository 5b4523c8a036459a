"""Stored runs as polars tables: their steps, their provenance and their training metrics."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from trajframe.errors import TrajframeError, option, phrase, warn
from trajframe.store.files import METRICS_FILE, TRAIN_FOLDER, DamagedFile
from trajframe.store.info import RunInfo
from trajframe.store.metrics_log import read_metrics
from trajframe.store.pages import verify_columns
from trajframe.store.parts import Part, Source, StoredRun, expand, natural_key, open_parquet, source_text, stored_runs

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


def scan_parts(parts: Sequence[Part], *, verify: bool = True) -> list[pl.LazyFrame]:
    """A scan for each stretch of files that share a schema.

    With `verify`, a query checks the pages of the columns that it reads, and raises `DamagedFile` for any fault.
    Without it these are polars' own scans, which a user can save or send to another process.
    """
    stretches = [list(alike) for _, alike in groupby(parts, key=lambda part: part.schema)]
    return [_VerifiedFiles(alike).scan() if verify else _plain_scan(alike) for alike in stretches]


def scan_runs(runs: Sequence[StoredRun], *, verify: bool = True) -> list[tuple[str, pl.LazyFrame]]:
    """Scans that together hold exactly the rows of `runs`, each with its run's name."""
    return [
        (run.name, scan if run.is_own else scan.filter(pl.col("run").cast(pl.String) == run.name))
        for run in runs
        for scan in scan_parts(run.parts, verify=verify)
    ]


def _plain_scan(parts: Sequence[Part]) -> pl.LazyFrame:
    scan = pl.scan_parquet([part.path.absolute() for part in parts], glob=False, hive_partitioning=False)
    with _decoding(parts[0]):
        scan.collect_schema()
    return scan


@contextmanager
def _decoding(part: Part) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DamagedFile(part.path, error) from error


class _VerifiedFiles:
    """A source for polars' queries that reads one file at a time, and verifies each column of it once."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._schema = _plain_scan(parts).collect_schema()
        self._verified: dict[Path, set[str]] = {part.path: set() for part in parts}

    def scan(self) -> pl.LazyFrame:
        return register_io_source(self._read, schema=self._schema, is_pure=True)

    def _read(
        self, columns: list[str] | None, predicate: pl.Expr | None, most_rows: int | None, _batch_rows: int | None
    ) -> Iterator[pl.DataFrame]:
        names = self._schema.names() if columns is None else columns
        for part in self._parts:
            self._verify(part, names)
            scan = pl.scan_parquet(part.path.absolute(), glob=False, hive_partitioning=False, n_rows=most_rows)
            with _decoding(part):
                rows = scan.select(names).collect()
            yield rows if predicate is None else rows.filter(predicate)
            if most_rows is not None and (most_rows := most_rows - part.rows) <= 0:
                return

    def _verify(self, part: Part, columns: Sequence[str]) -> None:
        if unseen := set(columns) - self._verified[part.path]:
            with open_parquet(part.path) as file:
                verify_columns(part.path, file.metadata, unseen)
            self._verified[part.path] |= unseen


def union(scans: Sequence[tuple[str, pl.LazyFrame]]) -> pl.LazyFrame:
    """Named scans one after another, with the union of their columns.

    A column whose type differs between them is left out, with a warning that names the runs.
    """
    owners: dict[str, dict[pl.DataType, str]] = {}
    for run, scan in scans:
        for name, dtype in scan.collect_schema().items():
            if dtype != pl.Null:
                owners.setdefault(name, {}).setdefault(dtype, run)
    if clashes := [name for name, types in owners.items() if len(types) > 1]:
        example = "; ".join(f"{dtype} in {run}" for dtype, run in owners[clashes[0]].items())
        warn(
            f"left out {', '.join(clashes)}, as the runs disagree on the type ({clashes[0]} is {example}). "
            f"To get every column, choose runs with {option('env')} or {option('run')}."
        )
    frames = [scan.drop(clashes, strict=False) if clashes else scan for _, scan in scans]
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal_relaxed")


def count_steps(run: StoredRun) -> int:
    if run.is_own:
        return sum(part.rows for part in run.parts)
    return sum(int(scan.select(pl.len()).collect().item()) for _, scan in scan_runs([run]))


def runs_table(entries: Sequence[tuple[RunInfo, int, str | None]]) -> pl.DataFrame:
    """A row for each (info, steps, status). `tags` and `settings` are Structs of every key that any run has."""
    rows = [
        (info.run, info.env, info.seed, info.group, info.algo, info.gamma, info.lam, steps, status)
        for info, steps, status in entries
    ]
    return pl.DataFrame(rows, RUNS_SCHEMA, orient="row").with_columns(
        tags=_struct([info.tags for info, _, _ in entries]), settings=_struct([info.settings for info, _, _ in entries])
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


def metrics(source: Source) -> pl.DataFrame:
    """What training logged: a row for each run and iteration. Runs that were not trained have no rows."""
    names = {run.folder.resolve(): run.name for run in stored_runs(source)}
    # A run in its first seconds has metrics and no Parquet file yet.
    logs = (log for path in expand(source) if path.is_dir() for log in path.rglob(f"{TRAIN_FOLDER}/{METRICS_FILE}"))
    folders = sorted(names.keys() | {log.parent.parent.resolve() for log in logs}, key=natural_key)
    if not folders:
        trainer = phrase(python="tj.train", shell="`trajframe train`")
        raise TrajframeError(f"no stored runs are in {source_text(source)}. Give the folder that {trainer} wrote to.")
    rows = [{"run": names.get(folder, folder.name), **row} for folder in folders for row in read_metrics(folder)]
    if not rows:
        return pl.DataFrame(schema={"run": pl.String, "iteration": pl.Int32, "global_step": pl.Int64})
    table = pl.DataFrame([_series(key, [row.get(key) for row in rows]) for key in {k: 0 for r in rows for k in r}])
    return table.with_columns(pl.col(pl.Null).cast(pl.Float64), pl.col("iteration").cast(pl.Int32))
