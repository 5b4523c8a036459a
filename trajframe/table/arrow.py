"""NumPy arrays to Arrow and back, without copies where the layouts agree.

`pa.array` and `to_numpy` import pandas where it is installed, which takes longer than collecting a million steps, so
numbers go through their buffers.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.errors import TrajframeError


def empty(length: int, dtype: type[np.generic]) -> NDArray[Any]:
    """From Arrow's pool, which reuses memory. Fresh pages from the system cost more than an estimator does."""
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """An entry for each row of `values`: a number, or a (nested) Array for further dimensions.

    What a `numpy.ma` mask covers is null: the whole row, if the mask covers all of it.
    """
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == np.bool_ else flat
    gaps = np.ma.getmaskarray(values) if type(values) is not np.ndarray and np.ma.is_masked(values) else None
    present = None if gaps is None else from_numpy(~gaps.reshape(-1)).buffers()[1]
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), flat.size, [present, pa.py_buffer(data)])
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    if gaps is not None and values.ndim > 1:
        return array.take(masked(np.arange(len(values)), np.asarray(~gaps.reshape(len(values), -1).all(axis=1))))
    return array


def concatenate(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate`, except that a `numpy.ma` mask is kept."""
    join: Any = np.concatenate if all(type(array) is np.ndarray for array in arrays) else np.ma.concatenate
    joined: NDArray[Any] = join(arrays)
    return joined


def from_polars(rows: Any, **options: Any) -> Any:
    """A DataFrame or a Series that may hold Structs or Arrays, as Arrow.

    polars 1.35 gives a slice of either that has nulls the wrong offset, so such a column is copied first.
    """
    if hasattr(rows, "get_columns"):
        return rows.with_columns(map(_unsliced, rows.get_columns())).to_arrow(**options)
    return _unsliced(rows).to_arrow(**options)


def _unsliced(column: Any) -> Any:
    return column.gather(np.arange(len(column))) if _has_nested_nulls(column) else column


def _has_nested_nulls(column: Any) -> bool:
    if hasattr(column.dtype, "fields"):
        return bool(column.has_nulls()) or any(map(_has_nested_nulls, column.struct.unnest()))
    return hasattr(column.dtype, "shape") and bool(column.has_nulls())


def to_numpy(column: pa.Array | pa.ChunkedArray, name: str = "a column") -> NDArray[Any]:
    """Numbers or flags, or Arrays or equally long Lists of them, as one array with a row for each entry.

    The result may be read-only. Nulls are refused.
    """
    array = column
    if isinstance(column, pa.ChunkedArray):
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = [len(array)]
    while True:
        if array.null_count:
            raise TrajframeError(f"{name} has nulls. Fill them, or filter out their episodes.")
        if pa.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            lengths = np.diff(to_numpy(array.offsets)) if len(array) else np.zeros(1, int)
            if lengths.min() != lengths.max():
                raise TrajframeError(f"{name} holds lists of {lengths.min()} to {lengths.max()} entries, not one size.")
            shape.append(int(lengths[0]))
        else:
            return _numbers(array, name).reshape(shape)
        array = array.flatten()


def _numbers(array: pa.Array, name: str) -> NDArray[Any]:
    kind = array.type
    if pa.types.is_boolean(kind):
        bits = np.frombuffer(array.buffers()[1] or b"", np.uint8)
        return np.unpackbits(bits, count=array.offset + len(array), bitorder="little")[array.offset :].view(np.bool_)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        raise TrajframeError(f"{name} holds {kind}, not numbers.")
    family = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    numbers = np.frombuffer(array.buffers()[1] or b"", f"{family}{kind.byte_width}", array.offset + len(array))
    return numbers[array.offset :]


def flat_lists(values: NDArray[Any]) -> pa.Array:
    """Like `from_numpy`, with each row's entries in one flat List."""
    if values.ndim == 1:
        return from_numpy(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * math.prod(values.shape[1:])
    return pa.ListArray.from_arrays(from_numpy(offsets), from_numpy(values.reshape(-1)))


def scatter(values: pa.Array, rows: NDArray[np.integer[Any]], length: int) -> pa.Array:
    """A column of `length` entries that has `values` at `rows` and is null elsewhere."""
    source, present = np.zeros(length, np.int32), np.zeros(length, np.bool_)
    source[rows], present[rows] = np.arange(len(rows)), True
    return values.take(masked(source, present))


def masked(numbers: NDArray[Any], present: NDArray[np.bool_]) -> pa.Array:
    """`numbers`, null where not `present`."""
    array = from_numpy(numbers)
    return pa.Array.from_buffers(array.type, len(array), [from_numpy(present).buffers()[1], array.buffers()[1]])
