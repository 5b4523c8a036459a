"""A rollout's segments as shards, with the advantages and targets that the stored columns give."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trajframe import arrays
from trajframe.learn.shards import Shard, shards_in
from trajframe.nets.features import encode
from trajframe.nets.mlp import Floats
from trajframe.nets.policy import Policy
from trajframe.rollout.segment import Segment
from trajframe.rollout.worker import worker_in
from trajframe.table import spaces
from trajframe.workers.pool import Memory


@dataclass
class Trajectory:
    """A shard's rows in time: each lane's follow one another. `ends` are where an episode or the batch stops."""

    step: Floats
    reward: Floats
    terminated: Floats
    ends: Floats
    final_features: Floats

    def next_values(self, values: Floats, final_values: Floats) -> Floats:
        following = np.roll(values, -1, axis=0)
        following[self.ends] = final_values
        return following

    def boundaries(self) -> dict[str, Floats]:
        return {"terminated": self.terminated, "truncated": self.ends}


class Recipe(NamedTuple):
    """How segments become shards. `reward_column` is "reward", or one of the actor's annotations."""

    policy: Policy
    gammas: tuple[float, ...]
    lam: float
    reward_column: str
    reuse: int


class Survey(NamedTuple):
    """Sums over the new rows. Those of targets and errors have an entry for each discount."""

    rows: int
    feature_moments: Floats
    target_sum: Floats
    target_squares: Floats
    error_sum: Floats
    error_squares: Floats
    reward_sum: float
    drifts: list[float]
    digests: list[str]

    @property
    def explained_variance(self) -> float:
        """Of the largest discount's λ-returns, by the values that were stored."""
        total = self.target_squares[-1] / self.rows - (self.target_sum[-1] / self.rows) ** 2
        unexplained = self.error_squares[-1] / self.rows - (self.error_sum[-1] / self.rows) ** 2
        return float(1 - unexplained / total) if total > 0 else float("nan")


def receive_batch(memory: Memory, recipe: Recipe, groups: Mapping[int, list[Segment]] | None) -> None:
    """Make a shard of each group of segments: those given, or else those that this worker's blocks kept."""
    if groups is None:
        kept = worker_in(memory).kept if "worker" in memory else {}
        groups = dict(kept)
        kept.clear()
    shards = shards_in(memory)
    for shard in shards:
        shard.age, shard.is_used = shard.age + 1, False
    shards[:] = [shard for shard in shards if shard.age <= recipe.reuse]
    shards += [_shard(index, segments, recipe) for index, segments in sorted(groups.items()) if segments]


def _shard(index: int, segments: list[Segment], recipe: Recipe) -> Shard:
    def joined(name: str) -> Floats:
        column: Floats = spaces.concatenate([s.annotations.get(name, getattr(s, name, None)) for s in segments])
        return column

    lane = joined("lane")
    order = np.argsort(lane, kind="stable")
    terminated = joined("terminated")[order]
    ends = terminated | joined("truncated")[order] | (np.diff(lane[order], append=-1) != 0)
    # Each segment has finals for its lanes' last rows. Those that a later segment continues are not needed.
    starts = np.cumsum([0, *(len(segment.lane) for segment in segments[:-1])])
    final_rows = np.concatenate([segment.final_rows + start for segment, start in zip(segments, starts, strict=True)])
    finals = np.searchsorted(final_rows, order[ends])

    policy, space = recipe.policy, recipe.policy.observation_space
    features, actions = encode(space, spaces.take(joined("state"), order)), policy.head.from_actions(joined("action"))
    shard = Shard(features, actions[order], joined("logprob")[order], index=index)
    shard.trajectory = trajectory = Trajectory(
        joined("step")[order],
        joined(recipe.reward_column)[order].astype(np.float64),
        terminated,
        ends,
        encode(space, spaces.take(joined("final_state"), finals)),
    )
    values = joined("values")[order].astype(np.float64)
    following = trajectory.next_values(values, joined("final_values")[finals])
    estimates = [
        arrays.gae(
            trajectory.reward,
            np.ascontiguousarray(values[:, head]),
            next_value=np.ascontiguousarray(following[:, head]),
            gamma=gamma,
            lam=recipe.lam,
            **trajectory.boundaries(),
        )
        for head, gamma in enumerate(recipe.gammas)
    ]
    shard.advantage = np.stack(estimates, axis=1)
    shard.target = shard.advantage + values
    return shard


def survey(shard: Shard, policy: Policy) -> Survey:
    """Bind a new shard to `policy`, which should be the one that acted."""
    drift = shard.bind(policy)
    return Survey(
        len(shard),
        policy.normalizer.moments(shard.features),
        shard.target.sum(axis=0),
        np.square(shard.target).sum(axis=0),
        shard.advantage.sum(axis=0),
        np.square(shard.advantage).sum(axis=0),
        float(shard.trajectory.reward.sum()),
        [drift],
        [shard.policy.digest()],
    )
