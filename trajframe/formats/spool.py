"""Frames that are put aside for a later pass, so that nothing is parsed twice."""

import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import IO, cast

import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError
from trajframe.formats import limits
from trajframe.store.files import writing


def joined(batches: Iterable[pa.Table], origin: object) -> pl.DataFrame:
    if not (frames := [cast(pl.DataFrame, pl.from_arrow(batch, rechunk=False)) for batch in batches]):
        raise TrajframeError(f"{origin} holds no steps.")
    return pl.concat(frames, how="diagonal_relaxed", rechunk=False)


class Spool:
    """Holds frames in memory while there is `room`, in bytes, and after that in a scratch file."""

    def __init__(self, room: float | None = None) -> None:
        self._room = 16 * limits.CHUNK_BYTES if room is None else room

    def put(self, frame: pl.DataFrame) -> Callable[[], pl.DataFrame]:
        self._room -= frame.estimated_size()
        if self._room >= 0:
            return lambda: frame
        with writing(tempfile.gettempdir()):
            return partial(self._load, self._file.seek(0, 2), self._file.write(frame.write_ipc_stream(None).getvalue()))

    def keep(self, frames: Iterable[pl.DataFrame]) -> Callable[[], Iterable[pl.DataFrame]]:
        kept = [self.put(frame) for frame in frames]
        return lambda: (load() for load in kept)

    def remember(self, read: Callable[[], Iterable[pl.DataFrame]]) -> Callable[[], Iterable[pl.DataFrame]]:
        """A quicker `read`, if all that it gives fits in memory."""
        frames, size = [], 0.0
        for frame in read():
            if (size := size + frame.estimated_size()) > self._room:
                return read
            frames.append(frame)
        return self.keep(frames)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _load(self, start: int, size: int) -> pl.DataFrame:
        self._file.seek(start)
        return pl.read_ipc_stream(self._file.read(size))
