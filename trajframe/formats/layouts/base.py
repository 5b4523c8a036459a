"""What a layout is, and the ways of making rows of named arrays that layouts share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import note
from trajframe.formats.errors import listed
from trajframe.formats.layouts.buffers import OFFSET_NAMES, filled_rows, filled_table, slices
from trajframe.formats.layouts.conventions import ExtraRow, is_blank
from trajframe.formats.names import BUFFER_ROLES, ColumnNames, roles_of
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.raw import NamedArrays, Raw, numbered
from trajframe.formats.readers.records import Arrays, closing_row, episode_frames, per_step, step_count


@dataclass(frozen=True)
class Rows:
    """A table with a row for each step or state, and the conventions that its names would not tell.

    roles: maps roles to columns. The caller's `columns=` overrides it.
    extra_row: how an episode has a row more than it has steps, if it does.
    alternatives: the conventions that the values may show instead, each with the `layout=` that states it.
    whole_episodes: a flag counts only on an episode's last row, and an end without one is a time-out.
    is_buffer: steps count from 0, or from 1 where an episode began earlier, unless `roles` names the step.
    link: the file's own id, and that of the file in which its last episode goes on.
    home: files with the same one are one run, in which an id is one episode.
    remedy: how to mend a broken episode.
    """

    table: Raw
    roles: ColumnNames = field(default_factory=dict)
    extra_row: ExtraRow | None = None
    alternatives: Mapping[ExtraRow | None, str] = field(default_factory=dict)
    whole_episodes: bool = False
    is_buffer: bool = False
    link: tuple[str, str] | None = None
    home: Path | None = None
    remedy: str = ""

    @property
    def lagging(self) -> tuple[str, ...]:
        return self.extra_row.lagging if self.extra_row else ()


class Layout(Protocol):
    """A module, whose docstring states the signature that it `recognises` and the conventions that it arranges by."""

    def recognises(self, raw: Raw) -> bool: ...
    def arrange(self, raw: Raw) -> Rows: ...


def flat(raw: Raw, known: Collection[str] = ()) -> Raw:
    """The filled rows of a table, or of the arrays that have one for each step. Others get a note unless `known`."""
    if raw.chunks is not None:
        return filled_table(raw, raw.chunks)
    shapes = {name: shape for name, shape in raw.shapes.items() if name not in known}
    length = step_count(shapes, raw.options, raw.origin)
    names, longer = _step_arrays(raw, shapes, length)
    spans = [range(length)] if longer or raw.infos else filled_rows(raw, length)

    def frames(arrays: NamedArrays) -> Iterator[pl.DataFrame]:
        for rows in (rows for span in spans for rows in slices(arrays, span)):
            yield as_frame({name: arrays[name][rows] for name in (*names, *longer)}, exact=bool(raw.infos))
        yield as_frame(closing_row(arrays, longer, length, raw.options))

    return replace(from_frames(raw, frames), options=raw.options.without(*BUFFER_ROLES), has_wrapped=len(spans) > 1)


def _step_arrays(raw: Raw, shapes: Mapping[str, tuple[int, ...]], length: int) -> tuple[list[str], list[str]]:
    names, longer = per_step(shapes, length, raw.options, raw.origin)
    if others := [name for name in shapes if name not in (*names, *longer) and shapes[name]]:
        note(f"{raw.origin}: left out {listed(others)}, for want of a row for each step.")
    return names, longer


def with_columns(table: Raw, *columns: pl.Expr) -> Raw:
    read = table.chunks or tuple
    return replace(table, chunks=lambda: (chunk.with_columns(columns) for chunk in read()))


def number_in(name: str) -> pl.Expr:
    """A raw column of flags or numbers, which may be text or have the shape (T, 1)."""

    def numbers(cells: pl.Series) -> pl.Series:
        while isinstance(cells.dtype, pl.Array | pl.List):
            cells = cells.cast(pl.List(cells.dtype.inner)).list.first()
        return cells.cast(pl.Float64, strict=False)

    return pl.col(name).map_batches(numbers, pl.Float64)


def opens_with_reset(raw: Raw) -> bool:
    """Whether these are arrays whose first row has neither an action nor a reward."""
    names = [name for role, name in raw.by_role().items() if role in ("action", "reward") and raw.shapes[name]]
    with raw.open() as arrays:
        return raw.chunks is None and len(names) == 2 and all(is_blank(arrays[name][:1]).all() for name in names)


def by_episode(raw: Raw, episodes: Callable[[NamedArrays], Iterable[tuple[int, Arrays]]], key: str = "episode") -> Raw:
    """The rows of the arrays that `episodes` picks for each. Its number is their `key`, unless they have their own."""

    def labelled(arrays: NamedArrays) -> Iterator[tuple[str, Arrays]]:
        for number, own in episodes(arrays):
            yield f"{raw.origin}, {key} {number}", own if raw.options.has(key, own) else own | {key: np.array(number)}

    return from_frames(raw, lambda arrays: episode_frames(labelled(arrays), raw.options))


def by_group(raw: Raw, groups: Mapping[int, Mapping[str, str]], labels: Mapping[str, Collection[int]] = {}) -> Raw:
    """`groups` names the array for each column of each episode. Each of `labels` flags the episodes that it lists."""

    def episodes(arrays: NamedArrays) -> Iterator[tuple[int, Arrays]]:
        for number, members in sorted(groups.items()):
            own = {name: np.array(arrays[member]) for name, member in members.items()}
            yield number, own | {name: np.array(number in numbers) for name, numbers in labels.items()}

    return by_episode(raw, episodes)


def by_offsets(raw: Raw, index: str, edges: NDArray[np.int64]) -> Raw:
    """The episodes between the `edges` that the array `index` gives. States may have a row more for each."""
    steps, count = step_count(raw.shapes, raw.options, raw.origin), len(edges) - 1
    roles = roles_of((name for name, shape in raw.shapes.items() if shape and name != index), raw.options.columns)
    short = [name for name in roles if raw.shapes[name] == (count,) != (steps,)]
    each = {name: raw.whole(name) for name in short if not OFFSET_NAMES.search(name)}
    longer = [name for name in roles if raw.shapes[name][0] == steps + count and roles[name] in ("state", "value")]
    others = {name: raw.shapes[name] for name in roles if name not in (*short, *longer)}
    names, _ = _step_arrays(raw, others, steps)

    def episodes(arrays: NamedArrays) -> Iterator[tuple[int, Arrays]]:
        for number, (start, stop) in enumerate(pairwise(edges.tolist())):
            own = {name: arrays[name][start + number : stop + number + 1] for name in longer}
            own |= {name: values[number, ...] for name, values in each.items()}
            yield number, own | {name: arrays[name][start:stop] for name in names}

    named = (role for role, name in raw.options.columns.items() if name == index)
    return by_episode(replace(raw, options=raw.options.without(*named)), episodes)


def by_sequence(raw: Raw, valid: NDArray[np.bool_], key: str, known: Collection[str] = ()) -> Raw:
    """The rows of [N, T, …] arrays where they are `valid`. Arrays of shape [N] belong to each sequence as a whole."""
    count, length = valid.shape
    names = [name for name, shape in raw.shapes.items() if shape[:1] == (count,) and name not in known]

    def sequences(arrays: NamedArrays) -> Iterator[tuple[int, Arrays]]:
        for rows in slices(arrays, range(count)):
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
