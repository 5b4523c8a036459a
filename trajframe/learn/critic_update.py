"""Fitting the trainer's critic to each batch's targets, with Adam."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from trajframe.kernels.types import Floats
from trajframe.learn.experience import (
    BatchShard,
    BatchSums,
    Iteration,
    Minibatch,
    RandomStream,
    Regression,
    minibatch_schedule,
)
from trajframe.learn.settings import Settings
from trajframe.nets.adam import Adam
from trajframe.nets.critic import Critic
from trajframe.nets.mlp import MLP

# The share of the targets' running mean and spread that each batch replaces.
_SCALE_UPDATE = 0.1


def update_critic(critic: Critic, iteration: Iteration, settings: Settings, adam: Adam) -> Critic:
    critic, shards = _scaled_for(critic, iteration.sums, is_first=adam.steps == 0), iteration.shards
    (rows, pieces), parameters = shards.sum(_prepare, critic), critic.network.parameters.copy()
    seed, rate = iteration.seed_for(RandomStream.CRITIC), settings.critic_learning_rate
    schedule = minibatch_schedule(seed, epochs=settings.critic_epochs, parts=settings.minibatches, rows=rows)
    if shards.are_here and pieces == 1:  # no sums to add between steps, so the same steps can run without Python
        shards.sum(_fit_alone, critic.network.with_parameters(parameters), schedule, adam, rate)
    else:
        for minibatch in schedule:
            total, count = shards.sum(_gradient, parameters, minibatch)
            if count:
                adam.descend(parameters, total.astype(np.float32, copy=False) / count, rate)
    return replace(critic, network=critic.network.with_parameters(parameters))


def _scaled_for(critic: Critic, sums: BatchSums, *, is_first: bool) -> Critic:
    share = 1.0 if is_first else _SCALE_UPDATE
    old_shift, old_scale = critic.shift.astype(np.float64), critic.scale.astype(np.float64)
    shift = (1 - share) * old_shift + share * sums.target / sums.rows
    square = (1 - share) * (old_scale**2 + old_shift**2) + share * sums.target_squares / sums.rows
    # Targets that hardly vary must not blow the network's errors up.
    scale = np.sqrt(np.maximum(square - shift**2, 1e-4 * shift**2 + 1e-12))
    if is_first:  # an untrained critic has no values worth keeping
        return replace(critic, scale=scale.astype(np.float32), shift=shift.astype(np.float32))
    return critic.rescaled(scale, shift)


def _prepare(shard: BatchShard, critic: Critic) -> tuple[int, int]:
    """Returns a count of rows, and one of shards."""
    targets = ((shard.target - critic.shift) / critic.scale).astype(np.float32)
    network = critic.network.with_parameters(critic.network.parameters.copy())
    shard.regression = Regression(network, critic.with_time(shard.inputs, shard.steps.column("step")), targets)
    return len(shard), 1


def _fit_alone(shard: BatchShard, network: MLP, schedule: Iterable[Minibatch], adam: Adam, rate: float) -> None:
    for _, epoch in groupby(schedule, lambda minibatch: minibatch.epoch):
        minibatches = [shard.rows_of(minibatch) for minibatch in epoch]
        adam.regress(network, shard.regression.inputs, shard.regression.targets, minibatches, rate)


def _gradient(shard: BatchShard, parameters: Floats, minibatch: Minibatch) -> tuple[Floats, int]:
    rows, problem = shard.rows_of(minibatch), shard.regression
    problem.network.parameters[:] = parameters
    inputs, targets = problem.inputs.take(rows, axis=0), problem.targets.take(rows, axis=0)
    return squared_error_gradient(problem.network, inputs, targets), len(rows)


def squared_error_gradient(network: MLP, inputs: Floats, targets: Floats) -> Floats:
    """Of ½·Σ (output − target)²."""
    activations = network.forward(inputs)
    return network.backward(activations, activations.outputs - targets)
