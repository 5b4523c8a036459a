"""A block's ticks as they are taken, and as the batch of steps that they make."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.kernels.types import Flags, Floats
from trajframe.nets.masks import MASK_COLUMN
from trajframe.rollout.actor import Actor
from trajframe.rollout.adapters.base import Decision
from trajframe.rollout.columns import RESET_SEED_COLUMN
from trajframe.rollout.values import critic_columns, policy_columns
from trajframe.table import arrow, spaces
from trajframe.table.batch import StepBatch
from trajframe.table.spaces import SpaceValues

# The chosen values of an info, for each of some rows.
Picked = Sequence[tuple[Any, ...]]


@dataclass(slots=True)
class Tick:
    """Its arrays hold every lane, but only the `valid` ones take a step. The step sets the fields from `next_state` on.

    `final_values` are the policy's own values of the next states, or NaN, where an episode was truncated.
    """

    state: SpaceValues
    valid: Flags
    decision: Decision
    masks: Flags | None
    resets: dict[int, bytes]
    episode_seeds: NDArray[np.int64] | None
    state_infos: Picked = ()
    next_state: SpaceValues = None
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    infos: Picked = ()
    final_values: Floats | None = None


class Grid(NamedTuple):
    """A round's outcomes, as [ticks, lanes] arrays."""

    valid: Flags
    reward: NDArray[np.float64]
    terminated: Flags
    truncated: Flags

    @classmethod
    def of(cls, ticks: Sequence[Tick]) -> "Grid":
        columns = ([getattr(tick, name) for tick in ticks] for name in cls._fields)
        return cls._make(np.concatenate(column).reshape(len(ticks), -1) for column in columns)

    @property
    def done(self) -> Flags:
        return (self.terminated | self.truncated) & self.valid


def to_batch(ticks: Sequence[Tick], grid: Grid, step: NDArray[np.int32], lanes: range, actor: Actor) -> StepBatch:
    """The valid rows, by tick and then by lane."""
    decisions, next_states = [tick.decision for tick in ticks], [tick.next_state for tick in ticks]
    is_final = np.concatenate([grid.done[:-1], grid.valid[-1:]])
    final_rows, state = np.flatnonzero(is_final), spaces.concatenate([tick.state for tick in ticks])
    values = {}
    if actor.critic is not None:
        values = critic_columns(actor.critic, state, next_states, step, is_final, grid.terminated)
    elif actor.keeps_values and decisions[0].value is not None:
        own = spaces.concatenate([each.value for each in decisions])
        values = policy_columns(own, [tick.final_values for tick in ticks], is_final, grid.terminated)
    optional: dict[str, list[Any]] = {
        MASK_COLUMN: [tick.masks for tick in ticks],
        RESET_SEED_COLUMN: [tick.episode_seeds for tick in ticks],
    }
    batch = StepBatch(
        lane=np.tile(np.arange(lanes.start, lanes.stop, dtype=np.int32), len(ticks)),
        step=step.ravel(),
        state=state,
        action=spaces.concatenate([each.action for each in decisions]),
        logprob=None if decisions[0].logprob is None else spaces.concatenate([each.logprob for each in decisions]),
        reward=grid.reward.ravel(),
        terminated=grid.terminated.ravel(),
        truncated=grid.truncated.ravel(),
        final_rows=final_rows,
        final_state=spaces.take(spaces.concatenate(next_states), final_rows),
        annotations={name: spaces.concatenate(parts) for name, parts in optional.items() if parts[0] is not None},
        extras=_own_columns(decisions),
        resets={at * len(lanes) + lane: tick.resets[lane] for at, tick in enumerate(ticks) for lane in tick.resets},
        **values,
    ).filter(grid.valid.ravel())
    if actor.annotate is None:
        return batch
    return replace(batch, annotations=batch.annotations | actor.annotate(batch.state, batch.action))


def _own_columns(decisions: Sequence[Decision]) -> dict[str, pa.Array]:
    columns = spaces.concatenate([each.columns for each in decisions]) if decisions[0].columns else {}
    return {
        name: pa.array(column.tolist()) if column.dtype.kind == "U" else arrow.from_numpy(column)
        for name, column in columns.items()
    }


class LazyBatch:
    """A batch that is built by whoever first needs it: the sink's thread, while the lanes go on, or a sender."""

    def __init__(self, source: StepBatch | Callable[[], StepBatch]) -> None:
        self._source, self._turn = source, threading.Lock()

    def get(self) -> StepBatch:
        with self._turn:
            if not isinstance(self._source, StepBatch):
                self._source = self._source()
            return self._source

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyBatch, (self.get(),)
