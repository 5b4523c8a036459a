"""robomimic's HDF5, with a group data/demo_N for each episode, and other files with groups such as episode_N or traj_N.
Time is the first axis, and a reward follows the action on its row. In robomimic's, dones is set on every row of
success, so it counts on the last alone; and each list in mask/ becomes a column of flags.
"""

import re
from dataclasses import replace

from trajframe.formats.layouts.base import Rows, by_group
from trajframe.formats.readers.raw import Raw

_MEMBER = re.compile(r"((?:.*/)?(?:demo|episode|ep|traj|trajectory|rollout|)[_-]?([0-9]{1,9}))/(.+)")


def recognises(raw: Raw) -> bool:
    inner = raw.options.by_role(found[3] for name in raw.shapes if (found := _MEMBER.fullmatch(name)))
    return raw.chunks is None and "action" not in raw.by_role() and bool(inner.keys() & {"action", "reward"})


def arrange(raw: Raw) -> Rows:
    groups: dict[tuple[int, str], dict[str, str]] = {}
    for found in filter(None, map(_MEMBER.fullmatch, raw.shapes)):
        groups.setdefault((int(found[2]), found[1]), {})[found[3]] = found[0]
    is_numbered = len({number for number, _ in groups}) == len(groups)
    numbers = {group: number if is_numbered else index for index, (number, group) in enumerate(sorted(groups))}
    masks = (name for name in raw.shapes if name.startswith("mask/"))
    splits = {name: {numbers.get(f"data/{demo}", -1) for demo in raw.whole(name)} for name in masks}
    table = by_group(raw, {numbers[group]: members for (_, group), members in groups.items()}, splits)
    # Its `states` are the simulator's.
    is_robomimic = all(group.startswith("data/demo_") for _, group in groups)
    return Rows(replace(table, kept=(*splits,)), {"state": "obs"}, whole_episodes=is_robomimic)
