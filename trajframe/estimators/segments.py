"""A table's rows as segments: stretches of an episode that one critic valued, each with the value of what follows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.arrays import require_discounts
from trajframe.errors import TrajframeError, counted, option, phrase
from trajframe.estimators import doubts
from trajframe.estimators.arguments import Discount, Inputs
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Floats, Integers
from trajframe.table import arrow
from trajframe.table.boundaries import NullColumn
from trajframe.table.chunks import Chunks, flags_at, map_blocks, merge_rows, true_rows
from trajframe.table.flags import FLAGS


@dataclass(frozen=True)
class Segments:
    """Whole segments. Segment s ends before row stops[s], and ahead[s] is V' on its last row.

    `gamma` has a column for each discount, and one row or one for each step. `ahead` and `value` have a column for
    each head.
    """

    columns: Mapping[str, Floats]
    gamma: Floats
    stops: Integers
    ahead: Floats


def scan_segments(
    inputs: Inputs,
    fill: Callable[[Segments, Floats], None],
    discount: Discount,
    *,
    needs: tuple[str, ...],
    bootstrap: bool = True,
    outputs: int = 1,
) -> Floats:
    """Have `fill(segments, out)` compute each block, and return [rows, outputs × discounts] in the table's order.

    Segments end at batch cuts if the estimator `needs` the value on every row, and else only with their episodes.
    """
    out = arrow.empty_floats(inputs.length, outputs * max(len(discount.numbers), 1))
    if not inputs.length:
        return out
    names = (*needs, *([discount.name] if discount.column is not None else []))
    numbers = {name: _numbers(inputs, name, discount) for name in names}
    index = inputs.index
    columns = {name: Chunks(index.arrange(column)) for name, column in numbers.items()}
    if bootstrap:
        last_rows, ahead = _ends(inputs, discount, cut="value" in needs)
    else:
        last_rows, ahead = index.last_rows, np.zeros((len(index.last_rows), 1))

    def work(first: int, stop: int) -> None:
        rows = slice(int(last_rows[first - 1]) + 1 if first else 0, int(last_rows[stop - 1]) + 1)
        given = {name: _floats(name, column[rows]) for name, column in columns.items()}
        gamma = given[discount.name][:, None] if discount.column is not None else np.array([discount.numbers])
        if discount.column is not None:
            require_discounts(discount.name, gamma)
        stops = last_rows[first:stop] + (1 - rows.start)
        fill(Segments(given, frozen(gamma), stops, frozen(ahead[first:stop])), out[rows])

    map_blocks(work, _block_edges(last_rows, columns[needs[0]].block_edges()), rows=out.size)
    return index.restore(out)


def _block_edges(last_rows: Integers, row_edges: list[int]) -> list[int]:
    """`row_edges` as edges between segments. One that straddles an edge is a block by itself, so only it is copied."""
    straddlers = np.searchsorted(last_rows, row_edges[1:-1])
    return sorted({0, *straddlers.tolist(), *(straddlers + 1).tolist(), len(last_rows)})


def _floats(name: str, numbers: NDArray[Any]) -> Floats:
    if name != "value":
        return frozen(numbers, np.float64)
    return frozen(numbers, np.float32 if numbers.dtype == np.float32 else np.float64).reshape(len(numbers), -1)


def _numbers(inputs: Inputs, argument: str, discount: Discount) -> pl.Series:
    column, label = inputs[argument], inputs.labels[argument]
    if column.has_nulls():
        raise NullColumn.of(label, column, _how_to_fill(argument))
    return _checked(column, label, heads=discount if argument == "value" else None)


def _how_to_fill(argument: str) -> str:
    if argument == "value":
        return phrase(
            python="Fill it with tj.with_values(steps, critic), or use tj.returns, which needs none",
            shell=f"Fill it with {option('critic', 'fit')}, or use {option('estimator', 'returns')}, which needs none",
        )
    if argument == "logprob":
        return "V-trace needs the acting policy's log-probabilities: keep only the runs that recorded them"
    return "Fill them, or filter out their episodes"


def _checked(column: pl.Series, label: str, *, heads: Discount | None) -> pl.Series:
    """A column without nulls as numbers, or as an Array with a head for each discount if `heads` allows that."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype == pl.Boolean:
        return column if dtype in (pl.Float32, pl.Float64) else column.cast(pl.Float64)
    if not isinstance(dtype, pl.Array | pl.List) or not dtype.inner.is_numeric():
        raise TrajframeError(f"{label} holds {dtype}, not numbers. Cast it, or name another column.")
    widths = {dtype.size} if isinstance(dtype, pl.Array) else set(column.list.len().unique())
    width = len(heads.numbers) if heads and heads.is_list else 1
    if widths not in ({1}, {width}):
        remedy = "Give gamma as a list with a discount for each" if heads else "Choose one, or sum them"
        raise TrajframeError(f"{label} has {max(widths)} entries on a row, where {width} can be used. {remedy}.")
    column = column.cast(pl.Array(pl.Float32 if dtype.inner == pl.Float32 else pl.Float64, max(widths)))
    if (entries := column.explode()).has_nulls():
        raise TrajframeError(f"{label} has null entries. Fill them, or filter out their episodes.")
    return entries if widths == {1} else column


def _ends(inputs: Inputs, discount: Discount, *, cut: bool) -> tuple[Integers, Floats]:
    """Each segment's last row, and V' there."""
    index = inputs.index
    final = index.arrange(inputs.given["final_value"]) if "final_value" in inputs.given else None
    if final is None and inputs.labels.get("final_value", "final_value") != "final_value":
        final = inputs["final_value"]
    known = None if final is None else final.is_not_null().rechunk()
    last_rows = _with_cuts(inputs, known) if cut and known is not None else index.last_rows

    if index.terminated.has_nulls() and (ends := index.terminated.gather(index.last_rows)).has_nulls():
        raise TrajframeError(
            f"done is null at the end of {counted(ends.null_count(), 'episode')}, so it is unknown whether to "
            "bootstrap. Fill done or terminated."
        )
    going_on = np.flatnonzero(~flags_at(index.terminated, last_rows))
    has_final = np.zeros(len(going_on), np.bool_) if known is None else flags_at(known, last_rows[going_on])
    found = {}
    if final is not None and has_final.any():
        found["final_value"] = going_on[has_final], final
    if not has_final.all():
        found["value"] = going_on[~has_final], index.arrange(inputs["value"])
    values = {name: _at(inputs, name, column, last_rows[at], discount) for name, (at, column) in found.items()}
    if "value" in found:
        doubt = doubts.final_value_missing if "final_value" in inputs.labels else doubts.final_value_not_given
        inputs.doubt(doubt, last_rows[going_on[~has_final]])

    heads = _heads(inputs, discount, values)
    ahead = np.zeros((len(last_rows), heads))
    for name, (at, _) in found.items():
        ahead[at] = values[name]
    return last_rows, ahead


def _heads(inputs: Inputs, discount: Discount, ends: Mapping[str, Floats]) -> int:
    """How many values a row has. `value` and `final_value` must agree on it."""
    widths = {name: values.shape[1] for name, values in ends.items()}
    if (value := inputs.given.get("value")) is not None and not value.has_nulls():
        widths["value"] = _at(inputs, "value", value, np.zeros(1, np.int64), discount).shape[1]
    if len(set(widths.values())) > 1:
        raise TrajframeError(
            f"{inputs.labels['value']} has {widths['value']} heads, and {inputs.labels['final_value']} has "
            f"{widths['final_value']}. Give {option('final_value')} from the same critic, such as final_value_heads."
        )
    return max(widths.values(), default=1)


def _with_cuts(inputs: Inputs, has_final: pl.Series) -> Integers:
    """The episodes' last rows, and those with a final value whose next row has another `iteration`."""
    index = inputs.index
    inside = int(has_final.sum()) - np.count_nonzero(flags_at(has_final, index.last_rows))
    if not inside:
        return index.last_rows
    iteration = inputs.boundaries.get("iteration")
    if iteration is None or iteration.null_count() == inputs.length:
        # A final value on every row is a column of next values, or a constant, and marks no cuts.
        if inside < inputs.length - len(index.last_rows):
            holders = np.searchsorted(index.last_rows, np.setdiff1d(true_rows(has_final), index.last_rows))
            inputs.doubt(doubts.cuts_unknown, index.last_rows[np.unique(holders)])
        return index.last_rows
    rows, iteration = true_rows(has_final[:-1]), index.arrange(iteration)
    changes = (iteration.gather(rows) != iteration.gather(rows + 1)).fill_null(False).to_numpy()
    return merge_rows(index.last_rows, rows[changes])


def doubt_partial_sums(inputs: Inputs) -> None:
    """Have the user told of episodes whose last row here is not their end. A table without flags cannot tell."""
    if all(inputs.boundaries[name].null_count() == inputs.length for name in FLAGS if name in inputs.boundaries):
        return
    index = inputs.index
    rows = index.last_rows[~flags_at(index.done, index.last_rows)]
    has_final = np.zeros(len(rows), np.bool_)
    if len(rows) and "final_value" in inputs.boundaries:
        final = inputs.boundaries["final_value"].gather(index.source_rows(rows))
        has_final = (final.fill_nan(None) if final.dtype.is_float() else final).is_not_null().to_numpy()
    inputs.doubt(doubts.cut_off_at_final_value, rows[has_final])
    inputs.doubt(doubts.cut_off, rows[~has_final])


def _at(inputs: Inputs, argument: str, column: pl.Series, rows: Integers, discount: Discount) -> Floats:
    entries, label = column.gather(rows), inputs.labels[argument]
    if entries.has_nulls():
        raise TrajframeError(
            f"{label} is null, and so is the final value, at the end of {counted(entries.null_count(), 'episode')} "
            f"that did not terminate. {_how_to_fill('value')}."
        )
    return _checked(entries, label, heads=discount).to_numpy().reshape(len(rows), -1)


def as_column(out: Floats, discount: Discount) -> pl.Series:
    return pl.Series(arrow.from_numpy(out if discount.is_list else out[:, 0]))
