"""Any `policy` argument as a `Behavior`, and any `critic` argument as something that values states."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeGuard

from trajframe.errors import TrajframeError, argument
from trajframe.kernels.types import Floats
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.adapters.agent import Agent, AgentBehavior
from trajframe.rollout.adapters.base import Behavior, Situation, as_arrays, count_rows, one_each
from trajframe.rollout.adapters.simple import FunctionBehavior, NetworkBehavior, RandomBehavior
from trajframe.store.files import PATH_TYPES, StrPath
from trajframe.table.spaces import Space, SpaceValues


class SB3Model(Protocol):
    """A Stable-Baselines3 model, or its policy."""

    @property
    def predict(self) -> Callable[..., Any]: ...


PolicySource: TypeAlias = Policy | StrPath | Agent | SB3Model | Callable[..., Any]
CriticSource: TypeAlias = Critic | StrPath | Agent | SB3Model | Callable[..., Any]


def is_sb3(model: object) -> bool:
    return any(kind.__module__.startswith("stable_baselines3.") for kind in type(model).__mro__)


def is_stored(policy: object) -> TypeGuard[StrPath]:
    """Whether `policy` names a run or a checkpoint."""
    return isinstance(policy, PATH_TYPES) and policy != "random"


def as_behavior(policy: PolicySource | Behavior, action_space: Space | None = None) -> Behavior:
    """`action_space` is for a policy that does not know its own."""
    if isinstance(policy, Behavior):
        return policy
    if isinstance(policy, PATH_TYPES):
        return NetworkBehavior(Policy.load(policy)) if is_stored(policy) else RandomBehavior(action_space)
    if isinstance(policy, Policy):
        return NetworkBehavior(policy)
    if isinstance(policy, Agent):
        return AgentBehavior(policy, action_space)
    if is_sb3(policy):
        from trajframe.rollout.adapters.sb3 import SB3Behavior

        return SB3Behavior(policy)
    if callable(policy) and not isinstance(policy, Critic):
        return FunctionBehavior(policy, action_space)
    raise TrajframeError(
        f"{argument('policy')} must be a Policy, a run, a checkpoint, 'random', an Agent, a Stable-Baselines3 "
        f"model or a function, not {type(policy).__name__}."
    )


@dataclass(frozen=True, eq=False)
class FunctionCritic:
    """Somebody else's function from a batch of states to their values, which answers a `Critic`'s calls."""

    function: Callable[[SpaceValues], Any]
    gamma: float | None = None

    @property
    def gammas(self) -> tuple[float, ...]:
        return () if self.gamma is None else (self.gamma,)

    def __call__(self, states: Any, step: Any = None) -> Floats:
        return self.of_batch(as_arrays(states))

    def of_batch(self, batch: SpaceValues) -> Floats:
        """Given arrays that the function may keep or change."""
        return one_each(self.function(batch), count_rows(batch), "what the critic returns")

    def heads(self, states: Any, step: Any = None) -> Floats:
        return self(states)[:, None]


def as_critic(critic: CriticSource) -> Critic | FunctionCritic:
    if isinstance(critic, Critic | FunctionCritic):
        return critic
    if isinstance(critic, PATH_TYPES):
        return Critic.load(critic)
    if isinstance(critic, Agent) or is_sb3(critic):
        behavior = as_behavior(critic)
        behavior.require_no_memory()
        return FunctionCritic(partial(_values, behavior), behavior.gamma)
    if callable(critic) and not isinstance(critic, Policy):
        return FunctionCritic(critic)
    raise TrajframeError(
        f"{argument('critic')} must be a Critic, a run, a checkpoint, a Stable-Baselines3 model or a function of a "
        f"batch of states, not {type(critic).__name__}."
    )


def _values(behavior: Behavior, states: SpaceValues) -> Floats:
    return behavior.values(Situation.of(states))
