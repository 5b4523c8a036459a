"""Python's values, NumPy's arrays, tensors and pandas' frames as columns."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from trajframe.formats.errors import SourceError
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.columnar import plain
from trajframe.table.named_arrays import named_arrays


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
