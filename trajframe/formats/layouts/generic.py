"""Any other table or flat arrays, D4RL's among them. A row is a step: a state, the action taken in it and the reward
that followed. Ids, flags, a counter or the next states end episodes, which are held against the other columns.
"""

from trajframe.formats.layouts.base import Rows, flat
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    return True


def arrange(raw: Raw) -> Rows:
    return Rows(flat(raw))
