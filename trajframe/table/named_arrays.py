"""NumPy, JAX or torch arrays in a dict, NamedTuple, dataclass or TensorDict, as NumPy arrays by name."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.table.copies import host
from trajframe.table.schema import MAX_NESTING


def as_mapping(value: Any) -> Any:
    """A NamedTuple's or dataclass's fields as a dict. Anything else is returned as it is; a TensorDict is a Mapping."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else value


def named_arrays(table: Mapping[Any, Any], prefix: str = "") -> dict[str, NDArray[Any]]:
    """Each array by its path, such as obs/position. An entry that is None is left out.

    The arrays may share memory with the caller's. Lists of dicts and tuples of NumPy arrays are taken apart too.
    """
    if prefix.count("/") > MAX_NESTING:
        raise TrajframeError(f"{prefix} is nested more than {MAX_NESTING} deep. Flatten it, or leave it out.")
    arrays: dict[str, NDArray[Any]] = {}
    for key, value in table.items():
        if (parts := _parts(value)) is not None:
            arrays |= named_arrays(parts, f"{prefix}{key}/")
        elif value is not None:
            arrays[f"{prefix}{key}"] = _array(value)
    return arrays


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What `value` holds by name, or None if it is one array. A NamedTuple of plain numbers is a vector."""
    if isinstance(value, tuple) and all(map(np.isscalar, value)):
        return None
    value = as_mapping(_without_objects(value))
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        return {key: [item.get(key) for item in value] for key in dict.fromkeys(key for item in value for key in item)}
    if isinstance(value, tuple) and all(isinstance(part, np.ndarray | Mapping) for part in value):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _without_objects(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1 else value


def _array(value: Any) -> NDArray[Any]:
    value = _without_objects(value)
    items = [host(item) for item in value] if isinstance(value, list | tuple) else host(value)
    try:
        is_masked = any(map(np.ma.isMaskedArray, items if isinstance(items, list) else [items]))
        return np.ma.array(items) if is_masked else np.asarray(items)
    except ValueError:
        return np.fromiter((item.tolist() if hasattr(item, "tolist") else item for item in items), object)
