"""What a rollout is to do. This follows from its arguments, never from the machine or the number of workers."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from trajframe.envs.steppers import ENVPOOL
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, argument, option, require_whole
from trajframe.rollout.columns import ChosenColumns
from trajframe.table.assembler import MEMORY_BUDGET

SEPARATE_BLOCK_LANES = 8
VECTOR_BLOCK_LANES = 1024
ENVPOOL_LANES = 32
MOST_LANES = 2**20
MOST_ENVIRONMENTS = 2**16
# `global_step` and `episode` are Int64.
MOST_STEPS = 2**62
MOST_RESET_SEEDS = 1_000_000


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


def checked_reset_seeds(given: Iterable[int] | None, **counts: int | None) -> tuple[int, ...]:
    """The user's `reset_seeds`, or () for None. `counts` are the other arguments that say how much to roll out."""
    if given is None:
        return ()
    name = argument("reset_seeds")
    if clash := next((keyword for keyword, count in counts.items() if count is not None), None):
        raise TrajframeError(f"{name} gives one episode for each seed. Leave out {argument(clash)}.")
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TrajframeError(f"{name} must be a range or a list of seeds, such as range(48), not {given!r}.")
    first = islice(given, MOST_RESET_SEEDS + 1)
    seeds = tuple(require_whole("reset_seeds", seed, least=0, most=2**63 - 1) for seed in first)
    if not 0 < len(seeds) <= MOST_RESET_SEEDS:
        raise TrajframeError(f"{name} must have between 1 and {MOST_RESET_SEEDS:,} seeds.")
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise TrajframeError(f"{name} has {repeated[0]} more than once. Give each seed once.")
    return seeds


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
    reset_seeds: tuple[int, ...] = ()


@dataclass(frozen=True)
class RolloutPlan:
    """With `steps` or `episodes` the lanes stop after that many, in whole episodes; with neither they go on.

    `reset_seeds` is empty, or has a seed for each of the `episodes`. They are dealt to the lanes in turn.
    """

    task: Task
    lanes: LanePlan
    seed: tuple[int, ...]
    steps: int | None = None
    episodes: int | None = None
    columns: ChosenColumns = field(default_factory=ChosenColumns)
    first_step: int = 0
    workers_keep_rows: bool = False
    reset_seeds: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for keyword, count in {"n_steps": self.steps, "n_episodes": self.episodes}.items():
            if count is not None and count > MOST_STEPS:
                raise TrajframeError(f"a run cannot count that many steps. Lower {option(keyword)}.")
        if self.reset_seeds and self.task.stepper is not None:
            raise TrajframeError(
                f"a stepper resets its own lanes, so it cannot follow {argument('reset_seeds')}. "
                f"Give a Gymnasium environment as {argument('env')}, without {argument('stepper')}."
            )

    @property
    def is_endless(self) -> bool:
        return self.steps is None and self.episodes is None

    def for_block(
        self, index: int, lanes: range, *, stored: EpisodeCount, stored_seeds: Sequence[int], losses: int
    ) -> BlockPlan:
        """What is left of a block's share, once its worker has died `losses` times.

        A replacement gets other seeds, or it would repeat the episodes that are `stored` already. Of the
        `reset_seeds`, it gets those that are not among the `stored_seeds`.
        """
        steps = episodes = None
        if self.steps is not None:
            steps = math.ceil(self.steps * len(lanes) / self.lanes.lanes) - stored.steps
        if self.episodes is not None:
            episodes = sum(len(range(lane, self.episodes, self.lanes.lanes)) for lane in lanes) - stored.episodes
        turns, done = range(0, len(self.reset_seeds), self.lanes.lanes), set(stored_seeds)
        share = (seed for turn in turns for seed in self.reset_seeds[turn + lanes.start : turn + lanes.stop])
        left, is_alone = tuple(seed for seed in share if seed not in done), len(lanes) == self.lanes.lanes
        return BlockPlan(index, lanes, (*self.seed, index, losses), steps, episodes, is_alone, left)
