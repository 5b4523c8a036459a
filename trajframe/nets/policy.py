"""A stochastic policy: an MLP whose outputs are the parameters of an action distribution."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, require_between, require_whole, warn
from trajframe.kernels.acting import draw_choices
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.distributions import Categorical, Coordinates, Derivative, Distribution
from trajframe.nets.features import encode
from trajframe.nets.heads import CategoricalHead, GaussianHead, head_for
from trajframe.nets.masks import MASK_COLUMN, as_masks, mask_rows
from trajframe.nets.mlp import MLP, Activations
from trajframe.nets.model import Model
from trajframe.nets.normalizer import Normalizer
from trajframe.store.checkpoints import Section
from trajframe.table.space_json import space_from_json, space_to_json
from trajframe.table.spaces import Space, SpaceValues, as_batch, leaves

# Float32 products differ in their last bits with the number of rows; one TRPO step moves logprobs by about 0.1.
LOGPROB_TOLERANCE = 1e-3


def logprob_drift(stored: Floats, recomputed: Floats) -> float:
    """The largest absolute difference; NaN if either has one."""
    return float(np.abs(stored - recomputed).max(initial=0))


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Model):
    """A network that chooses actions. Get one from `Policy.new` or `Policy.load`. Learning makes a new one.

    Methods take raw states, a row each: a polars or Arrow column, a NumPy array, or a dict or tuple of arrays.

    For Discrete and MultiDiscrete actions they also take a `mask`: a row for each state, true for each choice that is
    allowed, as in a run's `action_mask` column. `action_mask` is the key, in `info` or in a Dict state, of the masks
    that the policy was trained with. Those in a state are used unasked.

    >>> from gymnasium.spaces import Box, Discrete
    >>> policy = tj.Policy.new(Box(-1, 1, (2,)), Discrete(3))
    >>> policy.probabilities(np.zeros((1, 2)), mask=[[True, False, True]]).tolist()
    [[0.5, 0.0, 0.5]]
    """

    SECTION = "policy"

    action_space: Space
    log_std: Floats
    head: CategoricalHead | GaussianHead = field(kw_only=True)
    action_mask: str | None = field(default=None, kw_only=True)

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
        """An untrained policy, whose `hidden` layers have the `activation` "tanh" or "relu".

        `head_gain` scales the last layer, and a small one makes discrete actions close to uniform. For Box actions,
        `initial_std` is the standard deviation in half-widths of the space.

        >>> from gymnasium.spaces import Box, Discrete
        >>> tj.Policy.new(Box(-1, 1, (2,)), Discrete(4), hidden=[16])
        Policy(layers=[2, 16, 4], activation='tanh')
        """
        normalizer, head = Normalizer.new(observation_space), head_for(action_space)
        rng = np.random.default_rng([require_whole("seed", seed, least=0), *b"policy"])
        head_gain = require_between("head_gain", head_gain, -1e6, 1e6)
        network = MLP.new([len(normalizer.mean), *hidden, head.outputs], activation, rng, head_gain=head_gain)
        log_std = np.full(head.log_stds, np.log(require_between("initial_std", initial_std, 1e-6, 1e6)), np.float32)
        return cls(observation_space, normalizer, network, action_space, log_std, head=head)

    def act(
        self,
        states: Any,
        *,
        seed: int | np.random.Generator | None = None,
        deterministic: bool = False,
        mask: Any = None,
    ) -> NDArray[Any]:
        """An action for each state: the likeliest if `deterministic`, or else one drawn with `seed`.

        Box actions are not clipped to their bounds.

        >>> from gymnasium.spaces import Box, Discrete
        >>> policy = tj.Policy.new(Box(-1, 1, (2,)), Discrete(4))
        >>> policy.act(np.zeros((3, 2)), seed=0, mask=[[False, False, True, False]] * 3).tolist()
        [2, 2, 2]
        """
        rng = np.random.default_rng(seed)
        distributions = self._distributions(states, mask)[1]
        drawn = [each.mode() if deterministic else each.sample(rng) for _, each in distributions]
        return self.head.to_actions(np.concatenate(drawn)) if drawn else np.empty((0, *(self.action_space.shape or ())))

    def logprob(self, states: Any, actions: Any, *, mask: Any = None) -> Floats:
        """The log-probability, or log-density, of each action in its state. That of a masked action is −inf.

        >>> from gymnasium.spaces import Box, Discrete
        >>> policy = tj.Policy.new(Box(-1, 1, (2,)), Discrete(4))
        >>> np.exp(policy.logprob(np.zeros((1, 2)), [3])).round(2).tolist()
        [0.25]
        """
        count, distributions = self._distributions(states, mask)
        coordinates = self.coordinates(actions)
        if len(coordinates) != count:
            raise TrajframeError(f"there are {count} states but {len(coordinates)} actions.")
        logprob = np.empty(count, np.float32)
        for rows, distribution in distributions:
            logprob[rows] = distribution.logprob(coordinates[rows])
        return logprob

    def probabilities(self, states: Any, *, mask: Any = None) -> Floats:
        """A row for each state, and a column for each discrete choice. A MultiDiscrete's entries lie side by side.

        >>> from gymnasium.spaces import Box, Discrete
        >>> policy = tj.Policy.new(Box(-1, 1, (2,)), Discrete(4))
        >>> policy.probabilities(np.zeros((1, 2))).tolist()
        [[0.25, 0.25, 0.25, 0.25]]
        """
        if not isinstance(self.head, CategoricalHead):
            raise TrajframeError(f"actions from {self.action_space} have densities, not probabilities. Use logprob.")
        count, distributions = self._distributions(states, mask)
        probabilities = np.empty((count, self.head.outputs), np.float32)
        for rows, distribution in distributions:
            probabilities[rows] = cast(Categorical, distribution).p
        return probabilities

    def masks(self, states: SpaceValues, mask: Any) -> Flags | None:
        """The masks that apply to a batch of `states`, given the `mask` argument of a method."""
        if mask is None and self.action_mask is not None:
            if not (isinstance(states, Mapping) and self.action_mask in states):
                warn(
                    f"this policy was trained with the action masks in {self.action_mask!r}, and is given none. Pass "
                    f"them with mask=, as a run's {MASK_COLUMN} column holds them, or mask=True to allow every action."
                )
                return None
            mask = states[self.action_mask]
        if mask is None or mask is True:
            return None
        masks, count = as_masks(self.action_space, mask), len(leaves(self.observation_space, states)[0][1])
        if len(masks) != count:
            raise TrajframeError(f"there are {count} states but {len(masks)} action masks.")
        return masks

    def _distributions(self, states: Any, mask: Any) -> tuple[int, Iterator[tuple[slice, Distribution]]]:
        batch = as_batch(self.observation_space, states, "state")
        masks, (count, chunked) = self.masks(batch, mask), self.chunked_inputs(batch)
        return count, ((rows, self.distribution(inputs, mask_rows(masks, rows))) for rows, inputs in chunked)

    def coordinates(self, actions: Any) -> Coordinates:
        """Actions as the distributions take them."""
        return self.head.from_actions(as_batch(self.action_space, actions, "action"))

    def distribution(self, inputs: Floats, masks: Flags | None = None) -> Distribution:
        """`masks` are as `as_masks` gives them."""
        return self.head.distribution(self.network(inputs), self.log_std, masks)

    def sample(self, states: SpaceValues, rng: np.random.Generator) -> tuple[NDArray[Any], Floats]:
        """For a rollout's tick: actions for a batch of raw states, and their logprobs."""
        head, normalizer = self.head, self.normalizer
        if not isinstance(head, CategoricalHead) or self.network.parameters.dtype != np.float32:
            return head.sample(self.distribution(self.inputs(states)), rng)
        features = encode(self.observation_space, states)
        if features.shape[1] != self.network.sizes[0]:
            raise TrajframeError(f"the policy reads {self.network.sizes[0]} numbers, not {features.shape[1]}.")
        uniform = rng.random((len(features), len(head.start)))
        choice, logprob = np.empty(uniform.shape, np.int64), np.empty(len(features), np.float32)
        scaling = normalizer.mean, normalizer.inverse_std, float(normalizer.clip)
        draw_choices(features, *scaling, *self.network.definition, head.edges, head.start, uniform, choice, logprob)
        return head.as_stored(choice), logprob

    def forward(self, inputs: Floats, masks: Flags | None = None) -> tuple[Activations, Distribution]:
        """`distribution`, with the activations that `backward` needs."""
        activations = self.network.forward(inputs)
        return activations, self.head.distribution(activations.outputs, self.log_std, masks)

    def backward(self, activations: Activations, derivative: Derivative) -> Floats:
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
        own = {"action_space": space_to_json(self.action_space), "log_std": self.log_std}
        return super().to_section() | own | {"action_mask": self.action_mask}

    @classmethod
    def _own_fields(cls, section: Section) -> dict[str, Any]:
        space = space_from_json(section["action_space"])
        head = head_for(space)
        if (section["sizes"][-1], section["log_std"].shape) != (head.outputs, (head.log_stds,)):
            raise ValueError("its network does not fit its action space")
        if not isinstance(key := section.get("action_mask"), str | None):
            raise ValueError("the key of its action masks is not text")
        return {"action_space": space, "log_std": section["log_std"], "head": head, "action_mask": key}
