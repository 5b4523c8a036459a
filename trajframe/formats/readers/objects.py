"""Python's values, NumPy's arrays, tensors and pandas' frames as columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.formats import limits
from trajframe.formats.errors import SourceError
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.columnar import plain


def from_values(name: str, values: Sequence[Any]) -> pl.Series:
    """A column with a row for each value. Dicts and tuples of arrays become Structs."""
    present = [row for row, value in enumerate(values) if value is not None]
    arrays = named_arrays({"cell": [values[row] for row in present]})
    parts = [(part.name.split("/")[1:], part) for part in as_frame(arrays, exact=True)]
    column = nested(parts) if parts else pl.Series([None] * len(present))
    rows = pl.Series([None] * len(values), dtype=pl.Int64).scatter(present, range(len(present)))
    return column.gather(rows).alias(name)


def from_polars(table: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame(
        [from_values(column.name, column.to_list()) if column.dtype == pl.Object else plain(column) for column in table]
    )


def from_pandas(table: Any) -> pl.DataFrame:
    """An index that has names becomes columns. NaN is how pandas says null."""
    if any(name is not None and name not in table.columns for name in table.index.names):
        table = table.reset_index()
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise SourceError(f"two columns are named {repeated[0]!r}", "Rename or drop one.")
    columns = [
        from_values(str(name), column.where(column.notna(), None).tolist())
        if column.dtype == object
        else plain(pl.Series(str(name), pa.array(column)))
        for name, column in table.items()
    ]
    return pl.DataFrame(columns)


def on_host(value: Any) -> Any:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def named_arrays(table: Mapping[Any, Any], prefix: str = "") -> dict[str, NDArray[Any]]:
    """Each array by its path, such as obs/position. Tuples of arrays and lists of dicts are taken apart too."""
    limits.check_nesting(prefix.count("/"), prefix)
    arrays: dict[str, NDArray[Any]] = {}
    for key, value in table.items():
        name, value = f"{prefix}{key}", on_host(value)
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
            value = value.tolist()
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = {
                inner: [item.get(inner) for item in value] for inner in dict.fromkeys(k for item in value for k in item)
            }
        if isinstance(value, tuple) and value and all(isinstance(part, np.ndarray | Mapping) for part in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            arrays |= named_arrays(value, f"{name}/")
        elif value is not None:
            arrays[name] = _array(value)
    return arrays


def _array(value: Any) -> NDArray[Any]:
    items = [on_host(item) for item in value] if isinstance(value, list | tuple) else value
    try:
        is_masked = any(map(np.ma.isMaskedArray, items if isinstance(items, list) else [items]))
        return np.ma.array(items) if is_masked else np.asarray(items)
    except ValueError:
        return np.fromiter((item.tolist() if hasattr(item, "tolist") else item for item in items), object)


def nested(fields: list[tuple[list[str], pl.Series]]) -> pl.Series:
    """A Struct of the values at these paths, which is null where all of them are."""
    if not fields[0][0]:
        return fields[0][1]
    parts = [
        nested([(path[1:], value) for path, value in fields if path[:1] == [key]]).alias(key)
        for key in dict.fromkeys(path[0] for path, _ in fields if path)
    ]
    return null_where(all_null(pl.DataFrame(parts)), pl.DataFrame(parts).to_struct())


def all_null(frame: pl.DataFrame) -> pl.Series:
    return frame.select(pl.all_horizontal(pl.all().is_null())).to_series()


def null_where(absent: pl.Series, column: pl.Series) -> pl.Series:
    return column.gather(pl.int_range(len(column), eager=True).set(absent, None)) if absent.any() else column
