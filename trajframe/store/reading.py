"""A run's files as polars queries that verify what they read.

polars decodes Parquet fastest, but ignores checksums. So the pages of the columns that a query reads are checked here,
without being decoded, before polars is given the file. A remote file is read by pyarrow, which verifies as it decodes,
so that each page is fetched once.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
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
from trajframe.workers.threads import map_threads

RANGE_BYTES = 64 * 2**20
_THREADED_BYTES = 4 * 2**20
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
                # Counting rows asks for no column, and a table needs one to have a length.
                names = None if columns is None else list(columns) or self.part.schema.names[:1]
                table = read_part(self.part.path, names, rows=range(self.offset, self.offset + self.length))
                if table.num_rows != self.length:
                    raise DamagedFile(self.part.path, "its counts of rows disagree")
                return pl.DataFrame(pl.from_arrow(table, rechunk=False))
            rows = _plain_scan([self.part]).slice(self.offset, self.length)
            return (rows if columns is None else rows.select(columns)).collect()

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
    size = max(1, RANGE_BYTES // max(1, sum(map(_width, part.schema.types))))
    if part.rows <= (4 * size if part.footer else size):
        return [whole(part)]
    return [RowRange(part, offset, min(size, part.rows - offset)) for offset in range(0, part.rows, size)]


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
    stretches = [list(alike) for _, alike in groupby(parts, key=lambda part: part.schema)]
    if verify or any(isinstance(part.path, RemotePath) for part in parts):
        return [_verified_scan([rows for part in alike for rows in row_ranges(part)]) for alike in stretches]
    return [_plain_scan(alike) for alike in stretches]


def scan_runs(runs: Sequence[StoredRun], *, verify: bool = True) -> list[tuple[str, pl.LazyFrame]]:
    """Scans that together hold exactly the rows of `runs`, each with its run's name."""
    return [
        (run.name, scan if run.is_own else scan.filter(pl.col("run").cast(pl.String) == run.name))
        for run in runs
        for scan in scan_parts(run.parts, verify=verify)
    ]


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
    """A query reads one of `ranges` at a time. Each column of each is verified once, however many queries read it."""
    first = ranges[0].part
    schema = pl.Schema(first.schema) if _is_read_by_pyarrow(first) else _plain_scan([first]).collect_schema()
    verified: list[set[str]] = [set() for _ in ranges]

    def read(
        columns: list[str] | None, predicate: pl.Expr | None, most_rows: int | None, _batch_rows: int | None
    ) -> Iterator[pl.DataFrame]:
        names = schema.names() if columns is None else columns
        left = sum(rows.length for rows in ranges) if most_rows is None else most_rows
        for rows, seen in zip(ranges, verified, strict=True):
            wanted = RowRange(rows.part, rows.offset, min(rows.length, left))
            if unseen := set(names) - seen:
                wanted.verify(unseen)
                seen |= unseen if wanted.length == rows.length else set()
            table = wanted.decode(names)
            yield table if predicate is None else table.filter(predicate)
            if not (left := left - wanted.length):
                return

    return _source(read, schema)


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
    """Named scans one after another, with the union of their columns.

    A column whose type differs between them is left out, with a warning that names the runs, unless it has a
    `widened_type`.
    """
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
    frames = [scan.drop(clashes, strict=False) if clashes else scan for _, scan in scans]
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal_relaxed")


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
