"""The conventions under which an episode of T steps has T + 1 rows, and how the row that is no step is known."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray


class ExtraRow(NamedTuple):
    """An episode's last row holds its final state. The `lagging` roles stand a row late, with the state they led to.

    So a lagging role has a filler on the episode's first row, and any other has one on its last.
    """

    name: str
    lagging: tuple[str, ...]
    meaning: str


RESET_FIRST = ExtraRow(
    "reset_first",
    ("reward", "action", "logprob"),
    "an episode's first row is only its reset, and a row's action and reward led to its state",
)
FINAL_LAST = ExtraRow("final_last", (), "an episode's last row is only its final state")
LATE_REWARDS = ExtraRow(
    "late_rewards", ("reward",), "a row's reward led to its state, and an episode's last row is its final state"
)
EXTRA_ROWS = {convention.name: convention for convention in (RESET_FIRST, FINAL_LAST, LATE_REWARDS)}


def is_blank(cells: pl.Series | NDArray[Any], *, or_zero: bool = True) -> NDArray[np.bool_]:
    """For each row, whether it holds nothing but nulls, NaN and zeros."""
    if isinstance(cells, np.ndarray):
        values = np.ma.filled(cells, 0)
    elif cells.dtype == pl.Struct:
        return np.asarray(np.all([is_blank(part, or_zero=or_zero) for part in cells.struct.unnest()], axis=0))
    elif cells.dtype == pl.List or cells.dtype == pl.String:
        return cells.is_null().to_numpy()
    else:
        values = cells.to_numpy()
    is_number = values == values
    return ~np.asarray((is_number & (values != 0) if or_zero else is_number).any(axis=tuple(range(1, values.ndim))))
