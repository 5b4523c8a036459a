"""Finding a store's Parquet files and reading their footers."""

import glob
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.errors import TrajframeError
from trajframe.store.files import (
    PATH_TYPES,
    AnyPath,
    DamagedFile,
    PathError,
    StrPath,
    exists,
    is_within,
    numbered_parts,
    part_name,
    real_path,
    user_path,
)
from trajframe.store.info import FOOTER_KEY, Footer, RunInfo
from trajframe.store.metrics_log import metrics_path, read_metrics, run_of_metrics
from trajframe.store.nullable_arrays import readable_metadata
from trajframe.store.pages import ColumnChunk, list_chunks
from trajframe.store.remote import REQUESTS_AT_ONCE, RemotePath, StorageOptions
from trajframe.table import arrow
from trajframe.table.schema import KEY
from trajframe.workers.threads import map_threads, usable_threads

Source = StrPath | Sequence[StrPath]
Names = str | Sequence[str] | None
_Given = TypeVar("_Given")


@dataclass(frozen=True)
class Part:
    """One Parquet file. `footer` is None if another tool wrote it."""

    path: AnyPath
    schema: pa.Schema
    rows: int
    stored_bytes: int
    footer: Footer | None

    @cached_property
    def chunks(self) -> list[ColumnChunk]:
        with reading(self.path):
            return list_chunks(self.path, self.schema.names)

    @cached_property
    def schema_key(self) -> bytes:
        """`schema` as bytes, which are quick to compare and to hash."""
        return bytes(self.schema.serialize())

    @property
    def is_steps_table(self) -> bool:
        return self.footer is not None or set(KEY) <= set(self.schema.names)


@dataclass(frozen=True)
class StoredRun:
    """The files that hold one run's rows. A file without a footer may hold other runs' rows too."""

    name: str
    info: RunInfo
    parts: tuple[Part, ...]

    @property
    def folder(self) -> AnyPath:
        return self.parts[0].path.parent

    @property
    def is_own(self) -> bool:
        """Whether trajframe wrote every file, so that they hold this run alone, in order."""
        return all(part.footer for part in self.parts)

    @property
    def status(self) -> str | None:
        """How the run ended; "unfinished" if it is still going or was killed; None if no footer tells."""
        footers = [part.footer for part in self.parts if part.footer]
        return (footers[-1].status or "unfinished") if footers else None

    @property
    def status_of_copy(self) -> str | None:
        """What the last footer of a whole copy says: a copy of a run that failed, or has not ended, is no different."""
        return None if self.status == "unfinished" else self.status or "finished"


def natural_key(path: AnyPath) -> list[list[tuple[int, str]]]:
    """Sorts log-2 before log-10."""
    pieces = (re.split(r"([0-9]+)", name) for name in path.parts)
    return [[(int(piece) if index % 2 else -1, piece) for index, piece in enumerate(name)] for name in pieces]


def named_paths(source: Source) -> list[AnyPath]:
    """The paths and globs in `source`, as it names them."""
    entries = [source] if isinstance(source, PATH_TYPES) else source
    if not isinstance(entries, Sequence) or not all(isinstance(entry, PATH_TYPES) for entry in entries):
        raise TrajframeError(f"a source is a folder, a file, a glob or a list of them, not {type(source).__name__}.")
    if "" in entries:
        raise TrajframeError("nothing is at ''. Give a folder of runs, a file or a glob.")
    return [user_path(entry) for entry in entries]


def located(given: _Given, storage_options: StorageOptions) -> _Given:
    """`given` with each address in it bound to `storage_options`. Anything else, such as a table, stays as it is."""
    if storage_options is None:
        return given
    if isinstance(given, list | tuple):
        return cast(_Given, [located(entry, storage_options) for entry in given])
    if isinstance(given, dict):
        return cast(_Given, {name: located(entry, storage_options) for name, entry in given.items()})
    if isinstance(given, PATH_TYPES) and isinstance(path := user_path(given, storage_options), RemotePath):
        return cast(_Given, path)
    return given


def source_text(source: Source) -> str:
    """`source` for a message."""
    return ", ".join(map(str, named_paths(source))) or "an empty list"


def expand(source: Source) -> list[AnyPath]:
    """The files and folders that `source` names, with globs expanded. Each must exist."""
    paths: list[AnyPath] = []
    found: Sequence[AnyPath]
    for path in named_paths(source):
        if isinstance(path, RemotePath):
            found = path.expand()
        else:
            found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not found:
            raise PathError(path, f"nothing is at {str(path)!r}", "Give a folder of runs, a file or a glob")
        paths += sorted(found, key=natural_key)
    return paths


def list_files(source: Source, *, with_metrics: bool = False) -> list[AnyPath]:
    """Every file in `source`, once each, in natural order. In a folder, names that start with . or _ are skipped.

    `with_metrics` adds the metrics file of each folder that is not skipped.
    """
    seen: set[AnyPath] = set()
    return [file for path in expand(source) for file in _walk(path, seen, with_metrics)]


def _walk(path: AnyPath, seen: set[AnyPath], with_metrics: bool) -> Iterator[AnyPath]:
    if (real := real_path(path)) in seen:
        return
    seen.add(real)
    if not path.is_dir():
        yield path
        return
    for entry in sorted(_entries(path, with_metrics), key=natural_key):
        names = ((with_metrics and run_of_metrics(entry)) or entry).parts
        if all(name[0] not in "._" for name in names[len(path.parts) :]):
            yield from _walk(entry, seen, with_metrics)


def _entries(folder: AnyPath, with_metrics: bool) -> Sequence[AnyPath]:
    """A local folder's children, or the files at any depth of a remote one, which one request lists."""
    if isinstance(folder, RemotePath):
        return folder.files()
    try:
        children = list(folder.iterdir())
    except OSError as error:
        raise PathError(folder, f"cannot list {folder}: {error.strerror}", "Check its permissions") from error
    return [*children, metrics_path(folder)] if with_metrics and exists(metrics_path(folder)) else children


def includes(source: Source, run: AnyPath) -> bool:
    """Whether the folder `run` is in `source` or holds some of it, by whatever links, or would once it has files."""
    real = real_path(run)
    if any(is_within(real, path) or is_within(path, real) for path in map(real_path, expand(source))):
        return True
    globs = [path for path in named_paths(source) if not path.exists()]
    return any(_would_match(real_path(pattern).parts, (real / part_name(0)).parts) for pattern in globs)


def _would_match(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    fixed = pattern[: pattern.index("**")] if "**" in pattern else pattern
    return len(fixed) <= len(path) and all(map(fnmatch, path, fixed))


def fingerprint(paths: Sequence[AnyPath]) -> dict[str, int]:
    """The size and a checksum of these files together, which tell later whether they have changed."""
    files = [path for path in paths if path.is_file()]
    checksums = map_threads(_checksum, files, usable_threads())
    return {"bytes": sum(path.stat().st_size for path in files), "crc32": zlib.crc32(repr(checksums).encode())}


def _checksum(path: AnyPath) -> int:
    if isinstance(path, RemotePath):
        return zlib.crc32(path.head().version.encode())
    checksum = 0
    try:
        with path.open("rb") as file:
            for block in iter(partial(file.read, 2**18), b""):
                checksum = zlib.crc32(block, checksum)
    except OSError as error:
        raise PathError(path, f"cannot read {path}: {error.strerror}", "Check its permissions") from error
    return checksum


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turn any failure to read `path` into a `DamagedFile`."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DamagedFile(path, error) from error


@contextmanager
def open_parquet(path: AnyPath) -> Iterator[pq.ParquetFile]:
    """A file whose pages are verified as they are read."""
    with reading(path), _open(path) as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
        yield file


def _open(path: AnyPath) -> BinaryIO:
    return path.open("rb") if isinstance(path, RemotePath) else pa.OSFile(str(path))


@contextmanager
def _open_for_rows(path: AnyPath) -> Iterator[tuple[pq.ParquetFile, Callable[[Any], Any]]]:
    """The file, and a function that gives what is read from it its true types."""
    with open_parquet(path) as file, _open(path) as stream:
        schema = file.schema_arrow
        if (metadata := readable_metadata(stream, schema)) is None:
            yield file, lambda rows: rows.replace_schema_metadata()
        else:
            with pq.ParquetFile(stream, metadata=metadata, page_checksum_verification=True) as with_lists:
                yield (
                    with_lists,
                    lambda rows: rows.cast(pa.schema(map(schema.field, rows.schema.names))),
                )


def prefetch_footers(paths: Sequence[AnyPath]) -> None:
    """Fetch the remote Parquet files' footers side by side, which `open_part` would do one after another."""
    remote = [path for path in paths if isinstance(path, RemotePath) and path.suffix.lower() == ".parquet"]
    map_threads(RemotePath.tail, remote, REQUESTS_AT_ONCE)


def open_part(path: AnyPath) -> Part:
    with open_parquet(path) as file:
        annotated, metadata = file.schema_arrow, file.metadata
        schema = annotated.remove_metadata()
        # Decoding the footer's text finds damage that pyarrow overlooks and that polars panics at.
        _ = metadata.created_by, _all_names(schema)
        entries = {key.decode(): text for key, text in (metadata.metadata or {}).items()}
        if metadata.num_rows != sum(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)):
            raise ValueError("its counts of rows disagree")
        # Parquet has no checksum for this, but Arrow keeps a second copy.
        if (annotated.metadata or {}).get(FOOTER_KEY.encode()) not in (None, entries.get(FOOTER_KEY)):
            raise ValueError("the two copies of its footer disagree")
        size = path.stat().st_size
    footer = Footer.decode(entries[FOOTER_KEY], path) if FOOTER_KEY in entries else None
    return Part(path, schema, metadata.num_rows, size, footer)


def _all_names(fields: Iterable[pa.Field]) -> list[str]:
    return [
        name for each in fields for name in (each.name, *_all_names(map(each.type.field, range(each.type.num_fields))))
    ]


def read_part(
    path: AnyPath, columns: Sequence[str] | None = None, *, rows: range | None = None, threads: bool = True
) -> pa.Table:
    """A file's rows, or some of them, with the checksum of each page verified."""
    with _open_for_rows(path) as (file, typed):
        if rows is None:
            return typed(file.read(columns, use_threads=threads))
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        starts = [0, *accumulate(sizes)]
        groups = [group for group in range(len(sizes)) if starts[group] < rows.stop and rows.start < starts[group + 1]]
        table = typed(file.read_row_groups(groups, columns, use_threads=threads))
        return table.slice(rows.start - starts[groups[0]], len(rows)) if groups else table


def read_batches(path: AnyPath, rows: int, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """`read_part`, up to `rows` rows at a time."""
    with _open_for_rows(path) as (file, typed):
        yield from map(typed, file.iter_batches(rows, columns=columns))


class Position(NamedTuple):
    """The first numbers that a run has not used."""

    iteration: int = 0
    global_step: int = 0
    episode: int = 0
    part: int = 0


def find_position(run: AnyPath, *reached: Position) -> Position:
    """Above the run's files, its metrics and each of `reached`. After a kill, any of them may be the furthest."""
    logged = [Position(row.get("iteration", -1) + 1, row.get("global_step", 0)) for row in read_metrics(run)]
    seen = [Position(), *reached, *logged]
    for path, numbers in numbered_parts(run).items():
        columns = read_part(path, ["iteration", "global_step", "episode"]).columns
        iteration, step, episode = (int(arrow.to_numpy(column).max(initial=-1)) + 1 for column in columns)
        seen.append(Position(iteration, step, episode, numbers[0] + 1))
    return Position(*map(max, zip(*seen, strict=True)))
