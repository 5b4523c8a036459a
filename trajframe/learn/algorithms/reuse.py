"""Learning from earlier batches: per-step importance weights, and V-trace targets (arXiv 1802.01561)."""

from typing import Any

import numpy as np

from trajframe import arrays
from trajframe.learn.settings import Settings
from trajframe.learn.shards import Shard, Shards, add, shards_in
from trajframe.nets.critic import Critic
from trajframe.nets.mlp import Floats
from trajframe.nets.policy import Policy
from trajframe.workers.pool import Memory


def weigh(shard: Shard, ratio_cap: float) -> Floats:
    """Weigh a bound shard's rows by their capped ratio. Returns the count, Σw and Σw²."""
    log_ratio = shard.current_logprob.astype(np.float64) - shard.logprob
    shard.weight = np.exp(np.minimum(log_ratio, np.log(ratio_cap)))
    return np.array([len(shard), shard.weight.sum(), np.square(shard.weight).sum()])


def effective_share(sums: Floats) -> float:
    """(Σw)²/Σw² as a share of the rows, from `weigh`'s sums."""
    rows, weights, squares = sums
    return float(weights**2 / squares / rows) if squares > 0 else 0.0


def recall(shards: Shards, policy: Policy, critic: Critic, settings: Settings) -> dict[str, Any]:
    """Put back in use, valued afresh, the earlier batches that are still close enough to `policy`."""
    ages, lowest = [], 1.0
    for age in range(1, settings.reuse + 1):
        sums = add(shards.call(_weigh_batch, age, policy, settings.ratio_cap))
        if sums is not None and effective_share(sums) >= settings.min_ess:
            ages.append(age)
            lowest = min(lowest, effective_share(sums))
    shards.call(_use_batches, ages, critic, settings.lam)
    return {"reused_batches": len(ages), "effective_sample_size": lowest}


def _weigh_batch(memory: Memory, age: int, policy: Policy, ratio_cap: float) -> Floats:
    batch = [shard for shard in shards_in(memory) if shard.age == age]
    for shard in batch:
        shard.bind(policy)
    return add([weigh(shard, ratio_cap) for shard in batch])


def _use_batches(memory: Memory, ages: list[int], critic: Critic, lam: float) -> None:
    for shard in shards_in(memory):
        if shard.age in ages:
            shard.is_used = True
            revalue(shard, critic, lam)


def revalue(shard: Shard, critic: Critic, lam: float) -> None:
    """V-trace targets under `critic`, and advantages that look ahead to them. `Shard.weight` is applied later."""
    path = shard.trajectory
    values = critic.values(shard.inputs, path.step).astype(np.float64)
    finals = critic.values(critic.normalizer(path.final_features), path.step[path.ends] + 1)
    following = path.next_values(values, np.where(path.terminated[path.ends, None], 0, finals))
    targets = [
        arrays.vtrace(
            path.reward,
            np.ascontiguousarray(values[:, head]),
            next_value=np.ascontiguousarray(following[:, head]),
            log_ratio=shard.current_logprob.astype(np.float64) - shard.logprob,
            gamma=gamma,
            lam=lam,
            **path.boundaries(),
        )[0]
        for head, gamma in enumerate(critic.gammas)
    ]
    shard.target = np.stack(targets, axis=1)
    correction = path.next_values(shard.target - values, np.zeros(1))
    shard.advantage = path.reward[:, None] + np.array(critic.gammas) * (following + lam * correction) - values
