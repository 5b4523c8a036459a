"""OGBench's npz: flat observations, actions and terminals, perhaps qpos and qvel, and no rewards. The row flagged by
terminals is the final state, not a step, and every end is a time limit.
"""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import option, warn
from trajframe.formats.layouts.base import Rows, flat
from trajframe.formats.readers.raw import Raw

_NAMES = {"observations", "actions", "terminals"}
_EXTRAS = {"qpos", "qvel", "button_states"}
_LOADED = {"next_observations", "valids"}


def recognises(raw: Raw) -> bool:
    """Also as OGBench's loader gives it: with next_observations and no final rows, or with valids to mark those."""
    if raw.options.layout or not raw.has(*_NAMES):
        return raw.has(*_NAMES)
    others = raw.shapes.keys() - _NAMES - _EXTRAS
    if raw.chunks or raw.options.columns or len(raw.shapes["terminals"]) != 1 or others - _LOADED:
        return False
    lengths = _lengths(raw)
    is_cut = 0 < lengths.sum() == raw.shapes["observations"][0] == raw.shapes["actions"][0] and lengths.min() > 1
    return raw.has("valids") or bool(is_cut and (not others or (len(lengths) > 1 and len(set(lengths)) == 1)))


def arrange(raw: Raw) -> Rows:
    if raw.has("next_observations"):
        return Rows(flat(raw), {"truncated": "terminals"})
    if raw.has("valids") and (read := flat(raw).chunks):  # there terminals flags the last step too
        final = pl.col("valids") == 0
        table = replace(raw, chunks=lambda: (rows.with_columns(terminals=final).drop("valids") for rows in read()))
        return Rows(table, {"final_row": "terminals"})
    if not (raw.options.layout or raw.shapes.keys() & _EXTRAS) and len(set(_lengths(raw))) > 1:
        warn(
            f"{raw.origin} has OGBench's arrays, but its episodes differ in length. If the flagged row is a step, give "
            f"{option('layout', 'generic')}; if it is only the final state, {option('layout', 'ogbench')}."
        )
    return Rows(flat(raw), {"final_row": "terminals"})


def _lengths(raw: Raw) -> NDArray[np.intp]:
    return np.diff(np.flatnonzero(raw.whole("terminals")), prepend=-1)
