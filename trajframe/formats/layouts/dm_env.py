"""dm_env's time steps: step_type (0 first, 1 middle, 2 last), or a file for each episode, as DrQ-v2 and ExORL write.
The first row is the reset, and a row holds the action and the reward that led to its state. With next_step_type, as in
TF-Agents, they follow it, and the last row is the final state. An episode terminated if its last discount is 0.
"""

import polars as pl

from trajframe.formats.layouts.base import Rows, flat, opens_with_reset, with_columns
from trajframe.formats.layouts.conventions import FINAL_LAST, LATE_REWARDS, RESET_FIRST, is_blank
from trajframe.formats.names import MARKER_ROLES
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    roles = raw.by_role()
    if "next_state" in roles or "reward" not in roles or raw.shapes[roles["reward"]][1:] > (1,):
        return False
    if raw.has("step_type"):
        return raw.has("next_step_type") or raw.has("discount")
    is_bare = raw.has("discount") and roles.keys().isdisjoint(MARKER_ROLES) and opens_with_reset(raw)
    return is_bare and is_blank(raw.whole(roles["action"])).sum() == 1


def arrange(raw: Raw) -> Rows:
    def equals(name: str, number: int) -> pl.Expr:
        cells = pl.col(name).arr.first() if raw.shapes.get(name, ())[1:] else pl.col(name)
        return cells.cast(pl.Float64, strict=False) == number if raw.has(name) else pl.lit(False)

    if not raw.has("step_type"):
        table = with_columns(flat(raw), equals("discount", 0).alias("terminated"))
        return Rows(table, extra_row=RESET_FIRST, whole_episodes=True)
    ends = "next_step_type" if raw.has("next_step_type") else "step_type"
    flags = [equals("step_type", 0).alias("start"), equals("step_type", 2).alias("final_row")]
    if raw.has("discount") and "terminated" not in raw.by_role():
        flags.append((equals("discount", 0) & equals(ends, 2)).alias("terminated"))
    possible = [FINAL_LAST] if raw.has("next_step_type") else [RESET_FIRST, LATE_REWARDS]
    table = with_columns(flat(raw), *flags)
    return Rows(table, {"final_row": "final_row"}, possible[0], dict.fromkeys(possible, "dm_env"))
