"""Plain Parquet and Arrow files."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.formats import limits
from trajframe.formats.errors import Origin, reading
from trajframe.formats.names import Options
from trajframe.formats.readers.raw import Raw, numbered
from trajframe.store.nullable_arrays import readable_metadata
from trajframe.table import arrow


def read_columnar(path: Path, options: Options) -> Raw:
    with closing(record_batches(path)) as batches:
        pickled = tuple(field.name for batch in islice(batches, 1) for field in batch.schema if _is_pickled(field))

    def chunks() -> Iterator[pl.DataFrame]:
        return numbered(from_arrow(batch, path) for batch in record_batches(path))

    return Raw(path, options, chunks=chunks, skipped=pickled)


def record_batches(path: Path) -> Generator[pa.RecordBatch]:
    """The rows of a Parquet file, or of an Arrow file or stream."""
    with reading(path, "Parquet or Arrow"), pa.OSFile(str(path)) as stream:
        magic = stream.read(6)
        stream.seek(0)
        if magic.startswith(b"PAR1"):
            yield from _parquet_batches(stream, path)
        elif magic == b"ARROW1":
            file = pa.ipc.open_file(stream)
            yield from map(file.get_batch, range(file.num_record_batches))
        else:
            yield from pa.ipc.open_stream(stream)


def _parquet_batches(stream: pa.NativeFile, path: Path) -> Iterator[pa.RecordBatch]:
    opened = partial(pq.ParquetFile, stream, arrow_extensions_enabled=False, page_checksum_verification=True)
    schema = opened().schema_arrow
    file = opened(metadata=(with_lists := readable_metadata(stream, schema)))
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        # Encoding may have made the stored size far smaller than the values.
        entries = sum(group.column(column).num_values for column in range(group.num_columns))
        row_bytes = max(group.total_byte_size, 4 * entries) // max(group.num_rows, 1) + 1
        limits.check_row(row_bytes, f"a row of {path}")
        for batch in file.iter_batches(max(1, limits.CHUNK_BYTES // row_bytes), row_groups=[index]):
            yield batch if with_lists is None else batch.cast(schema)


def from_arrow(table: pa.Table | pa.RecordBatch, origin: Origin) -> pl.DataFrame:
    """As polars, with plain types, and without the pickled columns."""
    limits.check_columns(table.num_columns, origin)
    for field in table.schema:
        limits.check_nesting(_depth(field.type), f"{origin}: {field.name}")
    columns = zip(table.schema, table.columns, strict=True)
    return pl.DataFrame([plain(pl.Series(f.name, _storage(column))) for f, column in columns if not _is_pickled(f)])


def _is_pickled(field: pa.Field) -> bool:
    return b"pickle" in (field.metadata or {}).get(b"ARROW:extension:name", b"") or "pickle" in str(field.type)


def plain(column: pl.Series) -> pl.Series:
    return column.cast(pl.String) if isinstance(column.dtype, pl.Categorical | pl.Enum) else column


def _storage(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """An extension type's values, as Arrays if it is a tensor."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not isinstance(array, pa.ExtensionArray):
        return array
    if isinstance(array, pa.FixedShapeTensorArray) and not array.null_count:
        return arrow.from_numpy(array.to_numpy_ndarray())
    return array.storage


def _depth(kind: pa.DataType, reached: int = 0) -> int:
    if reached > limits.MAX_NESTING:
        return reached
    return max((_depth(kind.field(index).type, reached + 1) for index in range(kind.num_fields)), default=reached)
