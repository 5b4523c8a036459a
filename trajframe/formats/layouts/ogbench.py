"""OGBench's npz: flat observations, actions and terminals, perhaps qpos and qvel, and no rewards. The row flagged by
terminals is the final state, not a step, and every end is a time limit.
"""

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import option, warn
from trajframe.formats.layouts.base import Rows, flat
from trajframe.formats.readers.raw import Raw

_NAMES = {"observations", "actions", "terminals"}
_EXTRAS = {"qpos", "qvel", "button_states"}


def recognises(raw: Raw) -> bool:
    if raw.options.layout or raw.chunks is not None or not raw.has(*_NAMES):
        return bool(raw.options.layout) and raw.has(*_NAMES)
    if raw.has("valids") or raw.shapes.keys() - _EXTRAS != _NAMES or raw.options.columns:
        return raw.shapes.keys() - _EXTRAS == {*_NAMES, "valids"}
    is_flat = len({raw.shapes[name][:1] for name in _NAMES}) == len(raw.shapes["terminals"]) == 1
    return is_flat and bool(raw.whole("terminals")[-1:].any()) and _lengths(raw).min() > 1


def arrange(raw: Raw) -> Rows:
    if raw.has("next_observations"):  # as OGBench's loader gives it, without the final rows
        return Rows(flat(raw), {"truncated": "terminals"})
    if raw.has("valids"):  # and in its compact form, where terminals flags the last step too
        return Rows(flat(raw), {"truncated": "terminals", "valid": "valids"})
    if not (raw.options.layout or raw.shapes.keys() & _EXTRAS) and len(set(_lengths(raw))) > 1:
        warn(
            f"{raw.origin} has OGBench's arrays, but its episodes differ in length. If the flagged row is a step, give "
            f"{option('layout', 'generic')}; if it is only the final state, {option('layout', 'ogbench')}."
        )
    return Rows(flat(raw), {"final_row": "terminals"})


def _lengths(raw: Raw) -> NDArray[np.intp]:
    return np.diff(np.flatnonzero(raw.whole("terminals")), prepend=-1)
