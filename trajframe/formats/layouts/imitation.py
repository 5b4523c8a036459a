"""The imitation library's npz: obs, acts, indices and terminal. Episodes lie end to end, split at indices, each with
one more row of obs than of acts. A reward follows the action on its row. terminal is true at a time limit too.
"""

import numpy as np

from trajframe.formats.errors import SourceError
from trajframe.formats.layouts.base import Rows, by_offsets
from trajframe.formats.readers.raw import Raw


def recognises(raw: Raw) -> bool:
    return raw.chunks is None and raw.has("obs", "acts", "indices", "terminal")


def arrange(raw: Raw) -> Rows:
    steps, ended = raw.shapes["acts"][0], raw.whole("terminal").reshape(-1)
    edges = np.concatenate([[0], raw.whole("indices").reshape(-1).astype(np.int64), [steps]])
    if (np.diff(edges) < 1).any() or len(ended) != len(edges) - 1 or raw.shapes["obs"][:1] != (steps + len(ended),):
        problem = f"{raw.origin}: indices, terminal, obs and acts disagree on the episodes"
        raise SourceError(problem, "Save the file again.")
    return Rows(by_offsets(raw, "indices", edges), {"done": "terminal"})
