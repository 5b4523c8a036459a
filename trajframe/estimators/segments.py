"""A table's rows as segments: stretches of an episode that one critic valued, each with the value of what follows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.arrays import Chosen, require_discounts, warn_of_unclaimed_rewards
from trajframe.errors import TrajframeError, counted, option, phrase
from trajframe.estimators import doubts
from trajframe.estimators.arguments import Discount, Inputs
from trajframe.kernels.keys import scatter_rows
from trajframe.kernels.scans import frozen
from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.table import arrow
from trajframe.table.boundaries import NullColumn
from trajframe.table.chunks import Bits, Chunks, map_blocks, merge_rows
from trajframe.table.endings import is_stored, unflagged_ends, what_follows
from trajframe.table.flag_numbers import is_strict_flag
from trajframe.table.flags import FLAGS, holds_numbers


class Segments(NamedTuple):
    """Whole segments. Segment s ends before row stops[s], and ahead[s] is V' on its last row.

    `gamma` has a column for each discount, and one row or one for each step. `ahead` and `value` have a column for
    each head.
    """

    columns: Mapping[str, Floats]
    gamma: Floats
    stops: Integers
    ahead: Floats


class _Rows(NamedTuple):
    """The rows that an estimator sums over: those at `order` in the table, or all of them as they stand.

    `last_rows` are the segments' last among them, and `ends` are their last among all the arranged rows. The two differ
    only with a mask.
    """

    columns: dict[str, Chunks]
    order: Integers | None
    last_rows: Integers
    ends: Integers


def scan_segments(
    inputs: Inputs,
    fill: Callable[..., None],
    discount: Discount,
    *,
    needs: tuple[str, ...],
    bootstrap: bool = True,
    outputs: int = 1,
) -> list[pl.Series]:
    """Have `fill(segments, *outs)` compute each block's [rows, discounts], and return columns in the table's order.

    `needs` begins with what is summed. Segments end at batch cuts if it has the value, and else only with episodes.
    """
    width = max(len(discount.numbers), 1)
    outs = [arrow.empty(inputs.length * width, np.float64).reshape(-1, width) for _ in range(outputs)]
    if not inputs.length:
        return [_as_column(out, discount) for out in outs]
    names = (*needs, *([discount.name] if discount.column is not None else []))
    mask = read_mask(inputs)
    final = _final_values(inputs) if bootstrap else None
    cuts = final if "value" in needs else None
    rows = (
        _all_rows(inputs, names, discount, cuts) if mask is None else _chosen_rows(inputs, names, discount, cuts, mask)
    )
    columns, order, last_rows, _ = rows
    ahead = _ahead(inputs, discount, rows, final) if bootstrap else np.zeros((len(last_rows), 1))

    def work(first: int, stop: int) -> None:
        block = slice(int(last_rows[first - 1]) + 1 if first else 0, int(last_rows[stop - 1]) + 1)
        given = {name: _floats(name, column[block]) for name, column in columns.items()}
        gamma = given[discount.name][:, None] if discount.column is not None else np.array([discount.numbers])
        if discount.column is not None:
            require_discounts(discount.name, gamma)
        segments = Segments(given, frozen(gamma), last_rows[first:stop] + (1 - block.start), frozen(ahead[first:stop]))
        if order is None:
            fill(segments, *(out[block] for out in outs))
            return
        arranged = np.empty((outputs, block.stop - block.start, width))
        fill(segments, *arranged)
        for out, results in zip(outs, arranged, strict=True):
            scatter_rows(results, order[block], out)

    if len(last_rows):
        map_blocks(work, _block_edges(last_rows, columns[needs[0]].block_edges()), rows=inputs.length * width * outputs)
    return [where_chosen(_as_column(out, discount), mask) for out in outs]


def _all_rows(inputs: Inputs, names: tuple[str, ...], discount: Discount, cuts: pl.Series | None) -> _Rows:
    columns = {name: read_numbers(inputs, name, inputs[name], discount) for name in names}
    order, ends = inputs.index.order, _segment_ends(inputs, cuts)
    return _Rows({name: Chunks(column, order) for name, column in columns.items()}, order, ends, ends)


def _chosen_rows(
    inputs: Inputs, names: tuple[str, ...], discount: Discount, cuts: pl.Series | None, mask: Flags
) -> _Rows:
    index, ends = inputs.index, _segment_ends(inputs, cuts)
    chosen = Chosen.by(index.arrange(mask), index.arrange(read_rewards(inputs, names[0], mask)), ends + 1)
    chosen_before = np.append(0, chosen.stops[:-1])
    # After a batch cut, the final value has already counted such a reward for the episode's earlier rows.
    episodes = np.searchsorted(index.last_rows, ends[chosen.unclaimed])
    is_lost = chosen_before[chosen.unclaimed] == np.searchsorted(chosen.rows, index.first_rows[episodes])
    inputs.doubt(warn_of_unclaimed_rewards, index.last_rows[np.unique(episodes[is_lost])])

    order, has_chosen = index.source_rows(chosen.rows), chosen.stops > chosen_before
    columns = {name: Chunks(read_numbers(inputs, name, inputs[name].gather(order), discount)) for name in names[1:]}
    columns[names[0]] = Chunks(pl.Series(chosen.reward))
    return _Rows(columns, order, chosen.stops[has_chosen] - 1, ends[has_chosen])


def read_mask(inputs: Inputs) -> Flags | None:
    """Which rows the policy chose, in the table's order, if the estimator was given a mask."""
    if "mask" not in inputs.labels:
        return None
    column, label = inputs["mask"], inputs.labels["mask"]
    if column.has_nulls():
        raise NullColumn.of(label, column, "Make it true on the rows that the policy chose, and false on the others")
    if column.dtype != pl.Boolean and not (column.dtype.is_numeric() and is_strict_flag(column).all()):
        raise TrajframeError(
            f"{label} must hold true and false, or 1 and 0, with one on each row to say whether the policy chose it."
        )
    return Bits.true_in(column.cast(pl.Boolean)).unpacked()


def read_rewards(inputs: Inputs, argument: str, mask: Flags | None) -> Floats:
    """In the table's order. A masked row may have none."""
    column, rewards = inputs[argument], np.zeros(inputs.length)
    if mask is None or not column.has_nulls():
        return read_numbers(inputs, argument, column).to_numpy().astype(np.float64, copy=False)
    needed = column.is_not_null().to_numpy() | mask
    if needed.any():
        rewards[needed] = read_numbers(inputs, argument, column.filter(needed)).to_numpy()
    return rewards


def where_chosen(column: pl.Series, mask: Flags | None) -> pl.Series:
    """`column`, with null on the masked rows."""
    return column if mask is None else column.gather(pl.Series(arrow.masked(np.arange(len(mask)), mask)))


def _block_edges(last_rows: Integers, row_edges: list[int]) -> list[int]:
    """`row_edges` as edges between segments. One that straddles an edge is a block by itself, so only it is copied."""
    straddlers = np.searchsorted(last_rows, row_edges[1:-1])
    return sorted({0, *straddlers.tolist(), *(straddlers + 1).tolist(), len(last_rows)})


def _floats(name: str, numbers: NDArray[Any]) -> Floats:
    if name.endswith("logprob"):
        return numbers
    if name != "value":
        return frozen(numbers, np.float64)
    return frozen(numbers, np.float32 if numbers.dtype == np.float32 else np.float64).reshape(len(numbers), -1)


def read_numbers(inputs: Inputs, argument: str, column: pl.Series, discount: Discount | None = None) -> pl.Series:
    """Some or all of an argument's rows, checked to be numbers."""
    label = inputs.labels[argument]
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
    if holds_numbers(dtype) or not len(column):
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


def _final_values(inputs: Inputs) -> pl.Series | None:
    # Only the stored column may be missing.
    if "final_value" in inputs.given or inputs.labels.get("final_value", "final_value") != "final_value":
        return inputs["final_value"]
    return None


def _ahead(inputs: Inputs, discount: Discount, rows: _Rows, final: pl.Series | None) -> Floats:
    """V' on each segment's last row."""
    index, ends = inputs.index, inputs.index.source_rows(rows.ends)
    endings = what_follows(index.terminated, final, ends)
    # A batch cut is no episode's end, so its flags may be null.
    if endings.is_unflagged.any() and (unflagged := np.isin(rows.ends[endings.is_unflagged], index.last_rows).sum()):
        raise TrajframeError(
            f"{unflagged_ends(int(unflagged))}, so it is unknown whether to bootstrap. Fill done or terminated."
        )
    segments = {"final_value": np.flatnonzero(endings.has_final), "value": np.flatnonzero(endings.lacks_final)}
    values = {}
    if len(finals := endings.finals):
        numbers = _checked(finals, inputs.labels["final_value"], heads=discount)
        values["final_value"] = numbers.to_numpy().reshape(len(finals), -1)
    if len(unvalued := segments["value"]):
        last_rows = rows.last_rows[unvalued]
        values["value"] = _at(inputs, "value", last_rows if rows.order is None else rows.order[last_rows], discount)
        doubt = doubts.final_value_missing if "final_value" in inputs.labels else doubts.final_value_not_given
        inputs.doubt(doubt, rows.ends[unvalued])

    ahead = np.zeros((len(ends), _heads(inputs, discount, rows, values)))
    for name, found in values.items():
        ahead[segments[name]] = found
    return ahead


def _heads(inputs: Inputs, discount: Discount, rows: _Rows, ends: Mapping[str, Floats]) -> int:
    """How many values a row has. `value` and `final_value` must agree on it."""
    widths = {name: values.shape[1] for name, values in ends.items()}
    if "value" in rows.columns:
        widths["value"] = rows.columns["value"].width
    elif (value := inputs.given.get("value")) is not None and not value.has_nulls():
        widths["value"] = _at(inputs, "value", np.zeros(1, np.int64), discount).shape[1]
    if len(set(widths.values())) > 1:
        raise TrajframeError(
            f"{inputs.labels['value']} has {widths['value']} heads, and {inputs.labels['final_value']} has "
            f"{widths['final_value']}. Give {option('final_value')} from the same critic, such as final_value_heads."
        )
    return max(widths.values(), default=1)


def _segment_ends(inputs: Inputs, final: pl.Series | None) -> Integers:
    """The episodes' last rows, and those with a final value whose next row has another `iteration`."""
    index = inputs.index
    if final is None or not len(inside := index.true_inside(Bits.present_in(final))):
        return index.last_rows
    inside = inside[is_stored(final.gather(index.source_rows(inside)))]
    iteration = inputs.boundaries.get("iteration")
    if iteration is None or iteration.null_count() == inputs.length:
        # A final value on every row is a column of next values, or a constant, and marks no cuts.
        if 0 < len(inside) < inputs.length - len(index.last_rows):
            inputs.doubt(doubts.cuts_unknown, index.last_rows[np.unique(np.searchsorted(index.last_rows, inside))])
        return index.last_rows
    here, after = (iteration.gather(index.source_rows(rows)) for rows in (inside, inside + 1))
    return merge_rows(index.last_rows, inside[(here != after).fill_null(False).to_numpy()])


def cut_off_rows(inputs: Inputs) -> Integers:
    """The last rows of episodes that do not end there. A table without flags cannot tell."""
    index = inputs.index
    if all(inputs.boundaries[name].null_count() == inputs.length for name in FLAGS if name in inputs.boundaries):
        return index.last_rows[:0]
    return index.last_rows[~index.flags_at(Bits.true_in(index.done), index.last_rows)]


def doubt_partial_sums(inputs: Inputs) -> None:
    """Have the user told of episodes that are cut off."""
    rows = cut_off_rows(inputs) if inputs.length else np.empty(0, np.int64)
    if not len(rows):
        return
    final = inputs.boundaries.get("final_value")
    has_final = what_follows(inputs.index.terminated, final, inputs.index.source_rows(rows)).has_final
    inputs.doubt(doubts.cut_off_at_final_value, rows[has_final])
    inputs.doubt(doubts.cut_off, rows[~has_final])


def _at(inputs: Inputs, argument: str, rows: Integers, discount: Discount) -> Floats:
    entries, label = inputs[argument].gather(rows), inputs.labels[argument]
    if entries.has_nulls():
        raise TrajframeError(
            f"{label} is null, and so is the final value, at the end of {counted(entries.null_count(), 'episode')} "
            f"that did not terminate. {_how_to_fill('value')}."
        )
    return _checked(entries, label, heads=discount).to_numpy().reshape(len(rows), -1)


def _as_column(out: Floats, discount: Discount) -> pl.Series:
    return pl.Series(arrow.from_numpy(out) if discount.is_list else out[:, 0])
