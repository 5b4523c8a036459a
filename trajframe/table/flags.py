"""What `done`, `terminated` and `truncated` mean, whichever of them a table has and whatever their types."""

from collections.abc import Mapping

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.table.flag_numbers import is_strict_flag

FLAGS = ("done", "terminated", "truncated")


class WrongType(TrajframeError):
    """`column` holds something else than the flags or numbers that it must."""

    def __init__(self, message: str, *, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


def holds_numbers(dtype: pl.DataType) -> bool:
    """Whether a column of this type can be read as flags or as numbers."""
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)


def flag(name: str, dtype: pl.DataType) -> pl.Expr:
    """One column as Booleans: 0 is false, NaN is null, and any other number is true."""
    if not holds_numbers(dtype):
        message = f"{name} holds {dtype}, but must hold true and false, or 1 and 0. Cast the column."
        raise WrongType(message, column=name)
    return (pl.col(name).fill_nan(None) if dtype.is_float() else pl.col(name)).cast(pl.Boolean)


def strict_flags(numbers: pl.Series) -> pl.Series:
    """Another tool's numbers as Booleans. Null and NaN are false, and any number but 0 and 1 gives null."""
    numbers = (numbers.fill_nan(0) if numbers.dtype.is_float() else numbers).fill_null(0)
    return (numbers == 1).set(~is_strict_flag(numbers), None)


def flags(schema: Mapping[str, pl.DataType]) -> dict[str, pl.Expr]:
    """`done`, `terminated` and `truncated` as Booleans, each worked out from the others where it is missing or null.

    `done` alone means terminated. A row on which all that the table has are null stays null.
    """
    given = {name: flag(name, schema[name]) for name in FLAGS if name in schema}
    if not given:
        return dict.fromkeys(FLAGS, pl.repeat(False, pl.len()))
    done, terminated, truncated = (given.get(name, pl.lit(None, pl.Boolean)) for name in FLAGS)
    done = done.fill_null(terminated.fill_null(truncated) | truncated.fill_null(terminated))
    terminated = terminated.fill_null(done & ~truncated.fill_null(False))
    return {"done": done, "terminated": terminated, "truncated": truncated.fill_null(done & ~terminated)}


def ends_episode(schema: Mapping[str, pl.DataType]) -> pl.Expr:
    """Whether a row ends its episode. Any one flag does, even against the others; a null does not."""
    given = [flag(name, schema[name]).fill_null(False) for name in FLAGS if name in schema]
    return pl.any_horizontal(given) if given else pl.repeat(False, pl.len())
