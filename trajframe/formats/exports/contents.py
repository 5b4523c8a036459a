"""What runs hold, found by one pass before they are exported in another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from trajframe.errors import TrajframeError, option
from trajframe.formats.sources import Run
from trajframe.store.reading import widened_type


@dataclass(frozen=True)
class Contents:
    """`schema` has the columns with any value; `with_nulls` are those of them that lack one somewhere."""

    runs: Sequence[Run]
    schema: dict[str, pl.DataType]
    with_nulls: set[str]
    steps: int
    episodes: int

    def frames(self) -> Iterator[pl.DataFrame]:
        """Whole episodes, with exactly the columns of `schema`."""
        for frame in _frames(self.runs):
            yield pl.DataFrame(
                [
                    frame.get_column(name).cast(dtype)
                    if _has_values(frame, name)
                    else pl.Series(name, dtype=dtype).clear(frame.height)
                    for name, dtype in self.schema.items()
                ]
            )


def _frames(runs: Sequence[Run]) -> Iterator[pl.DataFrame]:
    return (pl.DataFrame(batch) for run in runs for batch in run.batches() if batch.num_rows)


def _has_values(frame: pl.DataFrame, name: str) -> bool:
    return name in frame.columns and frame.get_column(name).null_count() < frame.height


def contents(runs: Sequence[Run]) -> Contents:
    """Runs that disagree on a column's type are refused, unless the column has only widened."""
    runs_by_type: dict[str, dict[pl.DataType, str]] = {}
    values: dict[str, int] = {}
    steps = episodes = 0
    for frame in _frames(runs):
        steps, episodes = steps + frame.height, episodes + frame["episode"].n_unique()
        for column in frame:
            known = runs_by_type.setdefault(column.name, {})
            if _has_values(frame, column.name):
                known.setdefault(column.dtype, frame["run"][0])
                values[column.name] = values.get(column.name, 0) + frame.height - column.null_count()
    if not steps:
        raise TrajframeError("the source holds no steps, so there is nothing to export.")
    schema = {name: _shared_type(name, known) for name, known in runs_by_type.items() if known}
    return Contents(runs, schema, {name for name, count in values.items() if count < steps}, steps, episodes)


def _shared_type(name: str, runs_by_type: dict[pl.DataType, str]) -> pl.DataType:
    shared = next(iter(runs_by_type)) if len(runs_by_type) == 1 else widened_type(name, runs_by_type)
    if shared is None:
        types = " and ".join(f"{dtype} in {run}" for dtype, run in runs_by_type.items())
        raise TrajframeError(
            f"{name} is {types}, so they cannot share an export. Choose runs with {option('env')} or {option('run')}."
        )
    return shared


def cannot_hold(problem: str) -> TrajframeError:
    """The error for values that only a stored run can keep."""
    return TrajframeError(f"{problem}. Convert with {option('to', 'parquet')} instead.")


def leaf_columns(column: pl.Series) -> Iterator[pl.Series]:
    """The column, or a Struct's innermost fields under names such as state/arm/angle."""
    if not isinstance(column.dtype, pl.Struct):
        yield column
        return
    for field in column.struct.unnest():
        yield from leaf_columns(field.alias(f"{column.name}/{field.name}"))
