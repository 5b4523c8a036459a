"""A source's columns as `StepArrays`, in memory or through a cache.

A cache is a folder of arrays under a name of its own, which never changes once it is written. A manifest, named by a
digest of the data, is published last and points to it. So a build that is stale or was cut short is never found, and
builds that run at once do not meet. Both names begin with _, so that no source takes them for steps.
"""

import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from trajframe import __version__
from trajframe.analysis.feeding.building import INDEX_PREFIX, write_arrays
from trajframe.analysis.feeding.step_arrays import ArrayLayout, StepArrays
from trajframe.analysis.reshape import rows_within
from trajframe.errors import TrajframeError
from trajframe.formats.sources import is_source, open_runs
from trajframe.in_memory import open_table
from trajframe.store.files import StrPath, local_path, replace_file, sync_folder, writing
from trajframe.store.parts import Part, fingerprint, read_batches
from trajframe.store.reading import union
from trajframe.table.boundaries import Table, require_columns, with_keys
from trajframe.table.chunks import collect_batches
from trajframe.table.flags import FLAGS, ends_episode
from trajframe.table.schema import KEY

CHUNK_BYTES = 32 * 2**20
_BLOCK_BYTES = 32 * 2**20
_PREFIX = "_sampler-"


class _MemoryFile:
    """Bytes that end up in NumPy's own memory, whose huge pages make random reads faster."""

    def __init__(self) -> None:
        self._blocks = [bytearray()]

    def write(self, data: bytes) -> None:
        if len(self._blocks[-1]) > _BLOCK_BYTES:
            self._blocks.append(bytearray())
        self._blocks[-1] += data

    def drain(self) -> NDArray[np.uint8]:
        """Each block is freed once it is copied, so the bytes are never held twice."""
        array = np.empty(stop := sum(map(len, self._blocks)), np.uint8)
        while self._blocks:
            block = np.frombuffer(self._blocks.pop(), np.uint8)
            array[stop - len(block) : stop], stop = block, stop - len(block)
        return array


def load_arrays(source: Any, names: Sequence[str], cache: StrPath | None) -> StepArrays:
    """The columns `names`. If `next_state` is among them and is not stored, `state` and the final states stand in."""
    folder = None if cache is None else local_path(cache, "a sampler's cache").absolute()
    reader = _Reader(source, names)
    if folder is None:
        buffers: list[_MemoryFile] = []

        def new_buffer() -> IO[bytes]:
            buffers.append(_MemoryFile())
            return cast(IO[bytes], buffers[-1])

        layouts = write_arrays(reader, new_buffer, BytesIO)
        return StepArrays.of(layouts, [buffer.drain() for buffer in buffers])
    if reader.files:
        manifest = reader.manifest_path(folder, fingerprint([part.path for part in reader.files]))
        return _cached(manifest) or _publish(manifest, _build(reader, folder))
    if found := _cached(reader.manifest_path(folder, sum(map(_row_hashes, reader)) % 2**64)):
        return found
    # A query may give other rows each time it runs, so the digest is of the rows that were written.
    hashes: list[int] = []
    built = _build(_hashing(reader, hashes), folder)
    return _publish(reader.manifest_path(folder, sum(hashes) % 2**64), built)


class _Reader:
    """A source's rows in chunks: the chosen columns, and those that `write_arrays` makes the index from.

    `files` has the source's files if trajframe wrote them all, and is otherwise empty.
    """

    def __init__(self, source: Any, names: Sequence[str]) -> None:
        self.files: list[Part] = []
        if is_source(source):
            runs = sorted(open_runs(source), key=lambda run: str(run.info.run))
            scans = [(str(run.info.run), run.steps) for run in runs]
            if all(run.stored and run.stored.is_own for run in runs):
                self.files = [part for run in runs if run.stored for part in run.stored.parts]
        else:
            needs = {*names, *(("state", "final_state") if "next_state" in names else ())}
            needs -= set(source.collect_schema() if isinstance(source, Table) else ())
            scans = [("", open_table(source, needs=needs).lazy())]

        present = dict.fromkeys(name for _, scan in scans for name in (*scan.collect_schema(), *KEY, *FLAGS))
        has_finals = "next_state" in names and "next_state" not in present
        names = sorted({"state" if has_finals and name == "next_state" else name for name in names})
        require_columns(present, names, "Sampler")
        read = dict.fromkeys([*names, *KEY, *FLAGS, *["final_state"] * has_finals])
        chosen = pl.selectors.by_name(list(read), require_all=False)
        self._steps = union([(run, with_keys(scan).select(chosen)) for run, scan in scans])
        self.schema = self._steps.collect_schema()
        if clashes := [name for name in names if name not in self.schema]:
            raise TrajframeError(f"the runs disagree on the type of {clashes[0]}. Sample runs of one environment.")

        step, done = pl.col("step").cast(pl.Int64, strict=False), ends_episode(self.schema).alias("done")
        index = [pl.col("run", "episode"), step, done]
        if has_finals and self.schema.get("final_state", pl.Null) != pl.Null:
            index.append(pl.col("final_state"))
        self._columns = [pl.selectors.by_name(names), *(column.name.prefix(INDEX_PREFIX) for column in index)]

    def __iter__(self) -> Iterator[pl.DataFrame]:
        rows = rows_within(CHUNK_BYTES, self.schema)
        if not self.files:
            yield from collect_batches(self._steps.select(self._columns), rows)
        # A query would read several files ahead, and take hundreds of megabytes more.
        for part in self.files:
            for batch in read_batches(part.path, rows, [name for name in part.schema.names if name in self.schema]):
                # Column by column, or the keys that are kept would keep the whole batch in memory.
                chunk = pl.DataFrame([pl.Series(name, batch[name]) for name in batch.schema.names])
                yield pl.concat([self.schema.to_frame(), chunk], how="diagonal_relaxed").select(self._columns)
            pa.default_memory_pool().release_unused()

    def manifest_path(self, cache: Path, contents: object) -> Path:
        """Where a cache of these columns is described, given a digest of the source's `contents`."""
        facts = (__version__, pl.__version__, self._steps.select(self._columns).collect_schema(), contents)
        return cache / f"{_PREFIX}{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


def _row_hashes(chunk: pl.DataFrame) -> int:
    """A sum, since the order of the rows makes no difference to a sampler."""
    return int(chunk.hash_rows().to_numpy().sum())


def _hashing(chunks: Iterable[pl.DataFrame], hashes: list[int]) -> Iterator[pl.DataFrame]:
    for chunk in chunks:
        hashes.append(_row_hashes(chunk))
        yield chunk


def _cached(manifest: Path) -> StepArrays | None:
    """None if there is no such cache, or if it is damaged."""
    try:
        document = json.loads(manifest.read_bytes())
        layouts = [ArrayLayout(*layout) for layout in document["arrays"]]
        if any("O" in layout.dtype for layout in layouts):  # NumPy would take the file's bytes for pointers
            return None
        return StepArrays.mapped(layouts, manifest.with_name(document["folder"]))
    except (OSError, ValueError, KeyError, TypeError, TrajframeError):
        return None


def _build(chunks: Iterable[pl.DataFrame], cache: Path) -> StepArrays:
    folder = cache / f"{_PREFIX}{secrets.token_hex(6)}"
    written: list[IO[bytes]] = []
    with writing(cache), ExitStack() as on_failure:
        folder.mkdir(parents=True)
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        with ExitStack() as files:

            def new_file() -> IO[bytes]:
                written.append(files.enter_context((folder / str(len(written))).open("wb")))
                return written[-1]

            layouts = write_arrays(chunks, new_file, lambda: files.enter_context(tempfile.TemporaryFile(dir=folder)))
            for file in written:
                file.flush()
                os.fsync(file)
        on_failure.pop_all()
    sync_folder(folder)
    return StepArrays.mapped(layouts, folder)


def _publish(manifest: Path, built: StepArrays) -> StepArrays:
    """The cache at `manifest`: `built`, unless another process has finished the same one meanwhile."""
    assert built.folder is not None
    if found := _cached(manifest):
        shutil.rmtree(built.folder, ignore_errors=True)
        return found
    replace_file(manifest, json.dumps({"folder": built.folder.name, "arrays": built.layouts}).encode())
    return built
