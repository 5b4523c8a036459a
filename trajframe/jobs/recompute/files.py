"""The work that `recompute` does on one file, on whichever worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.jobs.recompute.pieces import Piece
from trajframe.jobs.recompute.recipe import Estimates, Recipe
from trajframe.kernels.scans import Floats
from trajframe.store.info import Footer
from trajframe.store.parts import open_part
from trajframe.store.splice import can_splice, splice, with_columns
from trajframe.store.writer import write_part
from trajframe.table import arrow
from trajframe.table.schema import with_all_columns

Scaling = dict[str, list[float]]


@dataclass(frozen=True)
class Task:
    """One output file. `rows` are a stored piece, or whole episodes that were read from another tool's file."""

    number: int
    path: Path
    footer: Footer
    rows: Piece | pa.Table
    recipe: Recipe
    scaling: Scaling | None

    def compute(self, columns: Sequence[str] | None = None) -> tuple[pa.Table, Estimates]:
        if not isinstance(self.rows, Piece):
            steps = with_all_columns(self.rows, run=str(self.footer.info.run), env=self.footer.info.env)
            return steps, self.recipe.estimate(steps)
        steps = self.rows.rows.read(columns)
        return steps, self.recipe.estimate(steps, self.rows.context(self.recipe.inputs, self.recipe.horizon))


class Outcome(NamedTuple):
    """`moments` has the count, mean and sum of squared deviations of the finite advantages, for each γ."""

    number: int
    rows: int
    stand_ins: int = 0
    was_kept: bool = False
    moments: Floats | None = None


def write_task(task: Task) -> Outcome:
    """Safe to repeat: a file appears whole or not at all, so one that exists is done."""
    if task.path.exists():
        return Outcome(task.number, open_part(task.path).rows, was_kept=True)
    source = task.rows.rows if isinstance(task.rows, Piece) else None
    whole = source.path if source is not None and source.is_own and _is_in_format(source.path) else None
    steps, (columns, stand_ins) = task.compute(task.recipe.inputs if whole else None)
    added = {column.name: column.to_arrow() for column in columns}
    if task.scaling is not None:
        added["advantage"] = arrow.from_numpy(_standardized(columns["advantage"], task.scaling))
    if whole:
        splice(whole, pa.table(added), task.path, task.footer)
    else:
        write_part(task.path, with_columns(steps, pa.table(added)), task.footer)
    return Outcome(task.number, steps.num_rows, stand_ins)


def _is_in_format(path: Path) -> bool:
    """Whether the file's columns can be copied as they are."""
    empty = pa.Table.from_batches([], open_part(path).schema)
    # Through polars, to which Arrow's several forms of a string or a list are one type.
    return pl.Schema(with_all_columns(empty, run="", env=None).schema) == pl.Schema(empty.schema) and can_splice(path)


def advantage_moments(task: Task) -> Outcome:
    advantage = task.compute(task.recipe.inputs)[1].columns["advantage"]
    moments = []
    for column in advantage.to_numpy().reshape(len(advantage), len(task.recipe.gammas)).T:
        # One NaN would otherwise spread from its episode to the whole run.
        finite = column[np.isfinite(column)]
        moments.append((len(finite), finite.mean(), len(finite) * finite.var()) if len(finite) else (0, 0, 0))
    return Outcome(task.number, len(advantage), moments=np.array(moments, np.float64).T)


def combine_moments(outcomes: Sequence[Outcome]) -> Scaling:
    count, mean, squares = np.stack([outcome.moments for outcome in outcomes if outcome.moments is not None], axis=1)
    total = np.maximum(count.sum(axis=0), 1)
    centre = (count * mean).sum(axis=0) / total
    variance = (squares + count * (mean - centre) ** 2).sum(axis=0) / total
    return {"mean": centre.tolist(), "std": np.sqrt(variance).tolist()}


def _standardized(advantage: pl.Series, scaling: Scaling) -> Floats:
    mean, std = np.array(scaling["mean"]), np.array(scaling["std"])
    # A spread that is only rounding must not be blown up to 1.
    standardized: Floats = (advantage.to_numpy() - mean) / np.where(std > 1e-12 * np.abs(mean), std, 1)
    return standardized
