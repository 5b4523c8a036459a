"""TorchRL's TensorDicts, in memory, memory-mapped, or saved as HDF5 or npz: next/done. Time is the last batch axis.
The reward, the flags and the next state are under next; the flags outside it describe the state before, and are
dropped. Rows where collector/mask is false are padding. collector/traj_ids and next/done end episodes.
"""

from dataclasses import replace

import numpy as np

from trajframe.formats.layouts.base import Rows, by_sequence, flat
from trajframe.formats.readers.raw import Raw
from trajframe.table.flags import FLAGS


def recognises(raw: Raw) -> bool:
    return raw.has("next/done") or raw.has("next.done", "done")


def arrange(raw: Raw) -> Rows:
    mark = "/" if raw.has("next/done") else "."
    state = raw.by_role().get("state", "pixels").partition(mark)[0]
    mask = next((name for name in (f"collector{mark}mask", "mask") if raw.has(name)), None)
    under_next = {role: role for role in ("reward", *FLAGS)} | {"next_state": state, "next_value": "state_value"}
    roles = {role: f"next{mark}{name}" for role, name in under_next.items()}
    roles |= {"state": state, "episode": f"collector{mark}traj_ids", "step": "step_count", "logprob": "sample_log_prob"}
    known, shape = (*FLAGS, f"next{mark}step_count"), raw.shapes[roles["done"]]
    if len(batch := shape[:-1] if shape[-1] == 1 else shape) != 2:
        return Rows(flat(raw, known), {**roles, "valid": mask})
    valid = raw.whole(mask).reshape(batch).astype(bool) if mask else np.ones(batch, bool)
    key = "episode" if raw.has(roles["episode"]) else "lane"
    raw = replace(
        raw,
        options=replace(
            raw.options, columns={r: n for r, n in roles.items() if raw.has(n)} | dict(raw.options.columns)
        ),
    )
    return Rows(by_sequence(raw, valid, key, (*known, str(mask))), roles)
