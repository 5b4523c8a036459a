"""Learning from earlier batches: per-step importance weights, and V-trace targets (arXiv 1802.01561)."""

from typing import Any

import numpy as np

from trajframe import arrays
from trajframe.kernels.types import Floats
from trajframe.learn.algorithms.base import PolicyUpdate
from trajframe.learn.algorithms.trpo import TNPG, TRPO
from trajframe.learn.experience import BatchShard, Iteration, KeptShards
from trajframe.learn.settings import Settings
from trajframe.learn.shards import Shard, ShardsInUse, add
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.workers.state import WorkerState


class Reuse(TRPO):
    """TRPO on the new batch and on those earlier ones, valued afresh, that are still close enough to the policy."""

    def __init__(self, settings: Settings, policy: Policy) -> None:
        super().__init__(settings, policy)
        self.earlier_batches = settings.reuse

    def step(self, policy: Policy, critic: Critic, iteration: Iteration) -> PolicyUpdate:
        shares = {}
        for age in range(1, min(self.earlier_batches, iteration.number) + 1):
            sums = add(iteration.shards.call(_weigh_batch, age, policy, self.settings.ratio_cap))
            if sums is not None and effective_share(sums) >= self.settings.min_ess:
                shares[age] = effective_share(sums)
        iteration.shards.call(_use_batches, list(shares), critic)
        metrics = {"reused_batches": len(shares), "effective_sample_size": min([1.0, *shares.values()])}
        return super().step(policy, critic, iteration)._replace(metrics=metrics)


class ReuseTNPG(Reuse, TNPG):
    """`Reuse` with TNPG's step."""


def weigh(shard: Shard, ratio_cap: float) -> Floats:
    """Weigh a bound shard's rows by their capped ratio. Returns the count, Σw and Σw²."""
    shard.weight = np.exp(np.minimum(shard.log_ratio, np.log(ratio_cap)))
    return np.array([len(shard), shard.weight.sum(), np.square(shard.weight).sum()])


def effective_share(sums: Floats) -> float:
    """(Σw)²/Σw² as a share of the rows, from `weigh`'s sums."""
    rows, weights, squares = sums
    return float(weights**2 / squares / rows) if squares > 0 else 0.0


def _weigh_batch(state: WorkerState, age: int, policy: Policy, ratio_cap: float) -> Floats:
    shards = [shard for shard in state.require(KeptShards).shards if shard.age == age]
    for shard in shards:
        shard.bind(policy)
    return add([weigh(shard, ratio_cap) for shard in shards])


def _use_batches(state: WorkerState, ages: list[int], critic: Critic) -> None:
    earlier = [shard for shard in state.require(KeptShards).shards if shard.age in ages]
    for shard in earlier:
        revalue(shard, critic)
    state.keep(ShardsInUse([*earlier, *state.require(ShardsInUse).shards]))


def revalue(shard: BatchShard, critic: Critic) -> None:
    """V-trace targets under `critic`, and advantages that look ahead to them. `Shard.weight` is applied later."""
    steps, step, lam = shard.steps, shard.steps.column("step"), shard.estimation.lam
    values = critic.values(shard.inputs, step).astype(np.float64)
    finals = critic.values(critic.inputs(steps.final_state), step[steps.final_rows] + 1)
    following = steps.next_values(values, np.where(steps.terminated[steps.final_rows, None], 0, finals))

    def value_target(reward: Floats, value: Floats, **arguments: Any) -> Floats:
        return arrays.vtrace(reward, value, log_ratio=shard.log_ratio, **arguments).value_target

    shard.target = shard.estimate(value_target, values, following)
    correction = steps.next_values(shard.target - values, np.zeros(1))
    shard.advantage = shard.reward[:, None] + np.array(critic.gammas) * (following + lam * correction) - values
