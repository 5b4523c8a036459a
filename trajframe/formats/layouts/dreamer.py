"""Dreamer's episodes: the flags of RLDS, but a row holds the action and the reward that led to its state. Those on the
first row are fillers, and the last row is the final state. Where only the last rows' actions are fillers, as in
DreamerV3's replay, an action is taken to stand with the state that it was chosen in.
"""

from trajframe.formats.layouts.base import Rows
from trajframe.formats.layouts.rlds import filled, has_marks, time_steps
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    if raw.options.layout or not has_marks(raw):
        return has_marks(raw)
    return (raw.has("is_last") or raw.has("discount")) and {end for end, _ in filled(raw)} == {"last"}


def arrange(raw: Raw) -> Rows:
    is_in_place = {end for end, role in filled(raw) if role == "action"} == {"first"}
    state = {} if "state" in raw.by_role() else {"state": "vector" if raw.has("vector") else "image"}
    lagging = ("reward",) if is_in_place else ("reward", "action", "logprob")
    return Rows(time_steps(raw), state | {"final_row": "is_last"}, lagging)
