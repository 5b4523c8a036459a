"""d3rlpy 1's HDF5: flat arrays with terminals and episode_terminals. A reward follows the action on its row.
episode_terminals ends episodes. They terminated where terminals is set too, and else were truncated.
"""

from trajframe.formats.layouts.base import Rows, flat, number_in, with_columns
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    return raw.has("terminals", "episode_terminals")


def arrange(raw: Raw) -> Rows:
    terminals = number_in("terminals") * number_in("episode_terminals")
    return Rows(with_columns(flat(raw), terminals), {"done": "episode_terminals"})
