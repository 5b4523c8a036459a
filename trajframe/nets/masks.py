"""Action masks: which of a discrete space's choices are allowed in each state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.kernels.types import Flags, Integers
from trajframe.nets.features import choice_indices, choices
from trajframe.table import arrow
from trajframe.table.spaces import Space

MASK_COLUMN = "action_mask"


def require_maskable(space: Space) -> None:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise TrajframeError(f"an action mask needs Discrete or MultiDiscrete actions, not {space}.")


def as_masks(space: Space, values: Any) -> Flags:
    """A row of flags for each state, with a column for each choice. A MultiDiscrete's entries lie side by side.

    Takes a polars or Arrow column, an array, a list of rows, or a tuple with a batch for each entry. A row may itself
    be a tuple with an array for each entry, as Gymnasium's `sample` takes it. Every entry must allow some choice.
    """
    require_maskable(space)
    counts = choices(space)[1]
    width = int(counts.sum())
    try:
        array = _side_by_side(values, len(counts))
    except ValueError as error:
        raise TrajframeError(f"the action masks differ in shape. {space} needs {width} flags in each.") from error
    if array.ndim < 2 or array.size != len(array) * width:
        if array.shape == (0,):
            return np.empty((0, width), np.bool_)
        raise TrajframeError(
            f"the action masks have shape {array.shape}, but {space} needs a row of {width} flags for each state."
        )
    masks: Flags = array.reshape(len(array), width).astype(np.bool_)
    if array.dtype != np.bool_ and not np.array_equal(masks, array.reshape(masks.shape)):
        raise TrajframeError("an action mask may hold only 1 or True, for an allowed action, and 0 or False.")
    if not np.logical_or.reduceat(masks, np.cumsum(counts) - counts, axis=1).all():
        raise TrajframeError("an action mask allows no action. Each must allow at least one.")
    return masks


def count_choices(space: Space) -> int:
    """The flags in one state's mask."""
    return int(choices(space)[1].sum())


def are_allowed(space: Space, actions: NDArray[Any], masks: Flags) -> Flags:
    """Whether each row's mask allows its action."""
    counts = choices(space)[1]
    columns = choice_indices(space, actions, "action") + (np.cumsum(counts) - counts)
    return np.asarray(np.take_along_axis(masks, columns, axis=1).all(axis=1))


def mask_rows(masks: Flags | None, rows: slice | Integers) -> Flags | None:
    return None if masks is None else masks[rows]


def _side_by_side(values: Any, entries: int) -> NDArray[Any]:
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if not pa.types.is_struct(values.type):
            return arrow.to_numpy(values, MASK_COLUMN)
        values = tuple(values.flatten())
    if isinstance(values, Mapping):
        values = tuple(values.values())
    if entries > 1 and isinstance(values, tuple):
        return np.concatenate([_side_by_side(entry, 1) for entry in values], axis=-1)
    if entries > 1 and isinstance(values, list):
        return np.array([np.hstack(row) if isinstance(row, tuple | list) else row for row in values])
    return np.asarray(values)
