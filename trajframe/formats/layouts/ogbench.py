"""OGBench's npz: flat observations, actions and terminals, perhaps qpos and qvel, and no rewards. The row flagged by
terminals is the final state, not a step, and every end is a time limit. What its loader gives is read too.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import option, warn
from trajframe.formats.layouts.base import Rows, flat, number_in, with_columns
from trajframe.formats.readers.raw import Raw

_NAMES = {"observations", "actions", "terminals"}
_EXTRAS = {"qpos", "qvel", "button_states", "oracle_reps"}
_LOADED = {"next_observations", "valids"}


def recognises(raw: Raw) -> bool:
    """Also as OGBench's loader gives it: with next_observations and no final rows, or with valids to mark those."""
    if raw.options.layout or not raw.has(*_NAMES):
        return raw.has(*_NAMES)
    others = raw.shapes.keys() - _NAMES - _EXTRAS - ({"rewards", "masks"} if raw.has("rewards", "masks") else set())
    if raw.chunks or raw.options.columns or len(raw.shapes["terminals"]) != 1 or others - _LOADED:
        return False
    # A single task's masks are 0 wherever it is solved. Those of other tools are 0 where an episode terminates.
    if raw.has("masks") and (not others or np.array_equal(raw.whole("masks") == 0, raw.whole("terminals") != 0)):
        return False
    lengths = _lengths(raw)
    is_cut = 0 < lengths.sum() == raw.shapes["observations"][0] == raw.shapes["actions"][0] and lengths.min() > 1
    return raw.has("valids") or bool(is_cut and (not others or (len(lengths) > 1 and len(set(lengths)) == 1)))


def arrange(raw: Raw) -> Rows:
    if raw.has("next_observations"):
        return Rows(flat(raw), {"truncated": "terminals", "not_done": None})
    if raw.has("valids"):  # there terminals flags the last step too, and the final rows have rewards
        is_step = number_in("valids") != 0
        table = with_columns(flat(raw), ~is_step.alias("terminals"), pl.col("^rewards$") * is_step)
        return Rows(table, {"final_row": "terminals", "not_done": None})
    if not (raw.options.layout or raw.shapes.keys() & _EXTRAS) and len(set(_lengths(raw))) > 1:
        warn(
            f"{raw.origin} has OGBench's arrays, but its episodes differ in length. If the flagged row is a step, give "
            f"{option('layout', 'generic')}; if it is only the final state, {option('layout', 'ogbench')}."
        )
    return Rows(flat(raw), {"final_row": "terminals"})


def _lengths(raw: Raw) -> NDArray[np.intp]:
    return np.diff(np.flatnonzero(raw.whole("terminals")), prepend=-1)
