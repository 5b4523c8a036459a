"""A copy of a Parquet file with some columns added or replaced, in which the others are never decoded.

Decoding and encoding states takes several times as long as anything that is computed from them. A column's bytes do
not depend on where they lie, so they are copied as they are, and only the file's description is written anew.
"""

import io
import zlib
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.store import thrift
from trajframe.store.files import atomic_file
from trajframe.store.info import FOOTER_KEY, Footer
from trajframe.store.parts import damaged

_MAGIC = b"PAR1"
# Field numbers from parquet.thrift.
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_BYTES, _GROUP_ROWS, _GROUP_OPTIONAL = 1, 2, 3, (4, 5, 6)
_CHUNK_OFFSET, _CHUNK_COLUMN, _CHUNK_INDEXES = 2, 3, (4, 5, 6, 7)
_COLUMN_PATH, _COLUMN_BYTES, _COLUMN_STORED_BYTES, _COLUMN_PAGES, _COLUMN_FILTER = 3, 6, 7, (9, 10, 11), (14, 15)
_PAGE_STORED_BYTES, _PAGE_CHECKSUM = 3, 4


def with_columns(steps: pa.Table, columns: pa.Table) -> pa.Table:
    """Each of `columns` in the place of the one of its name, or else at the end."""
    for name, column in zip(columns.column_names, columns.columns, strict=True):
        place = steps.schema.get_field_index(name)
        steps = steps.append_column(name, column) if place < 0 else steps.set_column(place, name, column)
    return steps


def can_splice(source: Path) -> bool:
    """Whether the file has rows, and describes its columns as this pyarrow would."""
    with pa.OSFile(str(source)) as stream, pq.ParquetFile(stream) as file:
        rewritten = pq.read_metadata(_encode(pa.Table.from_batches([], file.schema_arrow), []))
        groups = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        return bool(groups and all(groups) and rewritten.schema.equals(file.schema))


def splice(source: Path, columns: pa.Table, path: Path, footer: Footer) -> None:
    """Publish `path`: `with_columns` of the rows of `source`, under `footer`."""
    with source.open("rb") as old, atomic_file(path) as temporary, temporary.open("wb") as file:
        empty = pa.Table.from_batches([], pq.read_schema(old))
        empty = with_columns(empty, columns[:0]).replace_schema_metadata({FOOTER_KEY: footer.encode()})
        description, before = _description(_encode(empty, [])), _description(old)
        new = _encode(columns, [group[_GROUP_ROWS] for group in before[_FILE_GROUPS]])
        file.write(_MAGIC)
        for group, added in zip(before[_FILE_GROUPS], _description(new)[_FILE_GROUPS], strict=True):
            chunks = thrift.List()
            for name in empty.column_names:
                stream, owner = (new, added) if name in columns.column_names else (old, group)
                for chunk in owner[_GROUP_CHUNKS]:
                    if chunk[_CHUNK_COLUMN][_COLUMN_PATH][0] == name.encode():
                        _move(chunk, stream, file, verify=source if stream is old else None)
                        chunks.append(chunk)
            group[_GROUP_CHUNKS], group[_GROUP_BYTES] = chunks, sum(c[_CHUNK_COLUMN][_COLUMN_BYTES] for c in chunks)
            _forget(group, _GROUP_OPTIONAL)
        description[_FILE_ROWS], description[_FILE_GROUPS] = before[_FILE_ROWS], before[_FILE_GROUPS]
        encoded = thrift.encode(description)
        file.write(encoded + len(encoded).to_bytes(4, "little") + _MAGIC)


def _encode(table: pa.Table, group_rows: list[int]) -> io.BytesIO:
    stream, start = pa.BufferOutputStream(), 0
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(stream, table.schema, data_page_version="1.0", write_page_checksum=True, **options) as writer:
        for rows in group_rows:
            writer.write_table(table.slice(start, rows), row_group_size=rows)
            start += rows
    return io.BytesIO(stream.getvalue())


def _description(stream: BinaryIO) -> thrift.Struct:
    stream.seek(-8, io.SEEK_END)
    size = int.from_bytes(stream.read(4), "little")
    stream.seek(-8 - size, io.SEEK_END)
    return thrift.Reader(stream.read(size)).struct()


def _move(chunk: thrift.Struct, stream: BinaryIO, file: BinaryIO, *, verify: Path | None) -> None:
    """Copy a column chunk's pages, and make `chunk` say where they now are."""
    column = chunk[_CHUNK_COLUMN]
    offsets = [field for field in _COLUMN_PAGES if column.get(field)]
    start = stream.seek(min(column[field] for field in offsets))
    pages = stream.read(column[_COLUMN_STORED_BYTES])
    if verify is not None:
        try:
            _verify(memoryview(pages))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise damaged(verify, error) from error
    column |= {field: column[field] - start + file.tell() for field in offsets}
    chunk[_CHUNK_OFFSET] = 0
    _forget(chunk, _CHUNK_INDEXES)
    _forget(column, _COLUMN_FILTER)
    file.write(pages)


def _verify(pages: memoryview) -> None:
    reader = thrift.Reader(pages)
    while reader.position < len(pages):
        header = reader.struct()
        start, stop = reader.position, reader.position + header[_PAGE_STORED_BYTES]
        if not start <= stop <= len(pages):
            raise ValueError("a page runs past its column")
        if _PAGE_CHECKSUM in header and zlib.crc32(pages[start:stop]) != header[_PAGE_CHECKSUM] % 2**32:
            raise ValueError("a page fails its checksum")
        reader.position = stop


def _forget(struct: thrift.Struct, fields: tuple[int, ...]) -> None:
    for field in fields:
        struct.pop(field, None)
