"""Who acts in a rollout: what a worker is sent with each request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.kernels.types import Floats
from trajframe.nets.checkpoint import Section, find_checkpoint, load_checkpoint
from trajframe.nets.critic import Critic
from trajframe.nets.features import choices
from trajframe.nets.policy import Policy
from trajframe.store.files import StrPath
from trajframe.table.spaces import NUMERIC, Space, SpaceValues, parts


@dataclass(frozen=True)
class Actor:
    """`policy` is a network, a function from one observation to one action, or None to sample the action space.

    `annotate(states, actions)` gives a learner's further columns.
    """

    policy: Policy | Callable[[Any], Any] | None
    critic: Critic | None = None
    deterministic: bool = False
    annotate: Callable[[SpaceValues, SpaceValues], dict[str, Floats]] | None = None

    def digest(self) -> str | None:
        return self.policy.digest() if isinstance(self.policy, Policy) else None

    def require_fit(self, task: Task) -> None:
        """Refuse networks that were made for other spaces than the task's."""
        pairs = []
        if isinstance(self.policy, Policy):
            pairs += [("policy", self.policy.observation_space, task.observation_space)]
            pairs += [("policy", self.policy.action_space, task.action_space)]
        if self.critic is not None:
            pairs += [("critic", self.critic.observation_space, task.observation_space)]
        for name, own, theirs in pairs:
            if _outline(own) != _outline(theirs):
                raise TrajframeError(f"the {name} was made for {_brief(own)}, but {task.id} has {_brief(theirs)}.")


def load_actor(run_or_file: StrPath, iteration: int | None = None) -> tuple[Actor, Section | None]:
    """A checkpoint's policy, with its critic and its task where it has them."""

    def build(sections: dict[str, Section]) -> tuple[Actor, Section | None]:
        critic = Critic.from_section(sections["critic"]) if "critic" in sections else None
        return Actor(Policy.from_section(sections["policy"]), critic), sections.get("task")

    return load_checkpoint(find_checkpoint(run_or_file, iteration), build)


def _outline(space: Space) -> Any:
    """What a network depends on. A Box's bounds and precision are not part of it."""
    if (inner := parts(space)) is not None:
        return [(key, _outline(part)) for key, part in inner.items()]
    if isinstance(space, spaces.Box) or not isinstance(space, NUMERIC):
        return type(space), space.shape
    return type(space), space.shape, np.concatenate(choices(space)).tolist()


def _brief(space: Space) -> str:
    return f"a Box of shape {space.shape}" if isinstance(space, spaces.Box) else str(space)
