"""The batch of steps: what the collector and the recorder produce, the store writes and every learner reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.table import arrow, spaces
from trajframe.table.assembler import order_by_lane
from trajframe.table.schema import FINAL_COLUMNS
from trajframe.table.spaces import Space, SpaceValues

_NUMBER_COLUMNS = ("reward", "logprob", "value", "terminated", "truncated", "iteration", "global_step")
_ROW_FIELDS = ("lane", "step", "state", "action", *_NUMBER_COLUMNS, "value_heads", "cut", "lacks_final_state")
# The snapshots pass through the assembler as a column, which is never stored.
_RESETS = "trajframe.resets"


@dataclass(frozen=True, kw_only=True)
class StepBatch:
    """Steps of several lanes, each lane's in time order, as NumPy columns under the steps table's own names.

    A column that is None is unknown, and a masked entry is null. `value_heads` has a column for each of the critic's
    discounts, the last being `value`. The `final_` columns have an entry for each of `final_rows` alone. Those are, in
    rising order, the rows that end an episode and any others that nothing may follow, such as each lane's last.

    `cut` marks the rows after which an episode went no further though it was not done, as when it was reset early.
    `lacks_final_state` marks those whose `final_state` is unknown: what stands in its place is stored as null.
    `annotations` are further columns that a learner can read, and `extras` are those that are only stored.
    `resets` has, for rows that begin an episode, the snapshot from which it can be replayed.
    """

    lane: NDArray[np.int32]
    state: SpaceValues
    action: SpaceValues
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_rows: NDArray[np.int64]
    final_state: SpaceValues
    step: NDArray[np.int32] | None = None
    logprob: NDArray[np.float32] | None = None
    value: NDArray[np.float32] | None = None
    final_value: NDArray[np.float32] | None = None
    value_heads: NDArray[np.float32] | None = None
    final_value_heads: NDArray[np.float32] | None = None
    iteration: NDArray[np.int32] | None = None
    global_step: NDArray[np.int64] | None = None
    cut: NDArray[np.bool_] | None = None
    lacks_final_state: NDArray[np.bool_] | None = None
    annotations: dict[str, NDArray[Any]] = field(default_factory=dict)
    extras: dict[str, pa.Array] = field(default_factory=dict)
    resets: dict[int, bytes] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lane)

    @property
    def done(self) -> NDArray[np.bool_]:
        return self.terminated | self.truncated

    @property
    def closes_episode(self) -> NDArray[np.bool_]:
        """Whether each row is its episode's last, because it is done or cut."""
        return self.done if self.cut is None else self.done | self.cut

    @property
    def ends(self) -> NDArray[np.bool_]:
        """`final_rows` as a mask. After `join_lanes`, it marks where an estimator must stop."""
        ends = np.zeros(len(self), np.bool_)
        ends[self.final_rows] = True
        return ends

    def column(self, name: str) -> NDArray[Any]:
        """An annotation or a column of numbers, which the batch must have."""
        values: NDArray[Any] | None = self.annotations[name] if name in self.annotations else getattr(self, name)
        if values is None:
            raise KeyError(name)
        return values

    def next_values(self, values: NDArray[Any], final_values: NDArray[Any]) -> NDArray[Any]:
        """What follows each row of a batch from `join_lanes`: the next row's value or, at an end, its final value."""
        following = np.roll(values, -1, axis=0)
        following[self.final_rows] = final_values
        return following

    def filter(self, kept: NDArray[np.bool_]) -> "StepBatch":
        """The rows that are `kept`, in their order."""
        if kept.all():
            return self
        final_rows = np.flatnonzero(self.ends[kept])
        return self._take(np.flatnonzero(kept), final_rows)

    @property
    def _known_fields(self) -> list[str]:
        return [name for name in (*_ROW_FIELDS, *FINAL_COLUMNS) if getattr(self, name) is not None]

    def _take(self, rows: NDArray[np.int64], final_rows: NDArray[np.int64]) -> "StepBatch":
        """The batch of `rows`, in which the new `final_rows` keep their final columns."""
        finals = np.searchsorted(self.final_rows, rows[final_rows])
        entries = dict.fromkeys(_ROW_FIELDS, rows) | dict.fromkeys(FINAL_COLUMNS, finals)
        return replace(
            self,
            **{name: spaces.take(getattr(self, name), entries[name]) for name in self._known_fields},
            final_rows=final_rows,
            annotations={name: values[rows] for name, values in self.annotations.items()},
            extras={name: values.take(arrow.from_numpy(rows)) for name, values in self.extras.items()},
            resets=_taken(self.resets, rows),
        )

    def to_arrow(self, state_space: Space, action_space: Space) -> pa.Table:
        """The rows as the steps table's columns, but for the keys, which the assembler gives."""
        has_heads = self.value_heads is not None and self.value_heads.shape[1] > 1
        numbers = {name: getattr(self, name) for name in _NUMBER_COLUMNS}
        numbers |= {"done": self.done, "value_heads": self.value_heads if has_heads else None, **self.annotations}
        finals = {"final_state": spaces.to_arrow(state_space, self.final_state, flat=True)}
        if self.lacks_final_state is not None:
            is_known = ~self.lacks_final_state[self.final_rows]
            finals["final_state"] = finals["final_state"].take(arrow.masked(np.arange(len(is_known)), is_known))
        if self.final_value is not None:
            finals["final_value"] = arrow.from_numpy(self.final_value)
        if has_heads and self.final_value_heads is not None:
            finals["final_value_heads"] = arrow.flat_lists(self.final_value_heads)
        return pa.table(
            {
                "state": spaces.to_arrow(state_space, self.state),
                "action": spaces.to_arrow(action_space, self.action),
                **{name: arrow.from_numpy(values) for name, values in numbers.items() if values is not None},
                **{name: arrow.scatter(values, self.final_rows, len(self)) for name, values in finals.items()},
                **self.extras,
                **({_RESETS: _resets_column(self.resets, len(self))} if self.resets else {}),
            }
        )


def join_lanes(batches: Sequence[StepBatch]) -> StepBatch:
    """One rollout's successive batches as one, lane after lane, without their `extras` and `resets`.

    Its `final_rows` are exactly the ends: of an episode, of an iteration or of a lane's rows. The final columns of a
    row that a later batch continues are dropped, as they are from the stored table.
    """
    starts = np.cumsum([0, *map(len, batches[:-1])])
    joined = StepBatch(
        **{name: spaces.concatenate([getattr(batch, name) for batch in batches]) for name in batches[0]._known_fields},
        final_rows=np.concatenate([batch.final_rows + start for batch, start in zip(batches, starts, strict=True)]),
        annotations=spaces.concatenate([batch.annotations for batch in batches]),
    )
    order, ends = order_by_lane(joined.lane, joined.closes_episode, joined.iteration)
    return joined._take(order, np.flatnonzero(ends))


def split_resets(episodes: pa.Table) -> tuple[pa.Table, dict[int, bytes]]:
    """Assembled rows without their batches' `resets`, and those by episode."""
    if _RESETS not in episodes.column_names:
        return episodes, {}
    firsts = episodes.select(["episode", _RESETS]).filter(episodes[_RESETS].is_valid()).to_pydict()
    return episodes.drop_columns(_RESETS), dict(zip(firsts["episode"], firsts[_RESETS], strict=True))


def _resets_column(resets: dict[int, bytes], length: int) -> pa.Array:
    offsets = np.cumsum([0, *map(len, resets.values())], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(resets.values()))]
    return arrow.scatter(pa.Array.from_buffers(pa.binary(), len(resets), buffers), np.array(list(resets)), length)


def _taken(resets: dict[int, bytes], rows: NDArray[np.int64]) -> dict[int, bytes]:
    places = np.flatnonzero(np.isin(rows, list(resets))).tolist() if resets else []
    return {place: resets[int(rows[place])] for place in places}
