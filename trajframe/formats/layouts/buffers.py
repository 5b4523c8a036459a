"""Flat arrays' own bookkeeping: a buffer's fill level and write pointer, and episodes' lengths or offsets."""

import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import note, require_whole, warn
from trajframe.formats import limits
from trajframe.formats.errors import SourceError, column_option
from trajframe.formats.layouts.conventions import is_blank
from trajframe.formats.names import role_of, roles_of
from trajframe.formats.readers.raw import LINE, NamedArrays, Raw
from trajframe.formats.readers.records import step_count

_BUFFER_NAMES = {
    "filled": r"_*(cur_|curr_|current_)?size|filled|(is_)?full",
    "pointer": r"_*(write_)?(ptr|pointer|pos|position|cursor|top)|_*(next|write|insert)_(idx|index)|mem_cntr",
}
OFFSET_NAMES = re.compile(r"(?i)(len|length|size|offset|start|end|idx|index|indice|boundarie|split|ptr)s?$")
_ZERO = r"(?i)^(0*\.?0*|false|nan)$"
_UNFILLED = "the buffer is filled no further, so the rows from here on are left out."
_MARKS = ("episode", "start", "done", "step")


def slices(arrays: NamedArrays, span: range) -> Iterator[slice]:
    """`span` in pieces that each fill a chunk."""
    row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
    size = max(1, limits.CHUNK_BYTES // max(1, row_bytes))
    return (slice(start, min(start + size, span.stop)) for start in span[::size])


def filled_rows(raw: Raw, length: int) -> list[range]:
    """Which of a buffer's `length` rows hold steps, oldest first. There are two spans if it has wrapped round.

    A number that the caller has not named counts only if the other number or the rows bear it out.
    """
    (size_name, size), (pointer_name, pointer) = (_counter(raw, role, length) for role in _BUFFER_NAMES)
    given, used, filled = raw.options.columns, _used_rows(raw, length), length
    if size is not None and ("filled" in given or size >= used or size in (0, pointer)):
        filled = min(size or pointer or length, length)
    elif "filled" not in given and pointer and used <= pointer:
        filled = min(pointer, length)
    elif "filled" not in given and used + 1 < length and _always_has_state(raw, used):
        filled = used
    elif size is not None:
        use, keep = column_option("filled", size_name), column_option("filled", None)
        warn(f"{raw.origin}: {size_name} may say how far a buffer is filled. If so, give {use}. If not, give {keep}.")
    if filled < length:
        note(f"{raw.place(filled)}: {_UNFILLED}")
    if filled < length or not pointer or pointer == length:
        return [range(filled)]
    if "pointer" not in given and size != length and pointer < length:
        warn(
            f"{raw.origin}: {pointer_name} may be a buffer's write pointer. If the buffer has wrapped round, give "
            f"{column_option('pointer', pointer_name)}; if it is filled only that far, "
            f"{column_option('filled', pointer_name)}. If not, give {column_option('pointer', None)}."
        )
        return [range(length)]
    note(f"{raw.origin}, row {pointer % length:,}: the buffer has wrapped round, and this is its oldest row.")
    return [range(pointer % length, length), range(pointer % length)]


def filled_table(raw: Raw, read: Callable[[], Iterable[pl.DataFrame]]) -> Raw:
    """A table as far as the caller says it is filled; else without its last rows of zeros, if no other state is so."""
    filled, rest = _counter(raw, "filled", sys.maxsize)[1], replace(raw, options=raw.options.without("filled"))
    state = {name for name, role in roles_of(raw.shapes, raw.options.columns).items() if role == "state"}
    for tail in deque(read(), maxlen=1) if state and "filled" not in raw.options.columns else ():
        is_vector = state <= set(tail.columns) and (len(state) > 1 or tail[min(state)].dtype.is_nested())
        if is_vector and _are_blank(tail[-2:], sorted(tail.columns, key=state.__contains__)).all():
            blank = np.concatenate([_are_blank(rows, rows.columns) for rows in read()])
            stateless = np.concatenate([_are_blank(rows, state) for rows in read()])
            used = len(np.trim_zeros(~blank, "b"))
            filled = used if used + 1 < len(blank) and not stateless[:used].any() else None
    if filled and len(lines := pl.concat(rows[LINE] for rows in read())[filled:]):
        note(f"{raw.place(lines[0])}: {_UNFILLED}")
        return replace(rest, chunks=lambda: (rows.filter(pl.col(LINE) < lines[0]) for rows in read()))
    return rest


def _are_blank(rows: pl.DataFrame, names: Iterable[str]) -> NDArray[np.bool_]:
    """Which rows are blank in all these columns, which may still be text. The first few usually settle it."""
    blank = np.ones(rows.height, bool)
    for cells in (rows[name] for name in names if name != LINE):
        blank &= is_blank(~cells.str.contains(_ZERO).fill_null(True) if cells.dtype == pl.String else cells)
        if not blank.any():
            break
    return blank


def _counter(raw: Raw, role: str, length: int) -> tuple[str, int | None]:
    """The name and value of the fill level or pointer. A flag such as `full` gives `length`, or 0 if it is false."""
    scalars = [name for name, shape in raw.shapes.items() if shape in ((), (1,)) and shape != (length,)]
    pattern = _BUFFER_NAMES[role] + "|idx|index" * (role == "pointer" and raw.has("full"))  # alone, those may be ids
    usual = next((name for name in scalars if re.fullmatch(pattern, name)), None)
    if (name := raw.options.columns.get(role, usual)) in (None, ""):
        return "", None
    value = raw.whole(name).item() if isinstance(name, str) and name in scalars else name
    if isinstance(value, bool):
        return "", length * value
    if str(value).removesuffix(".0").isdecimal():
        is_bounded = role == "filled" and role in raw.options.columns
        return str(name), require_whole(role, float(str(value)), least=0, most=length if is_bounded else None)
    if role in raw.options.columns:
        raise SourceError(f"{raw.origin} has no single whole number {name!r} to be {role}", "Name one, or give it.")
    return "", None


def _used_rows(raw: Raw, length: int) -> int:
    """The rows up to the last that is not blank throughout. The smallest arrays usually settle it."""
    used = 0
    with raw.open() as arrays:
        for name in sorted((n for n in arrays if arrays[n].shape[:1] == (length,)), key=lambda n: arrays[n].shape):
            for rows in slices(arrays, range(used, length)) if arrays[name].dtype.kind in "biuf" else ():
                used = max([used, *(rows.start + 1 + np.flatnonzero(~is_blank(arrays[name][rows])))[-1:]])
    return int(used)


def _always_has_state(raw: Raw, used: int) -> bool:
    """Whether none of the first `used` states is blank. Then a blank row is no step."""
    if not used or (name := raw.by_role().get("state")) is None or len(raw.shapes[name]) < 2:
        return False
    with raw.open() as arrays:
        return not any(is_blank(arrays[name][rows]).any() for rows in slices(arrays, range(used)))


def episode_edges(raw: Raw) -> tuple[str, NDArray[np.int64]] | None:
    """The array with a length or an offset for each episode, and the rows that those lie between."""
    length = step_count(raw.shapes, raw.options, raw.origin)
    marks = {name: role for name, role in roles_of(raw.shapes, raw.options.columns).items() if role in _MARKS}
    short = [name for name, shape in raw.shapes.items() if len(shape) == 1 and shape[0] < length]
    if named := [name for name in short if name in marks and name in raw.options.given_names()]:
        if (edges := _edges(raw, named[0], length, marks[named[0]])) is None:
            raise SourceError(
                f"{raw.origin}: {named[0]} has neither an entry for each of the {length:,} steps, nor lengths or "
                "offsets that cover them",
                "Correct it, or name another array.",
            )
        return named[0], edges
    for name in short if marks.keys() <= {*short} and "episode" not in raw.options.columns else ():
        if OFFSET_NAMES.search(name) and (edges := _edges(raw, name, length, role_of(name))) is not None:
            return name, edges
    return None


def _edges(raw: Raw, name: str, length: int, role: str | None) -> NDArray[np.int64] | None:
    """An array as lengths, first rows, or ends, which may be each episode's last row or the one after it.

    They must cover all the rows, or else all but the blank ones at the end.
    """
    entries = raw.whole(name)
    if entries.dtype.kind not in "iuf" or not len(entries) or not (np.mod(entries, 1) == 0).all():
        return None
    counts = entries.astype(np.int64)
    lengths, ends, lasts = (np.append(0, stops) for stops in (counts.cumsum(), counts, counts + 1))
    starts = counts if counts[-1] == length else np.append(counts, length)
    readings = {"done": [ends, lasts, lengths], "start": [starts, np.append(0, starts)]}.get(
        str(role), [lengths, starts, ends, lasts]
    )
    rising = [edges for edges in readings if edges[0] == 0 and (np.diff(edges) > 0).all()]
    whole = next((edges for edges in rising if edges[-1] == length), None)
    return whole if whole is not None else next((e for e in rising if e[-1] == _used_rows(raw, length)), None)
