"""From a network's outputs to actions in the environment's own terms, and back."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.distributions import Categorical, Coordinates, Distribution, Gaussian
from trajframe.nets.features import choice_indices, choices, without_network
from trajframe.table.spaces import NUMERIC, Space, stored_dtype

MOST_CHOICES = 2**16
# Spaces often spell "unbounded" as the largest float.
_WIDEST_REAL_BOUND = 1e6


class CategoricalHead:
    """For Discrete, MultiDiscrete, MultiBinary and whole-number Box actions. Its coordinates are indices from 0."""

    log_stds = 0

    def __init__(self, space: Space) -> None:
        self._space, self._dtype, self._shape = space, stored_dtype(space), (-1, *(space.shape or ()))
        self.start, count = choices(space)
        if count.min() < 1 or count.sum(dtype=np.float64) > MOST_CHOICES:
            raise _cannot_serve(space)
        self.edges = np.concatenate([[0], np.cumsum(count)])
        self.outputs = int(self.edges[-1])

    def distribution(self, outputs: Floats, log_std: Floats, mask: Flags | None = None) -> Categorical:
        return Categorical(outputs, self.edges, mask)

    def to_actions(self, coordinates: Coordinates) -> NDArray[Any]:
        return self.as_stored(coordinates + self.start)

    def as_stored(self, chosen: NDArray[Any]) -> NDArray[Any]:
        """Choices that count from `start`, in the space's dtype and shape."""
        return chosen.astype(self._dtype, copy=False).reshape(self._shape)

    def from_actions(self, actions: NDArray[Any]) -> Coordinates:
        return choice_indices(self._space, actions, "action")

    def as_inputs(self, coordinates: Coordinates) -> Floats:
        """Actions for a network to read: one-hot."""
        inputs = np.zeros((len(coordinates), self.outputs), np.float32)
        np.put_along_axis(inputs, coordinates + self.edges[:-1], 1, axis=1)
        return inputs

    def sample(self, distribution: Distribution, rng: np.random.Generator) -> tuple[NDArray[Any], Floats]:
        choice = distribution.sample(rng)
        return self.to_actions(choice), distribution.logprob(choice)


class GaussianHead:
    """For Box actions. In its coordinates each bounded entry runs from −1 to 1, whatever its units."""

    def __init__(self, space: spaces.Box) -> None:
        low, high = (bound.reshape(-1).astype(np.float64) for bound in (space.low, space.high))
        bounded = (np.abs(low) < _WIDEST_REAL_BOUND) & (np.abs(high) < _WIDEST_REAL_BOUND) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self._space = space
        working = np.promote_types(stored_dtype(space), np.float32)
        self._center, self._radius = ((low + high) / 2).astype(working), ((high - low) / 2).astype(working)
        self._log_volume = float(np.log(self._radius).sum())
        self.outputs = self.log_stds = len(low)

    def distribution(self, outputs: Floats, log_std: Floats, mask: Flags | None = None) -> Gaussian:
        return Gaussian(outputs, log_std, self._log_volume)

    def to_actions(self, coordinates: Coordinates) -> NDArray[Any]:
        actions: NDArray[Any] = (coordinates * self._radius + self._center).astype(self._space.dtype, copy=False)
        return actions.reshape(len(actions), *self._space.shape)

    def from_actions(self, actions: NDArray[Any]) -> Coordinates:
        coordinates: Coordinates = (actions.reshape(len(actions), self.outputs) - self._center) / self._radius
        return coordinates.astype(np.float32, copy=False)

    def as_inputs(self, coordinates: Coordinates) -> Floats:
        """Actions for a network to read: clipped, as the environment got them."""
        low, high = (self.from_actions(bound[None]) for bound in (self._space.low, self._space.high))
        inputs: Floats = np.clip(coordinates, low, high)
        return inputs

    def sample(self, distribution: Distribution, rng: np.random.Generator) -> tuple[NDArray[Any], Floats]:
        """The logprob is that of the action as it is stored, rounding included."""
        actions = self.to_actions(distribution.sample(rng))
        return actions, distribution.logprob(self.from_actions(actions))


def head_for(space: Any) -> CategoricalHead | GaussianHead:
    if not isinstance(space, NUMERIC):
        raise _cannot_serve(space)
    is_real = isinstance(space, spaces.Box) and stored_dtype(space).kind == "f"
    return GaussianHead(space) if is_real and isinstance(space, spaces.Box) else CategoricalHead(space)


def _cannot_serve(space: Space) -> TrajframeError:
    return TrajframeError(f"a network cannot choose actions from {space}. {without_network()}")
