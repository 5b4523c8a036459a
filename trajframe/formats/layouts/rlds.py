"""RLDS-style rows: is_first, is_last and is_terminal. A reward follows the action on its row. The is_last row holds
only the final state, and its episode was truncated unless is_terminal is set. The names are also Dreamer's, so unless
the layout is named, the rows whose actions and rewards are zero or empty must show which it is.
"""

import numpy as np

from trajframe.formats.layouts.base import Rows, by_sequence, flat
from trajframe.formats.layouts.conventions import FINAL_LAST, LATE_REWARDS, RESET_FIRST
from trajframe.formats.readers.raw import Raw

_MARKS = {"is_first", "is_last", "is_terminal"}


def has_marks(raw: Raw) -> bool:
    """Rows with next states are transitions, and a caller who has placed a mark has said what it means."""
    is_open = raw.options.layout or not ("next_state" in raw.by_role() or _MARKS & set(raw.options.given_names()))
    return len(_MARKS & raw.shapes.keys()) > 1 and bool(is_open)


def recognises(raw: Raw) -> bool:
    return has_marks(raw) and raw.has("is_last")


def arrange(raw: Raw) -> Rows:
    shape = raw.shapes.get(min(_MARKS & raw.shapes.keys(), default=""), ())
    table = by_sequence(raw, np.ones(shape[:2], bool), "lane") if shape[1:] > (1,) else flat(raw)
    state = {} if "state" in raw.by_role() else {"state": "vector" if raw.has("vector") else "image"}
    roles = state | {"final_row": "is_last"}
    if raw.options.layout:
        return Rows(table, roles, FINAL_LAST)
    return Rows(table, roles, alternatives={RESET_FIRST: "dreamer", FINAL_LAST: "rlds", LATE_REWARDS: "dreamer"})
