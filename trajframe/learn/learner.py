"""A learner's whole state, and one update of it."""

import pkgutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, option
from trajframe.learn.algorithms.base import Algorithm
from trajframe.learn.algorithms.cloning import Demonstrations
from trajframe.learn.critic_update import update_critic
from trajframe.learn.experience import BatchShard, BatchSums, Estimation, Iteration, bind_and_sum, receive_batch
from trajframe.learn.known import ALGORITHMS
from trajframe.learn.settings import Settings
from trajframe.learn.shards import Shard, Shards
from trajframe.nets.adam import Adam
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor
from trajframe.rollout.adapters.simple import NetworkBehavior
from trajframe.rollout.driver import require_same_parameters
from trajframe.store.checkpoints import Section
from trajframe.table.batch import StepBatch
from trajframe.workers.threads import meanwhile

# With `anneal`, the share of the step size that is left at the end of the run.
FINAL_SCALE = 0.05

Metrics = dict[str, Any]


@dataclass
class Learner:
    """The policy, the critic, and the algorithm that improves the policy. The two networks share one normaliser."""

    settings: Settings
    seed: int
    algorithm: Algorithm
    policy: Policy
    critic: Critic
    critic_adam: Adam

    @classmethod
    def new(cls, task: Task, settings: Settings, seed: int, demonstrations: Demonstrations | None = None) -> "Learner":
        """`demonstrations` go with the imitation methods, and with them only."""
        policy = Policy.new(
            task.observation_space,
            task.action_space,
            seed=seed,
            hidden=settings.hidden,
            activation=settings.activation,
            initial_std=settings.initial_std,
            head_gain=settings.head_gain,
        )
        policy = replace(policy, action_mask=settings.action_mask)
        critic = Critic.new(
            task.observation_space,
            seed=seed,
            gamma=_gammas(settings),
            hidden=settings.critic_hidden or settings.hidden,
            activation=settings.activation,
            time_limit=task.time_limit if settings.critic_time else None,
        )
        algorithm = _new_algorithm(settings, policy, seed, demonstrations)
        normalizer = algorithm.first_normalizer(replace(policy.normalizer, clip=settings.state_clip))
        policy, critic = replace(policy, normalizer=normalizer), replace(critic, normalizer=normalizer)
        return cls(settings, seed, algorithm, policy, critic, Adam.new(critic.network.parameters))

    def to_sections(self) -> dict[str, Section]:
        networks = {"policy": self.policy.to_section(), "critic": self.critic.to_section()}
        return networks | self.algorithm.to_sections() | {"critic_adam": vars(self.critic_adam)}

    def restore(self, sections: Mapping[str, Section]) -> None:
        self.policy, self.critic = Policy.from_section(sections["policy"]), Critic.from_section(sections["critic"])
        self.critic_adam = Adam(**sections["critic_adam"])
        self.algorithm.restore(sections)

    def actor(self) -> Actor:
        return Actor(NetworkBehavior(self.policy), self.critic, annotate=self.algorithm.annotator())

    def receive(self, shards: Shards[BatchShard], steps: list[StepBatch] | None) -> None:
        """Turn the steps that `actor()` took into shards. With None, they are those that the workers kept."""
        estimation = Estimation(self.algorithm.reward_column, self.critic.gammas, self.settings.lam)
        shards.call(receive_batch, steps, self.policy, estimation, self.algorithm.earlier_batches)

    def update(self, shards: Shards[BatchShard], number: int, share_done: float) -> Metrics:
        """Learn from the batch that was last received, and return the metrics. `share_done` runs from 0 to 1."""
        start = time.perf_counter()
        policy, critic = self.policy, self.critic
        sums = shards.sum(bind_and_sum, policy)
        _require_own_batch(policy, sums)
        step_scale = max(1 - share_done, FINAL_SCALE) if self.settings.anneal else 1.0
        iteration = Iteration(number, shards, sums, self.seed, step_scale)

        normalizer = policy.normalizer.updated(sums.rows, sums.feature_moments)
        is_first = policy.normalizer.count == 0
        if is_first:  # fresh networks hardly depend on their inputs yet, so they can simply take the new scale
            policy, critic = replace(policy, normalizer=normalizer), replace(critic, normalizer=normalizer)
            shards.sum(Shard.bind, policy)

        # Neither update reads what the other writes, unless the policy's step chooses earlier batches for both.
        is_independent = shards.are_here and not self.algorithm.earlier_batches
        fit_critic = partial(update_critic, critic, iteration, self.settings, self.critic_adam)
        with meanwhile(fit_critic, on_a_thread=is_independent) as fitted_critic:
            policy, report, own_metrics, holds_normalizer = self.algorithm.step(policy, critic, iteration)
            policy_done = time.perf_counter()
            critic = fitted_critic()

        if not is_first and not holds_normalizer:
            policy = policy.renormalized(normalizer, sums.feature_moments)
            critic = critic.renormalized(normalizer, sums.feature_moments)
        self.policy, self.critic = policy, critic
        return {
            "logprob_drift": max(sums.drifts),
            **{name: report[name] for name in ("kl", "surrogate_gain", "entropy", "backtracks", "outcome")},
            "explained_variance": sums.explained_variance,
            "policy_s": policy_done - start,
            "critic_s": time.perf_counter() - policy_done,
            **own_metrics,
        }


def _new_algorithm(settings: Settings, policy: Policy, seed: int, demonstrations: Demonstrations | None) -> Algorithm:
    entry = ALGORITHMS[settings.algo]
    code = entry.code_with_reuse if settings.reuse else entry.code
    make: Callable[..., Algorithm] = pkgutil.resolve_name(f"trajframe.learn.algorithms.{code}")
    return make(settings, policy, demonstrations, seed=seed) if entry.imitates else make(settings, policy)


def _gammas(settings: Settings) -> list[float]:
    if settings.gamma_heads == 1:
        return [settings.gamma]
    from trajframe.estimators.discounts import discount_grid

    return discount_grid(settings.gamma_heads, settings.gamma, 1)


def _require_own_batch(policy: Policy, sums: BatchSums) -> None:
    require_same_parameters(policy.digest(), list(sums.digests))
    if not all(drift <= policy.logprob_tolerance for drift in sums.drifts):
        raise TrajframeError(
            f"the batch's logprobs differ from the policy's own by {max(sums.drifts):.3g}, so the run is stopped. "
            f"Its networks may have diverged: try a smaller {option('max_kl')} or {option('learning_rate')}."
        )
