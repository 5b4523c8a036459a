"""Dreamer's episodes: the flags of RLDS, but a row holds the action and the reward that led to its state, and the first
row is the reset. Without is_last, an end is a time-out unless is_terminal is set. In DreamerV3's replay, which has
stepid, only the reward is late, and an episode goes on in the file that the name time-id-successor-length.npz gives.
"""

import re
from dataclasses import replace

from trajframe.formats.layouts import rlds
from trajframe.formats.layouts.base import Rows, opens_with_reset
from trajframe.formats.layouts.conventions import LATE_REWARDS, RESET_FIRST
from trajframe.formats.readers.raw import Raw

_CHUNK = re.compile(r"[0-9TF]+-(\w+)-(\w+)-[0-9]+\.npz$")


def recognises(raw: Raw) -> bool:
    if raw.options.layout:
        return rlds.has_marks(raw) or raw.by_role().keys() >= {"state", "action"}
    return rlds.has_marks(raw) and (raw.has("stepid") or (raw.has("discount") and opens_with_reset(raw)))


def arrange(raw: Raw) -> Rows:
    rows, name = rlds.arrange(raw), _CHUNK.search(str(raw.origin))
    return replace(
        rows,
        roles={**rows.roles, "step": None} if raw.has("stepid") else rows.roles,
        extra_row=LATE_REWARDS if raw.has("stepid") else RESET_FIRST,
        alternatives=dict.fromkeys((RESET_FIRST, LATE_REWARDS), "dreamer"),
        whole_episodes=raw.has("is_first", "is_terminal") and not raw.has("is_last"),
        link=(name[1], name[2]) if name else None,
    )
