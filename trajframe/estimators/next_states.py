"""The state that each step led to."""

import math

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError
from trajframe.estimators.arguments import Inputs, over_episodes
from trajframe.table import arrow
from trajframe.table.endings import is_stored


def next_state() -> pl.Expr:
    """`next_state`, of exactly `state`'s type: the next step's state, and `final_state` on an episode's last row.

    It is null where the table has neither.

    >>> steps = pl.DataFrame({"state": [0, 1, 5], "final_state": [None, 2, None], "done": [0, 1, 0]})
    >>> steps.select(tj.next_state())["next_state"].to_list()
    [1, 2, None]
    """
    columns = {"state": "state", "final_state": "final_state"}
    return over_episodes(_next_states, pl.dtype_of("state"), columns).alias("next_state")


def _next_states(inputs: Inputs) -> pl.Series:
    states = inputs["state"]
    if not inputs.length:
        return states
    index = inputs.index
    order = index.source_rows(np.arange(inputs.length)).astype(np.int64, copy=False)
    source, known = np.roll(order, -1), np.ones(inputs.length, np.bool_)
    known[index.last_rows] = False
    if "final_state" in inputs.given:
        ends = index.last_rows[is_stored(inputs["final_state"].gather(order[index.last_rows]))]
        source[ends], known[ends] = inputs.length + np.arange(len(ends)), True
        if len(ends):
            states = pl.concat([states, as_states(inputs["final_state"].gather(order[ends]), states.dtype)])
    return states.gather(pl.Series(arrow.masked(index.restore(np.where(known, source, 0)), index.restore(known))))


def as_states(finals: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Entries of `final_state`, none of them null, in `state`'s type."""
    try:
        return _unflatten(finals, dtype)
    except pl.exceptions.PolarsError as error:
        raise TrajframeError(f"final_state ({finals.dtype}) does not fit state ({dtype}). Mend or drop it.") from error


def _unflatten(finals: pl.Series, dtype: pl.DataType) -> pl.Series:
    if finals.dtype == dtype:
        return finals
    if isinstance(dtype, pl.Struct):
        fields = [_unflatten(finals.struct.field(part.name), part.dtype) for part in dtype.fields]  # type: ignore[arg-type]
        return pl.DataFrame(fields).to_struct(finals.name)
    if isinstance(dtype, pl.Array) and isinstance(finals.dtype, pl.List) and not finals.dtype.inner.is_nested():
        finals = finals.list.to_array(math.prod(dtype.shape)).reshape((len(finals), *dtype.shape))
    return finals.cast(dtype)
