"""The trust-region step (Schulman et al. 2015, arXiv 1502.05477, appendix C), from sums over shards.

Solve (F + damping·I)·s = g by conjugate gradient, scale s so that its quadratic KL is `max_kl`, and search along it.
F·v = Jᵀ·M·J·v takes one forward-mode and one reverse-mode pass over cached activations.
"""

import math

import numpy as np

from trajframe.kernels.types import Floats
from trajframe.learn.algorithms.base import Algorithm, PolicyUpdate
from trajframe.learn.experience import Iteration
from trajframe.learn.settings import Settings
from trajframe.learn.shards import ForwardPass, Shard, Shards, add, map_chunks
from trajframe.learn.solvers import Vector, conjugate_gradient, line_search
from trajframe.learn.surrogate import StepReport, measure, standardize_advantages
from trajframe.nets.critic import Critic
from trajframe.nets.masks import mask_rows
from trajframe.nets.model import chunks
from trajframe.nets.policy import Policy

LINE_SEARCH_TRIES = 10


class TRPO(Algorithm):
    """One `natural_step` on each batch, with a line search of up to `tries` step sizes."""

    tries = LINE_SEARCH_TRIES

    def step(self, policy: Policy, critic: Critic, iteration: Iteration) -> PolicyUpdate:
        shards, scale = iteration.shards, iteration.step_scale
        return PolicyUpdate(*natural_step(policy, shards, self.settings, scale=scale, tries=self.tries))


class TNPG(TRPO):
    """The truncated natural policy gradient: the full step, or none."""

    tries = 1


def natural_step(
    policy: Policy, shards: Shards[Shard], settings: Settings, *, scale: float = 1.0, tries: int = LINE_SEARCH_TRIES
) -> tuple[Policy, StepReport]:
    """One step on shards that are bound to `policy` and have advantages. `scale` shrinks the trust region."""
    baseline, max_kl = standardize_advantages(shards), settings.max_kl * scale
    gradient = shards.sum(surrogate_gradient, settings.entropy_bonus).astype(np.float64) / baseline.rows
    if not np.isfinite(gradient).all():
        return policy, StepReport("gradient not finite", entropy=baseline.entropy)
    fisher_rows = baseline.rows if settings.fisher_subsample == 1 else shards.sum(_subsample, settings.fisher_subsample)

    def damped_fisher(vector: Vector) -> Vector:
        product = shards.sum(fisher_product, vector.astype(np.float32)).astype(np.float64)
        damped: Vector = product / fisher_rows + settings.cg_damping * vector
        return damped

    direction, curvature = conjugate_gradient(damped_fisher, gradient, iterations=settings.cg_iterations)
    if not 0 < curvature < math.inf:
        reason = "zero gradient" if gradient @ gradient <= 1e-10 else "no positive curvature"
        return policy, StepReport(reason, entropy=baseline.entropy)
    start, step = policy.parameters, direction * math.sqrt(2 * max_kl / curvature)

    def candidate(fraction: float) -> Floats:
        with np.errstate(over="ignore"):
            parameters: Floats = (start + fraction * step).astype(np.float32)
        return parameters

    def gain_and_kl(fraction: float) -> tuple[float, float]:
        if not np.isfinite(parameters := candidate(fraction)).all():
            return math.nan, math.nan
        return measure(shards, parameters, baseline, settings.entropy_bonus)

    search = line_search(gain_and_kl, max_kl=max_kl, tries=tries)
    report = StepReport(search.outcome, search.kl, search.gain, baseline.entropy, search.backtracks)
    return policy.with_parameters(candidate(search.fraction)) if search.fraction else policy, report


def surrogate_gradient(shard: Shard, entropy_bonus: float) -> Floats:
    def of_chunk(chunk: ForwardPass) -> Floats:
        weights = shard.advantage[chunk.rows].mean(axis=1)
        derivative = chunk.distribution.gradient(shard.actions[chunk.rows], weights, entropy_bonus)
        return shard.policy.backward(chunk.activations, derivative)

    return add(map_chunks(of_chunk, shard.passes))


def fisher_product(shard: Shard, vector: Floats) -> Floats:
    policy, direction = shard.policy, shard.policy.with_parameters(vector)

    def of_chunk(chunk: ForwardPass) -> Floats:
        tangent = policy.network.tangent(chunk.activations, direction.network)
        return policy.backward(chunk.activations, chunk.distribution.fisher_product(tangent, direction.log_std))

    return add(map_chunks(of_chunk, shard.fisher_passes))


def _subsample(shard: Shard, every: int) -> int:
    inputs, masks = np.ascontiguousarray(shard.inputs[::every]), mask_rows(shard.masks, slice(None, None, every))
    shard.fisher_passes = map_chunks(
        lambda rows: ForwardPass(rows, *shard.policy.forward(inputs[rows], mask_rows(masks, rows))), chunks(len(inputs))
    )
    return len(inputs)
