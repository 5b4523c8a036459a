"""The space of a column, for steps that do not record it."""

from typing import Any

import numpy as np
import polars as pl
from gymnasium import spaces

from trajframe.errors import TrajframeError
from trajframe.table.spaces import Space

MOST_CATEGORIES = 4096


def space_of(rows: pl.LazyFrame, columns: list[pl.Expr], dtype: Any) -> Space:
    """A space that holds the states. A lone whole number is taken for a category, unless it has very many values."""
    if isinstance(dtype, pl.Struct):
        parts = {name: [column.struct.field(name) for column in columns] for name in dtype.to_schema()}
        return spaces.Dict([(field.name, space_of(rows, parts[field.name], field.dtype)) for field in dtype.fields])
    if dtype.is_integer():
        every = pl.concat([rows.select(state=column.cast(pl.Int64)) for column in columns])
        low, high = every.select(low=pl.min("state"), high=pl.max("state")).collect().row(0)
        if low is not None and high - low < MOST_CATEGORIES:
            return spaces.Discrete(high - low + 1, start=low)
    if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Array, pl.List)):
        raise TrajframeError(f"a network cannot read states of type {dtype}. Give tj.with_values your own function.")
    first = rows.select(columns[0]).head(1).collect().to_series().to_list()[0]
    return spaces.Box(-np.inf, np.inf, np.shape(first), np.float32)
