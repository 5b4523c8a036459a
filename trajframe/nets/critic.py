"""A state-value function: an MLP with a head for each discount."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, require_between, require_whole
from trajframe.kernels.types import Floats
from trajframe.nets.mlp import MLP
from trajframe.nets.model import Model
from trajframe.nets.normalizer import Normalizer
from trajframe.store.checkpoints import Section
from trajframe.table.spaces import Space


@dataclass(frozen=True, eq=False, repr=False)
class Critic(Model):
    """A network that values states. Get one from `Critic.load`, `fit_critic` or `Critic.new`. Learning makes a new one.

    Call it with raw states, a row each, in any form that a `Policy` takes.

    The network predicts standardised targets; a head's value is its output·`scale` + `shift`. With a `time_limit` the
    network also reads step / time_limit. `gammas` rise, and are empty if unknown.

    >>> from gymnasium.spaces import Box
    >>> critic = tj.Critic.new(Box(-1, 1, (2,)), gamma=0.99)
    >>> critic(np.zeros((3, 2))).tolist()
    [0.0, 0.0, 0.0]
    """

    SECTION = "critic"

    gammas: tuple[float, ...]
    scale: Floats
    shift: Floats
    time_limit: int | None = None

    @classmethod
    def new(
        cls,
        observation_space: Space,
        *,
        seed: int = 0,
        gamma: float | Sequence[float] | None = None,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        time_limit: int | None = None,
    ) -> "Critic":
        """An untrained critic, whose `hidden` layers have the `activation` "tanh" or "relu".

        Several values of `gamma` give a head each. With a `time_limit` it also reads the step.

        >>> from gymnasium.spaces import Box
        >>> tj.Critic.new(Box(-1, 1, (2,)), gamma=[0.9, 0.99], hidden=[16])
        Critic(layers=[2, 16, 2], activation='tanh')
        """
        given = [] if gamma is None else gamma if isinstance(gamma, Sequence) else [gamma]
        gammas = tuple(sorted(require_between("gamma", each, 0, 1) for each in given))
        time_limit = None if time_limit is None else require_whole("time_limit", time_limit)
        normalizer, heads = Normalizer.new(observation_space), max(len(gammas), 1)
        rng = np.random.default_rng([require_whole("seed", seed, least=0), *b"critic"])
        sizes = [len(normalizer.mean) + (time_limit is not None), *hidden, heads]
        network = MLP.new(sizes, activation, rng, head_gain=0.1)
        scale, shift = np.ones(heads, np.float32), np.zeros(heads, np.float32)
        return cls(observation_space, normalizer, network, gammas, scale, shift, time_limit)

    @property
    def gamma(self) -> float | None:
        """The discount that a call's values belong to: the largest."""
        return self.gammas[-1] if self.gammas else None

    def __call__(self, states: Any, step: Any = None) -> Floats:
        """V of each raw state. `step`, a number or one for each state, is needed only with a `time_limit`."""
        return np.ascontiguousarray(self.heads(states, step)[:, -1])

    def heads(self, states: Any, step: Any = None) -> Floats:
        """V of each raw state, with a column for each of `gammas`.

        >>> from gymnasium.spaces import Box
        >>> tj.Critic.new(Box(-1, 1, (2,)), gamma=[0.9, 0.99]).heads(np.zeros((3, 2))).shape
        (3, 2)
        """
        count, chunked = self.chunked_inputs(states)
        if self.time_limit is not None and (step is None or np.shape(step) not in ((), (count,))):
            raise TrajframeError("this critic also reads the time. Pass step=, with a step for each state.")
        steps = np.broadcast_to(np.asarray(0 if self.time_limit is None else step), count)
        values = np.empty((count, len(self.scale)), np.float32)
        for rows, inputs in chunked:
            values[rows] = self.values(inputs, steps[rows])
        return values

    def with_time(self, inputs: Floats, step: NDArray[np.integer[Any]]) -> Floats:
        """What the network reads, given normalised states."""
        if self.time_limit is None:
            return inputs
        return np.concatenate([inputs, (step[..., None] / self.time_limit).astype(inputs.dtype)], axis=-1)

    def values(self, inputs: Floats, step: NDArray[np.integer[Any]]) -> Floats:
        """`heads`, given normalised states."""
        values: Floats = self.network(self.with_time(inputs, step)) * self.scale + self.shift
        return values

    def rescaled(self, scale: Floats, shift: Floats) -> "Critic":
        """For targets of another spread and centre, with a last layer that keeps the values (arXiv 1602.07714)."""
        scale, shift = scale.astype(np.float32), shift.astype(np.float32)
        network = self.network.with_parameters(self.network.parameters.copy())
        weight, bias = network.layers[-1]
        weight *= self.scale / scale
        bias[:] = (bias * self.scale + self.shift - shift) / scale
        return replace(self, network=network, scale=scale, shift=shift)

    def to_section(self) -> Section:
        own = {"gammas": self.gammas, "scale": self.scale, "shift": self.shift, "time_limit": self.time_limit}
        return super().to_section() | own

    @classmethod
    def _own_fields(cls, section: Section) -> dict[str, Any]:
        return {"gammas": tuple(section["gammas"])} | {key: section[key] for key in ("scale", "shift", "time_limit")}
