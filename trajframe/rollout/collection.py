"""`collect`: whole episodes from an environment, as a steps table."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeAlias

import pyarrow as pa

from trajframe.envs.infos import InfoColumns
from trajframe.envs.task import EnvSource, Task, find_task, restore_task
from trajframe.errors import TrajframeError, option, require_whole
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor, load_actor
from trajframe.rollout.driver import launch
from trajframe.rollout.plan import SEPARATE_BLOCK_LANES, VECTOR_BLOCK_LANES, RolloutPlan, plan_lanes
from trajframe.rollout.storage import DriverStorage, Storage, open_storage
from trajframe.store.files import StrPath, claim_run_folder, user_path
from trajframe.store.info import RunInfo
from trajframe.store.sink import InMemory
from trajframe.store.writer import named
from trajframe.table.schema import with_all_columns
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.interrupts import keeping

if TYPE_CHECKING:
    import polars as pl

DEFAULT_STEPS = 10_000
PolicySource: TypeAlias = Policy | StrPath | Callable[[Any], Any] | None
Arguments = ParamSpec("Arguments")


class Collected(NamedTuple):
    """`kept` is the run's folder, or its table if it was not stored."""

    kept: Path | pa.Table
    env: str
    steps: int
    episodes: int
    mean_return: float


def _returning_steps(run: Callable[Arguments, Collected]) -> "Callable[Arguments, pl.DataFrame | pl.LazyFrame]":
    """`run`, giving what it kept as a polars frame. The command does without this, as polars is slow to load."""

    @functools.wraps(run)
    def steps(*args: Arguments.args, **kwargs: Arguments.kwargs) -> "pl.DataFrame | pl.LazyFrame":
        import polars as pl

        from trajframe.store.parts import stored_runs
        from trajframe.store.reading import scan_runs, union

        kept = run(*args, **kwargs).kept
        return union(scan_runs(stored_runs(kept), verify=False)) if isinstance(kept, Path) else pl.DataFrame(kept)

    steps.__annotations__ = run.__annotations__ | {"return": "pl.DataFrame | pl.LazyFrame"}
    vars(steps)["__signature__"] = inspect.signature(run).replace(return_annotation=steps.__annotations__["return"])
    return steps


@_returning_steps
def collect(
    env: EnvSource,
    policy: PolicySource = None,
    *,
    n_steps: int | None = None,
    n_episodes: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    critic: Critic | None = None,
    lanes: int | None = None,
    block_lanes: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    vectorize: bool = True,
    info: Iterable[str] = (),
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
    workers: int | None = None,
    backend: str = "process",
    address: str | None = None,
    shared_disk: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Collected:
    """Roll out whole episodes, and return their steps: a DataFrame or, with `out`, a LazyFrame of the stored run.

    The same `seed` and arguments give the same rows, whatever the `workers` and the `backend`.

    env: an id, or a function that makes a new environment.
    policy: None for a fresh actor-critic, a `Policy`, a trained run or checkpoint, "random", or a function from one
        observation to one action.
    n_steps, n_episodes: at least so many steps (10,000 by default), or else exactly so many episodes.
    out: the folder in which to store a new run, with the labels `name`, `group` and `tags`.
    critic: a `Critic` for `value`, in place of the checkpoint's.
    lanes, block_lanes: how many environments are stepped side by side, in all and in each block.
    env_args, max_episode_steps: the arguments for `gymnasium.make`, and the time limit.
    vectorize: whether to use the environment's own vectorised form, if it has one.
    info: keys of the steps' info to keep as columns.
    workers, backend, address: how many workers, of the kind "process", "ray" or "mpi", and a Ray cluster's address.
    shared_disk: whether each worker writes its own files.
    progress: a function of the steps and episodes so far, called about once a second.
    """
    if n_steps is not None and n_episodes is not None:
        raise TrajframeError(f"give {option('n_steps')} or {option('n_episodes')}, not both.")
    if shared_disk and out is None:
        raise TrajframeError(
            f"{option('shared_disk', True)} needs {option('out')}, a folder that every worker can see."
        )
    episodes = None if n_episodes is None else require_whole("n_episodes", n_episodes)
    steps = None if episodes else require_whole("n_steps", DEFAULT_STEPS if n_steps is None else n_steps)
    seed, info_keys = require_whole("seed", seed, least=0), InfoColumns(info).keys

    def job(launcher: Launcher) -> Collected:
        is_plain = not info_keys and not callable(policy)
        task, actor = _task_and_actor(env, policy, critic, seed, env_args, max_episode_steps, vectorize and is_plain)
        lane_plan = plan_lanes(
            task,
            lanes=lanes,
            block_lanes=block_lanes,
            usual=VECTOR_BLOCK_LANES if task.is_vectorized else 2 * SEPARATE_BLOCK_LANES,
            # Each lane overshoots by less than one time limit.
            most=episodes or (steps or 0) // (4 * task.time_limit),
        )
        plan = RolloutPlan(task, lane_plan, (seed, *b"collect"), steps, episodes, info_keys)
        run = named(_describe(plan, policy, actor, seed, group, tags), name)
        return _roll_out(launcher, plan, actor, run, out, shared_disk, progress)

    return Engine(workers, backend, address).run(job)


run_collection: Callable[..., Collected] = inspect.unwrap(collect)


def _task_and_actor(
    env: EnvSource,
    policy: PolicySource,
    critic: Critic | None,
    seed: int,
    env_args: Mapping[str, Any] | None,
    max_episode_steps: int | None,
    vectorize: bool,
) -> tuple[Task, Actor]:
    if isinstance(policy, str | os.PathLike) and policy != "random":
        actor, stored = load_actor(policy)
        task = restore_task(stored, env, env_args, max_episode_steps, vectorize=vectorize)
    else:
        task = find_task(env, env_args, max_episode_steps, vectorize=vectorize)
        if policy is None:
            fresh = Policy.new(task.observation_space, task.action_space, seed=seed)
            actor = Actor(fresh, Critic.new(task.observation_space, seed=seed))
        elif isinstance(policy, Policy | str) or callable(policy):
            actor = Actor(None if isinstance(policy, str) else policy)
        else:
            raise TrajframeError(
                f"policy must be a Policy, a run, 'random' or a function, not {type(policy).__name__}."
            )
    if not isinstance(critic, Critic | None):
        raise TrajframeError(f"critic must be a Critic, not {type(critic).__name__}. Load one with tj.Critic.load.")
    actor = replace(actor, critic=critic or actor.critic)
    actor.require_fit(task)
    return task, actor


def _describe(
    plan: RolloutPlan, policy: PolicySource, actor: Actor, seed: int, group: str | None, tags: Mapping[str, Any] | None
) -> RunInfo:
    if isinstance(policy, str | os.PathLike):
        source = os.fspath(policy)
    else:
        source = "fresh" if policy is None else "given" if isinstance(policy, Policy) else "function"
    settings = {
        "command": "collect",
        "policy": source,
        "policy_digest": actor.digest(),
        "n_steps": plan.steps,
        "n_episodes": plan.episodes,
        "lanes": plan.lanes.lanes,
        "block_lanes": plan.lanes.block_lanes,
        "vectorize": plan.task.is_vectorized,
        "gammas": actor.critic.gammas if actor.critic else (),
    }
    return RunInfo(
        **plan.task.provenance(),
        seed=seed,
        group=group,
        tags=dict(tags or {}),
        gamma=actor.critic.gamma if actor.critic else None,
        critic=("trained" if actor.critic.normalizer.count else "untrained") if actor.critic else None,
        settings=settings,
    )


def _roll_out(
    launcher: Launcher,
    plan: RolloutPlan,
    actor: Actor,
    run: RunInfo,
    out: StrPath | None,
    shared_disk: bool,
    progress: Callable[[int, int], None] | None,
) -> Collected:
    memory = InMemory()

    def storage() -> Storage:
        if out is None:
            return DriverStorage(memory, plan.task, plan.info_keys)
        return open_storage(plan, claim_run_folder(out, str(run.run)), run, shared_disk=shared_disk)

    def kept() -> Path | pa.Table:
        if out is not None:
            return user_path(out) / str(run.run)
        steps = pa.concat_tables(memory.tables, promote_options="permissive") if memory.tables else pa.table({})
        return with_all_columns(steps, run=str(run.run), env=run.env)

    episodes, total = 0, 0.0
    # Episodes are taken to be short, so that workers start only for a job that is surely long.
    expected_steps = plan.steps or (plan.episodes or 0) * min(plan.task.time_limit, 50)
    with keeping(kept), launch(launcher, plan, storage, expected_steps=expected_steps) as driver:
        while not driver.is_finished:
            returns = driver.roll(actor).episode_returns
            episodes, total = episodes + len(returns), total + float(returns.sum())
            if progress is not None:
                progress(driver.global_step, episodes)
    return Collected(kept(), plan.task.id, driver.stored.steps, driver.stored.episodes, total / episodes)
