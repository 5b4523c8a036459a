"""RLDS-style rows: is_first, is_last and is_terminal. A reward follows the action on its row. The is_last row holds
only the final state, and its episode was truncated unless is_terminal is set. The names are also Dreamer's, so the
layout is recognised only if the last rows' actions and rewards are zero or empty, and the first rows' are not.
"""

import numpy as np
import polars as pl

from trajframe.errors import option
from trajframe.formats.errors import SourceError, column_option
from trajframe.formats.layouts.base import Rows, by_sequence, flat
from trajframe.formats.names import roles_of
from trajframe.formats.readers.column_types import as_flags, find_types
from trajframe.formats.readers.raw import Raw

_MARKS = {"is_first", "is_last", "is_terminal"}


def has_marks(raw: Raw) -> bool:
    """Rows with next states are transitions, and a caller who has placed a mark has said what it means."""
    is_open = raw.options.layout or not ("next_state" in raw.by_role() or _MARKS & set(raw.options.given_names()))
    return len(_MARKS & raw.shapes.keys()) > 1 and bool(is_open)


def time_steps(raw: Raw) -> Raw:
    if len(shape := raw.shapes[min(_MARKS & raw.shapes.keys())]) > 1 and shape[1] > 1:
        return by_sequence(raw, np.ones(shape[:2], bool), "lane")
    return flat(raw)


def filled(raw: Raw) -> set[tuple[str, str]]:
    """Whether any "action" or "reward" is more than a filler on an episode's "first" row, or on its "last"."""
    table, found = find_types(time_steps(raw)), set()
    roles = roles_of(table.schema, raw.options.columns)
    for chunk in table.chunks():
        flags = {name: as_flags(table.column(chunk, name)).fill_null(False) for name in _MARKS & table.schema.keys()}
        last = flags.get("is_last", flags.get("is_terminal", pl.repeat(False, len(chunk), eager=True)))
        for end, rows in {"first": flags.get("is_first", last.shift().fill_null(False)), "last": last}.items():
            for name in (name for name, role in roles.items() if role in ("action", "reward")):
                cells = table.column(chunk.filter(rows), name)
                found |= {(end, str(roles[name]))} if _has_values(cells) else set()
    return found


def _has_values(cells: pl.Series) -> bool:
    if cells.dtype.is_nested():
        return any(map(_has_values, cells.struct.unnest() if cells.dtype == pl.Struct else [cells.explode()]))
    return bool((cells.drop_nulls().cast(pl.Float64, strict=False).fill_nan(0).ne_missing(0)).any())


def recognises(raw: Raw) -> bool:
    return has_marks(raw) and raw.has("is_last")


def arrange(raw: Raw) -> Rows:
    if not raw.options.layout and {end for end, _ in filled(raw)} != {"first"}:
        raise SourceError(
            f"{raw.origin} has is_last, and its values do not show which row a reward belongs to",
            f"Give {option('layout', 'rlds')} if it follows its row's action and the is_last row is only a state; "
            f"{option('layout', 'dreamer')} if it led to its row's state; {option('layout', 'generic')} with "
            f"{column_option('done', 'is_last')} if every row is a step.",
        )
    return Rows(time_steps(raw), {"final_row": "is_last"})
