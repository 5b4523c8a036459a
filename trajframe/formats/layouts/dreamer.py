"""Dreamer's episodes: the flags of RLDS, but a row holds the action and the reward that led to its state, and the first
row is the reset. Without is_last, an end is a time-out unless is_terminal is set. In DreamerV3's replay only the reward
is late, and a file's name, time-id-successor-length.npz, says how far it is filled and where its last episode goes on.
"""

import re
from dataclasses import replace

from trajframe.formats.layouts import rlds
from trajframe.formats.layouts.base import Rows, opens_with_reset
from trajframe.formats.layouts.conventions import LATE_REWARDS, RESET_FIRST
from trajframe.formats.readers.raw import Raw

_CHUNK = re.compile(r"T[0-9F]+-(\w+)-(\w+)-([0-9]{1,9})\.npz$")


def recognises(raw: Raw) -> bool:
    if raw.options.layout:
        return rlds.has_marks(raw) or raw.by_role().keys() >= {"state", "action"}
    is_replay = raw.has("stepid") or _CHUNK.search(str(raw.origin))
    return rlds.has_marks(raw) and bool(is_replay or (raw.has("discount") and opens_with_reset(raw)))


def arrange(raw: Raw) -> Rows:
    link = None
    if name := _CHUNK.search(str(raw.origin)):
        link, columns = (name[1], name[2]), {"filled": int(name[3]), **raw.options.columns}
        raw = replace(raw, options=replace(raw.options, columns=columns))
    rows = rlds.arrange(raw)
    return replace(
        rows,
        roles={**rows.roles, "step": None} if raw.has("stepid") else rows.roles,
        extra_row=LATE_REWARDS if link or raw.has("stepid") else RESET_FIRST,
        alternatives={} if raw.has("stepid") else dict.fromkeys((RESET_FIRST, LATE_REWARDS), "dreamer"),
        whole_episodes=raw.has("is_first", "is_terminal") and not raw.has("is_last"),
        link=link,
    )
