"""Steps as one CSV file that a spreadsheet can open safely and trajframe can read back."""

import json
from collections.abc import Iterator

import polars as pl

from trajframe.formats import limits
from trajframe.formats.exports.contents import Contents, leaf_columns
from trajframe.formats.readers.column_types import NEEDS_GUARD
from trajframe.store.files import AnyPath, atomic_file

# A state or action of up to this many entries gets a column for each.
MAX_SPREAD = 512


def export_csv(contents: Contents, path: AnyPath) -> None:
    with atomic_file(path) as temporary, temporary.open("wb") as file:
        for frame in contents.frames():
            rows = max(1, int(frame.height * limits.CHUNK_BYTES / 4 / max(frame.estimated_size(), 1)))
            for piece in frame.iter_slices(rows):
                cells = [cells for column in piece for leaf in leaf_columns(column) for cells in _cells(leaf)]
                names = guarded(pl.Series([column.name for column in cells]))
                table = pl.DataFrame([column.alias(name) for column, name in zip(cells, names, strict=True)])
                file.write(table.write_csv(include_header=not file.tell()).encode())


def _cells(column: pl.Series) -> Iterator[pl.Series]:
    """Floats are widened first: the shortest text for a Float32 is another number when it is read as a Float64."""
    dtype = column.dtype
    is_vector = isinstance(dtype, pl.Array) and (dtype.inner.is_numeric() or dtype.inner == pl.Boolean)
    if isinstance(dtype, pl.Array) and is_vector and column.name in ("state", "action") and dtype.size <= MAX_SPREAD:
        for index in range(dtype.size):
            yield from _cells(column.arr.get(index).alias(f"{column.name}_{index}"))
    elif dtype.is_nested():
        lists = [None if value is None else json.dumps(value, default=str) for value in column.to_list()]
        yield pl.Series(column.name, lists, pl.String)
    elif dtype.is_float():
        yield column if column.name in ("logprob", "value", "final_value") else column.cast(pl.Float64)
    elif dtype == pl.Binary:
        yield guarded(column.bin.encode("hex"))
    elif dtype == pl.Duration:
        yield guarded(column.dt.to_string())
    else:
        yield guarded(column.cast(pl.String)) if isinstance(dtype, pl.String | pl.Categorical | pl.Enum) else column


def guarded(text: pl.Series) -> pl.Series:
    return ("'" + text).zip_with(text.str.contains(NEEDS_GUARD).fill_null(False), text).alias(text.name)
