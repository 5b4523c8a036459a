"""What a block of lanes did over some ticks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.envs.infos import InfoColumns
from trajframe.envs.task import Task
from trajframe.nets.mlp import Floats
from trajframe.store.sink import LaneRows
from trajframe.table import arrow, spaces
from trajframe.table.spaces import SpaceValues

Integers = NDArray[np.int64]


@dataclass
class Segment:
    """Real steps, ordered by tick and then by lane. `values` has a column for each of the critic's heads.

    `final_rows` are those that end an episode, and each lane's last; `final_state` and `final_values` go with them.
    """

    lane: NDArray[np.int32]
    step: NDArray[np.int32]
    state: SpaceValues
    action: SpaceValues
    reward: Floats
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    logprob: Floats | None
    values: Floats | None
    final_rows: Integers
    final_state: SpaceValues
    final_values: Floats | None
    infos: list[tuple[Any, ...]]
    annotations: dict[str, Floats] = field(default_factory=dict)

    def to_rows(self, task: Task, infos: InfoColumns, *, iteration: int, global_step: Integers) -> LaneRows:
        """The rows as the assembler takes them."""
        count = len(self.lane)
        numbers = {
            "reward": self.reward,
            "done": self.terminated | self.truncated,
            "logprob": self.logprob,
            "terminated": self.terminated,
            "truncated": self.truncated,
            "iteration": np.full(count, iteration, np.int32),
            "global_step": global_step,
        }
        finals = {"final_state": spaces.to_arrow(task.observation_space, self.final_state, flat=True)}
        if self.values is not None and self.final_values is not None:
            numbers["value"], finals["final_value"] = self.values[:, -1], arrow.from_numpy(self.final_values[:, -1])
            if self.values.shape[1] > 1:
                numbers["value_heads"], finals["final_value_heads"] = self.values, arrow.flat_lists(self.final_values)
        columns = {
            "state": spaces.to_arrow(task.observation_space, self.state),
            "action": spaces.to_arrow(task.action_space, self.action),
            **{name: arrow.from_numpy(x) for name, x in (numbers | self.annotations).items() if x is not None},
            **{name: arrow.scatter(values, self.final_rows, count) for name, values in finals.items()},
            **infos.columns(self.infos),
        }
        return pa.table(columns), self.lane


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
    is_finished: bool
    failure: BaseException | None
    digest: str | None


def global_steps(rows_by_tick: Integers, first_of_tick: Integers) -> Integers:
    """The clock on each of a segment's rows, given its reading on the first row of each tick."""
    before = np.cumsum(rows_by_tick) - rows_by_tick
    clock: Integers = np.repeat(first_of_tick - before, rows_by_tick) + np.arange(rows_by_tick.sum())
    return clock
