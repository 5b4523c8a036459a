"""The pages of a Parquet file, checked against their checksums without being decoded.

polars decodes Parquet fastest, but ignores checksums. So they are checked here, before polars is given the file.
"""

import zlib
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.store import thrift

# Field numbers from parquet.thrift.
_PAGE_STORED_BYTES, _PAGE_CHECKSUM = 3, 4


def verify_columns(path: Path, metadata: pq.FileMetaData, columns: Collection[str]) -> None:
    """`verify_chunk` for all that holds `columns`, nested or not."""
    nested = tuple(f"{name}." for name in columns)
    leaves = [metadata.schema.column(leaf).path for leaf in range(metadata.num_columns)]
    wanted = [leaf for leaf, name in enumerate(leaves) if name in columns or name.startswith(nested)]
    with pa.OSFile(str(path)) as file:
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, wanted if group.num_rows else ()):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                if not 0 <= start <= start + chunk.total_compressed_size <= file.size():
                    raise ValueError("a column runs past the end of the file")
                verify_chunk(memoryview(file.read_at(chunk.total_compressed_size, start)))


def verify_chunk(pages: memoryview) -> None:
    """Raise ValueError unless these are whole pages, and each that has a checksum matches it."""
    reader = thrift.Reader(pages)
    try:
        while reader.position < len(pages):
            header = reader.struct()
            start, stop = reader.position, reader.position + header[_PAGE_STORED_BYTES]
            if not start <= stop <= len(pages):
                raise ValueError("a page runs past its column")
            if _PAGE_CHECKSUM in header and zlib.crc32(pages[start:stop]) != header[_PAGE_CHECKSUM] % 2**32:
                raise ValueError("a page fails its checksum")
            reader.position = stop
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError("a page's header makes no sense") from error
