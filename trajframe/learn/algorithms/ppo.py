"""PPO's clipped objective (arXiv 1707.06347), climbed with Adam. Each discount's advantage has a clipped loss."""

import math

import numpy as np

from trajframe.kernels.types import Flags, Floats
from trajframe.learn.algorithms.base import Algorithm, PolicyUpdate
from trajframe.learn.experience import BatchShard, Iteration, Minibatch, RandomStream, minibatch_schedule
from trajframe.learn.solvers import ACCEPTED
from trajframe.learn.surrogate import StepReport, measure, standardize_advantages
from trajframe.nets.critic import Critic
from trajframe.nets.distributions import Coordinates
from trajframe.nets.masks import mask_rows
from trajframe.nets.policy import Policy

MAX_GRADIENT_NORM = 0.5


class PPO(Algorithm):
    """Several passes over each batch. A result that is not finite leaves the policy as it was."""

    def step(self, policy: Policy, critic: Critic, iteration: Iteration) -> PolicyUpdate:
        settings, shards = self.settings, iteration.shards
        baseline, parameters = standardize_advantages(shards), policy.parameters
        seed = iteration.seed_for(RandomStream.PPO)
        schedule = minibatch_schedule(seed, epochs=settings.epochs, parts=settings.minibatches, rows=baseline.rows)
        for minibatch in schedule:
            total, rows = shards.sum(_gradient, parameters, minibatch, settings.clip, settings.entropy_bonus)
            if rows:
                gradient = total.astype(np.float32) / -rows
                gradient *= MAX_GRADIENT_NORM / max(math.sqrt(gradient @ gradient), MAX_GRADIENT_NORM)
                self.adam.descend(parameters, gradient, settings.learning_rate * iteration.step_scale)
        gain, kl = measure(shards, parameters, baseline, settings.entropy_bonus)
        if not (math.isfinite(gain) and math.isfinite(kl)):
            return PolicyUpdate(policy, StepReport("loss not finite", entropy=baseline.entropy))
        return PolicyUpdate(policy.with_parameters(parameters), StepReport(ACCEPTED, kl, gain, baseline.entropy))


def _gradient(
    shard: BatchShard, parameters: Floats, minibatch: Minibatch, clip: float, entropy_bonus: float
) -> tuple[Floats, int]:
    if not len(rows := shard.rows_of(minibatch)):
        return np.zeros_like(parameters), 0
    columns = (shard.inputs, shard.actions, shard.current_logprob, shard.advantage)
    inputs, actions, logprob, advantage = (column.take(rows, axis=0) for column in columns)
    policy = shard.policy.with_parameters(parameters)
    masks = mask_rows(shard.masks, rows)
    return clipped_gradient(policy, inputs, actions, logprob, advantage, clip, entropy_bonus, masks), len(rows)


def clipped_gradient(
    policy: Policy,
    inputs: Floats,
    actions: Coordinates,
    logprob: Floats,
    advantage: Floats,
    clip: float,
    bonus: float,
    masks: Flags | None = None,
) -> Floats:
    """Of Σ rows mean over discounts of min(ratio·A, clip(ratio)·A), plus `bonus`·Σ entropy."""
    activations, distribution = policy.forward(inputs, masks)
    with np.errstate(all="ignore"):  # Adam skips a gradient that overflows
        ratio = np.exp(distribution.logprob(actions) - logprob)[:, None]
        is_free = np.where(advantage > 0, ratio < 1 + clip, ratio > 1 - clip)
        weights = np.where(is_free, ratio * advantage, 0).sum(axis=1) / advantage.shape[1]
        return policy.backward(activations, distribution.gradient(actions, weights, bonus))
