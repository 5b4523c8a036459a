"""Any other table or flat arrays, D4RL's among them. A row is a step: a state, the action taken in it and the reward
that followed. Ids, flags, a counter, the next states, or an array of lengths or offsets end episodes. A buffer is read
as far as it is filled, from its oldest row. Fillers at the episodes' edges show whether each has a row that is no step.
"""

from trajframe.formats.layouts.base import Rows, by_offsets, flat
from trajframe.formats.layouts.buffers import episode_edges
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    return True


def arrange(raw: Raw) -> Rows:
    if raw.chunks is None and (index := episode_edges(raw)):
        return Rows(by_offsets(raw, *index), whole_episodes="terminated" in raw.by_role())
    return Rows(flat(raw))
