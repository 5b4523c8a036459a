"""What a layout is, and the ways of making rows of named arrays that layouts share."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import note
from trajframe.formats import limits
from trajframe.formats.errors import listed
from trajframe.formats.names import ColumnNames
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.raw import NamedArrays, Raw, numbered
from trajframe.formats.readers.records import Arrays, closing_row, episode_frames, per_step, step_count


@dataclass(frozen=True)
class Rows:
    """A table with a row for each step, and what its layout knows that the names would not tell.

    `roles` names columns as the caller may, whose word comes first. `lagging` are the roles that stand a row late, with
    the state that they led to. Where the ids mark `whole_episodes`, a flag counts only on an episode's last row, and an
    end without one is a time-out. In one that `is_buffer`, steps count from 0, or from 1 where an episode began
    earlier. Files of one `home` are one run, in which an id is one episode. `remedy` mends a broken episode.
    """

    table: Raw
    roles: ColumnNames = field(default_factory=dict)
    lagging: tuple[str, ...] = ()
    whole_episodes: bool = False
    is_buffer: bool = False
    home: Path | None = None
    remedy: str = ""


class Layout(Protocol):
    """A module, whose docstring states the signature that it `recognises` and the conventions that it arranges by."""

    def recognises(self, raw: Raw) -> bool: ...
    def arrange(self, raw: Raw) -> Rows: ...


def flat(raw: Raw, known: Collection[str] = ()) -> Raw:
    """A table as it is, or arrays with a row for each step. Others are left out, with a note unless `known`."""
    if raw.chunks is not None:
        return raw
    shapes = {name: shape for name, shape in raw.shapes.items() if name not in known}
    length = step_count(shapes, raw.options, raw.origin)
    names, longer = per_step(shapes, length, raw.options, raw.origin)
    if others := [name for name in shapes if name not in (*names, *longer)]:
        note(f"{raw.origin}: left out {listed(others)}, for want of a row for each step.")

    def frames(arrays: NamedArrays) -> Iterator[pl.DataFrame]:
        for rows in slices(arrays, length):
            yield as_frame({name: arrays[name][rows] for name in (*names, *longer)}, exact=bool(raw.infos))
        yield as_frame(closing_row(arrays, longer, length, raw.options))

    return from_frames(raw, frames)


def by_episode(raw: Raw, episodes: Callable[[NamedArrays], Iterable[tuple[int, Arrays]]], key: str = "episode") -> Raw:
    """The rows of the arrays that `episodes` picks for each. Its number is their `key`, unless they have their own."""

    def labelled(arrays: NamedArrays) -> Iterator[tuple[str, Arrays]]:
        for number, own in episodes(arrays):
            yield f"{raw.origin}, {key} {number}", own if raw.options.has(key, own) else own | {key: np.array(number)}

    return from_frames(raw, lambda arrays: episode_frames(labelled(arrays), raw.options))


def by_sequence(raw: Raw, valid: NDArray[np.bool_], key: str, known: Collection[str] = ()) -> Raw:
    """The rows of [N, T, …] arrays where they are `valid`. Arrays of shape [N] belong to each sequence as a whole."""
    count, length = valid.shape
    names = [name for name, shape in raw.shapes.items() if shape[:1] == (count,) and name not in known]

    def sequences(arrays: NamedArrays) -> Iterator[tuple[int, Arrays]]:
        for rows in slices(arrays, count):
            held = {name: arrays[name][rows] for name in names}
            for index, steps in enumerate(map(np.flatnonzero, valid[rows])):
                picks = {(length,): steps, (length + 1,): np.append(steps, steps[-1:] + 1)}
                own = {name: array[index, picks.get(array.shape[1:2], ...)] for name, array in held.items()}
                yield rows.start + index, own

    return by_episode(raw, sequences, key)


def from_frames(raw: Raw, frames: Callable[[NamedArrays], Iterable[pl.DataFrame]]) -> Raw:
    def chunks() -> Iterator[pl.DataFrame]:
        with raw.open() as arrays:
            yield from numbered(frame for frame in frames(arrays) if frame.height)

    return replace(raw, chunks=chunks)


def slices(arrays: NamedArrays, length: int) -> Iterator[slice]:
    row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
    size = max(1, limits.CHUNK_BYTES // max(1, row_bytes))
    return (slice(start, min(start + size, length)) for start in range(0, length, size))
