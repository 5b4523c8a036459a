"""The npz of baselines' GAIL: obs and acs as [episodes, T, …], with ep_rets. Each sequence is an episode without
filler rows, and a reward, if there is one, follows the action on its row.
"""

import numpy as np

from trajframe.formats.layouts.base import Rows, by_sequence
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    obs, acs, totals = (raw.shapes.get(name, ()) for name in ("obs", "acs", "ep_rets"))
    return len(obs) > 2 and obs[:1] == totals[:1] and acs[:2] == obs[:2]


def arrange(raw: Raw) -> Rows:
    return Rows(by_sequence(raw, np.ones(raw.shapes["obs"][:2], bool), "episode", ("ep_rets",)))
