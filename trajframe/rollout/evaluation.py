"""`evaluate`: a policy's return on fresh episodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajframe.envs.task import EnvSource, restore_task
from trajframe.errors import TrajframeError, option, require_whole
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor, load_actor
from trajframe.rollout.driver import Round, launch
from trajframe.rollout.plan import LanePlan, RolloutPlan
from trajframe.rollout.storage import DriverStorage
from trajframe.store.files import StrPath
from trajframe.store.sink import InMemory
from trajframe.workers.engines import Engine, Launcher

_LANES = 20


def evaluate(
    policy: Policy | StrPath,
    env: EnvSource | None = None,
    *,
    n_episodes: int = 20,
    stochastic: bool = False,
    seed: int = 0,
    iteration: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    video: StrPath | None = None,
) -> dict[str, Any]:
    """Run a `Policy`, a trained run or a checkpoint for whole episodes, on seeds that training never uses.

    It takes the likeliest actions unless `stochastic`. `env` defaults to the one that the run was trained on. `video`
    names an .mp4 or .gif to record one further episode in. Returns env, episodes, stochastic, mean_return, std_return,
    min_return, max_return, mean_length and each episode's return as `returns`.
    """
    episodes, seed = require_whole("n_episodes", n_episodes), require_whole("seed", seed, least=0)
    if isinstance(policy, Policy) and iteration is not None:
        raise TrajframeError(
            f"{option('iteration')} chooses among a run's checkpoints. Pass the run's folder, not a Policy."
        )
    actor, stored = (Actor(policy), None) if isinstance(policy, Policy) else load_actor(policy, iteration)
    actor = replace(actor, critic=None, deterministic=not stochastic)
    task = restore_task(stored, env, env_args, max_episode_steps)
    actor.require_fit(task)
    lanes = min(episodes, _LANES)
    plan = RolloutPlan(task, LanePlan(lanes, lanes), (seed, *b"evaluate"), episodes=episodes)
    if video is not None and isinstance(actor.policy, Policy):
        from trajframe.envs.video import record_video

        record_video(task, actor.policy, video, seed=seed, deterministic=not stochastic)

    def job(launcher: Launcher) -> list[Round]:
        rounds = []
        with launch(
            launcher, plan, lambda: DriverStorage(InMemory(), task, (), store_every=0), expected_steps=0
        ) as driver:
            while not driver.is_finished:
                rounds.append(driver.roll(actor))
        return rounds

    rounds = Engine(workers=1).run(job)
    returns = np.concatenate([each.episode_returns for each in rounds])
    lengths = np.concatenate([each.episode_lengths for each in rounds])
    return {
        "env": task.id,
        "episodes": len(returns),
        "stochastic": stochastic,
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std(ddof=1)) if len(returns) > 1 else None,
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
        "mean_length": float(lengths.mean()),
        "returns": returns.tolist(),
    }
