"""Where an environment keeps its action masks."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trajframe.envs.infos import lookup
from trajframe.envs.lanes import Lanes, open_lanes
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, argument, option, warn
from trajframe.kernels.types import Flags
from trajframe.nets.masks import MASK_COLUMN, as_masks, require_maskable
from trajframe.table import spaces
from trajframe.table.spaces import Space, SpaceValues

# In place of a key: the masks that sb3-contrib would use, or else those under Gymnasium's usual key, if there are any.
USUAL_MASK = "<usual>"
_USUAL_KEYS = ("action_masks", MASK_COLUMN)


@dataclass(frozen=True)
class MaskSource:
    """`key` names a part of a Dict state, an entry of the info that came with the state, or an environment's method."""

    key: str
    place: Literal["state", "info", "method"]

    def read(self, space: Space, lanes: Lanes, states: SpaceValues, acting: Flags) -> Flags:
        """A row for each lane. One that is not `acting` allows everything, as a final state may allow nothing."""
        rows: Any
        if self.place == "state":
            rows = spaces.take(lookup(states, self.key), acting)
        elif self.place == "method":
            rows = list(lanes.call(self.key, acting))
        else:
            infos = lanes.state_infos([self.key])
            rows = [lookup(infos[lane], self.key) for lane in acting.nonzero()[0].tolist()]
            if any(row is None for row in rows):
                raise TrajframeError(f"an info has no {self.key!r}. Every reset and step must give the action mask.")
        allowed = as_masks(space, rows if acting.any() else [])
        masks = np.ones((len(acting), allowed.shape[1]), np.bool_)
        masks[acting] = allowed
        return masks


def find_mask(task: Task, key: str | None) -> MaskSource | None:
    """Look for `key` in what a reset gives."""
    if key is None:
        return None
    if not isinstance(key, str):
        raise TrajframeError(f"{argument('action_mask')} takes the masks' key, such as 'action_mask', not {key!r}.")
    require_maskable(task.action_space)
    with closing(open_lanes(task, [0])) as lanes:
        state, info = lanes.observe(np.ones(1, np.bool_))[0], lanes.state_infos()[0]
        parts = state if isinstance(state, Mapping) else {}
        for each in _USUAL_KEYS if key == USUAL_MASK else (key,):
            if lookup(parts, each) is not None:
                return MaskSource(each, "state")
            if lookup(info, each) is not None:
                return MaskSource(each, "info")
            if lanes.has_method(each):
                return MaskSource(each, "method")
    keys = ", ".join(map(repr, [*parts, *info])) or "no keys"
    advice = f"Its state and the info of its reset have {keys}. Name the right one with {option('action_mask')}."
    if key != USUAL_MASK:
        raise TrajframeError(f"{task.id} has no action mask called {key!r}. {advice}")
    warn(f"the model takes action masks, but none were found in {task.id}, so every action is allowed. {advice}")
    return None
