"""States as the rows of numbers that a network reads."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, option
from trajframe.kernels.types import Integers
from trajframe.table.spaces import NUMERIC, Space, SpaceValues, leaves

# Encoded states, a row each, before they are normalised: floats, or bytes where those suffice.
Features = NDArray[Any]

MOST_FEATURES = 2**20
_ONE_HOT = (spaces.Discrete, spaces.MultiDiscrete)


def without_network() -> str:
    """The remedy for a space that no network can serve."""
    return f"To collect, use {option('policy', 'random')}."


def choices(space: Any) -> tuple[Integers, Integers]:
    """For each entry of a space of whole numbers: its least value, and how many values it can take."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.reshape(-1).astype(np.int64), space.nvec.reshape(-1).astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), np.int64), np.full(math.prod(space.shape), 2)
    low, high = (bound.reshape(-1).astype(np.int64) for bound in (space.low, space.high))
    return low, high - low + 1


def choice_indices(space: Space, values: NDArray[Any], name: str) -> Integers:
    """Values of a space of whole numbers as [rows, entries] indices from 0. Any outside the space is an error."""
    start, count = choices(space)
    shifted = values.reshape(len(values), len(start)) - start
    valid = (shifted >= 0) & (shifted < count)
    if shifted.dtype.kind == "f":
        valid &= shifted == np.floor(shifted)
    if not valid.all():
        raise TrajframeError(f"the {name} {values[np.argmin(valid.all(axis=1))]} is outside the space {space}.")
    indices: Integers = shifted.astype(np.int64, copy=False)
    return indices


def count_features(space: Space) -> int:
    """The width of `encode`'s rows. A space that no network can read is an error."""
    width = 0
    for leaf, _ in leaves(space):
        if not isinstance(leaf, NUMERIC):
            raise TrajframeError(f"a network cannot read states from {leaf}. {without_network()}")
        width += int(choices(leaf)[1].sum()) if isinstance(leaf, _ONE_HOT) else math.prod(leaf.shape or ())
    if not 0 < width <= MOST_FEATURES:
        raise TrajframeError(
            f"states from this space make {width:,} inputs, and a network takes 1 to {MOST_FEATURES:,}. "
            f"{without_network()}"
        )
    return width


def encode(space: Space, states: SpaceValues) -> Features:
    """A row for each state: Box and MultiBinary flattened, Discrete and MultiDiscrete one-hot, parts side by side."""
    if isinstance(space, spaces.Box):
        is_ready = states.ndim == 2 and states.dtype.char in "fdB" and states.flags.c_contiguous
        return states if is_ready else _encode_leaf(space, states)
    return np.concatenate([_encode_leaf(leaf, values) for leaf, values in leaves(space, states)], axis=1)


def _encode_leaf(space: Space, values: NDArray[Any]) -> Features:
    if isinstance(space, _ONE_HOT):
        count = choices(space)[1]
        one_hot = np.zeros((len(values), int(count.sum())), np.uint8)
        np.put_along_axis(one_hot, choice_indices(space, values, "state") + (np.cumsum(count) - count), 1, axis=1)
        return one_hot
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    # Few dtypes mean few compiled kernels.
    return np.ascontiguousarray(rows, None if rows.dtype.char in "fdB" else np.float64)
