"""Chosen keys of Gymnasium's `info` as columns."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajframe.errors import TrajframeError, warn
from trajframe.table import arrow
from trajframe.table.copies import host
from trajframe.table.schema import COLUMNS

# The whole numbers that each type of column holds exactly, in the order that the types are preferred.
_EXACT = {"int64": (-(2**63), 2**63 - 1), "uint64": (0, 2**64 - 1), "float64": (-(2**53), 2**53)}
# An array of this many entries keeps its own dtype. An image would take eight times the room as Int64.
LARGE_ARRAY_ENTRIES = 1024


class _Value(NamedTuple):
    """`kind` is "text", "bool", "whole" or "real". `least` and `most` bound a whole number's entries.

    `narrow` is the dtype of a large array whose entries take less than 64 bits.
    """

    kind: str
    shape: tuple[int, ...] = ()
    least: int = 0
    most: int = 0
    narrow: np.dtype[Any] | None = None


@dataclass
class _ColumnType:
    """`dtype` is "text" or a NumPy dtype's name. `reach` is the size of the largest whole number so far.

    The column is stored as `narrow` in place of `dtype` for as long as all its values have that dtype.
    """

    dtype: str
    shape: tuple[int, ...]
    narrow: np.dtype[Any] | None
    reach: int = 0

    @classmethod
    def of(cls, first: _Value, values: list[_Value]) -> "_ColumnType":
        if first.kind != "whole":
            return cls("float64" if first.kind == "real" else first.kind, first.shape, first.narrow)
        is_huge = any(value.most > _EXACT["int64"][1] for value in values)
        return cls("uint64" if is_huge else "int64", first.shape, first.narrow)

    def widen_for(self, values: list[_Value]) -> None:
        """Whole numbers become floats when a float comes, unless that would round one."""
        if self.dtype in ("int64", "uint64"):
            self.reach = max([self.reach, *(max(-value.least, value.most) for value in values if self.holds(value))])
            has_float = any(value.kind == "real" and value.shape == self.shape for value in values)
            if has_float and self.reach <= _EXACT["float64"][1]:
                self.dtype = "float64"
        for value in filter(self.holds, values) if self.narrow is not None else ():
            if value.narrow is None or value.narrow != self.narrow:
                self.narrow = None
                return

    def holds(self, value: _Value) -> bool:
        if value.shape != self.shape:
            return False
        if value.kind == "whole" and self.dtype in _EXACT:
            return _EXACT[self.dtype][0] <= value.least and value.most <= _EXACT[self.dtype][1]
        return self.dtype == ("float64" if value.kind == "real" else value.kind)


class InfoColumns:
    """Turns each key's values into a column. It has the key's name, after `prefix` if that name is `taken`.

    Whole numbers are Int64, other numbers Float64, flags Boolean, text String, and arrays an Array of those, as the
    first value decides. Whole numbers become Float64 once a float comes. A value that is missing is null. So is one
    that its column cannot hold exactly, with a warning. Large arrays keep their dtype until one of another comes.

    `copied_bytes` counts the arrays that `pick` has copied, so that callers can bound their batches.
    """

    def __init__(self, keys: Iterable[str], *, prefix: str = "", taken: Collection[str] = ()) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
        if odd := [key for key in self.keys if not isinstance(key, str)]:
            raise TrajframeError(f"an info key must be text, not {odd[0]!r}.")
        self.names = tuple(prefix + key if key in taken else key for key in self.keys)
        if clashes := [name for name in self.names if name in COLUMNS or name in taken or self.names.count(name) > 1]:
            raise TrajframeError(
                f"the info key {clashes[0]!r} is the name of a standard column, or of another. Rename it in a wrapper."
            )
        self._types: dict[str, _ColumnType] = {}
        self._warned: set[str] = set()
        self.copied_bytes = 0

    def pick(self, info: Mapping[str, Any]) -> tuple[Any, ...]:
        """A copy of each key's value in one step's info."""
        return tuple(self._copied(lookup(info, key)) for key in self.keys)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self.copied_bytes += value.nbytes
        return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple | dict) else value

    def columns(self, picked: Sequence[tuple[Any, ...]]) -> dict[str, pa.Array]:
        """The columns for rows from `pick`. A key that has never had a value has no column yet."""
        built = (self._column(key, [row[index] for row in picked]) for index, key in enumerate(self.keys))
        return {name: column for name, column in zip(self.names, built, strict=True) if column is not None}

    def warn_of_unseen(self) -> None:
        if unseen := [key for key in self.keys if key not in self._types]:
            warn(f"no step's info had {', '.join(map(repr, unseen))}, so there is no such column.")

    def _column(self, key: str, values: list[Any]) -> pa.Array | None:
        present = {row: _describe(value) for row, value in enumerate(values) if value is not None}
        distinct = list(dict.fromkeys(present.values()))
        if key not in self._types:
            if not distinct:
                return None
            self._types[key] = _ColumnType.of(distinct[0], distinct)
        column = self._types[key]
        column.widen_for(distinct)
        fitting = set(filter(column.holds, distinct))
        rows = [row for row, value in present.items() if value in fitting]
        if len(rows) < len(present) and key not in self._warned:
            self._warned.add(key)
            warn(f"info[{key!r}] changed its shape or type. It is null on the steps where it differs from the first.")
        kept = [values[row] for row in rows]
        if column.dtype == "text":
            array = pa.array([str(value) for value in kept], pa.string())
        else:
            dtype = column.dtype if column.narrow is None else column.narrow
            array = arrow.from_numpy(np.array(kept, dtype).reshape(len(rows), *column.shape))
        return array if len(rows) == len(values) else arrow.scatter(array, np.array(rows, np.int64), len(values))


def info_columns(
    info: Iterable[str], state_info: Iterable[str], *, taken: Collection[str] = ()
) -> tuple[InfoColumns, InfoColumns]:
    """The columns for what `step` returned, and for what came with `state`.

    A key that is in both is stored as KEY and state_KEY. One whose name is `taken`, as "lane" may be, is stored as
    info_KEY or state_KEY.
    """
    of_step = InfoColumns(info, prefix="info_", taken=taken)
    return of_step, InfoColumns(state_info, prefix="state_", taken={*taken, *of_step.names})


def lookup(info: Mapping[str, Any], key: str) -> Any:
    """None if `key` is missing. "a.b" reaches into a nested dict."""
    value: Any = info
    for name in (key,) if key in info else key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return host(value)


def column_dtype(dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    """The dtype that `InfoColumns` gives a column whose values all have this `dtype` and `shape`."""
    if (narrow := _narrow_dtype(dtype, math.prod(shape))) is not None:
        return narrow
    return dtype if dtype.kind == "b" or dtype == np.uint64 else np.dtype(np.float64 if dtype.kind == "f" else np.int64)


def _narrow_dtype(dtype: np.dtype[Any], entries: int) -> np.dtype[Any] | None:
    if entries < LARGE_ARRAY_ENTRIES or dtype.itemsize >= 8:
        return None
    # Not every supported polars has Float16. This also gives the machine's byte order.
    return np.promote_types(dtype, np.float32 if dtype.kind == "f" else dtype)


def _describe(value: Any) -> _Value:
    try:
        array = np.asarray(value)
    except ValueError:
        return _Value("text")
    if array.dtype.kind not in "biuf" or not array.size:
        return _Value("text")
    narrow = _narrow_dtype(array.dtype, array.size)
    if array.dtype.kind in "iu":
        least, most = (int(array.min()), int(array.max())) if array.ndim else (int(array),) * 2
        return _Value("whole", array.shape, least, most, narrow)
    return _Value("bool" if array.dtype.kind == "b" else "real", array.shape, narrow=narrow)
