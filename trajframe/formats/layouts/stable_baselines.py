"""Stable-Baselines' expert npz: flat arrays with episode_starts, which flags first rows, and episode_returns.
A row is a step, and its reward follows its action. The rewards are held against episode_returns.
"""

import numpy as np

from trajframe.errors import warn
from trajframe.formats.layouts.base import Rows, flat
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    return (
        raw.chunks is None and raw.has("rewards", "episode_returns") and len(raw.shapes.get("episode_starts", ())) == 1
    )


def arrange(raw: Raw) -> Rows:
    table = flat(raw, ("episode_returns",))
    rewards, starts, stated = (raw.whole(name).reshape(-1) for name in ("rewards", "episode_starts", "episode_returns"))
    if rewards.dtype.kind in "biuf" and stated.dtype.kind in "iuf" and 0 < len(stated) <= np.count_nonzero(starts):
        totals = np.add.reduceat(rewards.astype(float), np.flatnonzero(starts))[: len(stated)]
        if not np.allclose(totals, stated, rtol=1e-3, atol=1e-3):
            warn(f"{raw.origin}: the rewards do not add up to episode_returns. They may have been scaled or clipped.")
    return Rows(table)
