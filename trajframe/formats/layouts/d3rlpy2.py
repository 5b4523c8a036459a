"""d3rlpy 2's HDF5: num_episodes, and observations_N, actions_N, rewards_N and terminated_N for each episode.
Time is the first axis, and a reward follows the action on its row. An episode that did not terminate was truncated.
"""

import re

from trajframe.formats.layouts.base import Rows, by_group
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    return raw.has("num_episodes", "actions_0", "terminated_0")


def arrange(raw: Raw) -> Rows:
    members: dict[int, dict[str, str]] = {}
    for name in sorted(raw.shapes, key=len):
        # The parts of a tuple of observations have a second number.
        if found := re.fullmatch(r"(\D+)_([0-9]{1,9})(?:_([0-9]+))?", name):
            members.setdefault(int(found[2]), {})["/".join(filter(None, found.group(1, 3)))] = name
    return Rows(by_group(raw, members), whole_episodes=True)
