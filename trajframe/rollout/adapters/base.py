"""What every kind of policy is asked, and what it answers."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.features import choices
from trajframe.nets.masks import as_masks
from trajframe.nets.policy import LOGPROB_TOLERANCE
from trajframe.table import arrow
from trajframe.table.copies import host
from trajframe.table.spaces import NUMERIC, Space, SpaceValues, parts


@dataclass(slots=True)
class Situation:
    """What a policy may know as it acts, with an entry for each lane.

    Only the actions of the `valid` lanes are taken, and `first` marks those that begin an episode. `infos` came with
    the states, and are given only to a policy that reads them. `observations` are separate environments' own objects.
    """

    states: SpaceValues
    valid: Flags
    rng: np.random.Generator
    deterministic: bool = False
    masks: Flags | None = None
    first: Flags | None = None
    infos: Sequence[Mapping[str, Any]] | None = None
    observations: Sequence[Any] | None = None

    @classmethod
    def of(cls, states: Any, rng: np.random.Generator | None = None) -> "Situation":
        """Stored states, with no environment behind them."""
        batch = as_arrays(states)
        return cls(batch, np.ones(count_rows(batch), np.bool_), rng or np.random.default_rng(0))


@dataclass(slots=True)
class Decision:
    """A batch of actions, and what else is stored of them. `given` has, by lane, the policy's own objects."""

    action: SpaceValues
    logprob: Floats | None = None
    value: Floats | None = None
    columns: Mapping[str, NDArray[Any]] | None = None
    given: Any = None


class Behavior:
    """A policy of any kind. What is unknown is None.

    One that `remembers` must see each lane's states in their order. One that `gives_logprobs` can score actions that
    it did not choose. `action_mask` is the key of the masks that it was trained with, and `gamma` the discount that
    its values belong to. One that `is_foreign` runs somebody else's code, so its actions are checked. One that
    `keeps_lanes_together` has one block by default. `name` is for messages, and `kind` is what a run records.
    """

    name, kind = "the policy", "given"
    observation_space: Space | None = None
    action_space: Space | None = None
    remembers = gives_logprobs = reads_infos = keeps_lanes_together = False
    is_foreign = True
    logprob_tolerance = LOGPROB_TOLERANCE
    action_mask: str | None = None
    gamma: float | None = None

    @property
    def suits_own_vector_form(self) -> bool:
        """Whether an environment's own vectorised form, whose infos may differ, can stand in for separate ones."""
        return not self.reads_infos

    def for_block(self, action_space: Space, sampler: Space, *, is_alone: bool) -> Self:
        """A copy to act in one block's lanes, with a memory of its own. The block has seeded `sampler`."""
        own = copy.copy(self)
        own.action_space = action_space
        return own

    def decide(self, now: Situation) -> Decision:
        raise NotImplementedError

    def values(self, now: Situation) -> Floats:
        """V of each state, for a policy that remembers nothing. It draws nothing from the rollout's generator."""
        value = self.decide(replace(now, rng=np.random.default_rng(0))).value
        if value is None:
            raise TrajframeError(f"{self.name} gives no values, so it cannot serve as a critic.")
        return value

    def sample(
        self, states: Any, rng: np.random.Generator, mask: Any = None, deterministic: bool = False
    ) -> SpaceValues:
        """An action for each of some stored states."""
        self.require_no_memory()
        now = replace(Situation.of(states, rng), deterministic=deterministic, masks=self._masks(mask))
        return self.decide(now).action

    def logprob(self, states: Any, actions: Any, mask: Any = None) -> Floats:
        """The log-probability, or log-density, of each stored action in its state."""
        self.require_logprobs()
        return self._logprob(as_arrays(states), as_arrays(actions), self._masks(mask))

    def _logprob(self, states: SpaceValues, actions: SpaceValues, masks: Flags | None) -> Floats:
        raise NotImplementedError

    def require_logprobs(self) -> None:
        self.require_no_memory()
        if not self.gives_logprobs:
            raise TrajframeError(f"{self.name} gives no logprobs of stored actions.")

    def warn_of_copies(self) -> None:
        """Say so if copies of it, acting side by side, would go wrong."""

    def require_no_memory(self) -> None:
        if self.remembers:
            raise TrajframeError(f"{self.name} remembers earlier steps, so it cannot judge stored states one by one.")

    def reads(self, space: Space) -> bool:
        """Whether it can take states from `space`."""
        return self.observation_space is None or is_alike(self.observation_space, space)

    def _masks(self, mask: Any) -> Flags | None:
        if mask is None or mask is True:
            return None
        return as_arrays(mask).astype(np.bool_) if self.action_space is None else as_masks(self.action_space, mask)


def is_alike(one: Space, other: Space) -> bool:
    """Whether a network made for one space serves the other. A Box's bounds and precision do not matter."""
    return bool(_outline(one) == _outline(other))


def _outline(space: Space) -> Any:
    if (inner := parts(space)) is not None:
        return [(key, _outline(part)) for key, part in inner.items()]
    if isinstance(space, spaces.Box) or not isinstance(space, NUMERIC):
        return type(space), space.shape
    return type(space), space.shape, np.concatenate(choices(space)).tolist()


def as_arrays(values: Any) -> SpaceValues:
    """A column, or a batch of arrays or tensors, as NumPy arrays that their receiver may change or keep."""
    if hasattr(values, "to_arrow"):
        values = arrow.from_polars(values)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(values.type):
            return as_arrays(dict(zip((field.name for field in values.type), values.flatten(), strict=True)))
        is_text = values.type in (pa.string(), pa.large_string(), pa.string_view())
        return np.array(values.to_pylist(), object) if is_text else np.array(arrow.to_numpy(values))
    if isinstance(values, Mapping):
        is_tuple = list(values) == [str(position) for position in range(len(values))]
        return as_arrays(tuple(values.values())) if is_tuple else {key: as_arrays(part) for key, part in values.items()}
    return tuple(map(as_arrays, values)) if isinstance(values, tuple) else np.array(host(values))


def count_rows(batch: SpaceValues) -> int:
    if isinstance(batch, dict | tuple):
        return count_rows(next(iter(batch.values() if isinstance(batch, dict) else batch)))
    return len(batch)


def one_each(answer: Any, count: int, what: str) -> Floats:
    """A function's `answer` as a number for each of `count` states."""
    numbers = np.asarray(host(answer))
    if numbers.dtype.kind not in "biuf" or numbers.size != count or numbers.shape[:1] not in ((count,), ()):
        advice = " Sum it over the action's entries." if "logprob" in what and numbers.size > count else ""
        raise TrajframeError(
            f"{what} must be a number for each of {count:,} states, "
            f"not {numbers.dtype} of shape {numbers.shape}.{advice}"
        )
    return numbers.astype(np.float32).reshape(count)


def misfit_action(space: Space, error: Exception) -> TrajframeError:
    return TrajframeError(f"the policy gave an action that does not fit {space}: {error}.")
