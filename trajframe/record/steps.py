"""Copies of what an environment's `step` took and gave, and the `StepBatch` that several of them make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.table import arrow, spaces
from trajframe.table.batch import StepBatch
from trajframe.table.copies import fitting, host
from trajframe.table.spaces import NUMERIC, Space, SpaceValues

ESTIMATES = ("logprob", "value", "final_value")

LaneFlags = bool | NDArray[np.bool_]


@dataclass(slots=True)
class RecordedStep:
    """One call of `step`. Each field has an entry for each lane, or one bare value for all.

    A single environment's vector may be its bytes, which are far quicker to take and to join. `is_real` is false for a
    lane that was only being reset, and `cut` is true for one whose episode went no further. `resets` has the
    snapshots of the lanes whose episodes begin here. In a game a step is one agent's, whose `lane` it gives.
    `global_step` is that of its first real row, once a recording has taken it. `lacks_next_state` is true for a lane
    whose reset in the same step left no trace of the final state. The step that `is_last` in its run keeps every
    lane's next state.
    """

    state: SpaceValues
    action: SpaceValues
    reward: float | NDArray[np.float64]
    terminated: LaneFlags
    truncated: LaneFlags
    next_state: SpaceValues
    is_real: LaneFlags = True
    infos: Sequence[tuple[object, ...]] = ()
    state_infos: Sequence[tuple[object, ...]] = ()
    cut: LaneFlags = False
    lacks_next_state: LaneFlags = False
    iteration: int = 0
    annotations: dict[str, Any] | None = None
    resets: dict[int, bytes] | None = None
    lane: int = 0
    has_action: bool = True
    is_last: bool = False
    global_step: int = -1

    def annotate(self, columns: dict[str, Any]) -> None:
        self.action = columns.pop("action", self.action)
        self.iteration = columns.pop("iteration", self.iteration)
        self.annotations = columns if self.annotations is None else self.annotations | columns


def to_batch(
    steps: Sequence[RecordedStep],
    state_space: Space,
    action_space: Space,
    *,
    lanes: int,
    extras: dict[str, pa.Array],
) -> StepBatch:
    """The real steps of `steps`. `extras` have a row for each lane of each, real or not."""
    terminated = _numbers([step.terminated for step in steps], lanes, np.bool_)
    truncated = _numbers([step.truncated for step in steps], lanes, np.bool_)
    is_real = _numbers([step.is_real for step in steps], lanes, np.bool_)
    cut = _numbers([step.cut for step in steps], lanes, np.bool_)
    logprob, value, final_value = _estimates([step.annotations for step in steps], lanes)
    has_final = terminated | truncated | cut
    has_final[-lanes:] |= steps[-1].is_last
    if final_value is not None:
        # A terminated step's final value is 0, whatever was said. Elsewhere a NaN stands for none.
        final_value = np.where(terminated, np.float32(0), np.ma.filled(final_value, np.nan))
        has_final |= ~np.isnan(final_value)
        final_value = np.ma.masked_array(final_value, np.isnan(final_value))[has_final]
    final_rows = np.flatnonzero(has_final)
    first_global_steps = np.array([step.global_step for step in steps], np.int64)[:, None]
    actions = joined(action_space, [step.action for step in steps], lanes)
    if not all(acted := [step.has_action for step in steps]):
        rows = np.flatnonzero(acted)
        extras["action"] = arrow.scatter(spaces.to_arrow(action_space, spaces.take(actions, rows)), rows, len(steps))
    return StepBatch(
        lane=np.add.outer([step.lane for step in steps], np.arange(lanes)).astype(np.int32).reshape(-1),
        state=joined(state_space, [step.state for step in steps], lanes),
        action=actions,
        reward=_numbers([step.reward for step in steps], lanes, np.float64),
        terminated=terminated,
        truncated=truncated,
        cut=cut,
        lacks_final_state=_lacks_next_state(steps, lanes),
        logprob=logprob,
        value=value,
        final_rows=final_rows,
        final_state=_next_states(steps, state_space, lanes, final_rows),
        final_value=final_value,
        iteration=np.repeat(np.array([step.iteration for step in steps], np.int32), lanes),
        global_step=(first_global_steps + is_real.reshape(-1, lanes).cumsum(axis=1) - 1).reshape(-1),
        extras=extras,
        resets={
            tick * lanes + lane: reset
            for tick, step in enumerate(steps)
            if step.resets
            for lane, reset in step.resets.items()
        },
    ).filter(is_real)


def _numbers(values: Sequence[Any], lanes: int, dtype: type) -> NDArray[Any]:
    if lanes > 1:
        values = [value if type(value) is np.ndarray else np.full(lanes, value) for value in values]
    try:
        return np.array(values, dtype).reshape(len(values) * lanes)
    except ValueError:  # the same entries in several shapes, such as 1 and [1]
        return np.array([np.ravel(value) for value in values], dtype).reshape(len(values) * lanes)


def _lacks_next_state(steps: Sequence[RecordedStep], lanes: int) -> NDArray[np.bool_] | None:
    lacks = [step.lacks_next_state for step in steps]
    return None if all(each is False for each in lacks) else _numbers(lacks, lanes, np.bool_)


def _estimates(annotations: Sequence[dict[str, Any] | None], lanes: int) -> list[NDArray[np.float32] | None]:
    """Each of ESTIMATES, masked on the steps that lack it. One that no step has is None, unless there are values."""
    named = {name for each in annotations if each for name in each}

    def column(name: str) -> NDArray[np.float32]:
        given = [each.get(name) if each else None for each in annotations]
        values = _numbers([np.nan if value is None else value for value in given], lanes, np.float32)
        return np.ma.masked_array(values, np.repeat([value is None for value in given], lanes))

    return [column(name) if name in named or "value" in named else None for name in ESTIMATES]


def _next_states(steps: Sequence[RecordedStep], space: Space, lanes: int, rows: NDArray[np.int64]) -> SpaceValues:
    times, position = np.unique(rows // lanes, return_inverse=True)
    states = joined(space, [steps[time].next_state for time in times.tolist() or [0]], lanes)
    return spaces.take(states, position * lanes + rows % lanes)


def as_reward(reward: Any) -> float:
    if isinstance(reward, int | float | np.number):
        return float(reward)
    try:
        return float(np.asarray(host(reward)).item())
    except (TypeError, ValueError):
        raise TrajframeError(
            f"cannot record the reward {reward!r}: it must be one number. Keep its parts in info."
        ) from None


def with_finals(space: Space, states: SpaceValues, finals: Mapping[int, Any]) -> SpaceValues:
    """`states` with the final ones, by lane, in place of those that a reset has put there.

    Where the final state is None, floats become NaN, so that nobody takes the next episode's first state for it.
    """
    states = spaces.map_batches(np.copy, states) if finals else states
    for lane, final in finals.items():
        if final is not None:
            with fitting(space, "a final observation"):
                spaces.put(space, states, lane, final)
    if unknown := [lane for lane, final in finals.items() if final is None]:
        blank_floats(space, states, unknown)
    return states


def blank_floats(space: Space, states: SpaceValues, rows: Any = ...) -> None:
    """Overwrite the floats of these `rows` with NaN."""
    for _, array in spaces.leaves(space, states):
        if array.dtype.kind == "f":
            array[rows] = np.nan


def joined(space: Space, values: Sequence[SpaceValues], lanes: int) -> SpaceValues:
    """Several steps' checked copies as one batch."""
    if (inner := spaces.parts(space)) is not None:
        batches = {key: joined(part, [value[key] for value in values], lanes) for key, part in inner.items()}
        return batches if hasattr(space, "keys") else tuple(batches.values())
    if not isinstance(space, NUMERIC):
        return np.concatenate(values)
    shape = (len(values) * lanes, *(space.shape or ()))
    try:
        return spaces.conform(space, _unpacked(values, space), (len(values), lanes)).reshape(shape)
    except ValueError:  # the same entries in several shapes, such as 1 and [1]
        leading = (lanes,) if lanes > 1 else ()
        return np.array([spaces.conform(space, unpacked(value, space), leading) for value in values]).reshape(shape)


def _unpacked(values: Sequence[Any], space: Space) -> Any:
    if (kinds := set(map(type, values))) == {bytes} and len(set(map(len, values))) == 1:
        return np.frombuffer(b"".join(values), space.dtype).reshape(len(values), -1)
    return [unpacked(value, space) for value in values] if bytes in kinds else values


def unpacked(value: SpaceValues, space: Space) -> SpaceValues:
    return np.frombuffer(value, space.dtype) if type(value) is bytes else value
