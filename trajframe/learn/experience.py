"""A rollout's steps as shards, with the advantages and targets that their columns give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trajframe import arrays
from trajframe.kernels.types import Floats, Integers
from trajframe.learn.shards import Shard, Shards, ShardsInUse
from trajframe.nets.features import encode
from trajframe.nets.masks import MASK_COLUMN
from trajframe.nets.mlp import MLP
from trajframe.nets.policy import Policy
from trajframe.rollout.worker import take_kept_batches
from trajframe.table.batch import StepBatch, join_lanes
from trajframe.workers.state import WorkerState


class Estimation(NamedTuple):
    """How advantages are estimated. `reward_column` is "reward", or one of the actor's annotations."""

    reward_column: str
    gammas: tuple[float, ...]
    lam: float


class Minibatch(NamedTuple):
    """One of `parts` equal shares of a shard's rows, in the order that `seed` and `epoch` give."""

    seed: tuple[int, ...]
    epoch: int
    part: int
    parts: int


def minibatch_schedule(seed: tuple[int, ...], *, epochs: int, parts: int, rows: int) -> Iterator[Minibatch]:
    parts = min(parts, rows)
    return (Minibatch(seed, epoch, part, parts) for epoch in range(epochs) for part in range(parts))


class Regression(NamedTuple):
    """A shard's own copy of the critic's network, with what it reads and should predict."""

    network: MLP
    inputs: Floats
    targets: Floats


class BatchShard(Shard):
    """A shard that holds its `steps`, lane after lane, and starts with GAE's advantages and the λ-returns as `target`.

    `block` numbers it within its batch, and `age` counts the updates since it was collected.
    """

    regression: Regression

    def __init__(self, steps: StepBatch, block: int, policy: Policy, estimation: Estimation) -> None:
        features = encode(policy.observation_space, steps.state)
        super().__init__(features, policy.head.from_actions(steps.action), steps.column("logprob"))
        self.masks = steps.annotations.get(MASK_COLUMN)
        self.steps, self.block, self.estimation, self.age = steps, block, estimation, 0
        self.reward = steps.column(estimation.reward_column).astype(np.float64, copy=False)
        self._orders: dict[tuple[int, ...], tuple[int, Integers]] = {}
        values = steps.column("value_heads").astype(np.float64)
        following = steps.next_values(values, steps.column("final_value_heads"))
        self.advantage = self.estimate(arrays.gae, values, following)
        self.target: Floats = self.advantage + values

    def estimate(self, estimator: Callable[..., Floats], values: Floats, following: Floats) -> Floats:
        """A column for each discount, from an `estimator` that takes the arguments of `arrays.gae`."""
        columns = [
            estimator(
                self.reward,
                np.ascontiguousarray(values[:, head]),
                next_value=np.ascontiguousarray(following[:, head]),
                terminated=self.steps.terminated,
                truncated=self.steps.ends,
                gamma=gamma,
                lam=self.estimation.lam,
            )
            for head, gamma in enumerate(self.estimation.gammas)
        ]
        return np.stack(columns, axis=1)

    def rows_of(self, minibatch: Minibatch) -> Integers:
        seed, epoch, part, parts = minibatch
        # An order for each seed, since the policy and the critic draw their minibatches at the same time.
        if seed not in self._orders or self._orders[seed][0] != epoch:
            rng = np.random.default_rng([*seed, epoch, self.block, self.age])
            self._orders[seed] = epoch, rng.permutation(len(self))
        return self._orders[seed][1][part::parts]

    def grow_older(self) -> None:
        self.age += 1
        self._orders.clear()


@dataclass
class KeptShards:
    """One worker's shards of the latest batches, oldest first."""

    shards: list[BatchShard] = field(default_factory=list)


def receive_batch(
    state: WorkerState, steps: Sequence[StepBatch] | None, policy: Policy, estimation: Estimation, earlier_batches: int
) -> None:
    """Put a new batch in use: one shard of `steps` or, with None, one for each block whose steps this worker kept."""
    blocks = take_kept_batches(state) if steps is None else {0: list(steps)}
    kept = state.find_or_make(KeptShards)
    state.take(ShardsInUse)  # so that rows which have expired are freed before the new ones are laid out
    kept.shards = [shard for shard in kept.shards if shard.age < earlier_batches]
    for shard in kept.shards:
        shard.grow_older()
    new = [BatchShard(join_lanes(own), block, policy, estimation) for block, own in sorted(blocks.items()) if own]
    kept.shards += new
    state.keep(ShardsInUse(new))


class BatchSums(NamedTuple):
    """Sums over the new rows. Those of targets and errors have an entry for each discount."""

    rows: int
    feature_moments: Floats
    target: Floats
    target_squares: Floats
    error: Floats
    error_squares: Floats
    reward: float
    drifts: list[float]
    digests: list[str]

    @property
    def explained_variance(self) -> float:
        """Of the largest discount's λ-returns, by the values that were stored."""
        total = self.target_squares[-1] / self.rows - (self.target[-1] / self.rows) ** 2
        unexplained = self.error_squares[-1] / self.rows - (self.error[-1] / self.rows) ** 2
        return float(1 - unexplained / total) if total > 0 else float("nan")


def bind_and_sum(shard: BatchShard, policy: Policy) -> BatchSums:
    """Bind a new shard to `policy`, which should be the one that acted."""
    drift = shard.bind(policy)
    return BatchSums(
        rows=len(shard),
        feature_moments=policy.normalizer.moments(shard.features),
        target=shard.target.sum(axis=0),
        target_squares=np.square(shard.target).sum(axis=0),
        error=shard.advantage.sum(axis=0),
        error_squares=np.square(shard.advantage).sum(axis=0),
        reward=float(shard.reward.sum()),
        drifts=[drift],
        digests=[shard.policy.digest()],
    )


class RandomStream(IntEnum):
    """Each part of an update draws from a stream of its own."""

    CLONING = 0
    PPO = 1
    DISCRIMINATOR = 2
    CRITIC = 3


@dataclass(frozen=True)
class Iteration:
    """What one update learns from. `step_scale` is the share of the step size that annealing has left."""

    number: int
    shards: Shards[BatchShard]
    sums: BatchSums
    run_seed: int
    step_scale: float

    def seed_for(self, stream: RandomStream) -> tuple[int, ...]:
        return self.run_seed, self.number, stream.value
