"""Array columns that have nulls, which older versions of pyarrow can neither write to Parquet nor read from it.

Parquet has no Array of its own: it stores a List, and a note in the file's metadata says that it was an Array. So such
a column is handed to and taken from pyarrow as a List, and the note is ours to keep. The file is the same either way.
"""

import base64
import io
from functools import cache
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.store import thrift
from trajframe.store.pages import read_parquet_footer
from trajframe.table import arrow

_NOTE = b"ARROW:schema"
# Field numbers from parquet.thrift.
_FILE_METADATA, _KEY, _VALUE = 5, 1, 2


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _with_lists(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_lists(field.type)) for field in kind])
    if _is_list(kind):
        as_list = pa.large_list if pa.types.is_large_list(kind) else pa.list_
        return as_list(kind.value_field.with_type(_with_lists(kind.value_type)))
    return kind


def _note(schema: pa.Schema) -> bytes:
    return base64.b64encode(schema.serialize())


def metadata_for(schema: pa.Schema) -> dict[bytes, bytes]:
    """What a file needs in its metadata to be read back with `schema`."""
    return {**(schema.metadata or {}), _NOTE: _note(schema)}


def writable(table: pa.Table) -> pa.Table:
    """`table` as this pyarrow can write it. Give the file the original's `metadata_for`."""
    columns = [
        pa.chunked_array(map(_as_lists, column.chunks), _with_lists(column.type))
        if pa.types.is_nested(column.type) and any(map(has_nulls, column.chunks)) and not _handles_them()
        else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)


def has_nulls(array: pa.Array) -> bool:
    """Whether there is a null at any depth."""
    if array.null_count or not (pa.types.is_struct(array.type) or _is_list(array.type)):
        return bool(array.null_count)
    return any(map(has_nulls, array.flatten() if pa.types.is_struct(array.type) else [array.flatten()]))


def _as_lists(array: pa.Array) -> pa.Array:
    """Unlike a cast, this leaves no entries under a null, where polars' Lists may have some too."""
    kind = _with_lists(array.type)
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(list(map(_as_lists, array.flatten())), fields=kind, mask=array.is_null())
    if not _is_list(kind):
        return array
    import pyarrow.compute as pc  # slow to load

    lengths = arrow.to_numpy(pc.list_value_length(array).fill_null(0))
    offsets = arrow.from_numpy(np.cumsum(np.insert(lengths, 0, 0), dtype=lengths.dtype))
    builder = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
    return builder.from_arrays(offsets, _as_lists(array.flatten()), type=kind, mask=array.is_null())


@cache
def _handles_them() -> bool:
    file, probe = io.BytesIO(), arrow.scatter(arrow.from_numpy(np.zeros((2, 2))), np.array([0, 2]), 3)
    try:
        pq.write_table(pa.table([probe], ["probe"]), file)
        pq.ParquetFile(file).read()
    except pa.ArrowException:
        return False
    return True


def readable_metadata(stream: BinaryIO, schema: pa.Schema) -> pq.FileMetaData | None:
    """The file's metadata with Lists for its Arrays, if this pyarrow needs that. Cast what is read back to `schema`."""
    lists = pa.schema([field.with_type(_with_lists(field.type)) for field in schema])
    if lists.equals(schema) or _handles_them():
        return None
    parquet_footer = read_parquet_footer(stream)
    for entry in parquet_footer[_FILE_METADATA]:
        entry[_VALUE] = _note(lists) if entry[_KEY] == _NOTE else entry.get(_VALUE, b"")
    encoded = thrift.encode(parquet_footer)
    return pq.read_metadata(io.BytesIO(b"PAR1" + encoded + len(encoded).to_bytes(4, "little") + b"PAR1"))
