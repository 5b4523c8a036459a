"""What the verbs accept: a polars table, or a source of runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run, open_runs
from trajframe.store.info import RunInfo
from trajframe.store.parts import Names, Source, list_files, read_part
from trajframe.table.boundaries import with_keys
from trajframe.table.schema import KEY

Table: TypeAlias = pl.DataFrame | pl.LazyFrame


@dataclass(frozen=True)
class Opened:
    """A source whose runs are at hand, so that several charts parse another tool's files only once."""

    source: Source
    runs: list[Run]


StepsOrSource: TypeAlias = Table | Source | Opened


def opened(steps: StepsOrSource, columns: ColumnNames | None, time_limit: int | None) -> Table | Opened:
    """`columns` and `time_limit` are those of `tj.scan`."""
    if not isinstance(steps, Table | Opened):
        return Opened(steps, open_runs(steps, columns=columns, time_limit=time_limit))
    if columns or time_limit:
        raise TrajframeError("columns= and time_limit= are for files. For a table, give them to tj.as_steps first.")
    return steps


def has_values(steps: pl.LazyFrame, column: str) -> bool:
    """Whether the column exists and is not null throughout."""
    if steps.collect_schema().get(column, pl.Null) == pl.Null:
        return False
    return bool(steps.select(column).drop_nulls().head(1).collect().height)


def runs_of(steps: StepsOrSource, *, run: Names = None, env: Names = None, labels: Sequence[str] = ()) -> list[Run]:
    """The runs of a source or of a table. Those of a table's columns that `labels` names become each run's tags."""
    given = opened(steps, None, None)
    runs = given.runs if isinstance(given, Opened) else _split(given, labels)
    return _choose(_choose(runs, "run", run), "env", env)


def _split(steps: Table, labels: Sequence[str]) -> list[Run]:
    keyed = with_keys(steps.lazy())
    columns = [name for name in dict.fromkeys(["env", *labels]) if name != "run" and name in keyed.collect_schema()]
    name = pl.col("run").cast(pl.String)
    found = keyed.group_by(name, maintain_order=True).agg(pl.col(columns).first()).collect()
    infos = [RunInfo(run=row["run"], env=row.get("env"), tags=row, versions={}) for row in found.iter_rows(named=True)]
    if not infos:
        raise TrajframeError("the table has no rows. Check the filter that made it.")
    rows = [keyed.filter(name.eq_missing(info.run)) if len(infos) > 1 else keyed for info in infos]
    return [_as_run(info, own) for info, own in zip(infos, rows, strict=True)]


def _as_run(info: RunInfo, steps: pl.LazyFrame) -> Run:
    return Run(info, None, lambda: iter([steps.sort(KEY).collect().to_arrow()]), lambda: steps)


def _choose(runs: list[Run], field: str, wanted: Names) -> list[Run]:
    if wanted is None:
        return runs
    names, known = [wanted] if isinstance(wanted, str) else wanted, [getattr(run.info, field) for run in runs]
    if missing := [name for name in names if name not in known]:
        listed = ", ".join(sorted(set(map(str, known)))[:20])
        raise TrajframeError(f"no run has {field}={missing[0]!r}. There are: {listed}.")
    return [run for run, name in zip(runs, known, strict=True) if name in names]


def pieces(run: Run) -> list[pl.LazyFrame]:
    """A run's rows file by file, where it has files of its own. Some may be empty."""
    if run.stored is None or not all(part.footer for part in run.stored.parts):
        return [run.steps]
    return [pl.scan_parquet(part.path.absolute(), glob=False, hive_partitioning=False) for part in run.stored.parts]


@contextmanager
def reading(origin: StepsOrSource) -> Iterator[None]:
    """If polars fails on a source, name the damaged file, which polars does not."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        source = origin.source if isinstance(origin, Opened) else origin
        for path in () if isinstance(source, Table) else list_files(source):
            if path.suffix.lower() == ".parquet":
                read_part(path)
        raise
