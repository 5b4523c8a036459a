"""NumPy's npz archives, read a slice at a time and without pickle."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, note
from trajframe.formats import limits
from trajframe.formats.layouts.buffers import array_or_buffer_table
from trajframe.formats.layouts.ndarrays import array_table
from trajframe.formats.names import ColumnNames, role_of
from trajframe.formats.raw import RawTable, listed, reading
from trajframe.store.info import FOOTER_KEY, Footer, RunInfo


class _Member:
    def __init__(self, file: IO[bytes], size: int) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_column_major, self.dtype = read_header(file)
        self._file, self._start = file, file.tell()
        self._whole: NDArray[Any] | None = None
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize != size - self._start:
            raise ValueError(f"an array of shape {self.shape} has {size - self._start:,} bytes")

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        if self._is_column_major or not self.shape:
            if self._whole is None:
                self._whole = self._read(0, self.shape[::-1]).T
            return np.atleast_1d(self._whole)[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, first: int, shape: tuple[int, ...]) -> NDArray[Any]:
        self._file.seek(self._start + first * self.dtype.itemsize)
        return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


@contextmanager
def _members(path: Path) -> Iterator[dict[str, _Member]]:
    faults = (zipfile.BadZipFile, zlib.error, RuntimeError, SyntaxError, TokenError)
    with reading(path, "npz", *faults), zipfile.ZipFile(path) as archive, ExitStack() as files:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        limits.check_columns(len(entries), path)
        limits.check_expansion(sum(entry.file_size for entry in entries), path)
        yield {
            entry.filename[:-4]: _Member(files.enter_context(archive.open(entry)), entry.file_size) for entry in entries
        }


def read_npz(path: Path, columns: ColumnNames) -> RawTable:
    with _members(path) as members:
        pickled = [name for name, member in members.items() if member.dtype.hasobject]
        infos = _infos(members[FOOTER_KEY], path) if FOOTER_KEY in members.keys() - pickled else None
    essential = [name for name in pickled if role_of(name) in ("state", "action", "reward") or name in columns.values()]
    if essential or (pickled and len(pickled) == len(members)):
        raise TrajframeError(
            f"{path}: {listed(essential or pickled)} is pickled, and pickles are never loaded. If you trust the file, "
            "open it with numpy.load(file, allow_pickle=True), and give its arrays or episodes to tj.as_steps."
        )
    if pickled:
        note(f"{path}: skipped {listed(pickled)}, as pickled content is never loaded.")

    @contextmanager
    def opened() -> Iterator[dict[str, _Member]]:
        with _members(path) as members:
            yield {name: member for name, member in members.items() if name not in (*pickled, FOOTER_KEY)}

    if infos is None:
        return array_or_buffer_table(str(path), opened, columns)
    return replace(array_table(str(path), opened, columns, exact=True), infos=infos)


def _infos(member: _Member, path: Path) -> dict[str, RunInfo]:
    """An export of ours has each run's footer."""
    infos = [Footer.decode(str(text), path).info for text in member[:]]
    return {str(info.run): info for info in infos}
