"""A copy of a Parquet file with some columns added, replaced or dropped, in which the others are never decoded.

Decoding and encoding states takes several times as long as anything that is computed from them. A column's bytes do
not depend on where they lie, so they are copied as they are, and only Parquet's footer is written anew.
"""

import io
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.store import thrift
from trajframe.store.files import AnyPath, DamagedFile, atomic_file
from trajframe.store.info import FOOTER_KEY, Footer
from trajframe.store.pages import (
    CHUNK_COLUMN,
    CHUNK_OFFSET,
    COLUMN_BYTES,
    COLUMN_PAGES,
    COLUMN_PATH,
    COLUMN_STORED_BYTES,
    FILE_GROUPS,
    FILE_ROWS,
    GROUP_BYTES,
    GROUP_CHUNKS,
    GROUP_ROWS,
    first_page,
    read_parquet_footer,
)
from trajframe.store.parts import Part, open_part, read_part
from trajframe.store.reading import whole
from trajframe.store.remote import RemotePath
from trajframe.store.resets import read_resets
from trajframe.store.writer import parquet_writer, write_part

_MAGIC = b"PAR1"
# Field numbers from parquet.thrift.
_GROUP_OPTIONAL, _CHUNK_INDEXES, _COLUMN_FILTER = (4, 5, 6), (4, 5, 6, 7), (14, 15)
_COLUMN_STATISTICS, _COLUMN_ENCODINGS, _COLUMN_SIZES = 12, 13, 16

# The fields that the splice knows how to treat. Any other might hold an offset, which a copy would leave wrong.
_KnownFields = Mapping[int, "_KnownFields | None"]


def _fields(first: int, last: int, nested: _KnownFields | None = None) -> _KnownFields:
    return {**dict.fromkeys(range(first, last + 1)), **(nested or {})}


_KNOWN_COLUMN = _fields(
    1, 16, {_COLUMN_STATISTICS: _fields(1, 9), _COLUMN_ENCODINGS: _fields(1, 3), _COLUMN_SIZES: _fields(1, 3)}
)
_KNOWN_GROUP = _fields(1, 7, {GROUP_CHUNKS: _fields(2, 7, {CHUNK_COLUMN: _KNOWN_COLUMN})})
_KNOWN_FILE = _fields(1, 7, {FILE_GROUPS: _KNOWN_GROUP})


class _CannotSplice(Exception):
    pass


def with_columns(steps: pa.Table, columns: pa.Table, drop: Collection[str] = ()) -> pa.Table:
    """Each of `columns` in the place of the one of its name, or else at the end."""
    steps = steps.drop_columns([name for name in steps.column_names if name in drop])
    for name, column in zip(columns.column_names, columns.columns, strict=True):
        place = steps.schema.get_field_index(name)
        steps = steps.append_column(name, column) if place < 0 else steps.set_column(place, name, column)
    return steps


def copy_part(
    source_path: AnyPath, path: AnyPath, footer: Footer, columns: pa.Table, drop: Collection[str] = ()
) -> None:
    """Publish `path`: `with_columns` of the rows at `source_path`, under `footer`.

    A file that cannot be spliced, or whose splice does not read back, is decoded and written plainly.
    """
    if isinstance(source_path, RemotePath):  # one request, where the splice would make one for each column
        with tempfile.TemporaryDirectory(prefix="trajframe-") as scratch:
            return copy_part(source_path.download(Path(scratch, source_path.name)), path, footer, columns, drop)
    source, resets = open_part(source_path), read_resets(source_path)
    empty = with_columns(pa.Table.from_batches([], source.schema), columns[:0], drop)
    with suppress(_CannotSplice), atomic_file(path) as temporary:
        with source.path.open("rb") as old, temporary.open("wb") as file:
            _splice(source, old, columns, empty.replace_schema_metadata({FOOTER_KEY: footer.encode()}), resets, file)
        _read_back(temporary, source.rows, empty.column_names)
        return
    write_part(path, with_columns(read_part(source.path), columns, drop), footer, resets)


def _splice(
    source: Part, old: BinaryIO, columns: pa.Table, empty: pa.Table, resets: bytes | None, file: BinaryIO
) -> None:
    before = _known_footer(source, old)
    new = _encode(columns, [group[GROUP_ROWS] for group in before[FILE_GROUPS]])
    file.write(_MAGIC)
    for group, added in zip(before[FILE_GROUPS], read_parquet_footer(new)[FILE_GROUPS], strict=True):
        chunks = thrift.List()
        for name in empty.column_names:
            stream, owner = (new, added) if name in columns.column_names else (old, group)
            for chunk in owner[GROUP_CHUNKS]:
                if chunk[CHUNK_COLUMN][COLUMN_PATH][0] == name.encode():
                    _move(chunk, stream, file)
                    chunks.append(chunk)
        group[GROUP_CHUNKS], group[GROUP_BYTES] = chunks, sum(c[CHUNK_COLUMN][COLUMN_BYTES] for c in chunks)
        _forget(group, _GROUP_OPTIONAL)
    parquet_footer = read_parquet_footer(_encode(empty, [], resets))
    parquet_footer[FILE_ROWS], parquet_footer[FILE_GROUPS] = before[FILE_ROWS], before[FILE_GROUPS]
    encoded = thrift.encode(parquet_footer)
    file.write(encoded + len(encoded).to_bytes(4, "little") + _MAGIC)


def _known_footer(source: Part, stream: BinaryIO) -> thrift.Struct:
    """Parquet's footer of `source`, if that has rows, this pyarrow's form of its schema, and no unknown field."""
    if not source.chunks:
        raise _CannotSplice
    parquet_footer = read_parquet_footer(stream)
    rows = [group[GROUP_ROWS] for group in parquet_footer[FILE_GROUPS]]
    rewritten = pq.read_metadata(_encode(pa.Table.from_batches([], source.schema), []))
    is_alike = rewritten.schema.equals(pq.read_metadata(stream).schema)
    if all(rows) and is_alike and _is_known(parquet_footer, _KNOWN_FILE):
        return parquet_footer
    raise _CannotSplice


def _is_known(value: object, known: _KnownFields | None) -> bool:
    if known is None:
        return True
    if isinstance(value, list):
        return all(_is_known(item, known) for item in value)
    return isinstance(value, dict) and all(field in known and _is_known(value[field], known[field]) for field in value)


def _read_back(path: Path, rows: int, names: list[str]) -> None:
    """Every page is verified where it now lies, which also finds damage that was copied from the source."""
    try:
        part = open_part(path)
        whole(part).verify()
    except DamagedFile as error:
        raise _CannotSplice from error
    if (part.rows, part.schema.names) != (rows, names):
        raise _CannotSplice


def _encode(table: pa.Table, group_rows: list[int], resets: bytes | None = None) -> io.BytesIO:
    stream, start = pa.BufferOutputStream(), 0
    with parquet_writer(stream, table, resets, use_dictionary=False, write_statistics=False) as (writer, table):
        for rows in group_rows:
            writer.write_table(table.slice(start, rows), row_group_size=rows)
            start += rows
    return io.BytesIO(stream.getvalue())


def _move(chunk: thrift.Struct, stream: BinaryIO, file: BinaryIO) -> None:
    """Copy a column chunk's pages, and make `chunk` say where they now are."""
    column = chunk[CHUNK_COLUMN]
    start = stream.seek(first_page(column))
    column |= {field: column[field] - start + file.tell() for field in COLUMN_PAGES if column.get(field)}
    chunk[CHUNK_OFFSET] = 0
    _forget(chunk, _CHUNK_INDEXES)
    _forget(column, _COLUMN_FILTER)
    file.write(stream.read(column[COLUMN_STORED_BYTES]))


def _forget(struct: thrift.Struct, fields: tuple[int, ...]) -> None:
    for field in fields:
        struct.pop(field, None)
