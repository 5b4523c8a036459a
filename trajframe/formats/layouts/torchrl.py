"""TorchRL's TensorDicts, in memory, memory-mapped, or saved as HDF5 or npz: next/done. Time is the last batch axis.
The reward, the flags and the next state are under next; the flags outside it describe the state before, and are
dropped. Rows where collector/mask is false are padding. collector/traj_ids and next/done end episodes.
"""

import numpy as np

from trajframe.formats.layouts.base import Rows, by_sequence, flat
from trajframe.formats.readers.raw import Raw
from trajframe.table.flags import FLAGS


def recognises(raw: Raw) -> bool:
    return raw.has("next/done") or raw.has("next.done", "done")


def arrange(raw: Raw) -> Rows:
    mark = "/" if raw.has("next/done") else "."
    state, shape = raw.by_role().get("state", "pixels").partition(mark)[0], raw.shapes[f"next{mark}done"]
    batch = shape[:-1] if shape[-1] == 1 else shape
    mask = next((name for name in (f"collector{mark}mask", "mask") if raw.shapes.get(name) in (batch, shape)), None)
    under_next = {role: role for role in ("reward", *FLAGS)} | {"next_state": state, "next_value": "state_value"}
    roles = {role: f"next{mark}{name}" for role, name in under_next.items()}
    roles |= {"state": state, "step": "step_count", "logprob": "sample_log_prob"}
    known = (*FLAGS, f"next{mark}step_count")
    if len(batch) != 2:
        return Rows(flat(raw, known), {**roles, "valid": mask})
    valid = raw.whole(mask).reshape(batch).astype(bool) if mask else np.ones(batch, bool)
    return Rows(
        by_sequence(raw, valid, "episode" if "episode" in raw.by_role() else "lane", (*known, str(mask))), roles
    )
