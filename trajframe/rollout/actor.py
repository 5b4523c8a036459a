"""Who acts in a rollout, and who values the states."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gymnasium import spaces

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, option
from trajframe.kernels.types import Floats
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.adapters.base import Behavior, is_alike
from trajframe.rollout.adapters.simple import NetworkBehavior
from trajframe.rollout.behaviors import FunctionCritic, PolicySource, as_behavior, is_stored
from trajframe.store.checkpoints import Section, find_checkpoint, load_checkpoint
from trajframe.store.files import AnyPath, StrPath
from trajframe.table.spaces import Space, SpaceValues


@dataclass(frozen=True)
class Actor:
    """A `critic`'s values replace any that the policy gives. `annotate(states, actions)` gives a learner's columns."""

    policy: Behavior
    critic: Critic | FunctionCritic | None = None
    deterministic: bool = False
    annotate: Callable[[SpaceValues, SpaceValues], dict[str, Floats]] | None = None
    keeps_values: bool = True

    def digest(self) -> str | None:
        return self.policy.policy.digest() if isinstance(self.policy, NetworkBehavior) else None

    @property
    def is_foreign(self) -> bool:
        """Whether it runs somebody else's code."""
        return self.policy.is_foreign or isinstance(self.critic, FunctionCritic)

    def require_fit(self, task: Task) -> None:
        """Refuse networks that were made for other spaces than the task's."""
        policy, states, actions = self.policy, task.observation_space, task.action_space
        if policy.observation_space is not None and not policy.reads(states):
            raise _misfit(policy.name, policy.observation_space, task, states)
        if policy.action_space is not None and not is_alike(policy.action_space, actions):
            raise _misfit(policy.name, policy.action_space, task, actions)
        if isinstance(self.critic, Critic) and not is_alike(self.critic.observation_space, states):
            raise _misfit("the critic", self.critic.observation_space, task, states)

    def without_values(self) -> "Actor":
        return replace(self, critic=None, keeps_values=False)


class FoundActor(NamedTuple):
    """An actor and, if it was stored, its `checkpoint` and the `task` that it was trained on."""

    actor: Actor
    task: Section | None = None
    checkpoint: AnyPath | None = None


def find_actor(policy: PolicySource, iteration: int | None = None) -> FoundActor:
    """A stored policy comes with its critic."""
    if is_stored(policy):
        return _load(policy, iteration)
    if iteration is not None:
        raise TrajframeError(
            f"{option('iteration')} chooses among a run's checkpoints. Give a run's folder as the policy."
        )
    return FoundActor(Actor(as_behavior(policy)))


def _load(run_or_file: StrPath, iteration: int | None) -> FoundActor:
    path = find_checkpoint(run_or_file, iteration)

    def build(sections: dict[str, Section]) -> FoundActor:
        critic = Critic.from_section(sections["critic"]) if "critic" in sections else None
        return FoundActor(
            Actor(NetworkBehavior(Policy.from_section(sections["policy"])), critic), sections.get("task"), path
        )

    return load_checkpoint(path, build)


def _misfit(who: str, own: Space, task: Task, theirs: Space) -> TrajframeError:
    return TrajframeError(f"{who} was made for {_brief(own)}, but {task.id} has {_brief(theirs)}.")


def _brief(space: Space) -> str:
    return f"a Box of shape {space.shape}" if isinstance(space, spaces.Box) else str(space)
