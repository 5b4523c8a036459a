"""What the training loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from trajframe.kernels.types import Floats
from trajframe.learn.experience import Iteration
from trajframe.learn.settings import Settings
from trajframe.learn.surrogate import StepReport
from trajframe.nets.adam import Adam
from trajframe.nets.critic import Critic
from trajframe.nets.normalizer import Normalizer
from trajframe.nets.policy import Policy
from trajframe.store.checkpoints import Section
from trajframe.table.spaces import SpaceValues


class PolicyUpdate(NamedTuple):
    """`metrics` are the algorithm's own. With `holds_normalizer`, the batch's states do not move the normaliser."""

    policy: Policy
    report: StepReport
    metrics: Mapping[str, float] = {}
    holds_normalizer: bool = False


class Algorithm(ABC):
    """A way to improve a policy, with the state that it carries from one batch to the next.

    It learns from `reward_column`, and has the last `earlier_batches` kept for it. `adam` is the policy's optimiser,
    which every checkpoint holds, though a trust-region step never moves it.
    """

    reward_column = "reward"
    earlier_batches = 0

    def __init__(self, settings: Settings, policy: Policy) -> None:
        self.settings, self.adam = settings, Adam.new(policy.parameters)

    @abstractmethod
    def step(self, policy: Policy, critic: Critic, iteration: Iteration) -> PolicyUpdate:
        """Improve `policy`, to which the batch's shards are bound."""

    def first_normalizer(self, blank: Normalizer) -> Normalizer:
        """The normaliser that the networks start with."""
        return blank

    def annotator(self) -> Callable[[SpaceValues, SpaceValues], dict[str, Floats]] | None:
        """A function from states and actions to further columns, which is sent to the workers."""
        return None

    def to_sections(self) -> dict[str, Section]:
        return {"policy_adam": vars(self.adam)}

    def restore(self, sections: Mapping[str, Section]) -> None:
        self.adam = Adam(**sections["policy_adam"])
