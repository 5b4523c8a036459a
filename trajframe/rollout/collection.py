"""`collect`: whole episodes from an environment, as a steps table."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec

import pyarrow as pa
from gymnasium.vector import AutoresetMode

from trajframe.envs.infos import info_columns
from trajframe.envs.steppers import StepperSource
from trajframe.envs.task import EnvSource, Task, find_task, restore_task
from trajframe.errors import TrajframeError, note, option, require_whole
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor, find_actor
from trajframe.rollout.adapters.simple import FunctionBehavior, NetworkBehavior
from trajframe.rollout.behaviors import CriticSource, PolicySource, as_critic, is_stored
from trajframe.rollout.columns import ChosenColumns
from trajframe.rollout.driver import launch
from trajframe.rollout.plan import (
    VECTOR_BLOCK_LANES,
    LanePlan,
    RolloutPlan,
    checked_reset_seeds,
    plan_lanes,
    usual_lanes,
)
from trajframe.rollout.storage import DriverStorage, Storage, open_storage
from trajframe.store.entry_names import EntryNames, with_names
from trajframe.store.files import AnyPath, StrPath, claim_run_folder, user_path
from trajframe.store.info import RunInfo, library_versions
from trajframe.store.parts import located
from trajframe.store.remote import RemotePath, StorageOptions
from trajframe.store.sink import InMemory
from trajframe.store.writer import named
from trajframe.table.schema import with_all_columns
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.interrupts import keeping

if TYPE_CHECKING:
    import polars as pl

DEFAULT_STEPS = 10_000
Arguments = ParamSpec("Arguments")


class Collected(NamedTuple):
    """`kept` is the run's folder, or its table if it was not stored."""

    kept: AnyPath | pa.Table
    env: str
    steps: int
    episodes: int
    mean_return: float


def _returning_steps(run: Callable[Arguments, Collected]) -> "Callable[Arguments, pl.DataFrame | pl.LazyFrame]":
    """`run`, giving what it kept as a polars frame. The command does without this, as polars is slow to load."""

    @functools.wraps(run)
    def steps(*args: Arguments.args, **kwargs: Arguments.kwargs) -> "pl.DataFrame | pl.LazyFrame":
        import polars as pl

        from trajframe.store.reading import scan_runs, union
        from trajframe.store.runs import stored_runs

        kept = run(*args, **kwargs).kept
        return pl.DataFrame(kept) if isinstance(kept, pa.Table) else union(scan_runs(stored_runs(kept), verify=False))

    steps.__annotations__ = run.__annotations__ | {"return": "pl.DataFrame | pl.LazyFrame"}
    vars(steps)["__signature__"] = inspect.signature(run).replace(return_annotation=steps.__annotations__["return"])
    return steps


@_returning_steps
def collect(
    env: EnvSource | None = None,
    policy: PolicySource | None = None,
    *,
    n_steps: int | None = None,
    n_episodes: int | None = None,
    reset_seeds: Iterable[int] | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    critic: CriticSource | None = None,
    iteration: int | None = None,
    lanes: int | None = None,
    block_lanes: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    vectorize: bool = True,
    stepper: StepperSource | None = None,
    autoreset: AutoresetMode | str | None = None,
    action_mask: str | None = None,
    info: Iterable[str] = (),
    state_info: Iterable[str] = (),
    lane_column: bool = False,
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
    state_names: EntryNames = None,
    action_names: EntryNames = None,
    workers: int | None = None,
    backend: str = "process",
    address: str | None = None,
    shared_disk: bool = False,
    progress: Callable[[int, int], None] | None = None,
    storage_options: StorageOptions = None,
) -> Collected:
    """Roll out whole episodes, and return their steps: a DataFrame or, with `out`, a LazyFrame of the stored run.

    The same `seed` and arguments give the same rows, whatever the `workers` and the `backend`.

    env: an id, or a function that makes a new environment. It may be left out if a stepper or a trained run says.
    policy: None for a fresh actor-critic, a `Policy`, a trained run or checkpoint, "random", an `Agent`, a
        Stable-Baselines3 model, or a function from one observation to one action. Such a function sees one episode at
        a time unless you give `lanes`, and its `reset()` is called before each, if it has one.
    n_steps, n_episodes: at least so many steps (10,000 by default), or else exactly so many episodes.
    reset_seeds: in place of those, one episode for each of these seeds, begun by `env.reset(seed=...)`. The column
        `reset_seed` holds it, so that policies can be compared start by start. `seed` still decides sampled actions.
    out: the folder in which to store a new run, with the labels `name`, `group` and `tags`.
    state_names, action_names: a name for each entry, stored with the run for `unnest_state` and the charts. For a Dict
        they may be a dict by key, and for a Discrete space they may name its choices.
    critic: what gives `value`, in place of the policy's own critic: a `Critic`, a trained run, a Stable-Baselines3
        model, or a function from a batch of states to their values.
    iteration: an earlier checkpoint of the run that is the `policy`.
    lanes, block_lanes: how many environments are stepped side by side, in all and in each block.
    env_args, max_episode_steps: the arguments for `gymnasium.make`, and the time limit.
    vectorize: whether to use the environment's own vectorised form, if it has one.
    stepper: "envpool", or a function from a number of lanes to a Gymnasium `VectorEnv`, which then steps the lanes.
    autoreset: "next_step", "same_step" or "disabled", if the stepper's environment does not declare its mode.
    action_mask: the key of the action masks, in a Dict state or in the info, or the environment's method that gives
        them. They are stored as `action_mask`. A policy that was trained with masks uses its own key by default.
    info: keys to keep as columns, from the info that `step` returned. They describe the next state.
    state_info: keys to keep as columns, from the info that came with `state`, a reset's included.
    lane_column: whether to store each row's lane as `lane`.
    workers, backend, address: how many workers, of the kind "process", "ray" or "mpi", and a Ray cluster's address.
    shared_disk: whether each worker writes its own files.
    storage_options: for an `out`, `policy` or `critic` in object storage, as in `tj.scan`.
    progress: a function of the steps and episodes so far, called about once a second.

    >>> steps = tj.collect("Pendulum-v1", "random", n_episodes=2)
    >>> steps.height, steps["done"].sum()
    (400, 2)
    """
    out = located(out, storage_options)
    policy = located(policy, storage_options)
    critic = located(critic, storage_options)
    if n_steps is not None and n_episodes is not None:
        raise TrajframeError(f"give {option('n_steps')} or {option('n_episodes')}, not both.")
    if shared_disk and out is None:
        raise TrajframeError(
            f"{option('shared_disk', True)} needs {option('out')}, a folder that every worker can see."
        )
    starts = checked_reset_seeds(reset_seeds, n_steps=n_steps, n_episodes=n_episodes)
    episodes = (len(starts) or None) if n_episodes is None else require_whole("n_episodes", n_episodes)
    steps = None if episodes else require_whole("n_steps", DEFAULT_STEPS if n_steps is None else n_steps)
    seed = require_whole("seed", seed, least=0)
    info, state_info = (each.keys for each in info_columns(info, state_info))

    def job(launcher: Launcher) -> Collected:
        actor, stored, _ = find_actor("random" if policy is None else policy, iteration)
        key = actor.policy.action_mask if action_mask is None else action_mask
        is_plain = not (info or state_info or key or starts) and actor.policy.suits_own_vector_form
        making: dict[str, Any] = {"vectorize": vectorize and is_plain, "stepper": stepper, "autoreset": autoreset}
        if is_stored(policy):
            task = restore_task(stored, env, env_args, max_episode_steps, require_fit=actor.require_fit, **making)
        else:
            task = find_task(env, env_args, max_episode_steps, **making)
        actor = _fresh_actor(task, seed) if policy is None else actor
        actor = actor if critic is None else replace(actor, critic=as_critic(critic))
        actor.require_fit(task)
        columns = ChosenColumns.of(
            task, info=info, state_info=state_info, action_mask=key, lane_column=lane_column, reset_seed=bool(starts)
        )
        # Each lane overshoots by less than one time limit.
        most = episodes or (steps or 0) // (4 * task.time_limit)
        lane_plan = _plan_lanes(task, actor, launcher, lanes, block_lanes, most)
        plan = RolloutPlan(task, lane_plan, (seed, *b"collect"), steps, episodes, columns, reset_seeds=starts)
        run = _describe(
            plan, actor, RunInfo(seed=seed, group=group, tags=dict(tags or {})), _source(policy, actor), iteration
        )
        run = with_names(run, state_names, action_names, taken=columns.names)
        if out is None and (run.state_names or run.action_names):
            note("names are stored with a run, and a table cannot hold them. Give out=, or give them to unnest_state.")
        return _roll_out(launcher, plan, actor, named(run, name), out, shared_disk, progress)

    return Engine(workers, backend, address).run(job)


run_collection: Callable[..., Collected] = inspect.unwrap(collect)


def _fresh_actor(task: Task, seed: int) -> Actor:
    policy = Policy.new(task.observation_space, task.action_space, seed=seed)
    return Actor(NetworkBehavior(policy), Critic.new(task.observation_space, seed=seed))


def _plan_lanes(
    task: Task, actor: Actor, launcher: Launcher, lanes: int | None, block_lanes: int | None, most: int
) -> LanePlan:
    """A plain function may hold state, so it has one lane. An agent's memory is for one block's lanes."""
    is_function = isinstance(actor.policy, FunctionBehavior)
    usual = 1 if is_function and block_lanes is None else usual_lanes(task, if_vectorized=VECTOR_BLOCK_LANES)
    one_block = actor.policy.keeps_lanes_together
    plan = plan_lanes(task, lanes=lanes, block_lanes=block_lanes, usual=usual, most=most, one_block=one_block)
    if is_function and (plan.lanes > 1 or (launcher.size or 1) > 1):
        note(
            "with several lanes or workers, a function of one observation must hold no state: no memory, and no random "
            "generator of its own. Its calls are interleaved, and each worker has a copy. A tj.Agent can have both."
        )
    if len(plan.blocks) > 1 and ((launcher.size or 1) > 1 or actor.policy.remembers):
        actor.policy.warn_of_copies()
    return plan


def _source(policy: PolicySource | None, actor: Actor) -> str:
    if is_stored(policy):
        return str(policy) if isinstance(policy, RemotePath) else os.fspath(policy)
    return "fresh" if policy is None else actor.policy.kind


def _describe(plan: RolloutPlan, actor: Actor, labels: RunInfo, source: str, iteration: int | None) -> RunInfo:
    critic, origin = actor.critic, None
    if isinstance(critic, Critic):
        origin = "trained" if critic.normalizer.count else "untrained"
    gamma = critic.gamma if critic else actor.policy.gamma
    settings = {
        "command": "collect",
        "policy": source,
        "policy_iteration": iteration,
        "policy_digest": actor.digest(),
        "n_steps": plan.steps,
        "n_episodes": plan.episodes,
        "lanes": plan.lanes.lanes,
        "block_lanes": plan.lanes.block_lanes,
        "vectorize": plan.task.is_vectorized,
        "stepper": plan.task.stepper_kind,
        **plan.columns.settings(),
        "gammas": critic.gammas if critic else () if gamma is None else (gamma,),
    }
    return replace(
        labels, **plan.task.provenance(), gamma=gamma, critic=origin, settings=settings, versions=library_versions()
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
            return DriverStorage(memory, plan)
        return open_storage(plan, claim_run_folder(out, str(run.run)), run, shared_disk=shared_disk)

    def kept() -> AnyPath | pa.Table:
        if out is not None:
            return user_path(out) / str(run.run)
        steps = pa.concat_tables(memory.tables, promote_options="permissive") if memory.tables else pa.table({})
        return with_all_columns(steps, run=str(run.run), env=run.env)

    episodes, total = 0, 0.0
    # Episodes are taken to be short, so that workers start only for a job that is surely long. Somebody else's code
    # is never copied to workers unasked.
    expected_steps = 0 if actor.is_foreign else plan.steps or (plan.episodes or 0) * min(plan.task.time_limit, 50)
    with keeping(kept), launch(launcher, plan, storage, expected_steps=expected_steps) as driver:
        while not driver.is_finished:
            returns = driver.roll(actor).episode_returns
            episodes, total = episodes + len(returns), total + float(returns.sum())
            if progress is not None:
                progress(driver.global_step, episodes)
    return Collected(kept(), plan.task.id, driver.stored.steps, driver.stored.episodes, total / episodes)
