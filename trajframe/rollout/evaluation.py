"""`evaluate`: a policy's return on fresh episodes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from trajframe.envs import video as videos
from trajframe.envs.lanes import SeparateLanes
from trajframe.envs.steppers import StepperSource
from trajframe.envs.task import EnvSource, restore_task
from trajframe.errors import require_whole
from trajframe.intervals import mean_interval
from trajframe.rollout.actor import Actor, find_actor
from trajframe.rollout.adapters.simple import FunctionBehavior, RandomBehavior
from trajframe.rollout.behaviors import PolicySource
from trajframe.rollout.block import Block
from trajframe.rollout.columns import ChosenColumns
from trajframe.rollout.driver import Round, launch
from trajframe.rollout.plan import BlockPlan, LanePlan, RolloutPlan, checked_reset_seeds
from trajframe.rollout.storage import DriverStorage
from trajframe.store.checkpoints import run_of_checkpoint
from trajframe.store.files import AnyPath, StrPath, real_path
from trajframe.store.parts import located
from trajframe.store.remote import StorageOptions
from trajframe.store.sink import InMemory
from trajframe.workers.engines import Engine, Launcher


class _Default(int):
    """A default that can be told from the same number given by the caller."""


_EPISODES = _Default(20)
_LANES = 20


def evaluate(
    policy: PolicySource,
    env: EnvSource | None = None,
    *,
    n_episodes: int = _EPISODES,
    reset_seeds: Iterable[int] | None = None,
    stochastic: bool = False,
    seed: int = 0,
    iteration: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    action_mask: str | None = None,
    stepper: StepperSource | None = None,
    autoreset: AutoresetMode | str | None = None,
    video: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Run a policy for whole episodes, on seeds that training never uses, and summarise their returns.

    The dict has env, episodes, stochastic, mean_return, std_return, min_return, max_return, mean_length and each
    episode's return as `returns`. `run` names the run that the policy came from, if it came from one. `mean_low`
    and `mean_high` are the mean's 95% interval, as in `tj.compare`; if they are None, `why_no_interval` has the reason.

    policy: a trained run, a checkpoint, a `Policy`, an `Agent`, a Stable-Baselines3 model, "random", or a function
        from one observation to one action, which sees one episode at a time.
    env: an id, or a function that makes the environment. By default it is the one that the run was trained on.
    reset_seeds: in place of `n_episodes`, one episode for each of these seeds, begun by `env.reset(seed=...)`.
        The dict then has `reset_seeds` too, and `returns` is in their order.
    stochastic: whether to sample actions, and not take the likeliest. An `Agent` is told through its keyword
        `deterministic`.
    iteration: an earlier checkpoint of the run.
    env_args, max_episode_steps, action_mask, stepper, autoreset: as in `collect`.
    video: an .mp4 or .gif in which to record one further episode.

    >>> balance = tj.Agent(lambda states: states[:, 2] + states[:, 3] > 0)
    >>> tj.evaluate(balance, "CartPole-v1", n_episodes=4, max_episode_steps=100)["mean_return"]
    100.0
    """
    policy = located(policy, storage_options)
    starts = checked_reset_seeds(reset_seeds, n_episodes=None if n_episodes is _EPISODES else n_episodes)
    episodes, seed = len(starts) or require_whole("n_episodes", n_episodes), require_whole("seed", seed, least=0)
    path = None if video is None else videos.video_path(video)
    actor, stored, checkpoint = find_actor(policy, iteration)
    stochastic = stochastic or isinstance(actor.policy, RandomBehavior)
    actor = replace(actor.without_values(), deterministic=not stochastic)
    key = actor.policy.action_mask if action_mask is None else action_mask
    vectorize = key is None and not starts and actor.policy.suits_own_vector_form
    making: dict[str, Any] = {"vectorize": vectorize, "stepper": stepper, "autoreset": autoreset}
    task = restore_task(stored, env, env_args, max_episode_steps, require_fit=actor.require_fit, **making)
    actor.require_fit(task)
    lanes = 1 if isinstance(actor.policy, FunctionBehavior) else min(episodes, _LANES)
    columns = ChosenColumns.of(task, action_mask=key, reset_seed=bool(starts))
    plan = RolloutPlan(
        task, LanePlan(lanes, lanes), (seed, *b"evaluate"), episodes=episodes, columns=columns, reset_seeds=starts
    )

    def job(launcher: Launcher) -> tuple[list[Round], list[int]]:
        rounds = []
        with launch(launcher, plan, lambda: DriverStorage(InMemory(), plan, store_every=0), expected_steps=0) as driver:
            while not driver.is_finished:
                rounds.append(driver.roll(actor)._replace(batches=[]))
        return rounds, driver.stored_seeds

    rounds, ended_seeds = Engine(workers=1).run(job)
    if path is not None:
        _record_video(plan, actor, path, seed)
    returns = np.concatenate([each.episode_returns for each in rounds])
    if starts:  # the lanes are one block, so its seeds are in the order of the returns
        by_seed = dict(zip(ended_seeds, returns, strict=True))
        returns = np.array([by_seed[each] for each in starts])
    lengths = np.concatenate([each.episode_lengths for each in rounds])
    interval = mean_interval([returns.astype(np.float64)], 0.95)
    return {
        "env": task.id,
        "run": _run_name(checkpoint),
        "episodes": len(returns),
        "stochastic": stochastic,
        "mean_return": float(returns.mean()),
        "mean_low": interval.low,
        "mean_high": interval.high,
        "why_no_interval": interval.reason,
        "std_return": float(returns.std(ddof=1)) if len(returns) > 1 else None,
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
        "mean_length": float(lengths.mean()),
        "returns": returns.tolist(),
        **({"reset_seeds": list(starts)} if starts else {}),
    }


def _run_name(checkpoint: AnyPath | None) -> str | None:
    folder = checkpoint and run_of_checkpoint(real_path(checkpoint))
    return folder.name if folder else None


def _record_video(plan: RolloutPlan, actor: Actor, path: AnyPath, seed: int) -> None:
    task = videos.for_drawing(plan.task)
    actor.require_fit(task)
    # A memory has a row for each lane, so it gets as many as it had. Only the first takes an episode.
    lanes = range(plan.lanes.lanes if actor.policy.remembers else 1)
    block = Block(task, BlockPlan(0, lanes, (seed, *b"video"), episodes=1), plan.columns)
    assert isinstance(block.lanes, SeparateLanes)
    env = block.lanes.envs[0]

    def frames() -> Iterator[NDArray[np.uint8]]:
        block.lanes.observe(np.ones(len(lanes), np.bool_))
        yield videos.render(task, env)
        is_finished = False
        while not is_finished:
            report = block.roll(actor, 1)
            if report.failure is not None:
                raise report.failure
            is_finished = report.is_finished
            yield videos.render(task, env)

    with closing(block.lanes):
        videos.save_video(path, frames(), videos.frame_rate(env))
