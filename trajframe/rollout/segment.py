"""What a block of lanes did over some ticks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.nets.mlp import Floats
from trajframe.table.batch import StepBatch

Integers = NDArray[np.int64]


class Segment(StepBatch):
    values = property(lambda self: self.value_heads)
    final_values = property(lambda self: self.final_value_heads)


@dataclass
class Report:
    """A block's answer to a request. `segment` is None if it has no rows, or if they stay on the worker.

    The `episode_` arrays describe the episodes that ended. `failure` cut the rollout short; the rows before it hold.
    """

    block: int
    rows_by_tick: Integers
    episode_ticks: Integers
    episode_lengths: Integers
    episode_returns: Floats
    segment: Segment | None
    infos: list[tuple[Any, ...]]
    is_finished: bool
    failure: BaseException | None
    digest: str | None


def global_steps(rows_by_tick: Integers, first_of_tick: Integers) -> Integers:
    """The clock on each of a segment's rows, given its reading on the first row of each tick."""
    before = np.cumsum(rows_by_tick) - rows_by_tick
    clock: Integers = np.repeat(first_of_tick - before, rows_by_tick) + np.arange(rows_by_tick.sum())
    return clock
