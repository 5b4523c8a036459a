"""From an estimator's arguments to one polars expression, and back to columns when it runs."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import polars as pl
import polars.selectors as cs

from trajframe.arrays import discount_list
from trajframe.errors import TrajframeError, require_between
from trajframe.table.episode_index import BOUNDARY_COLUMNS

Column: TypeAlias = str | pl.Expr
Gamma: TypeAlias = float | Sequence[float] | Column


@dataclass(frozen=True)
class Discount:
    """`gamma` as given: one of `numbers` or several, or else a `column`."""

    name: str
    numbers: tuple[float, ...] = ()
    is_list: bool = False
    column: Column | None = None

    @classmethod
    def of(cls, gamma: Gamma, name: str = "gamma") -> "Discount":
        if isinstance(gamma, str | pl.Expr):
            return cls(name, column=gamma)
        given = gamma.tolist() if isinstance(gamma, np.ndarray) else gamma
        if isinstance(given, list | tuple):
            return cls(name, tuple(discount_list(name, given)), is_list=True)
        if isinstance(given, pl.Series):
            raise TrajframeError(f"{name} is a Series. Give a column's name, or a list for several discounts.")
        return cls(name, (require_between(name, given, 0, 1),))

    @property
    def dtype(self) -> pl.DataType:
        return pl.Array(pl.Float64, len(self.numbers)) if self.is_list else pl.Float64()


@dataclass(frozen=True)
class Inputs:
    """The columns that an estimator was given, by argument, and those of the table that tell its episodes."""

    given: Mapping[str, pl.Series]
    labels: Mapping[str, str]
    boundaries: Mapping[str, pl.Series]
    length: int

    def __getitem__(self, argument: str) -> pl.Series:
        if argument not in self.given:
            remedy = _REMEDIES.get(argument, f"Add it, or name another with {argument}=")
            raise TrajframeError(f"the table has no column {self.labels[argument]!r}. {remedy}.")
        return self.given[argument]


_REMEDIES = {
    "value": "Add one with tj.with_values(steps, critic), or name another with value=",
    "target_logprob": "Add one with tj.with_logprobs(steps, policy)",
    "logprob": "V-trace needs the acting policy's log-probabilities: name them with logprob=",
    "state": "Select it before this expression",
}


def is_column(column: Column | None, name: str) -> bool:
    return column.meta.eq(pl.col(name)) if isinstance(column, pl.Expr) else column == name


def over_episodes(
    compute: Callable[[Inputs], pl.Series],
    dtype: pl.DataType | pl.DataTypeExpr,
    arguments: Mapping[str, Column | None],
    *,
    also: Sequence[str] = (),
) -> pl.Expr:
    """An expression that calls `compute` with whole columns: the `arguments`, the boundary columns and `also`."""
    fields = {name: _field(name, column) for name, column in arguments.items() if column is not None}
    labels = {name: column if isinstance(column := arguments[name], str) else name for name in fields}

    def run(packed: pl.Series) -> pl.Series:
        columns = {column.name: column for column in packed.struct.unnest()}
        given = {name: columns.pop(f"={name}") for name in fields if f"={name}" in columns}
        return compute(Inputs(given, labels, columns, len(packed)))

    # Unlike a regular expression, `by_name` also finds the grouping keys inside `agg`.
    boundaries = cs.by_name(*BOUNDARY_COLUMNS, *also, require_all=False)
    return pl.struct(*fields.values(), boundaries).map_batches(run, dtype)


def _field(argument: str, column: object) -> pl.Expr:
    if isinstance(column, str):
        # Optional, so that a missing column is met with a remedy.
        column = cs.by_name(column, require_all=False).as_expr()
    elif isinstance(column, numbers.Real) and argument == "final_value":
        column = pl.lit(float(column))
    if not isinstance(column, pl.Expr):
        raise TrajframeError(
            f"{argument} must be a column's name or an expression, not {type(column).__name__}. "
            "For NumPy arrays, use tj.arrays."
        )
    return column.alias(f"={argument}")
