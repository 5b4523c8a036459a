"""From an estimator's arguments to one polars expression, and back to columns when it runs."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import polars as pl
import polars.selectors as cs

from trajframe.arrays import discount_list
from trajframe.errors import TrajframeError, option, require_between
from trajframe.estimators import doubts
from trajframe.estimators.doubts import Doubt, Doubts
from trajframe.kernels.types import Integers
from trajframe.table.episode_index import BOUNDARY_COLUMNS, EpisodeIndex, find_episodes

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
    doubts: Doubts

    def __getitem__(self, argument: str) -> pl.Series:
        if argument not in self.given:
            raise TrajframeError(f"the table has no column {self.labels[argument]!r}. {_how_to_add(argument)}.")
        return self.given[argument]

    @cached_property
    def index(self) -> EpisodeIndex:
        index = find_episodes(self.boundaries, self.length)
        if not self.boundaries.keys() & set(BOUNDARY_COLUMNS):
            self.doubts.add(doubts.taken_for_one_episode, 1)
        self._doubt(doubts.done_early, index.source_rows(index.early_ends))
        return index

    def doubt(self, doubt: Doubt, rows: Integers) -> None:
        """Have the user told of the episodes of these arranged rows, if there are any."""
        self._doubt(doubt, self.index.source_rows(rows))

    def _doubt(self, doubt: Doubt, rows: Integers) -> None:
        if len(rows) and "episode" in self.boundaries:
            keys = [self.boundaries[name].gather(rows) for name in ("run", "episode") if name in self.boundaries]
            self.doubts.add(doubt, pl.DataFrame(keys))
        elif len(rows):
            self.doubts.add(doubt, len(rows))


def _how_to_add(argument: str) -> str:
    another = f"name another with {option(argument.partition('[')[0])}"
    return {
        "value": f"Add one with tj.with_values(steps, critic), or {another}",
        "target_logprob": "Add one with tj.with_logprobs(steps, policy)",
        "logprob": f"V-trace needs the acting policy's log-probabilities: add them, or {another}",
        "state": "Select it before this expression",
    }.get(argument, f"Add it, or {another}")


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

    met = Doubts()

    def run(packed: pl.Series) -> pl.Series:
        columns = {column.name: column for column in packed.struct.unnest()}
        given = {name: columns.pop(f"={name}") for name in fields if f"={name}" in columns}
        try:
            return compute(Inputs(given, labels, columns, len(packed), met))
        except BaseException:
            met.forget()
            raise

    # Unlike a regular expression, `by_name` also finds the grouping keys inside `agg`.
    boundaries = cs.by_name(*BOUNDARY_COLUMNS, *also, require_all=False)
    result = pl.struct(*fields.values(), boundaries).map_batches(run, dtype)
    # Inside `over` and `agg`, polars calls `run` for each group, and an elementwise function once, after them all.
    return result.map_batches(met.tell, pl.self_dtype(), is_elementwise=True)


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
