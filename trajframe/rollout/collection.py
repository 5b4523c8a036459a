"""`collect`: whole episodes from an environment, as a steps table."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict, Unpack, overload

import pyarrow as pa

from trajframe.envs.infos import InfoColumns
from trajframe.envs.task import EnvSource, Task, find_task, restore_task
from trajframe.errors import TrajframeError, require_whole
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor, load_actor
from trajframe.rollout.driver import Plan, launch
from trajframe.rollout.lane_plan import SEPARATE_BLOCK_LANES, VECTOR_BLOCK_LANES, plan_lanes
from trajframe.rollout.storage import DriverStorage, SharedRun
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.store.sink import Memory
from trajframe.store.writer import RunWriter, named
from trajframe.table.schema import with_all_columns
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.interrupts import keeping

if TYPE_CHECKING:
    import polars as pl

DEFAULT_STEPS = 10_000
PolicySource: TypeAlias = Policy | StrPath | Callable[[Any], Any] | None


class Collected(NamedTuple):
    """`kept` is the run's folder, or its table if it was not stored."""

    kept: Path | pa.Table
    env: str
    steps: int
    episodes: int
    mean_return: float


class CollectOptions(TypedDict, total=False):
    """The keywords of `collect`, for editors and type checkers. Their defaults are those of `run_collection`."""

    n_steps: int | None
    n_episodes: int | None
    seed: int
    critic: Critic | None
    lanes: int | None
    block_lanes: int | None
    env_args: Mapping[str, Any] | None
    max_episode_steps: int | None
    vectorize: bool
    info: Iterable[str]
    name: str | None
    group: str | None
    tags: Mapping[str, Any] | None
    workers: int | None
    backend: str
    address: str | None
    shared_disk: bool
    progress: Callable[[int, int], None] | None


@overload
def collect(
    env: EnvSource, policy: PolicySource = None, *, out: None = None, **options: Unpack[CollectOptions]
) -> "pl.DataFrame": ...
@overload
def collect(
    env: EnvSource, policy: PolicySource = None, *, out: StrPath, **options: Unpack[CollectOptions]
) -> "pl.LazyFrame": ...
def collect(
    env: EnvSource, policy: PolicySource = None, *, out: StrPath | None = None, **options: Unpack[CollectOptions]
) -> "pl.DataFrame | pl.LazyFrame":
    """Roll out whole episodes: exactly `n_episodes`, or at least `n_steps` (10,000 by default).

    `env` is an id, or a function that makes the environment. `policy` is None for a fresh actor-critic, a `Policy`, a
    trained run or checkpoint, "random", or a function from one observation to one action. With `out` the steps are
    stored there as a new run and returned lazily. The same `seed` (0 by default) and arguments give the same rows.
    docs/collecting.md explains the other options.
    """
    import polars as pl

    from trajframe.store.catalog import scan_runs, union
    from trajframe.store.parts import stored_runs

    kept = run_collection(env, policy, out=out, **options).kept
    return union(scan_runs(stored_runs(kept))) if isinstance(kept, Path) else pl.DataFrame(kept)


def run_collection(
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
    """`collect`, which never loads polars. `progress(steps, episodes)` is called about once a second."""
    if n_steps is not None and n_episodes is not None:
        raise TrajframeError("give --steps or --episodes, not both.")
    if shared_disk and out is None:
        raise TrajframeError("shared_disk needs out=, a folder that every worker can see.")
    episodes = None if n_episodes is None else require_whole("episodes", n_episodes)
    steps = None if episodes else require_whole("steps", DEFAULT_STEPS if n_steps is None else n_steps)
    seed, info_keys = require_whole("seed", seed, least=0), InfoColumns(info).keys

    def job(launcher: Launcher) -> Collected:
        is_plain = not info_keys and not callable(policy)
        task, actor = _task_and_actor(env, policy, critic, seed, env_args, max_episode_steps, vectorize and is_plain)
        layout = plan_lanes(
            task,
            lanes=lanes,
            block_lanes=block_lanes,
            usual=VECTOR_BLOCK_LANES if task.is_vectorized else 2 * SEPARATE_BLOCK_LANES,
            # Each lane overshoots by less than one time limit.
            most=episodes or (steps or 0) // (4 * task.time_limit),
            workers=launcher.size,
        )
        plan = Plan(task, layout, (seed, *b"collect"), steps, episodes, info_keys)
        run = named(_describe(plan, policy, actor, seed, group, tags), name)
        return _roll_out(launcher, plan, actor, run, out, shared_disk, progress)

    return Engine(workers, backend, address).run(job)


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
            raise TrajframeError(f"policy must be a Policy, a run, 'random' or a function, not {policy!r}.")
    actor = replace(actor, critic=critic or actor.critic)
    actor.require_fit(task)
    return task, actor


def _describe(
    plan: Plan, policy: PolicySource, actor: Actor, seed: int, group: str | None, tags: Mapping[str, Any] | None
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
        "lanes": plan.layout.lanes,
        "block_lanes": plan.layout.block_lanes,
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
    plan: Plan,
    actor: Actor,
    run: RunInfo,
    out: StrPath | None,
    shared_disk: bool,
    progress: Callable[[int, int], None] | None,
) -> Collected:
    memory = Memory()

    def open_storage() -> DriverStorage | SharedRun:
        if out is None:
            return DriverStorage(memory, plan.task, plan.info_keys)
        writer = RunWriter.create(out, run, name=run.run)
        if shared_disk:
            return SharedRun(writer.folder.resolve(), run, len(plan.layout.blocks))
        return DriverStorage(writer, plan.task, plan.info_keys)

    def kept() -> Path | pa.Table:
        if out is not None:
            return Path(out).expanduser() / str(run.run)
        steps = pa.concat_tables(memory.tables, promote_options="permissive") if memory.tables else pa.table({})
        return with_all_columns(steps, run=str(run.run), env=run.env)

    episodes, total = 0, 0.0
    # Episodes are taken to be short, so that workers start only for a job that is surely long.
    expected_steps = plan.steps or (plan.episodes or 0) * min(plan.task.time_limit, 50)
    with keeping(kept), launch(launcher, plan, open_storage, expected_steps=expected_steps) as driver:
        while not driver.is_finished:
            returns = driver.roll(actor).episode_returns
            episodes, total = episodes + len(returns), total + float(returns.sum())
            if progress is not None:
                progress(driver.global_step, episodes)
    return Collected(kept(), plan.task.id, driver.safe.steps, driver.safe.episodes, total / episodes)
