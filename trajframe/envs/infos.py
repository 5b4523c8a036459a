"""Chosen keys of Gymnasium's `info` as columns."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trajframe.errors import TrajframeError, warn
from trajframe.table import arrow
from trajframe.table.schema import COLUMNS


class InfoColumns:
    """Turns each key's values into a column of the same name, and keeps that column's type the same through a run.

    Numbers are Float64, flags Boolean, text String, and arrays of numbers an Array of Float64, as the first value
    decides. A value that is missing is null. So is one of another shape or kind, with a warning.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
        if taken := [key for key in self.keys if key in COLUMNS]:
            raise TrajframeError(f"the info key {taken[0]!r} is the name of a standard column. Rename it in a wrapper.")
        self._forms: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._warned: set[str] = set()

    def pick(self, info: Mapping[str, Any]) -> tuple[Any, ...]:
        """A copy of each key's value in one step's info. "a.b" reaches into a nested dict."""
        return tuple(_lookup(info, key) for key in self.keys)

    def columns(self, picked: Sequence[tuple[Any, ...]]) -> dict[str, pa.Array]:
        """The columns for rows from `pick`. A key that has never had a value has no column yet."""
        built = {key: self._column(key, [row[index] for row in picked]) for index, key in enumerate(self.keys)}
        return {key: column for key, column in built.items() if column is not None}

    def warn_of_unseen(self) -> None:
        if unseen := [key for key in self.keys if key not in self._forms]:
            warn(f"no step's info had {', '.join(map(repr, unseen))}, so there is no such column.")

    def _column(self, key: str, values: list[Any]) -> pa.Array | None:
        forms = [None if value is None else _form(value) for value in values]
        if (form := self._forms.get(key) or next(filter(None, forms), None)) is None:
            return None
        self._forms[key] = form
        rows = [row for row, each in enumerate(forms) if each == form]
        if len(rows) + forms.count(None) < len(values) and key not in self._warned:
            self._warned.add(key)
            warn(f"info[{key!r}] changed its shape or type. It is null on the steps where it differs from the first.")
        kind, shape = form
        if kind == "text":
            present = pa.array([str(values[row]) for row in rows], pa.string())
        else:
            present = arrow.from_numpy(np.array([values[row] for row in rows], kind).reshape(len(rows), *shape))
        return arrow.scatter(present, np.array(rows, np.int64), len(values))


def _lookup(info: Mapping[str, Any], key: str) -> Any:
    value: Any = info
    for name in (key,) if key in info else key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | dict) else value


def _form(value: Any) -> tuple[str, tuple[int, ...]]:
    try:
        array = np.asarray(value)
    except ValueError:
        return "text", ()
    if array.dtype.kind not in "biuf" or not array.size:
        return "text", ()
    return "bool" if array.dtype.kind == "b" else "float64", array.shape
