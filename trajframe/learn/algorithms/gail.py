"""GAIL (Ho and Ermon 2016, arXiv 1606.03476): TRPO on the reward −log(1 − D), where D is a discriminator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trajframe.kernels.types import Floats
from trajframe.learn.algorithms.base import PolicyUpdate
from trajframe.learn.algorithms.cloning import Cloning, Demonstrations
from trajframe.learn.algorithms.trpo import natural_step
from trajframe.learn.experience import BatchShard, Iteration, Minibatch, RandomStream, minibatch_schedule
from trajframe.learn.settings import Settings
from trajframe.nets.adam import Adam
from trajframe.nets.critic import Critic
from trajframe.nets.distributions import Coordinates
from trajframe.nets.features import Features, encode
from trajframe.nets.heads import CategoricalHead, GaussianHead
from trajframe.nets.mlp import MLP
from trajframe.nets.normalizer import Normalizer
from trajframe.nets.policy import Policy
from trajframe.store.checkpoints import Section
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

    def inputs(self, features: Features, coordinates: Coordinates) -> Floats:
        return np.concatenate([self.normalizer(features), self.head.as_inputs(coordinates)], axis=1)

    def annotate(self, states: SpaceValues, actions: SpaceValues) -> dict[str, Floats]:
        inputs = self.inputs(encode(self.observation_space, states), self.head.from_actions(actions))
        # A product for each row, so that its bits do not depend on which rows arrive together.
        logits = self.network(inputs[:, None, :])[:, 0, 0]
        return {REWARD_COLUMN: np.logaddexp(0, logits.astype(np.float64))}


class GAIL(Cloning):
    """For the first `bc_iterations` the policy is cloned, and only the discriminator learns from the batch."""

    reward_column = REWARD_COLUMN

    def __init__(self, settings: Settings, policy: Policy, demonstrations: Demonstrations, *, seed: int) -> None:
        super().__init__(settings, policy, demonstrations, seed=seed)
        self.discriminator = Discriminator.new(policy, demonstrations, seed=seed)
        self.discriminator_adam = Adam.new(self.discriminator.network.parameters)

    def first_normalizer(self, blank: Normalizer) -> Normalizer:
        return super().first_normalizer(blank) if self.settings.bc_iterations else blank

    def annotator(self) -> Callable[[SpaceValues, SpaceValues], dict[str, Floats]]:
        return self.discriminator.annotate

    def step(self, policy: Policy, critic: Critic, iteration: Iteration) -> PolicyUpdate:
        if iteration.number < self.settings.bc_iterations:
            update = super().step(policy, critic, iteration)
        else:
            update = PolicyUpdate(*natural_step(policy, iteration.shards, self.settings, scale=iteration.step_scale))
        accuracy, mean_reward = self._fit_discriminator(iteration), iteration.sums.reward / iteration.sums.rows
        metrics = {**update.metrics, "discriminator_accuracy": accuracy, "mean_imitation_reward": mean_reward}
        return update._replace(metrics=metrics)

    def _fit_discriminator(self, iteration: Iteration) -> float:
        """One pass over the batch, against as many demonstrated steps. Returns the share that it told apart."""
        settings, rows, seed = self.settings, iteration.sums.rows, iteration.seed_for(RandomStream.DISCRIMINATOR)
        rng, parameters = np.random.default_rng(seed), self.discriminator.network.parameters.copy()
        discriminator, right = self.discriminator.with_parameters(parameters), 0
        for minibatch in minibatch_schedule(seed, epochs=1, parts=settings.discriminator_steps, rows=rows):
            own_gradient, own_right, count = iteration.shards.sum(_policy_side, discriminator, minibatch)
            if count:
                inputs = discriminator.inputs(*self.demonstrations.sample(count, rng))
                expert_gradient, expert_right = classification_gradient(discriminator.network, inputs, is_expert=True)
                gradient = (own_gradient + expert_gradient) / count
                self.discriminator_adam.descend(parameters, gradient, settings.discriminator_learning_rate)
                right += own_right + expert_right
        self.discriminator = discriminator
        return right / (2 * rows)

    def to_sections(self) -> dict[str, Section]:
        return super().to_sections() | {
            "discriminator": {"parameters": self.discriminator.network.parameters},
            "discriminator_adam": vars(self.discriminator_adam),
        }

    def restore(self, sections: Mapping[str, Section]) -> None:
        super().restore(sections)
        self.discriminator = self.discriminator.with_parameters(sections["discriminator"]["parameters"])
        self.discriminator_adam = Adam(**sections["discriminator_adam"])


def _policy_side(shard: BatchShard, discriminator: Discriminator, minibatch: Minibatch) -> tuple[Floats, int, int]:
    rows = shard.rows_of(minibatch)
    inputs = discriminator.inputs(shard.features[rows], shard.actions[rows])
    return *classification_gradient(discriminator.network, inputs, is_expert=False), len(rows)


def classification_gradient(network: MLP, inputs: Floats, *, is_expert: bool) -> tuple[Floats, int]:
    """Of Σ cross-entropy − ENTROPY_BONUS·Σ the entropy of D; and how many rows were classed rightly."""
    activations = network.forward(inputs)
    logits = activations.outputs
    belief = 0.5 + 0.5 * np.tanh(logits / 2)
    slope = belief - float(is_expert) + ENTROPY_BONUS * logits * belief * (1 - belief)
    return network.backward(activations, slope), int(np.count_nonzero((logits > 0) == is_expert))
