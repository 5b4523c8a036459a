"""GAIL's discriminator (Ho and Ermon 2016, arXiv 1606.03476), whose reward is −log(1 − D)."""

from dataclasses import dataclass, replace

import numpy as np

from trajframe.learn.demonstrations import Demonstrations
from trajframe.learn.settings import Settings
from trajframe.learn.shards import Minibatch, Shard, Shards, minibatches
from trajframe.nets.adam import Adam
from trajframe.nets.features import encode
from trajframe.nets.heads import CategoricalHead, GaussianHead
from trajframe.nets.mlp import MLP, Floats
from trajframe.nets.normalizer import Normalizer
from trajframe.nets.policy import Policy
from trajframe.table.spaces import Space, SpaceValues

REWARD_COLUMN = "imitation_reward"
HIDDEN = (100, 100)
ENTROPY_BONUS = 1e-3


@dataclass(frozen=True)
class Discriminator:
    """D = sigmoid(network) is its belief that a step is the expert's. States are normalised by the demonstrations."""

    observation_space: Space
    head: CategoricalHead | GaussianHead
    normalizer: Normalizer
    network: MLP

    @classmethod
    def new(cls, policy: Policy, demonstrations: Demonstrations, *, seed: int) -> "Discriminator":
        normalizer = demonstrations.normalizer(Normalizer.new(policy.observation_space))
        sizes = [len(normalizer.mean) + policy.head.outputs, *HIDDEN, 1]
        network = MLP.new(sizes, "tanh", np.random.default_rng([seed, *b"discriminator"]), head_gain=0.1)
        return cls(policy.observation_space, policy.head, normalizer, network)

    def with_parameters(self, parameters: Floats) -> "Discriminator":
        return replace(self, network=self.network.with_parameters(parameters))

    def inputs(self, features: Floats, coordinates: Floats) -> Floats:
        return np.concatenate([self.normalizer(features), self.head.as_inputs(coordinates)], axis=1)

    def annotate(self, states: SpaceValues, actions: SpaceValues) -> dict[str, Floats]:
        inputs = self.inputs(encode(self.observation_space, states), self.head.from_actions(actions))
        # A product for each row, so that its bits do not depend on which rows arrive together.
        logits = self.network(inputs[:, None, :])[:, 0, 0]
        return {REWARD_COLUMN: np.logaddexp(0, logits.astype(np.float64))}


def update_discriminator(
    discriminator: Discriminator,
    demonstrations: Demonstrations,
    shards: Shards,
    settings: Settings,
    adam: Adam,
    *,
    rows: int,
    seed: tuple[int, ...],
) -> tuple[Discriminator, float]:
    """One pass over the batch, against as many demonstrated steps. Also returns the share that it told apart."""
    rng, parameters = np.random.default_rng(seed), discriminator.network.parameters.copy()
    discriminator, right = discriminator.with_parameters(parameters), 0
    for minibatch in minibatches(seed, epochs=1, parts=settings.discriminator_steps, rows=rows):
        own_gradient, own_right, count = shards.sum(_policy_side, discriminator, minibatch)
        if count:
            inputs = discriminator.inputs(*demonstrations.sample(count, rng))
            expert_gradient, expert_right = classification_gradient(discriminator.network, inputs, is_expert=True)
            adam.descend(parameters, (own_gradient + expert_gradient) / count, settings.discriminator_learning_rate)
            right += own_right + expert_right
    return discriminator, right / (2 * rows)


def _policy_side(shard: Shard, discriminator: Discriminator, minibatch: Minibatch) -> tuple[Floats, int, int]:
    rows = shard.rows_of(minibatch)
    inputs = discriminator.inputs(shard.features[rows], shard.actions[rows])
    return *classification_gradient(discriminator.network, inputs, is_expert=False), len(rows)


def classification_gradient(network: MLP, inputs: Floats, *, is_expert: bool) -> tuple[Floats, int]:
    """Of Σ cross-entropy − ENTROPY_BONUS·Σ the entropy of D; and how many rows were classed rightly."""
    activations = network.forward(inputs)
    logits = activations[-1]
    belief = 0.5 + 0.5 * np.tanh(logits / 2)
    slope = belief - float(is_expert) + ENTROPY_BONUS * logits * belief * (1 - belief)
    return network.backward(activations, slope), int(np.count_nonzero((logits > 0) == is_expert))
