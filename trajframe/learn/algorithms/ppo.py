"""PPO's clipped objective (arXiv 1707.06347), climbed with Adam. Each discount's advantage has a clipped loss."""

import math

import numpy as np

from trajframe.learn.settings import Settings
from trajframe.learn.shards import Minibatch, Shard, Shards, minibatches
from trajframe.learn.solvers import ACCEPTED
from trajframe.learn.surrogate import StepReport, measure, standardize_advantages
from trajframe.nets.adam import Adam
from trajframe.nets.mlp import Floats
from trajframe.nets.policy import Policy

MAX_GRADIENT_NORM = 0.5


def ppo_step(
    policy: Policy, shards: Shards, settings: Settings, adam: Adam, *, seed: tuple[int, ...], scale: float = 1.0
) -> tuple[Policy, StepReport]:
    """Several passes over shards that are bound to `policy` and have advantages. `scale` shrinks the step size."""
    baseline, parameters = standardize_advantages(shards), policy.parameters
    for minibatch in minibatches(seed, epochs=settings.epochs, parts=settings.minibatches, rows=baseline.rows):
        total, rows = shards.sum(_gradient, parameters, minibatch, settings.clip, settings.entropy_bonus)
        if rows:
            gradient = total.astype(np.float32) / -rows
            gradient *= MAX_GRADIENT_NORM / max(math.sqrt(gradient @ gradient), MAX_GRADIENT_NORM)
            adam.descend(parameters, gradient, settings.learning_rate * scale)
    gain, kl = measure(shards, parameters, baseline, settings.entropy_bonus)
    if not (math.isfinite(gain) and math.isfinite(kl)):
        return policy, StepReport("loss not finite", entropy=baseline.entropy)
    return policy.with_parameters(parameters), StepReport(ACCEPTED, kl, gain, baseline.entropy)


def _gradient(
    shard: Shard, parameters: Floats, minibatch: Minibatch, clip: float, entropy_bonus: float
) -> tuple[Floats, int]:
    if not len(rows := shard.rows_of(minibatch)):
        return np.zeros_like(parameters), 0
    columns = (shard.inputs, shard.actions, shard.current_logprob, shard.advantage)
    inputs, actions, logprob, advantage = (column.take(rows, axis=0) for column in columns)
    policy = shard.policy.with_parameters(parameters)
    return clipped_gradient(policy, inputs, actions, logprob, advantage, clip, entropy_bonus), len(rows)


def clipped_gradient(
    policy: Policy, inputs: Floats, actions: Floats, logprob: Floats, advantage: Floats, clip: float, bonus: float
) -> Floats:
    """Of Σ rows mean over discounts of min(ratio·A, clip(ratio)·A), plus `bonus`·Σ entropy."""
    activations, distribution = policy.forward(inputs)
    with np.errstate(all="ignore"):  # Adam skips a gradient that overflows
        ratio = np.exp(distribution.logprob(actions) - logprob)[:, None]
        is_free = np.where(advantage > 0, ratio < 1 + clip, ratio > 1 - clip)
        weights = np.where(is_free, ratio * advantage, 0).sum(axis=1) / advantage.shape[1]
        return policy.backward(activations, distribution.gradient(actions, weights, bonus))
