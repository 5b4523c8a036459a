"""dm_env's time steps: step_type (0 first, 1 middle, 2 last), or a file for each episode, as DrQ-v2 and ExORL write.
The first row is the reset, and a row holds the action and the reward that led to its state. With next_step_type, as in
TF-Agents, they follow it, and the last row is the final state. An episode terminated if its last discount is 0.
"""

from trajframe.formats.layouts.base import Rows, flat, number_in, opens_with_reset, with_columns
from trajframe.formats.layouts.conventions import FINAL_LAST, LATE_REWARDS, RESET_FIRST, is_blank
from trajframe.formats.names import MARKER_ROLES
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    roles = raw.by_role()
    if "next_state" in roles or "reward" not in roles or raw.shapes[roles["reward"]][1:] > (1,):
        return False
    if raw.has("step_type") and (raw.has("next_step_type") or raw.has("discount")):
        head = next(iter(raw.chunks())) if raw.chunks else as_frame({"step_type": raw.whole("step_type")})
        return {1} <= set(head.select(number_in("step_type")).to_series()) <= {0, 1, 2}
    is_bare = raw.has("discount") and roles.keys().isdisjoint(MARKER_ROLES) and opens_with_reset(raw)
    return is_bare and is_blank(raw.whole(roles["action"])).sum() == 1


def arrange(raw: Raw) -> Rows:
    terminated = (number_in("discount") == 0).alias("terminated")
    if not raw.has("step_type"):
        return Rows(with_columns(flat(raw), terminated), extra_row=RESET_FIRST, whole_episodes=True)
    kind, is_trajectory = number_in("step_type"), raw.has("next_step_type")
    flags = [(kind == 0).alias("start"), (kind == 2).alias("final_row")]
    if raw.has("discount") and "terminated" not in raw.by_role():
        flags.append(terminated & ((number_in("next_step_type") if is_trajectory else kind) == 2))
    possible = [FINAL_LAST] if is_trajectory else [RESET_FIRST, LATE_REWARDS]
    table = with_columns(flat(raw), *flags)
    return Rows(table, {"final_row": "final_row"}, possible[0], dict.fromkeys(possible, "dm_env"))
