"""What follows an episode's last row: nothing, a stored final state or value, or something unknown."""

from typing import NamedTuple

import numpy as np
import polars as pl

from trajframe.errors import counted, warn
from trajframe.kernels.types import Flags, Integers


class Endings(NamedTuple):
    """What follows some last rows, as flags with an entry for each.

    terminated: nothing follows, whatever the final column holds.
    has_final: the episode goes on, and the final column holds what came next.
    is_unflagged: no flag tells whether the episode terminated. It is taken to go on.
    finals: the final column's entries where `has_final`.
    """

    terminated: Flags
    has_final: Flags
    is_unflagged: Flags
    finals: pl.Series

    @property
    def lacks_final(self) -> Flags:
        """The episode goes on, and what came next is not stored."""
        return ~(self.terminated | self.has_final)

    def warn_if_unflagged(self) -> None:
        if count := int(self.is_unflagged.sum()):
            warn(f"{unflagged_ends(count)}, so it is assumed that they did not terminate. Fill done or terminated.")


def what_follows(terminated: pl.Series, final: pl.Series | None, last_rows: Integers) -> Endings:
    """The endings at `last_rows` of a table.

    `terminated` is the table's column as `flags` works it out. `final` is its `final_state` or `final_value`, or None
    if it has no such column.
    """
    from trajframe.table.chunks import Bits  # loads numba, which importing a file does without

    rows, none = np.asarray(last_rows, np.int64), np.zeros(len(last_rows), np.bool_)
    ended = Bits.true_in(terminated).at(rows) if len(rows) else none
    is_unflagged = terminated.gather(rows).is_null().to_numpy() if terminated.has_nulls() else none
    has_final, finals = none.copy(), pl.Series()
    if final is not None and len(going_on := np.flatnonzero(~ended)):
        finals = final.gather(rows[going_on])
        has_final[going_on] = stored = is_stored(finals)
        finals = finals if stored.all() else finals.filter(stored)
    return Endings(ended, has_final, is_unflagged, finals)


def is_stored(finals: pl.Series) -> Flags:
    """Which rows hold a final state or value. A null does not, nor does a row of only NaN, which is NumPy's null."""
    if finals.dtype.is_float():
        return np.asarray(~np.isnan(finals.to_numpy()))
    if isinstance(finals.dtype, pl.Struct):
        return np.asarray(np.any([is_stored(field) for field in finals.struct.unnest()], axis=0))
    stored: Flags = finals.is_not_null().to_numpy(writable=True)
    if isinstance(finals.dtype, pl.Array | pl.List) and not finals.dtype.inner.is_integer() and stored.any():
        lists = finals.drop_nulls().arr.to_list() if isinstance(finals.dtype, pl.Array) else finals.drop_nulls()
        lengths = lists.list.len().to_numpy().astype(np.int64)
        if len(lengths := lengths[is_filled := lengths > 0]):
            entries = is_stored(lists.filter(is_filled).explode())
            stored[np.flatnonzero(stored)[is_filled]] = np.logical_or.reduceat(entries, np.cumsum(lengths) - lengths)
    return stored


def unflagged_ends(count: int) -> str:
    return f"done is null at the end of {counted(count, 'episode')}"
