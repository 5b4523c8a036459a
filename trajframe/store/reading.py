"""A run's files as polars queries that verify what they read.

polars decodes Parquet fastest, but ignores checksums. So the pages of the columns that a query reads are checked here,
without being decoded, before polars is given the file. A remote file is read by pyarrow, which verifies as it decodes,
so that each page is fetched once. pyarrow also reads a series of small files, since it costs less for each file.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, groupby
from typing import Any

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from trajframe.errors import TrajframeError, option, warn
from trajframe.store.files import DamagedFile, local_path
from trajframe.store.pages import verify_chunks
from trajframe.store.parts import Part, StoredRun, read_part, reading
from trajframe.store.remote import RemotePath
from trajframe.table.schema import COLUMNS
from trajframe.workers.threads import map_threads, usable_threads

RANGE_BYTES = 64 * 2**20
_THREADED_BYTES = 4 * 2**20
_SMALL_BYTES, _FILES_AT_ONCE = 2**19, 128
_DECODING_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
# Before version 2, polars hangs if all its threads are in sources that run queries of their own, and it turns a
# source's error into one of its own.
_HAS_SOUND_SOURCES = not pl.__version__.startswith("1.")


@dataclass(frozen=True)
class RowRange:
    """`length` rows of a file, from `offset`."""

    part: Part
    offset: int
    length: int

    @property
    def is_whole(self) -> bool:
        return self.length >= self.part.rows

    def scan(self) -> pl.LazyFrame:
        return _verified_scan([self])

    def decode(self, columns: Sequence[str] | None) -> pl.DataFrame:
        """The rows, which need to be verified first."""
        with _decoding(self.part):
            if _is_read_by_pyarrow(self.part):
                return pl.DataFrame(pl.from_arrow(self.to_arrow(columns), rechunk=False))
            rows = _plain_scan([self.part]).slice(self.offset, self.length)
            return (rows if columns is None else rows.select(columns)).collect()

    def to_arrow(self, columns: Sequence[str] | None, *, threads: bool = True) -> pa.Table:
        """The rows as pyarrow reads them, which verifies each page's checksum."""
        # Counting rows asks for no column, and a table needs one to have a length.
        names = None if columns is None else list(columns) or self.part.schema.names[:1]
        table = read_part(self.part.path, names, rows=range(self.offset, self.offset + self.length), threads=threads)
        if table.num_rows != self.length:
            raise DamagedFile(self.part.path, "its counts of rows disagree")
        return table

    def verify(self, columns: Collection[str] | None = None) -> None:
        """Raise `DamagedFile` unless the pages that hold these rows of `columns`, or of all columns, are sound."""
        if isinstance(path := self.part.path, RemotePath):
            return
        stop = self.offset + self.length
        chunks = [
            chunk
            for chunk in self.part.chunks
            if (columns is None or chunk.column in columns)
            and max(self.offset, chunk.rows.start) < min(stop, chunk.rows.stop)
        ]
        threads = min(pl.thread_pool_size(), 1 + sum(chunk.size for chunk in chunks) // _THREADED_BYTES)
        shares = [chunks[len(chunks) * n // threads : len(chunks) * (n + 1) // threads] for n in range(threads)]
        with reading(path):
            map_threads(partial(verify_chunks, path), shares, threads)


def _is_read_by_pyarrow(part: Part) -> bool:
    return isinstance(part.path, RemotePath) or not _HAS_SOUND_SOURCES


def whole(part: Part) -> RowRange:
    return RowRange(part, 0, part.rows)


def row_ranges(part: Part) -> list[RowRange]:
    """The whole file, or stretches of it if it is too large to hold at once. One file always gives the same."""
    size = max(1, RANGE_BYTES // _row_width(part.schema_key))
    if part.rows <= (4 * size if part.footer else size):
        return [whole(part)]
    return [RowRange(part, offset, min(size, part.rows - offset)) for offset in range(0, part.rows, size)]


@lru_cache
def _row_width(schema_key: bytes) -> int:
    return max(1, sum(map(_width, pa.ipc.read_schema(pa.py_buffer(schema_key)).types)))


def _width(kind: pa.DataType) -> int:
    """About the bytes that an entry takes in memory."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * _width(kind.value_type)
    if pa.types.is_struct(kind):
        return sum(_width(field.type) for field in kind)
    return max(int(kind.bit_width) // 8, 1) if pa.types.is_primitive(kind) and not pa.types.is_null(kind) else 16


def scan_parts(parts: Sequence[Part], *, verify: bool = True) -> list[pl.LazyFrame]:
    """A scan for each stretch of files that share a schema.

    With `verify`, a query checks the pages of the columns that it reads, and raises `DamagedFile` for any fault.
    Without it, local files get polars' own scans, which a user can save or send to another process.
    """
    stretches = [list(alike) for _, alike in groupby(parts, key=lambda part: part.schema_key)]
    if verify or any(isinstance(part.path, RemotePath) for part in parts):
        return [_verified_scan([rows for part in alike for rows in row_ranges(part)]) for alike in stretches]
    return [_plain_scan(alike) for alike in stretches]


def scan_runs(runs: Sequence[StoredRun], *, verify: bool = True) -> list[tuple[str, pl.LazyFrame]]:
    """Scans that together hold exactly the rows of `runs`, in order, each with the name of its first run.

    Neighbours with one schema share a scan, since polars' time grows faster than the number of scans in a query.
    """
    scans = []
    for are_own, neighbours in groupby(runs, key=lambda run: run.is_own):
        if are_own:
            files = [(run.name, part) for run in neighbours for part in run.parts]
            for _, alike in groupby(files, key=lambda file: file[1].schema_key):
                names, parts = zip(*alike, strict=True)
                scans += [(names[0], scan) for scan in scan_parts(parts, verify=verify)]
        else:
            scans += [
                (run.name, scan.filter(pl.col("run").cast(pl.String) == run.name))
                for run in neighbours
                for scan in scan_parts(run.parts, verify=verify)
            ]
    return scans


@contextmanager
def _decoding(part: Part) -> Iterator[None]:
    try:
        yield
    except _DECODING_ERRORS as error:
        raise DamagedFile(part.path, error) from error


def _plain_scan(parts: Sequence[Part]) -> pl.LazyFrame:
    paths = [local_path(part.path, "polars' own scan").absolute() for part in parts]
    scan = pl.scan_parquet(paths, glob=False, hive_partitioning=False)
    with _decoding(parts[0]):
        scan.collect_schema()
    return scan


def _verified_scan(ranges: Sequence[RowRange]) -> pl.LazyFrame:
    """A query reads one of `_batches` at a time. A large file's columns are verified once, for all queries."""
    schema, batches = _schema(ranges[0].part), _batches(ranges)
    verified: list[set[str]] = [set() for _ in batches]

    def read(
        columns: list[str] | None, predicate: pl.Expr | None, most_rows: int | None, _batch_rows: int | None
    ) -> Iterator[pl.DataFrame]:
        names = schema.names() if columns is None else columns
        left = sum(rows.length for rows in ranges) if most_rows is None else most_rows
        for batch, seen in zip(batches, verified, strict=True):
            rows, length = batch[0], min(sum(rows.length for rows in batch), left)
            if len(batch) > 1:
                table = _read_small_files(batch, names, length)
            else:
                wanted = RowRange(rows.part, rows.offset, length)
                if unseen := set(names) - seen:
                    wanted.verify(unseen)
                    seen |= unseen if length == rows.length else set()
                table = wanted.decode(names)
            yield table if predicate is None else table.filter(predicate)
            if not (left := left - length):
                return

    return _source(read, schema)


def _schema(part: Part) -> pl.Schema:
    return pl.Schema(part.schema) if _is_read_by_pyarrow(part) else _plain_scan([part]).collect_schema()


def _batches(ranges: Sequence[RowRange]) -> list[list[RowRange]]:
    """Each range alone, except that trajframe's own small files go with their small neighbours."""

    def is_small(rows: RowRange) -> bool:
        return rows.part.footer is not None and 0 < rows.part.rows * _row_width(rows.part.schema_key) <= _SMALL_BYTES

    batches = []
    for are_small, stretch in groupby(ranges, key=is_small):
        alike, size = list(stretch), _FILES_AT_ONCE if are_small else 1
        batches += [alike[start : start + size] for start in range(0, len(alike), size)]
    return batches


def _read_small_files(batch: Sequence[RowRange], columns: Sequence[str], length: int) -> pl.DataFrame:
    """The first `length` rows."""
    # The files have one schema, so the first shows for all that no column's name is damaged.
    batch[0].verify(columns=())
    needed = batch[: 1 + bisect_left(list(accumulate(rows.length for rows in batch)), length)]
    tables = map_threads(lambda rows: rows.to_arrow(columns, threads=False), needed, usable_threads())
    return pl.DataFrame(pa.concat_tables(tables).combine_chunks()).head(length)


def _source(read: Callable[..., Iterator[pl.DataFrame]], schema: pl.Schema) -> pl.LazyFrame:
    """A query whose errors keep their types."""
    if _HAS_SOUND_SOURCES:
        return register_io_source(read, schema=schema, is_pure=True)
    failures: list[TrajframeError] = []

    def read_or_keep(columns: list[str] | None, *others: Any) -> Iterator[pl.DataFrame]:
        try:
            yield from read(columns, *others)
        except TrajframeError as error:
            failures.append(error)
            yield pl.DataFrame(schema={name: schema[name] for name in columns or schema})

    def pass_on(rows: pl.DataFrame) -> pl.DataFrame:
        if failures:
            raise failures.pop()
        return rows

    pushdown = dict.fromkeys(("predicate_pushdown", "projection_pushdown", "slice_pushdown", "streamable"), True)
    rows = register_io_source(read_or_keep, schema=schema)
    return rows.map_batches(pass_on, validate_output_schema=False, **pushdown)  # type: ignore[arg-type]


def union(scans: Sequence[tuple[str, pl.LazyFrame]]) -> pl.LazyFrame:
    """Named scans one after another, with the union of the columns that `without_clashes` keeps."""
    return scans[0][1] if len(scans) == 1 else pl.concat(without_clashes(scans), how="diagonal_relaxed")


def without_clashes(scans: Sequence[tuple[str, pl.LazyFrame]]) -> list[pl.LazyFrame]:
    """Named scans, less each column whose types in them differ and have no `widened_type`. A warning names the runs."""
    owners: dict[str, dict[pl.DataType, str]] = {}
    for run, scan in scans:
        for name, dtype in scan.collect_schema().items():
            if dtype != pl.Null:
                owners.setdefault(name, {}).setdefault(dtype, run)
    if clashes := [name for name, types in owners.items() if len(types) > 1 and not widened_type(name, types)]:
        example = "; ".join(f"{dtype} in {run}" for dtype, run in owners[clashes[0]].items())
        warn(
            f"left out {', '.join(clashes)}, as the runs disagree on the type ({clashes[0]} is {example}). "
            f"To get every column, choose runs with {option('env')} or {option('run')}."
        )
    return [scan.drop(clashes, strict=False) if clashes else scan for _, scan in scans]


def widened_type(name: str, types: Collection[pl.DataType]) -> pl.DataType | None:
    """The one of `types` that a user's column has widened to between files, as an info can. None if there is none.

    Whole numbers widen to Int64, and those and Float32 to Float64.
    """
    if name in COLUMNS or len({getattr(dtype, "shape", ()) for dtype in types}) > 1:
        return None
    by_entry = {_entry_type(dtype): dtype for dtype in types}
    whole = {pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.UInt8(), pl.UInt16(), pl.UInt32()}
    if by_entry.keys() <= whole:
        return by_entry.get(pl.Int64())
    return by_entry.get(pl.Float64()) if by_entry.keys() <= {*whole, pl.Float32(), pl.Float64()} else None


def _entry_type(dtype: object) -> object:
    return _entry_type(dtype.inner) if isinstance(dtype, pl.Array) else dtype
