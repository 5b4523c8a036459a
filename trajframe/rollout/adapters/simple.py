"""Our own networks, the random policy, and a plain function of one observation."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space

from trajframe.errors import TrajframeError
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.heads import CategoricalHead
from trajframe.nets.policy import Policy
from trajframe.rollout.adapters.base import Behavior, Decision, Situation, count_rows, misfit_action
from trajframe.table import spaces
from trajframe.table.copies import copy_values
from trajframe.table.spaces import Space, SpaceValues


class NetworkBehavior(Behavior):
    gives_logprobs, is_foreign = True, False

    def __init__(self, policy: Policy) -> None:
        self.policy, self.action_mask, self.logprob_tolerance = policy, policy.action_mask, policy.logprob_tolerance
        self.observation_space, self.action_space = policy.observation_space, policy.action_space

    def decide(self, now: Situation) -> Decision:
        policy = self.policy
        if now.masks is None and not now.deterministic:
            return Decision(*policy.sample(now.states, now.rng))
        distribution = policy.distribution(policy.inputs(now.states), now.masks)
        if now.deterministic:
            return Decision(policy.head.to_actions(distribution.mode()))
        return Decision(*policy.head.sample(distribution, now.rng))

    def sample(
        self, states: Any, rng: np.random.Generator, mask: Any = None, deterministic: bool = False
    ) -> SpaceValues:
        return self.policy.act(states, seed=rng, deterministic=deterministic, mask=mask)

    def logprob(self, states: Any, actions: Any, mask: Any = None) -> Floats:
        return self.policy.logprob(states, actions, mask=mask)


class RandomBehavior(Behavior):
    """Samples the action space or, under masks, the allowed actions alike."""

    name, kind, is_foreign = "the random policy", "random", False
    _sampler: Space | None = None

    def __init__(self, action_space: Space | None) -> None:
        self.action_space = action_space
        is_bounded = isinstance(action_space, Box) and action_space.is_bounded()
        self.gives_logprobs = is_bounded or isinstance(action_space, Discrete | MultiDiscrete | MultiBinary)

    def for_block(self, action_space: Space, sampler: Space, *, is_alone: bool) -> Self:
        own = super().for_block(action_space, sampler, is_alone=is_alone)
        own._sampler = sampler
        return own

    def decide(self, now: Situation) -> Decision:
        if (space := self.action_space) is None:
            raise TrajframeError("the random policy needs the action space, which these steps do not record.")
        if now.masks is not None:
            head = CategoricalHead(space)
            return Decision(head.sample(_uniform(head, len(now.valid), now.masks), now.rng)[0])
        if (sampler := self._sampler) is None:
            sampler = batch_space(copy.deepcopy(space), len(now.valid))
            sampler.seed(int(now.rng.integers(2**31)))
        if now.observations is None:
            return Decision(copy_values(space, sampler.sample(), len(now.valid)))
        return _lane_by_lane(space, now.valid, lambda _: sampler.sample())

    def _logprob(self, states: SpaceValues, actions: SpaceValues, masks: Flags | None) -> Floats:
        space, count = self.action_space, count_rows(actions)
        assert space is not None
        if isinstance(space, Box) and spaces.stored_dtype(space).kind == "f":
            is_inside = ((actions >= space.low) & (actions <= space.high)).reshape(count, -1).all(axis=1)
            return np.where(is_inside, -np.log(space.high - space.low).sum(), -np.inf).astype(np.float32)
        head = CategoricalHead(space)
        logprob: Floats = _uniform(head, count, masks).logprob(head.from_actions(actions))
        return logprob


def _uniform(head: CategoricalHead, count: int, masks: Flags | None) -> Any:
    return head.distribution(np.zeros((count, head.outputs), np.float32), np.empty(0, np.float32), masks)


class FunctionBehavior(Behavior):
    """A function from one observation to one action. If it has a lane to itself, its `reset` begins each episode."""

    kind = "function"
    suits_own_vector_form = False

    def __init__(self, function: Callable[[Any], Any], action_space: Space | None) -> None:
        self.function, self.action_space = function, action_space
        self.remembers = callable(getattr(function, "reset", None))

    def require_logprobs(self) -> None:
        raise TrajframeError(
            "a function of one observation gives no logprobs. Give a function of a batch of states and one of actions."
        )

    def decide(self, now: Situation) -> Decision:
        if self.remembers and now.first is not None and now.first.tolist() == [True]:
            self.function.reset()  # type: ignore[attr-defined]

        def choose(lane: int) -> Any:
            if now.observations is None:
                return self.function(spaces.map_batches(lambda rows: copy.copy(rows[lane]), now.states))
            return self.function(now.observations[lane])

        if self.action_space is None:
            return Decision(np.array([choose(lane) for lane in range(len(now.valid))]))
        return _lane_by_lane(self.action_space, now.valid, choose)


def _lane_by_lane(space: Space, valid: Flags, choose: Callable[[int], Any]) -> Decision:
    action, given = spaces.empty(space, len(valid)), {}
    for lane in valid.nonzero()[0].tolist():
        given[lane] = choose(lane)
        try:
            spaces.put(space, action, lane, given[lane])
        except (ValueError, TypeError, LookupError) as error:
            raise misfit_action(space, error) from error
    return Decision(action, given=None if isinstance(space, Box) else given)
