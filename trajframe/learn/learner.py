"""A learner's whole state, and one update of it."""

import time
from dataclasses import dataclass, replace
from typing import Any

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.learn.algorithms import gail
from trajframe.learn.algorithms.ppo import ppo_step
from trajframe.learn.algorithms.reuse import recall
from trajframe.learn.algorithms.trpo import natural_step
from trajframe.learn.critic_update import update_critic
from trajframe.learn.demonstrations import Demonstrations, clone
from trajframe.learn.experience import Recipe, Survey, survey
from trajframe.learn.settings import Settings
from trajframe.learn.shards import Shard, Shards
from trajframe.nets.adam import Adam
from trajframe.nets.checkpoint import Section
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor
from trajframe.rollout.driver import require_same_parameters

# With `anneal`, the share of the step size that is left at the end of the run.
FINAL_SCALE = 0.05


@dataclass
class Learner:
    """The policy and the critic share one normaliser. `optimizers` holds Adam's state for each network."""

    settings: Settings
    seed: int
    policy: Policy
    critic: Critic
    optimizers: dict[str, Adam]
    demonstrations: Demonstrations | None = None
    discriminator: gail.Discriminator | None = None

    @classmethod
    def new(cls, task: Task, settings: Settings, seed: int, demonstrations: Demonstrations | None = None) -> "Learner":
        shape: dict[str, Any] = {"seed": seed, "activation": settings.activation}
        policy = Policy.new(
            task.observation_space,
            task.action_space,
            hidden=settings.hidden,
            initial_std=settings.initial_std,
            head_gain=settings.head_gain,
            **shape,
        )
        time_limit = task.time_limit if settings.critic_time else None
        hidden = settings.critic_hidden or settings.hidden
        critic = Critic.new(
            task.observation_space, hidden=hidden, gamma=_gammas(settings), time_limit=time_limit, **shape
        )
        normalizer = replace(policy.normalizer, clip=settings.state_clip)
        if demonstrations is not None and (settings.algo == "bc" or settings.bc_iterations):
            normalizer = demonstrations.normalizer(normalizer)
        policy, critic = replace(policy, normalizer=normalizer), replace(critic, normalizer=normalizer)
        optimizers = {"policy": Adam.new(policy.parameters), "critic": Adam.new(critic.network.parameters)}
        learner = cls(settings, seed, policy, critic, optimizers, demonstrations)
        if demonstrations is not None and settings.algo == "gail":
            learner.discriminator = gail.Discriminator.new(policy, demonstrations, seed=seed)
            optimizers["discriminator"] = Adam.new(learner.discriminator.network.parameters)
        return learner

    def to_sections(self) -> dict[str, Section]:
        sections = {"policy": self.policy.to_section(), "critic": self.critic.to_section()}
        if self.discriminator is not None:
            sections["discriminator"] = {"parameters": self.discriminator.network.parameters}
        return sections | {f"{name}_adam": vars(adam) for name, adam in self.optimizers.items()}

    def restore(self, sections: dict[str, Section]) -> None:
        self.policy, self.critic = Policy.from_section(sections["policy"]), Critic.from_section(sections["critic"])
        self.optimizers = {name: Adam(**sections[f"{name}_adam"]) for name in self.optimizers}
        if self.discriminator is not None:
            self.discriminator = self.discriminator.with_parameters(sections["discriminator"]["parameters"])

    @property
    def reward_column(self) -> str:
        return "reward" if self.discriminator is None else gail.REWARD_COLUMN

    def actor(self) -> Actor:
        return Actor(self.policy, self.critic, annotate=self.discriminator.annotate if self.discriminator else None)

    def recipe(self) -> Recipe:
        settings = self.settings
        return Recipe(self.policy, self.critic.gammas, settings.lam, self.reward_column, settings.reuse)

    def update(self, shards: Shards, iteration: int, progress: float) -> dict[str, Any]:
        """Learn from the batch that `actor()` collected, and return the metrics. `progress` runs from 0 to 1."""
        start, settings = time.perf_counter(), self.settings
        policy, critic = self.policy, self.critic
        batch = self._survey(shards)
        normalizer = policy.normalizer.updated(batch.rows, batch.feature_moments)
        is_first = policy.normalizer.count == 0
        is_cloning = settings.algo == "bc" or (settings.algo == "gail" and iteration < settings.bc_iterations)
        if is_first:  # fresh networks hardly depend on their inputs yet, so they can simply take the new scale
            policy, critic = replace(policy, normalizer=normalizer), replace(critic, normalizer=normalizer)
            shards.sum(Shard.bind, policy)
        extras = recall(shards, policy, critic, settings) if settings.reuse else {}

        seed = (self.seed, iteration)
        scale = max(1 - progress, FINAL_SCALE) if settings.anneal else 1.0
        if is_cloning and self.demonstrations is not None:
            adam = self.optimizers["policy"]
            policy, report, extras["cloning_loss"] = clone(policy, self.demonstrations, settings, adam, seed=(*seed, 0))
        elif settings.algo == "ppo":
            policy, report = ppo_step(policy, shards, settings, self.optimizers["policy"], seed=(*seed, 1), scale=scale)
        else:
            policy, report = natural_step(policy, shards, settings, scale=scale)
        extras |= self._update_discriminator(shards, batch, seed=(*seed, 2))
        policy_done = time.perf_counter()

        critic = update_critic(critic, shards, batch, settings, self.optimizers["critic"], seed=(*seed, 3))
        if not is_first and not is_cloning:
            policy = policy.renormalized(normalizer, batch.feature_moments)
            critic = critic.renormalized(normalizer, batch.feature_moments)
        self.policy, self.critic = policy, critic
        return {
            "logprob_drift": max(batch.drifts),
            **{name: report[name] for name in ("kl", "surrogate_gain", "entropy", "backtracks", "outcome")},
            "explained_variance": batch.explained_variance,
            "policy_s": policy_done - start,
            "critic_s": time.perf_counter() - policy_done,
            **extras,
        }

    def _survey(self, shards: Shards) -> Survey:
        batch = shards.sum(survey, self.policy)
        require_same_parameters(self.policy.digest(), list(batch.digests))
        if not all(drift <= self.policy.logprob_tolerance for drift in batch.drifts):
            raise TrajframeError(
                f"the batch's logprobs differ from the policy's own by {max(batch.drifts):.3g}, so the run is stopped. "
                "Its networks may have diverged: try a smaller --max-kl or --learning-rate."
            )
        return batch

    def _update_discriminator(self, shards: Shards, batch: Survey, seed: tuple[int, ...]) -> dict[str, float]:
        if self.discriminator is None or self.demonstrations is None:
            return {}
        adam = self.optimizers["discriminator"]
        self.discriminator, accuracy = gail.update_discriminator(
            self.discriminator, self.demonstrations, shards, self.settings, adam, rows=batch.rows, seed=seed
        )
        return {"discriminator_accuracy": accuracy, "mean_imitation_reward": batch.reward_sum / batch.rows}


def _gammas(settings: Settings) -> list[float]:
    if settings.gamma_heads == 1:
        return [settings.gamma]
    from trajframe.estimators.discounts import discount_grid

    return discount_grid(settings.gamma_heads, settings.gamma, 1)
