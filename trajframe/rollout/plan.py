"""What a rollout is to do. This follows from its arguments, never from the machine or the number of workers."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from trajframe.envs.steppers import ENVPOOL
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, option, require_whole
from trajframe.rollout.columns import ChosenColumns
from trajframe.table.assembler import MEMORY_BUDGET

SEPARATE_BLOCK_LANES = 8
VECTOR_BLOCK_LANES = 1024
ENVPOOL_LANES = 32
MOST_LANES = 2**20
MOST_ENVIRONMENTS = 2**16
# `global_step` and `episode` are Int64.
MOST_STEPS = 2**62


@dataclass(frozen=True)
class LanePlan:
    lanes: int
    block_lanes: int

    @property
    def blocks(self) -> list[range]:
        """The lanes of each block, shared as evenly as they can be."""
        count = math.ceil(self.lanes / self.block_lanes)
        return [range(self.lanes * block // count, self.lanes * (block + 1) // count) for block in range(count)]


def usual_lanes(task: Task, *, if_vectorized: int) -> int:
    """A stepper's lanes may each be a process or a simulator, so only an environment's own vectorised form has many."""
    if task.stepper_kind == ENVPOOL:
        return ENVPOOL_LANES
    return if_vectorized if task.is_vectorized and task.stepper is None else 2 * SEPARATE_BLOCK_LANES


def plan_lanes(
    task: Task, *, lanes: int | None, block_lanes: int | None, usual: int, most: int, one_block: bool = False
) -> LanePlan:
    """The user's `lanes` and `block_lanes`; or else `usual` lanes, but no more than `most`.

    Separate environments and envpool's make at least two blocks, so that a second core can help. With `one_block`, or
    a stepper of the user's, the lanes stay together unless `block_lanes` says otherwise.
    """
    full = VECTOR_BLOCK_LANES if task.is_vectorized else SEPARATE_BLOCK_LANES
    fewest_blocks = 1 if task.is_vectorized and task.stepper_kind != ENVPOOL else 2
    if one_block or task.stepper_kind == "function":
        full, fewest_blocks = MOST_LANES, 1
    if lanes is None:
        # An open episode in each lane must fit in memory, or it would be split between files.
        fitting = MEMORY_BUDGET // (task.time_limit * task.row_bytes)
        lanes = max(1, min(usual, most, max(fitting, fewest_blocks)))
        lanes -= lanes % fewest_blocks if lanes > fewest_blocks else 0
    lanes = require_whole("lanes", lanes)
    if lanes > (limit := MOST_LANES if task.is_vectorized else MOST_ENVIRONMENTS):
        raise TrajframeError(f"{task.id} can have at most {limit:,} lanes, not {lanes:,}. Lower {option('lanes')}.")
    if block_lanes is None:
        block_lanes = min(full, math.ceil(lanes / fewest_blocks))
    block_lanes = require_whole("block_lanes", block_lanes)
    if lanes > block_lanes * MOST_ENVIRONMENTS:
        raise TrajframeError(f"the lanes would make over {MOST_ENVIRONMENTS:,} blocks. Raise {option('block_lanes')}.")
    return LanePlan(lanes, block_lanes)


class EpisodeCount(NamedTuple):
    """Whole episodes, and their steps."""

    episodes: int = 0
    steps: int = 0


@dataclass(frozen=True)
class BlockPlan:
    """A block's share of a `RolloutPlan`. `seed` is its whole entropy. It `is_alone` if there is no other block."""

    index: int
    lanes: range
    seed: tuple[int, ...]
    steps: int | None = None
    episodes: int | None = None
    is_alone: bool = True


@dataclass(frozen=True)
class RolloutPlan:
    """With `steps` or `episodes` the lanes stop after that many, in whole episodes; with neither they go on."""

    task: Task
    lanes: LanePlan
    seed: tuple[int, ...]
    steps: int | None = None
    episodes: int | None = None
    columns: ChosenColumns = field(default_factory=ChosenColumns)
    first_step: int = 0
    workers_keep_rows: bool = False

    def __post_init__(self) -> None:
        for keyword, count in {"n_steps": self.steps, "n_episodes": self.episodes}.items():
            if count is not None and count > MOST_STEPS:
                raise TrajframeError(f"a run cannot count that many steps. Lower {option(keyword)}.")

    @property
    def is_endless(self) -> bool:
        return self.steps is None and self.episodes is None

    def for_block(self, index: int, lanes: range, *, stored: EpisodeCount, losses: int) -> BlockPlan:
        """What is left of a block's share, once its worker has died `losses` times.

        A replacement gets other seeds, or it would repeat the episodes that are `stored` already.
        """
        steps = episodes = None
        if self.steps is not None:
            steps = math.ceil(self.steps * len(lanes) / self.lanes.lanes) - stored.steps
        if self.episodes is not None:
            episodes = sum(len(range(lane, self.episodes, self.lanes.lanes)) for lane in lanes) - stored.episodes
        return BlockPlan(index, lanes, (*self.seed, index, losses), steps, episodes, len(lanes) == self.lanes.lanes)
