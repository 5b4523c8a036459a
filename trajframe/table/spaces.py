"""Values of Gymnasium spaces as NumPy batches and as Arrow columns.

A batch has a row for each value: an array, or a dict or tuple of batches for a Dict or Tuple space. Values of no fixed
shape (Text, Sequence, Graph, OneOf) are held as plain Python data in an object array.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.table import arrow
from trajframe.table.schema import final_type

Space: TypeAlias = spaces.Space[Any]
SpaceValues: TypeAlias = Any

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts(space: Space) -> dict[Any, Space] | None:
    """The subspaces of a Dict by key or of a Tuple by position; None for other spaces."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves(space: Space, batch: SpaceValues = None) -> list[tuple[Space, Any]]:
    """Each innermost space with its part of `batch`, in the space's order."""
    if (inner := parts(space)) is None:
        return [(space, batch)]
    return [leaf for key, part in inner.items() for leaf in leaves(part, None if batch is None else batch[key])]


def map_batches(function: Callable[..., Any], *batches: SpaceValues) -> SpaceValues:
    """Apply `function` to the corresponding arrays of batches that have one structure."""
    if isinstance(batches[0], dict):
        return {key: map_batches(function, *(batch[key] for batch in batches)) for key in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(map_batches(function, *group) for group in zip(*batches, strict=True))
    return function(*batches)


def take(batch: SpaceValues, rows: Any) -> SpaceValues:
    """The rows that a slice, a mask or an array of positions chooses."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":  # several times as fast as indexing
        return map_batches(lambda array: array.take(rows, axis=0), batch)
    return map_batches(lambda array: array[rows], batch)


def are_equal(space: Space, one: SpaceValues, other: SpaceValues) -> bool:
    """Whether two batches hold the same values. NaN equals NaN."""
    pairs = zip(leaves(space, one), leaves(space, other), strict=True)
    return all(np.array_equal(first, second, equal_nan=first.dtype.kind == "f") for (_, first), (_, second) in pairs)


def concatenate(batches: Sequence[SpaceValues]) -> SpaceValues:
    return map_batches(lambda *arrays: np.concatenate(arrays), *batches)


def _rebuild(space: Space, built: dict[Any, SpaceValues]) -> SpaceValues:
    return built if isinstance(space, spaces.Dict) else tuple(built.values())


def stored_dtype(space: Space) -> np.dtype[Any]:
    return np.dtype(np.int64 if isinstance(space, spaces.Discrete) else space.dtype)


def empty(space: Space, length: int) -> SpaceValues:
    """A batch to fill with `put`."""
    if (inner := parts(space)) is not None:
        return _rebuild(space, {key: empty(part, length) for key, part in inner.items()})
    if isinstance(space, NUMERIC):
        return np.zeros((length, *(space.shape or ())), stored_dtype(space))
    return np.empty(length, object)


def conform(space: Space, values: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
    """Values of a numeric space in its stored dtype and its shape, after the `leading` axes. They may not be a copy.

    Axes of length 1 may come and go, and either a value or the space may be flat. Raises ValueError for any other
    shape, in which the entries would change places, and for numbers that a space of whole numbers cannot hold.
    """
    given, shape, dtype = np.asarray(values), (*leading, *(space.shape or ())), stored_dtype(space)
    if given.shape != shape:
        axes, outer, inner = (
            [size for size in each if size != 1] for each in (given.shape, leading, shape[len(leading) :])
        )
        own = axes[len(outer) :]
        keeps_places = axes[: len(outer)] == outer and (own == inner or 1 in (len(own), len(inner)))
        if not keeps_places or given.size != math.prod(shape):
            raise ValueError(f"its shape is {given.shape}, not {shape}")
        given = given.reshape(shape)
    if given.dtype == dtype:
        return given
    with suppress(TypeError, ValueError, OverflowError), np.errstate(invalid="ignore"):
        stored = given.astype(dtype)
        if dtype.kind == "f" or np.array_equal(stored, given):
            return stored
    raise ValueError(f"{np.array2string(given, threshold=8)} cannot be held as {dtype}")


def put(space: Space, batch: SpaceValues, row: int, value: Any) -> None:
    """Copy one value into a batch. Raises ValueError, TypeError or LookupError if it does not fit."""
    if type(value) is np.ndarray and value.shape == space.shape and value.dtype == batch.dtype:
        batch[row] = value
    elif (inner := parts(space)) is not None:
        for key, part in inner.items():
            put(part, batch[key], row, value[key])
    elif isinstance(space, NUMERIC):
        batch[row] = conform(space, value)
    else:
        batch[row] = _plain(space, value)


def stack(space: Space, values: Sequence[Any]) -> SpaceValues:
    batch = empty(space, len(values))
    for row, value in enumerate(values):
        put(space, batch, row, value)
    return batch


def _plain(space: Space, value: Any) -> Any:
    """One value as the Python data that Arrow reads as `arrow_type(space)`."""
    if (inner := parts(space)) is not None:
        return {str(key): _plain(part, value[key]) for key, part in inner.items()}
    if isinstance(space, NUMERIC):
        return conform(space, value).tolist()
    if isinstance(space, spaces.Sequence):
        return (
            _plain_batch(space.feature_space, value) if space.stack else [_plain(space.feature_space, x) for x in value]
        )
    if isinstance(space, spaces.OneOf):
        return {"index": int(value[0]), str(int(value[0])): _plain(space.spaces[value[0]], value[1])}
    if isinstance(space, spaces.Graph):
        has_edges = space.edge_space is not None and value.edges is not None
        return {
            "nodes": _plain_batch(space.node_space, value.nodes),
            "edges": _plain_batch(space.edge_space, value.edges) if has_edges else None,
            "edge_links": None if value.edge_links is None else value.edge_links.tolist(),
        }
    return str(value)


def _plain_batch(space: Any, batch: Any) -> list[Any]:
    """Values of `space` that are stacked as a vector environment stacks them."""
    if isinstance(space, NUMERIC):
        return list(conform(space, batch, (len(batch),)).tolist())
    if (inner := parts(space)) is None:
        return [_plain(space, item) for item in batch]
    columns = [_plain_batch(part, batch[key]) for key, part in inner.items()]
    return [dict(zip(map(str, inner), row, strict=True)) for row in zip(*columns, strict=True)]


def arrow_type(space: Space) -> pa.DataType:
    if (inner := parts(space)) is not None:
        return pa.struct([(str(key), arrow_type(part)) for key, part in inner.items()])
    if isinstance(space, NUMERIC):
        return arrow.from_numpy(empty(space, 0)).type
    if isinstance(space, spaces.Text):
        return pa.string()
    if isinstance(space, spaces.Sequence):
        return pa.list_(arrow_type(space.feature_space))
    if isinstance(space, spaces.OneOf):
        return pa.struct([("index", pa.int64()), *((str(i), arrow_type(part)) for i, part in enumerate(space.spaces))])
    if isinstance(space, spaces.Graph):
        edge = pa.int64() if space.edge_space is None else arrow_type(space.edge_space)
        items = {"nodes": arrow_type(space.node_space), "edges": edge, "edge_links": pa.list_(pa.int64())}
        return pa.struct([(name, pa.list_(item)) for name, item in items.items()])
    raise TrajframeError(f"cannot store values of the space {space}. Wrap the environment to use Gymnasium's spaces.")


def to_arrow(space: Space, batch: SpaceValues, *, flat: bool = False) -> pa.Array:
    """A batch as a `state` or `action` column or, with `flat`, as the values of a `final_state` column."""
    if (inner := parts(space)) is not None:
        fields = [to_arrow(part, batch[key], flat=flat) for key, part in inner.items()]
        return pa.StructArray.from_arrays(fields, [str(key) for key in inner])
    if isinstance(space, NUMERIC):
        return arrow.flat_lists(batch) if flat else arrow.from_numpy(batch)
    column = pa.array(batch.tolist(), arrow_type(space))
    return flatten_states(column) if flat else column


def flatten_states(states: pa.Array) -> pa.Array:
    """A column of `state`'s type in that of `final_state`. Nulls stay null."""
    if pa.types.is_struct(states.type):
        fields = [flatten_states(field) for field in states.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in states.type], mask=states.is_null())
    if not pa.types.is_fixed_size_list(states.type):
        return states
    present = np.flatnonzero(arrow.to_numpy(states.is_valid()))
    entries, width = states, 1
    while pa.types.is_fixed_size_list(entries.type):
        entries, width = entries.flatten(), width * entries.type.list_size
    offsets = arrow.from_numpy(np.arange(len(present) + 1, dtype=np.int32) * width)
    lists = pa.ListArray.from_arrays(offsets, entries, type=final_type(states.type))
    return arrow.scatter(lists, present, len(states))


def as_batch(space: Space, values: Any, name: str) -> SpaceValues:
    """`values` as a batch of a numeric space, or of a Dict or Tuple of them, keeping their dtypes.

    Takes a polars or Arrow column (of `state`'s or `final_state`'s type), a batch, or a list of single values.
    """
    if hasattr(values, "to_arrow"):
        values = arrow.from_polars(values)
    is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
    if (inner := parts(space)) is None:
        return _shaped(space, arrow.to_numpy(values, name) if is_arrow else values, name)
    try:
        if is_arrow:
            values = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
        if isinstance(values, list):
            found = {key: [value[key] for value in values] for key in inner}
        else:
            by_name = (isinstance(values, Mapping) and isinstance(space, spaces.Tuple)) or is_arrow
            found = {key: values[str(key) if by_name else key] for key in inner}
    except (LookupError, TypeError, AttributeError) as error:
        raise TrajframeError(f"{name} does not have the parts of the space {space}.") from error
    return _rebuild(space, {key: as_batch(part, found[key], f"{name}.{key}") for key, part in inner.items()})


def _shaped(space: Space, values: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise TrajframeError(f"the rows of {name} differ in shape, but the space is {space}.") from error
    if array.dtype.kind not in "biuf":
        raise TrajframeError(f"{name} holds {array.dtype}, not numbers.")
    shape = space.shape or ()
    is_flat = array.ndim in (1, 2) and math.prod(array.shape[1:]) == math.prod(shape)
    if array.ndim == 0 or not (array.shape[1:] == shape or is_flat or len(array) == 0):
        raise TrajframeError(
            f"{name} has shape {array.shape}, but the space {space} needs a row of shape {shape} for each step."
        )
    return array.reshape(len(array), *shape)
