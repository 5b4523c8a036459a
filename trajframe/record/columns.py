"""The steps that a recorder has kept, as Arrow columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.envs.infos import InfoColumns
from trajframe.errors import TrajframeError
from trajframe.table import arrow, spaces
from trajframe.table.spaces import NUMERIC, Space, SpaceValues

ESTIMATES = ("logprob", "value", "final_value")
# Added to `step`: 1 where the recording began within an episode, so that it does not count as complete.
STEP_OFFSET = "__step_offset"

Notes = dict[str, Any] | None


class Step(NamedTuple):
    """One call of `step`, copied. Each field has an entry for each lane, or is a bare value if there is one lane.

    `is_real` is false for a lane that was only being reset; `is_cut` is true for one whose episode went no further.
    A single environment's array may be its bytes, which are far quicker to take and to join.
    """

    state: SpaceValues
    action: SpaceValues
    reward: Any
    terminated: Any
    truncated: Any
    next_state: SpaceValues
    iteration: Any
    notes: Any
    infos: Any
    is_real: Any = True
    is_cut: Any = False


def host(value: Any) -> Any:
    """A tensor, wherever it is, as something that NumPy reads."""
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def snapshot(space: Space, value: Any) -> SpaceValues:
    """A copy of a value of a numeric space or a Dict or Tuple of them, or of a batch of such values."""
    if (inner := spaces.parts(space)) is None:
        return np.array(value if type(value) is np.ndarray else host(value))
    copies = {key: snapshot(part, value[key]) for key, part in inner.items()}
    return copies if hasattr(space, "keys") else tuple(copies.values())


def with_finals(space: Space, states: SpaceValues, finals: Mapping[int, Any]) -> SpaceValues:
    """`states` with the final ones, by lane, in place of those that a reset has put there."""
    states = spaces.map_batches(np.copy, states) if finals else states
    for lane, final in finals.items():
        spaces.put(space, states, lane, final)
    return states


def joined(space: Space, values: Sequence[SpaceValues], lanes: int, name: str) -> SpaceValues:
    """The values of several steps as one batch. Raises TrajframeError if they do not fit `space`."""
    if (inner := spaces.parts(space)) is not None:
        batches = {key: joined(part, [value[key] for value in values], lanes, name) for key, part in inner.items()}
        return batches if hasattr(space, "keys") else tuple(batches.values())
    if not isinstance(space, NUMERIC):
        return np.concatenate(values)
    try:
        given = _stacked(_unpacked(values, space)).reshape(len(values) * lanes, *(space.shape or ()))
        stored = given.astype(spaces.stored_dtype(space), copy=False)
        if stored is given or stored.dtype.kind == "f" or np.array_equal(stored, given):
            return stored
    except (ValueError, TypeError):
        pass
    raise TrajframeError(f"cannot record {name}: it does not fit the environment's space {space}. Correct the space.")


def _unpacked(values: Sequence[Any], space: Space) -> Any:
    if (kinds := set(map(type, values))) == {bytes} and len(set(map(len, values))) == 1:
        return np.frombuffer(b"".join(values), space.dtype)
    return [unpacked(value, space) for value in values] if bytes in kinds else values


def unpacked(value: SpaceValues, space: Space) -> SpaceValues:
    return np.frombuffer(value, space.dtype).reshape(space.shape or ()) if type(value) is bytes else value


def _stacked(values: Sequence[Any]) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError:  # the same entries in several shapes, such as 1 and [1]
        return np.array([np.ravel(value) for value in values])


class StepColumns:
    """Builds one run's rows, keeping its clock and the types of its own columns from call to call."""

    def __init__(self, state_space: Space, action_space: Space, lanes: int, infos: InfoColumns, clock: int) -> None:
        self._state_space, self._action_space, self._lanes = state_space, action_space, lanes
        self._infos, self._clock = infos, clock
        self._annotations: dict[str, InfoColumns] = {}

    def rows(self, kept: Sequence[tuple[Any, ...]]) -> list[tuple[pa.Table, NDArray[np.int32]]]:
        """`kept` have the fields of a Step. `done` is also set where an episode was cut, for the assembler's sake."""
        steps = Step(*zip(*kept, strict=True))
        flags = (steps.terminated, steps.truncated, steps.is_real, steps.is_cut)
        terminated, truncated, is_real, is_cut = (self._numbers(flag, np.bool_) for flag in flags)
        ends = terminated | truncated | is_cut
        numbers = {
            "reward": self._numbers(steps.reward, np.float64),
            "done": ends,
            "terminated": terminated,
            "truncated": truncated,
            "iteration": np.repeat(np.array(steps.iteration, np.int32), self._lanes),
            "global_step": self._clock + np.cumsum(is_real) - 1,
        }
        self._clock += int(is_real.sum())
        noted = dict.fromkeys(name for notes in filter(None, steps.notes) for name in notes)
        estimates = self._estimates(steps.notes, noted, terminated)
        has_final = ends | arrow.to_numpy(estimates["final_value"].is_valid()) if "final_value" in estimates else ends
        table = pa.table(
            {
                "state": self._space_column(self._state_space, steps.state, "an observation"),
                "action": self._space_column(self._action_space, steps.action, "an action"),
                "final_state": self._final_states(steps.next_state, np.flatnonzero(has_final)),
                **{name: arrow.from_numpy(values) for name, values in numbers.items()},
                **estimates,
                **(self._infos.columns([row for rows in filter(None, steps.infos) for row in rows])),
                **self._own_columns(steps.notes, [name for name in noted if name not in ESTIMATES]),
            }
        )
        lane = np.tile(np.arange(self._lanes, dtype=np.int32), len(kept))
        return [(table, lane) if is_real.all() else (table.filter(arrow.from_numpy(is_real)), lane[is_real])]

    def _numbers(self, values: Sequence[Any], dtype: type) -> NDArray[Any]:
        if self._lanes > 1:
            values = [value if type(value) is np.ndarray else np.full(self._lanes, value) for value in values]
        return _stacked(values).astype(dtype, copy=False).reshape(len(values) * self._lanes)

    def _space_column(self, space: Space, values: Sequence[SpaceValues], name: str) -> pa.Array:
        return spaces.to_arrow(space, joined(space, values, self._lanes, name))

    def _final_states(self, next_states: Sequence[SpaceValues], rows: NDArray[np.intp]) -> pa.Array:
        times, position = np.unique(rows // self._lanes, return_inverse=True)
        states = [next_states[time] for time in times.tolist() or [0]]
        batch = joined(self._state_space, states, self._lanes, "an observation")
        finals = spaces.take(batch, position * self._lanes + rows % self._lanes)
        return arrow.scatter(
            spaces.to_arrow(self._state_space, finals, flat=True), rows, len(next_states) * self._lanes
        )

    def _estimates(
        self, notes: Sequence[Notes], noted: dict[str, None], terminated: NDArray[np.bool_]
    ) -> dict[str, pa.Array]:
        """A terminated step's final value is 0, whatever was said. Elsewhere a NaN there stands for none."""
        columns = {}
        for name in ESTIMATES if "value" in noted else [name for name in ESTIMATES if name in noted]:
            given = [each.get(name) if each else None for each in notes]
            values = self._numbers([np.nan if value is None else value for value in given], np.float32)
            present = np.repeat([value is not None for value in given], self._lanes)
            if name == "final_value":
                values, present = np.where(terminated, np.float32(0), values), terminated | ~np.isnan(values)
            columns[name] = arrow.masked(values, present)
        return columns

    def _own_columns(self, notes: Sequence[Notes], names: list[str]) -> dict[str, pa.Array]:
        columns: dict[str, pa.Array] = {}
        absent = [None] * self._lanes
        for name in names:
            values = [(value,) for each in notes for value in (each or {}).get(name, absent)]
            columns |= self._annotations.setdefault(name, InfoColumns([name])).columns(values)
        return columns
