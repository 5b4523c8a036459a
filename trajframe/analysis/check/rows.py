"""Faults that show in a column's type, in one row, or in a row and the next."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.analysis.check.findings import PLACE, Finding, found_in
from trajframe.analysis.reshape import numeric_parts
from trajframe.errors import TrajframeError
from trajframe.kernels.types import Flags
from trajframe.table.boundaries import continues_episode, tells_episodes
from trajframe.table.flags import FLAGS, holds_numbers
from trajframe.table.spaces import NUMERIC, Space, as_batch, parts

# One of these that is null throughout a run is merely unknown.
OPTIONAL_COLUMNS = ("state", "action", "logprob", "value")

_NUMBERS = ("step", "reward", "logprob", "value", "final_value")

_MUST_BE_FINITE = (
    *("state", "action", "reward", "logprob", "value", "final_state", "final_value", "next_state"),
    *("advantage", "returns", "lambda_returns"),
)
# Enough for a bound or a state that was once rounded to float32.
_ROUNDING = 1e-5


def _where(rows: pl.DataFrame, offends: pl.Expr | pl.Series) -> pl.DataFrame:
    mask = offends if isinstance(offends, pl.Series) else rows.select(offends).to_series()
    return rows[list(PLACE)].filter(mask) if mask.any() else pl.DataFrame()


def is_known(rows: pl.DataFrame, column: str) -> bool:
    return column in rows.columns and rows[column].null_count() < rows.height


def unusable_columns(schema: pl.Schema) -> Iterator[Finding]:
    """Faults that leave nothing else to check."""
    for name in (name for name in (*_NUMBERS, *FLAGS) if name in schema and not holds_numbers(schema[name])):
        kind = "flags" if name in FLAGS else "numbers"
        yield Finding("error", "wrong_type", f"{name} holds {schema[name]}, not {kind}", subject=name)
    for name in (name for name in ("run", "episode") if name in schema and schema[name].is_nested()):
        yield Finding("error", "wrong_type", f"{name} holds {schema[name]}, not numbers or text", subject=name)
    if not tells_episodes(schema):
        message = "nothing tells episodes apart: there is no done, terminated, truncated, episode or step column"
        yield Finding("error", "missing_column", message, subject="done")


def nulls(rows: pl.DataFrame) -> Iterator[Finding]:
    for column in (name for name in ("reward", *OPTIONAL_COLUMNS) if name in rows.columns and rows[name].has_nulls()):
        severity = "error" if column == "reward" else "warning"
        yield from found_in(_where(rows, rows[column].is_null()), severity, "null", f"{column} is null", column)


def not_finite(rows: pl.DataFrame) -> Iterator[Finding]:
    for column in (name for name in _MUST_BE_FINITE if is_known(rows, name)):
        offends = _has_not_finite(rows[column])
        if column == "final_value":  # nothing reads it after a termination
            offends &= ~rows["terminated"].to_numpy()
        offending = _where(rows, pl.Series(offends))
        yield from found_in(offending, "error", "not_finite", f"{column} is NaN or infinite", column)


def _has_not_finite(column: pl.Series) -> Flags:
    if column.dtype.is_float():
        return np.asarray(~np.isfinite((column.fill_null(0) if column.has_nulls() else column).to_numpy()))
    offends = np.zeros(len(column), np.bool_)
    if isinstance(column.dtype, pl.Struct):
        for field in column.struct.unnest():
            offends |= _has_not_finite(field)
    elif isinstance(column.dtype, pl.Array | pl.List) and _holds_floats(column.dtype):
        present = column.drop_nulls() if column.has_nulls() else column
        if (inner := _has_not_finite(present.explode())).any():
            lengths = present.list.len() if isinstance(column.dtype, pl.List) else present.arr.len()
            offends[np.repeat(column.is_not_null().arg_true(), lengths)[inner]] = True
    return offends


def _holds_floats(dtype: object) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_holds_floats(field.dtype) for field in dtype.fields)
    return (
        _holds_floats(dtype.inner)
        if isinstance(dtype, pl.Array | pl.List)
        else isinstance(dtype, pl.DataType) and dtype.is_float()
    )


def flags_disagree(rows: pl.DataFrame) -> Iterator[Finding]:
    offending = _where(rows, pl.col("done") != (pl.col("terminated") | pl.col("truncated")))
    yield from found_in(offending, "error", "flags_disagree", "done is not `terminated or truncated`")


def no_final_value(rows: pl.DataFrame) -> Iterator[Finding]:
    if is_known(rows, "value"):
        missing = pl.col("final_value").is_null() if "final_value" in rows.columns else pl.lit(True)
        offending = _where(rows, pl.col("truncated") & ~pl.col("terminated") & pl.col("value").is_not_null() & missing)
        message = "a truncated episode has no final_value, so estimators must bootstrap from its last value"
        yield from found_in(offending, "warning", "no_final_value", message)


def state_jumps(rows: pl.DataFrame) -> Iterator[Finding]:
    """`rows` are in key order."""
    goes_on = continues_episode(rows.schema).shift(-1)
    for column in (name for name in ("next_state", "final_state") if is_known(rows, name) and is_known(rows, "state")):
        given = pl.col(column).is_not_null() & pl.col("state").is_not_null().shift(-1)
        places = rows.select((goes_on & given).arg_true()).to_series()
        if places.is_empty():
            continue
        offending = rows.select(PLACE)[places].filter(_differ(rows[column][places], rows["state"][places + 1]))
        yield from found_in(offending, "error", "state_jump", f"{column} is not the following row's state", column)


def _differ(first: pl.Series, second: pl.Series) -> Flags:
    left, right = numeric_parts(first), numeric_parts(second)
    if left is None or right is None:
        return first.ne_missing(second).to_numpy() if first.dtype == second.dtype else np.zeros(len(first), np.bool_)
    if [part.shape for part in left] != [part.shape for part in right]:
        return np.ones(len(first), np.bool_)
    same = [
        (
            np.isclose(a, b, _ROUNDING, _ROUNDING**2, equal_nan=True) if "f" in a.dtype.kind + b.dtype.kind else a == b
        ).all(1)
        for a, b in zip(left, right, strict=True)
    ]
    return np.asarray(~np.logical_and.reduce(same))


def outside_spaces(
    rows: pl.DataFrame, observation_space: Space | None, action_space: Space | None
) -> Iterator[Finding]:
    """A terminal state may lie outside its space, and so may a Box action, which is stored before clipping."""
    for column, space in (("state", observation_space), ("action", action_space)):
        if space is not None and is_known(rows, column):
            present = rows.select(*PLACE, column).drop_nulls(column)
            yield from _outside(present, present[column], space, column)


def _outside(rows: pl.DataFrame, column: pl.Series, space: Space, name: str) -> Iterator[Finding]:
    if (inner := parts(space)) is not None:
        fields = column.struct.fields if isinstance(column.dtype, pl.Struct) else []
        if set(map(str, inner)) - set(fields):
            yield from found_in(rows, "error", "outside_space", f"{name} lacks parts of the space {space}", name)
            return
        for key, part in inner.items():
            yield from _outside(rows, column.struct.field(str(key)), part, f"{name}.{key}")
    elif isinstance(space, NUMERIC):
        try:
            values = as_batch(space, column, name)
        except TrajframeError as error:
            yield from found_in(rows, "error", "outside_space", str(error).rstrip("."), name)
            return
        yield from _out_of_bounds(rows, values.reshape(len(values), -1), space, name)


def _out_of_bounds(rows: pl.DataFrame, values: NDArray[Any], space: Space, name: str) -> Iterator[Finding]:
    is_box = isinstance(space, spaces.Box)
    if is_box and name.partition(".")[0] == "action":
        return
    low, high = (np.broadcast_to(bound, space.shape or ()).reshape(-1) for bound in _bounds(space))
    if is_box and low.dtype.kind == "f":
        outside = (values < low - _ROUNDING * (1 + np.abs(low))) | (values > high + _ROUNDING * (1 + np.abs(high)))
    else:
        outside = (values < low) | (values > high)
        if values.dtype.kind == "f" and not is_box:
            outside |= values != np.floor(values)
    if outside.any():
        row, entry = np.unravel_index(outside.argmax(), outside.shape)
        label = f"{name}[{entry}]" if len(low) > 1 else name
        kind = "" if is_box else "whole numbers from "
        message = f"{label} is {values[row, entry]:g}, outside its space ({kind}{low[entry]:g} to {high[entry]:g})"
        yield from found_in(
            rows.select(PLACE).filter(outside.any(1)),
            "warning" if is_box else "error",
            "outside_space",
            message,
            name,
        )


def _bounds(space: Space) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    return (space.start, space.start + space.nvec - 1) if isinstance(space, spaces.MultiDiscrete) else (0, 1)


def positive_logprobs(rows: pl.DataFrame, action_space: Space | None) -> Iterator[Finding]:
    """A density may exceed 1, so only discrete actions are held to this."""
    if not is_known(rows, "logprob"):
        return
    if action_space is not None:
        is_discrete = _is_discrete(action_space)
    else:
        actions = numeric_parts(rows["action"].drop_nulls()) if is_known(rows, "action") else None
        is_discrete = actions is not None and all(part.dtype.kind != "f" for part in actions)
    if is_discrete:
        offending = _where(rows, pl.col("logprob").cast(pl.Float64).fill_nan(0) > _ROUNDING)
        yield from found_in(offending, "error", "positive_logprob", "a discrete action's logprob is above 0")


def _is_discrete(space: Space) -> bool:
    if (inner := parts(space)) is not None:
        return all(map(_is_discrete, inner.values()))
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
