"""What the verbs accept: a polars table, or a source of runs."""

from dataclasses import dataclass
from typing import TypeAlias

import polars as pl

from trajframe.errors import phrase
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run, open_runs, select_runs, table_runs
from trajframe.in_memory import open_table
from trajframe.store.parts import Names, Source
from trajframe.table.boundaries import Table

MOST_STEPS = 10**18


@dataclass(frozen=True)
class Opened:
    """A source whose runs are at hand, so that several charts parse another tool's files only once."""

    source: Source
    runs: list[Run]


StepsOrSource: TypeAlias = Table | Source | Opened


def opened(
    steps: StepsOrSource, columns: ColumnNames | None, time_limit: int | None, layout: str | None = None
) -> Table | Opened:
    """`columns`, `time_limit` and `layout` are those of `tj.scan`."""
    if not isinstance(steps, Table | Opened):
        return Opened(steps, open_runs(steps, columns=columns, time_limit=time_limit, layout=layout))
    if isinstance(steps, Opened):
        return steps
    return open_table(steps, columns=columns, time_limit=time_limit, layout=layout)


def name_of_check() -> str:
    """For a remedy, as the caller would run it."""
    return phrase(python="tj.check", shell="`trajframe check`")


def has_values(steps: pl.LazyFrame, column: str) -> bool:
    """Whether the column exists and is not null throughout."""
    if steps.collect_schema().get(column, pl.Null) == pl.Null:
        return False
    return bool(steps.select(column).drop_nulls().head(1).collect().height)


def runs_of(steps: StepsOrSource, *, run: Names = None, env: Names = None) -> list[Run]:
    """The chosen runs of a source or of a table."""
    given = opened(steps, None, None)
    return select_runs(given.runs if isinstance(given, Opened) else table_runs(given), run=run, env=env)
