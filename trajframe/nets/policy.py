"""A stochastic policy: an MLP whose outputs are the parameters of an action distribution."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, require_between, require_whole
from trajframe.kernels.types import Floats
from trajframe.nets.checkpoint import Section
from trajframe.nets.distributions import Coordinates, Derivative, Distribution
from trajframe.nets.heads import CategoricalHead, GaussianHead, head_for
from trajframe.nets.mlp import MLP
from trajframe.nets.model import Model
from trajframe.nets.normalizer import Normalizer
from trajframe.table.space_json import space_from_json, space_to_json
from trajframe.table.spaces import Space, as_batch

# Float32 products differ in their last bits with the number of rows; one TRPO step moves logprobs by about 0.1.
LOGPROB_TOLERANCE = 1e-3


def logprob_drift(stored: Floats, recomputed: Floats) -> float:
    """The largest absolute difference; NaN if either has one."""
    return float(np.abs(stored - recomputed).max(initial=0))


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Model):
    """Never changes: learning makes a new one.

    Methods take raw states, a row each: a polars or Arrow column, a NumPy array, or a dict or tuple of arrays.
    """

    SECTION = "policy"

    action_space: Space
    log_std: Floats
    head: CategoricalHead | GaussianHead = field(kw_only=True)

    @classmethod
    def new(
        cls,
        observation_space: Space,
        action_space: Space,
        *,
        seed: int = 0,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        initial_std: float = 0.5,
        head_gain: float = 0.01,
    ) -> "Policy":
        """Close to uniform for discrete actions. For Box actions, `initial_std` is in half-widths of the space."""
        normalizer, head = Normalizer.new(observation_space), head_for(action_space)
        rng = np.random.default_rng([require_whole("seed", seed, least=0), *b"policy"])
        head_gain = require_between("head_gain", head_gain, -1e6, 1e6)
        network = MLP.new([len(normalizer.mean), *hidden, head.outputs], activation, rng, head_gain=head_gain)
        log_std = np.full(head.log_stds, np.log(require_between("initial_std", initial_std, 1e-6, 1e6)), np.float32)
        return cls(observation_space, normalizer, network, action_space, log_std, head=head)

    def act(
        self, states: Any, *, seed: int | np.random.Generator | None = None, deterministic: bool = False
    ) -> NDArray[Any]:
        """An action for each state, sampled or else the likeliest. Box actions are not clipped to their bounds."""
        rng = np.random.default_rng(seed)
        distributions = (self.distribution(inputs) for _, inputs in self.chunked_inputs(states)[1])
        drawn = [each.mode() if deterministic else each.sample(rng) for each in distributions]
        return self.head.to_actions(np.concatenate(drawn)) if drawn else np.empty((0, *(self.action_space.shape or ())))

    def logprob(self, states: Any, actions: Any) -> Floats:
        """The log-probability, or log-density, of each action in its state."""
        count, chunked = self.chunked_inputs(states)
        coordinates = self.coordinates(actions)
        if len(coordinates) != count:
            raise TrajframeError(f"there are {count} states but {len(coordinates)} actions.")
        logprob = np.empty(count, np.float32)
        for rows, inputs in chunked:
            logprob[rows] = self.distribution(inputs).logprob(coordinates[rows])
        return logprob

    def coordinates(self, actions: Any) -> Coordinates:
        """Actions as the distributions take them."""
        return self.head.from_actions(as_batch(self.action_space, actions, "action"))

    def distribution(self, inputs: Floats) -> Distribution:
        return self.head.distribution(self.network(inputs), self.log_std)

    def forward(self, inputs: Floats) -> tuple[list[Floats], Distribution]:
        """`distribution`, with the activations that `backward` needs."""
        activations = self.network.forward(inputs)
        return activations, self.head.distribution(activations[-1], self.log_std)

    def backward(self, activations: list[Floats], derivative: Derivative) -> Floats:
        """A derivative in the distribution's parameters as one in `parameters`."""
        return np.concatenate([self.network.backward(activations, derivative[0]), derivative[1]])

    @property
    def parameters(self) -> Floats:
        """A copy of the weights, biases and `log_std` as one vector."""
        return np.concatenate([self.network.parameters, self.log_std])

    def with_parameters(self, parameters: Floats) -> "Policy":
        """A policy over views of `parameters`, in their dtype."""
        count = len(self.network.parameters)
        return replace(self, network=self.network.with_parameters(parameters[:count]), log_std=parameters[count:])

    @property
    def logprob_tolerance(self) -> float:
        """How far rounding alone can move a logprob. A narrow Gaussian magnifies it."""
        return LOGPROB_TOLERANCE * max(1.0, 0.05 / float(np.exp(self.log_std.min(initial=0))))

    def digest(self) -> str:
        """Equal for two policies exactly when their numbers are."""
        numbers = (self.network.parameters, self.log_std, self.normalizer.mean, self.normalizer.variance)
        return hashlib.sha256(b"".join(part.tobytes() for part in numbers)).hexdigest()[:16]

    def to_section(self) -> Section:
        return super().to_section() | {"action_space": space_to_json(self.action_space), "log_std": self.log_std}

    @classmethod
    def _own_fields(cls, section: Section) -> dict[str, Any]:
        space = space_from_json(section["action_space"])
        head = head_for(space)
        if (section["sizes"][-1], section["log_std"].shape) != (head.outputs, (head.log_stds,)):
            raise ValueError("its network does not fit its action space")
        return {"action_space": space, "log_std": section["log_std"], "head": head}
