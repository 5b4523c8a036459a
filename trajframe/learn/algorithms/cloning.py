"""Behaviour cloning: raising the likelihood of demonstrated actions."""

from dataclasses import dataclass

import numpy as np

from trajframe.kernels.types import Floats
from trajframe.learn.algorithms.base import Algorithm, PolicyUpdate
from trajframe.learn.experience import Iteration, RandomStream
from trajframe.learn.settings import Settings
from trajframe.learn.solvers import ACCEPTED
from trajframe.learn.surrogate import StepReport
from trajframe.nets.critic import Critic
from trajframe.nets.distributions import Coordinates
from trajframe.nets.features import Features
from trajframe.nets.normalizer import Normalizer
from trajframe.nets.policy import Policy

_CLONING_ROWS = 128
_REPORTED_ROWS = 4096
# Small sets get more passes, and large ones fewer, so that an iteration does a like amount of work on either.
_STEPS_AN_EPOCH = 50


@dataclass(frozen=True)
class Demonstrations:
    """Encoded states, and actions in the head's coordinates."""

    features: Features
    actions: Coordinates

    def normalizer(self, blank: Normalizer) -> Normalizer:
        return blank.updated(len(self.features), blank.moments(self.features))

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Features, Coordinates]:
        chosen = rng.integers(len(self.actions), size=rows)
        return self.features[chosen], self.actions[chosen]


class Cloning(Algorithm):
    """It learns nothing from a batch, and normalises states by the demonstrations."""

    def __init__(self, settings: Settings, policy: Policy, demonstrations: Demonstrations, *, seed: int) -> None:
        super().__init__(settings, policy)
        self.demonstrations = demonstrations

    def first_normalizer(self, blank: Normalizer) -> Normalizer:
        return self.demonstrations.normalizer(blank)

    def step(self, policy: Policy, critic: Critic, iteration: Iteration) -> PolicyUpdate:
        settings, rng = self.settings, np.random.default_rng(iteration.seed_for(RandomStream.CLONING))
        parameters = policy.parameters
        cloned = policy.with_parameters(parameters)
        for _ in range(settings.epochs * _STEPS_AN_EPOCH):
            features, actions = self.demonstrations.sample(_CLONING_ROWS, rng)
            gradient = likelihood_gradient(cloned, cloned.normalizer(features), actions, settings.entropy_bonus)
            self.adam.descend(parameters, gradient / -_CLONING_ROWS, settings.learning_rate)

        features, actions = self.demonstrations.sample(_REPORTED_ROWS, rng)
        old, new = (each.distribution(policy.normalizer(features)) for each in (policy, cloned))
        loss = -float(new.logprob(actions).mean())
        gain = -loss - float(old.logprob(actions).mean())
        report = StepReport(ACCEPTED, old.total_kl(new) / len(actions), gain, old.total_entropy() / len(actions))
        return PolicyUpdate(cloned, report, {"cloning_loss": loss}, holds_normalizer=True)


def likelihood_gradient(policy: Policy, inputs: Floats, actions: Coordinates, entropy_bonus: float) -> Floats:
    """Of Σ logprob + `entropy_bonus`·Σ entropy."""
    activations, distribution = policy.forward(inputs)
    with np.errstate(all="ignore"):  # Adam skips a gradient that overflows
        derivative = distribution.gradient(actions, np.ones(len(inputs), inputs.dtype), entropy_bonus)
        return policy.backward(activations, derivative)
