"""What a table's key and flag columns mean when some of them are missing."""

from collections.abc import Collection, Mapping
from typing import TypeVar

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.table.schema import KEY

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
Schema = Mapping[str, pl.DataType]

FLAGS = ("done", "terminated", "truncated")
UNNAMED_RUN = "run"


def require_table(steps: object, caller: str) -> None:
    if not isinstance(steps, pl.DataFrame | pl.LazyFrame):
        raise TrajframeError(
            f"{caller} takes a polars DataFrame or LazyFrame, not {type(steps).__name__}. "
            "Open files with tj.scan(source), or convert other tables with tj.as_steps(table)."
        )


def require_columns(present: Collection[str], needed: Collection[str], caller: str) -> None:
    if missing := [name for name in needed if name not in present]:
        raise TrajframeError(f"{caller} needs the column {missing[0]!r}, and the table has only: {', '.join(present)}.")


def flags(schema: Schema) -> dict[str, pl.Expr]:
    """`done`, `terminated` and `truncated` as Booleans, each worked out from the others where it is missing or null.

    `done` alone means terminated. A row on which all that the table has are null stays null.
    """
    given = {name: _flag(name, schema[name]) for name in FLAGS if name in schema}
    if not given:
        return dict.fromkeys(FLAGS, pl.repeat(False, pl.len()))
    done, terminated, truncated = (given.get(name, pl.lit(None, pl.Boolean)) for name in FLAGS)
    done = done.fill_null(terminated.fill_null(truncated) | truncated.fill_null(terminated))
    terminated = terminated.fill_null(done & ~truncated.fill_null(False))
    return {"done": done, "terminated": terminated, "truncated": truncated.fill_null(done & ~terminated)}


def require_flag_type(name: str, dtype: pl.DataType) -> None:
    if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
        raise TrajframeError(f"{name} holds {dtype}, but must hold true and false, or 1 and 0. Cast the column.")


def _flag(name: str, dtype: pl.DataType) -> pl.Expr:
    require_flag_type(name, dtype)
    return (pl.col(name).fill_nan(None) if dtype.is_float() else pl.col(name)).cast(pl.Boolean)


def with_keys(steps: Frame, *, prefix: str = "") -> Frame:
    """`steps` with `run`, `episode`, `step` and the three `flags`, whichever of them it lacked. Rows keep their order.

    Without `episode`, one ends at each `done` row and wherever `step` does not rise, in each run's row order. Without
    `step`, an episode's rows are in order. Without `run`, the run is called "run". With a `prefix`, all six are
    added under prefixed names, and the table's own columns stay as they are.
    """
    schema = steps.collect_schema()
    runs: list[str] = ["run"] if "run" in schema else []
    ending = flags(schema)
    ends = pl.any_horizontal(ending.values()).fill_null(False)
    starts = ends.shift(1, fill_value=False)
    if "step" in schema:
        starts |= (pl.col("step") <= pl.col("step").shift(1)).fill_null(False)

    row = pl.int_range(pl.len())
    keys: dict[str, pl.Expr] = {}
    if "episode" not in schema:
        keys["episode"] = _within(starts.cast(pl.Int64).cum_sum(), runs)
    if "step" not in schema and "episode" in schema:
        keys["step"] = _within(row, [*runs, "episode"]).cast(pl.Int32)
    elif "step" not in schema:
        keys["step"] = _within(row - (row * starts).cum_max(), runs).cast(pl.Int32)
    if not runs:
        keys["run"] = pl.lit(UNNAMED_RUN)
    if prefix:
        keys |= {name: pl.col(name) for name in KEY if name in schema}
    return steps.with_columns(column.alias(prefix + name) for name, column in (keys | ending).items())


def _within(expression: pl.Expr, keys: list[str]) -> pl.Expr:
    return expression.over(keys) if keys else expression
