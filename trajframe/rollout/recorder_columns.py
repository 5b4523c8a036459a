"""The steps that a recorder has kept, as Arrow columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.rollout.infos import InfoColumns
from trajframe.table import arrow, spaces
from trajframe.table.spaces import NUMERIC, Batch, Space

ESTIMATES = ("logprob", "value", "final_value")
# Added to `step`: 1 where the recording began within an episode, so that it does not count as complete.
STEP_OFFSET = "__step_offset"


@dataclass(slots=True)
class Step:
    """One call of `step`, copied. Each field has an entry for each lane, or is a bare value if there is one lane.

    `is_real` is false for a lane that was only being reset; `is_cut` is true for one whose episode went no further.
    """

    state: Batch
    action: Batch
    reward: Any
    terminated: Any
    truncated: Any
    next_state: Batch
    iteration: int
    notes: dict[str, Any] | None
    infos: list[tuple[Any, ...]] | None
    is_real: Any = True
    is_cut: Any = False


def host(value: Any) -> Any:
    """A tensor, wherever it is, as something that NumPy reads."""
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def snapshot(space: Space, value: Any) -> Batch:
    """A copy of a value of a numeric space or a Dict or Tuple of them, or of a batch of such values."""
    if (inner := spaces.parts(space)) is None:
        return np.array(value if type(value) is np.ndarray else host(value))
    copies = {key: snapshot(part, value[key]) for key, part in inner.items()}
    return copies if hasattr(space, "keys") else tuple(copies.values())


def with_finals(space: Space, states: Batch, finals: Mapping[int, Any]) -> Batch:
    """`states` with the final ones, by lane, in place of those that a reset has put there."""
    states = spaces.map_batches(np.copy, states) if finals else states
    for lane, final in finals.items():
        spaces.put(space, states, lane, final)
    return states


def joined(space: Space, values: Sequence[Batch], lanes: int, name: str) -> Batch:
    """The values of several steps as one batch. Raises TrajframeError if they do not fit `space`."""
    if (inner := spaces.parts(space)) is not None:
        batches = {key: joined(part, [value[key] for value in values], lanes, name) for key, part in inner.items()}
        return batches if hasattr(space, "keys") else tuple(batches.values())
    if not isinstance(space, NUMERIC):
        return np.concatenate(values)
    try:
        given = _stacked(values).reshape(len(values) * lanes, *(space.shape or ()))
        stored = given.astype(spaces.stored_dtype(space), copy=False)
        if stored is given or stored.dtype.kind == "f" or np.array_equal(stored, given):
            return stored
    except (ValueError, TypeError):
        pass
    raise TrajframeError(f"cannot record {name}: it does not fit the environment's space {space}. Correct the space.")


def _stacked(values: Sequence[Any]) -> NDArray[Any]:
    try:
        return np.array(values)
    except ValueError:  # the same entries in several shapes, such as 1 and [1]
        return np.array([np.ravel(value) for value in values])


class StepColumns:
    """Builds one run's rows, keeping its clock and the types of its own columns from call to call."""

    def __init__(self, state_space: Space, action_space: Space, lanes: int, infos: InfoColumns, clock: int) -> None:
        self._state_space, self._action_space, self._lanes = state_space, action_space, lanes
        self._infos, self._clock = infos, clock
        self._annotations: dict[str, InfoColumns] = {}

    def rows(self, steps: list[Step]) -> list[tuple[pa.Table, NDArray[np.int32]]]:
        """`done` is also set where an episode was cut, so that the assembler ends it there."""
        terminated = self._numbers([step.terminated for step in steps], np.bool_)
        truncated = self._numbers([step.truncated for step in steps], np.bool_)
        is_real = self._numbers([step.is_real for step in steps], np.bool_)
        ends = terminated | truncated | self._numbers([step.is_cut for step in steps], np.bool_)
        numbers = {
            "reward": self._numbers([step.reward for step in steps], np.float64),
            "done": ends,
            "terminated": terminated,
            "truncated": truncated,
            "iteration": np.repeat(np.array([step.iteration for step in steps], np.int32), self._lanes),
            "global_step": self._clock + np.cumsum(is_real) - 1,
        }
        self._clock += int(is_real.sum())
        noted = dict.fromkeys(name for step in steps if step.notes for name in step.notes)
        estimates = self._estimates(steps, noted, terminated)
        has_final = ends | arrow.to_numpy(estimates["final_value"].is_valid()) if "final_value" in estimates else ends
        table = pa.table(
            {
                "state": self._space_column(self._state_space, [step.state for step in steps], "an observation"),
                "action": self._space_column(self._action_space, [step.action for step in steps], "an action"),
                "final_state": self._final_states(steps, np.flatnonzero(has_final)),
                **{name: arrow.from_numpy(values) for name, values in numbers.items()},
                **estimates,
                **(self._infos.columns([row for step in steps for row in step.infos or ()])),
                **self._own_columns(steps, [name for name in noted if name not in ESTIMATES]),
            }
        )
        lane = np.tile(np.arange(self._lanes, dtype=np.int32), len(steps))
        return [(table, lane) if is_real.all() else (table.filter(arrow.from_numpy(is_real)), lane[is_real])]

    def _numbers(self, values: list[Any], dtype: type) -> NDArray[Any]:
        if self._lanes > 1:
            values = [value if type(value) is np.ndarray else np.full(self._lanes, value) for value in values]
        return _stacked(values).astype(dtype, copy=False).reshape(len(values) * self._lanes)

    def _space_column(self, space: Space, values: list[Batch], name: str) -> pa.Array:
        return spaces.to_arrow(space, joined(space, values, self._lanes, name))

    def _final_states(self, steps: list[Step], rows: NDArray[np.intp]) -> pa.Array:
        times, position = np.unique(rows // self._lanes, return_inverse=True)
        states = [steps[time].next_state for time in times.tolist() or [0]]
        batch = joined(self._state_space, states, self._lanes, "an observation")
        finals = spaces.take(batch, position * self._lanes + rows % self._lanes)
        return arrow.scatter(spaces.to_arrow(self._state_space, finals, flat=True), rows, len(steps) * self._lanes)

    def _estimates(
        self, steps: list[Step], noted: dict[str, None], terminated: NDArray[np.bool_]
    ) -> dict[str, pa.Array]:
        """A terminated step's final value is 0, whatever was said. Elsewhere a NaN there stands for none."""
        columns = {}
        for name in ESTIMATES if "value" in noted else [name for name in ESTIMATES if name in noted]:
            given = [step.notes.get(name) if step.notes else None for step in steps]
            values = self._numbers([np.nan if value is None else value for value in given], np.float32)
            present = np.repeat([value is not None for value in given], self._lanes)
            if name == "final_value":
                values, present = np.where(terminated, np.float32(0), values), terminated | ~np.isnan(values)
            columns[name] = arrow.masked(values, present)
        return columns

    def _own_columns(self, steps: list[Step], names: list[str]) -> dict[str, pa.Array]:
        columns, absent = {}, [None] * self._lanes
        for name in names:
            values = [(value,) for step in steps for value in (step.notes or {}).get(name, absent)]
            columns |= self._annotations.setdefault(name, InfoColumns([name])).columns(values)
        return columns
