"""Where a Parquet file's pages lie, and whether they match their checksums. Nothing is decompressed or decoded.

pyarrow can also list a file's column chunks, but ends the whole process when Parquet's footer is damaged.
"""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from trajframe.store import thrift
from trajframe.store.files import AnyPath

# Field numbers from parquet.thrift.
FILE_ROWS, FILE_GROUPS = 3, 4
GROUP_CHUNKS, GROUP_BYTES, GROUP_ROWS = 1, 2, 3
CHUNK_OFFSET, CHUNK_COLUMN = 2, 3
COLUMN_PATH, COLUMN_VALUES, COLUMN_BYTES, COLUMN_STORED_BYTES, COLUMN_PAGES = 3, 5, 6, 7, (9, 10, 11)
_PAGE_STORED_BYTES, _PAGE_CHECKSUM, _PAGE_DATA, _PAGE_DATA_V2, _DATA_VALUES = 3, 4, 5, 8, 1


class ColumnChunk(NamedTuple):
    """The `size` bytes from `start` that hold `rows` of `column`, or of one of its fields."""

    column: str
    rows: range
    start: int
    size: int
    values: int


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{what} makes no sense") from error


def read_parquet_footer(stream: BinaryIO) -> thrift.Struct:
    """Parquet's FileMetaData, which lists the row groups and where their column chunks lie."""
    stream.seek(-8, io.SEEK_END)
    size = int.from_bytes(stream.read(4), "little")
    stream.seek(-8 - size, io.SEEK_END)
    return thrift.Reader(stream.read(size)).struct()


def first_page(column: thrift.Struct) -> int:
    return int(min((column[field] for field in COLUMN_PAGES if column.get(field)), default=-1))


def list_chunks(path: AnyPath, columns: Sequence[str]) -> list[ColumnChunk]:
    """The chunks that hold rows. Raises ValueError unless each is within the file and is one of `columns`."""
    chunks, first = [], 0
    with path.open("rb") as stream, _parsing("its footer"):
        for group in read_parquet_footer(stream)[FILE_GROUPS]:
            rows, first = range(first, first + group[GROUP_ROWS]), first + group[GROUP_ROWS]
            for column in (chunk[CHUNK_COLUMN] for chunk in group[GROUP_CHUNKS] if rows):
                name, size = column[COLUMN_PATH][0].decode(), column[COLUMN_STORED_BYTES]
                chunks.append(ColumnChunk(name, rows, first_page(column), size, column[COLUMN_VALUES]))
        end = stream.tell()
        if not all(0 <= chunk.start <= chunk.start + chunk.size <= end for chunk in chunks):
            raise ValueError("a column runs past the end of the file")
    if not {chunk.column for chunk in chunks} <= set(columns):
        raise ValueError("its lists of columns disagree")
    return chunks


def verify_chunks(path: Path, chunks: Sequence[ColumnChunk]) -> None:
    """Raise ValueError unless each is made of whole pages that match their checksums, where they have one."""
    with pa.OSFile(str(path)) as file, _parsing("a page's header"):
        for chunk in chunks:
            file.seek(chunk.start)
            if _count_verified_values(memoryview(file.read_buffer(chunk.size)).cast("B")) != chunk.values:
                raise ValueError("a column's pages do not add up to its length")


def _count_verified_values(pages: memoryview) -> int:
    reader, values = thrift.Reader(pages), 0
    while reader.position < len(pages):
        header = reader.struct()
        start, stop = reader.position, reader.position + header[_PAGE_STORED_BYTES]
        if not start <= stop <= len(pages):
            raise ValueError("a page runs past its column")
        if _PAGE_CHECKSUM in header and zlib.crc32(pages[start:stop]) != header[_PAGE_CHECKSUM] % 2**32:
            raise ValueError("a page fails its checksum")
        if data := header.get(_PAGE_DATA) or header.get(_PAGE_DATA_V2):
            values += data[_DATA_VALUES]
        reader.position = stop
    return values
