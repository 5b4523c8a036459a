"""Whether `final_state` is on the scale of `state`, which it is not once only one of them has been rescaled.

The step to a final state is a step like any other, so it should be about as long as the steps before it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.analysis.check.findings import Finding
from trajframe.analysis.check.rows import is_known
from trajframe.analysis.reshape import numeric_parts
from trajframe.kernels.types import Flags, Floats
from trajframe.table.boundaries import continues_episode
from trajframe.table.endings import is_stored
from trajframe.table.flags import FLAGS

_HELD_ROWS, _HELD_ENTRIES = 50_000, 64
_LEAST_ENDS = 3
# A crash or a goal can move an entry far, but not to a fixed multiple of what it was, which takes this many to see.
_MANY_ENDS = 8
_FAR = 3.0


class FinalStateAudit:
    """Holds some entries of a run's first rows."""

    def __init__(self) -> None:
        self._rows: list[pl.DataFrame] = []
        self._states: list[Floats] = []
        self._finals: list[Floats] = []
        self._misfit: str | None = None

    def add(self, rows: pl.DataFrame) -> None:
        """`rows` are in key order."""
        rows = rows.head(_HELD_ROWS - sum(map(len, self._rows)))
        if not is_known(rows, "state") or "final_state" not in rows.columns:
            return
        rows = rows.drop_nulls("state")
        has_final = is_stored(rows["final_state"])
        states, finals = numeric_parts(rows["state"]), numeric_parts(rows["final_state"].filter(has_final))
        if states is None or (has_final.any() and finals is None):
            return
        finals = finals if finals and has_final.any() else [part[:0] for part in states]
        if (widths := [part.shape[1] for part in states]) != (final_widths := [part.shape[1] for part in finals]):
            self._misfit = f"final_state has {sum(final_widths):,} entries, and state has {sum(widths):,}"
            return
        # Whole numbers are often labels, between which no distance is too far.
        pairs = [pair for pair in zip(states, finals, strict=True) if "f" in pair[0].dtype.kind + pair[1].dtype.kind]
        if pairs and (not self._states or self._states[0].shape[1] == _some_entries(pairs, 0).shape[1]):
            self._rows.append(rows.select("episode", "step", *FLAGS, has_final=has_final))
            self._states.append(_some_entries(pairs, 0))
            self._finals.append(_some_entries(pairs, 1))

    def findings(self) -> Iterator[Finding]:
        if self._misfit:
            yield Finding("error", "final_state_scale", self._misfit)
        elif self._rows and self._is_off_scale():
            message = "final_state is on another scale than state: the step to it is far longer than other steps"
            yield Finding("warning", "final_state_scale", message)

    def _is_off_scale(self) -> bool:
        rows, states = pl.concat(self._rows, how="vertical_relaxed"), np.concatenate(self._states)
        follows = rows.select(continues_episode(rows.schema)).to_series().to_numpy()
        ends = np.flatnonzero(rows["has_final"])
        finals, ends = np.concatenate(self._finals)[follows[ends]], ends[follows[ends]]
        if len(ends) < _LEAST_ENDS:
            return False
        with np.errstate(all="ignore"):
            if _differ_in_size(states, follows, ends, finals):
                return True
            usual = np.quantile(np.abs(np.diff(states, axis=0))[follows[1:]], 0.99, axis=0)
            usual = np.maximum(usual, 2 * np.median(np.abs(states[ends] - states[ends - 1]), axis=0))
            leaps = (np.abs(finals - states[ends]) > usual) & (usual > 0)
            went_on = ~rows["terminated"].to_numpy()[ends]
            is_rescaled = _is_rescaled(states[ends], finals) & (len(ends) >= _MANY_ENDS)
            return bool((_mostly(leaps[went_on]) | (_mostly(leaps) & is_rescaled)).any())


def _some_entries(pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]], side: int) -> Floats:
    """Evenly spaced entries of each part of the states, which is side 0, or of the final states."""
    parts = [pair[side][:, :: 1 + pair[side].shape[1] // _HELD_ENTRIES] for pair in pairs]
    return np.concatenate(parts, axis=1, dtype=np.float64)


def _differ_in_size(states: Floats, follows: Flags, ends: NDArray[np.intp], finals: Floats) -> bool:
    """Whether whole final states are several times larger or smaller. One absorbing state for all is no sign."""
    sizes = np.log(np.linalg.norm(states, axis=1))
    growth = np.log(np.linalg.norm(finals, axis=1)) - sizes[ends]
    usual = max(np.log(_FAR), np.quantile(np.nan_to_num(np.abs(np.diff(sizes))[follows[1:]]), 0.9))
    is_far = np.stack([growth > usual, growth < -usual], axis=1) & np.isfinite(growth)[:, None]
    return bool(len(ends) >= _MANY_ENDS and (is_far.mean(axis=0) > 0.75).any() and np.ptp(finals, axis=0).any())


def _mostly(leaps: Flags) -> Flags:
    """For each entry, whether it leaps at half of the ends or more, and at too many for chance."""
    count = leaps.sum(axis=0)
    return np.asarray((2 * count >= len(leaps)) & (count >= _LEAST_ENDS + (count < len(leaps))))


def _is_rescaled(states: Floats, finals: Floats) -> Flags:
    """For each entry, whether a line through the states explains the final states far better than no change does."""
    covariance = ((states - states.mean(axis=0)) * (finals - finals.mean(axis=0))).mean(axis=0)
    unexplained = finals.var(axis=0) - covariance**2 / states.var(axis=0)
    change = np.square(finals - states).mean(axis=0)
    return np.asarray((unexplained < 0.2 * finals.var(axis=0)) & (unexplained < 0.05 * change))
