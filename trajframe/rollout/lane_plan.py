"""How many lanes a job has, and how they fall into blocks. This follows from the arguments, never from the machine."""

import math
from dataclasses import dataclass

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, require_whole
from trajframe.table.assembler import MEMORY_BUDGET

SEPARATE_BLOCK_LANES = 8
VECTOR_BLOCK_LANES = 1024
MOST_LANES = 2**20


@dataclass(frozen=True)
class LanePlan:
    lanes: int
    block_lanes: int

    @property
    def blocks(self) -> list[range]:
        """The lanes of each block, shared as evenly as they can be."""
        count = math.ceil(self.lanes / self.block_lanes)
        return [range(self.lanes * block // count, self.lanes * (block + 1) // count) for block in range(count)]


def plan_lanes(
    task: Task, *, lanes: int | None, block_lanes: int | None, usual: int, most: int, workers: int | None
) -> LanePlan:
    """The user's layout; or else `usual` lanes, more if that leaves one of `workers` idle, and never over `most`.

    Separate environments make at least two blocks, so that a second core can help.
    """
    full = VECTOR_BLOCK_LANES if task.is_vectorized else SEPARATE_BLOCK_LANES
    blocks = 1 if task.is_vectorized else 2
    if lanes is None:
        # An open episode in each lane must fit in memory, or it would be split between files.
        fitting = MEMORY_BUDGET // (task.time_limit * task.row_bytes)
        blocks = max(blocks, workers or 1)
        wanted = max(usual, SEPARATE_BLOCK_LANES * blocks) if blocks > 2 else usual
        lanes = max(1, min(wanted, most, max(fitting, blocks)))
        lanes -= lanes % blocks if lanes > blocks else 0
    lanes = require_whole("lanes", lanes)
    if lanes > MOST_LANES:
        raise TrajframeError(f"lanes must be at most {MOST_LANES:,}, not {lanes:,}.")
    block_lanes = min(full, math.ceil(lanes / blocks)) if block_lanes is None else block_lanes
    return LanePlan(lanes, require_whole("block_lanes", block_lanes))
