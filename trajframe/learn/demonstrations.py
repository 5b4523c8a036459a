"""Demonstrations as a network reads them, and behaviour cloning on them."""

from dataclasses import dataclass

import numpy as np

from trajframe.learn.settings import Settings
from trajframe.learn.solvers import ACCEPTED
from trajframe.learn.surrogate import StepReport
from trajframe.nets.adam import Adam
from trajframe.nets.mlp import Floats
from trajframe.nets.normalizer import Normalizer
from trajframe.nets.policy import Policy

DEMONSTRATIONS_FILE = "demonstrations.npz"
_CLONING_ROWS = 128
# Small sets get more passes, and large ones fewer, so that an iteration does a like amount of work on either.
_STEPS_AN_EPOCH = 50


@dataclass(frozen=True)
class Demonstrations:
    """Encoded states, and actions in the head's coordinates."""

    features: Floats
    actions: Floats

    def normalizer(self, blank: Normalizer) -> Normalizer:
        return blank.updated(len(self.features), blank.moments(self.features))

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        chosen = rng.integers(len(self.actions), size=rows)
        return self.features[chosen], self.actions[chosen]


def clone(
    policy: Policy, demonstrations: Demonstrations, settings: Settings, adam: Adam, *, seed: tuple[int, ...]
) -> tuple[Policy, StepReport, float]:
    """Raise the likelihood of the demonstrated actions. Also returns their mean negative logprob afterwards."""
    rng, parameters = np.random.default_rng(seed), policy.parameters
    cloned = policy.with_parameters(parameters)
    for _ in range(settings.epochs * _STEPS_AN_EPOCH):
        features, actions = demonstrations.sample(_CLONING_ROWS, rng)
        gradient = likelihood_gradient(cloned, cloned.normalizer(features), actions, settings.entropy_bonus)
        adam.descend(parameters, gradient / -_CLONING_ROWS, settings.learning_rate)
    features, actions = demonstrations.sample(4096, rng)
    old, new = (each.distribution(policy.normalizer(features)) for each in (policy, cloned))
    loss = -float(new.logprob(actions).mean())
    gain = -loss - float(old.logprob(actions).mean())
    return (
        cloned,
        StepReport(ACCEPTED, old.total_kl(new) / len(actions), gain, old.total_entropy() / len(actions)),
        loss,
    )


def likelihood_gradient(policy: Policy, inputs: Floats, actions: Floats, entropy_bonus: float) -> Floats:
    """Of Σ logprob + `entropy_bonus`·Σ entropy."""
    activations, distribution = policy.forward(inputs)
    with np.errstate(all="ignore"):  # Adam skips a gradient that overflows
        derivative = distribution.gradient(actions, np.ones(len(inputs), inputs.dtype), entropy_bonus)
        return policy.backward(activations, derivative)
