"""`imitate`: learn a policy from demonstrations, by behaviour cloning or GAIL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from gymnasium.spaces import Box

from trajframe.envs.task import EnvSource, Task
from trajframe.errors import TrajframeError, note, option, phrase, require_whole
from trajframe.formats.sources import read
from trajframe.in_memory import open_table
from trajframe.learn.algorithms.cloning import Demonstrations
from trajframe.learn.known import algorithm_names
from trajframe.learn.loop import OnIteration
from trajframe.learn.settings import given_settings, takes_settings
from trajframe.learn.training import settle, start_run, task_to_learn
from trajframe.nets.features import encode
from trajframe.nets.heads import head_for
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import Source, located, source_text
from trajframe.store.remote import StorageOptions
from trajframe.table.boundaries import with_keys
from trajframe.table.spaces import as_batch
from trajframe.workers.engines import Engine, Launcher


@takes_settings(without=("algo",))
def imitate(
    source: Source | pl.DataFrame | pl.LazyFrame,
    env: EnvSource,
    *,
    out: StrPath,
    method: str = "bc",
    n_episodes: int | None = None,
    columns: dict[str, str] | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
    seed: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    tuned: bool = True,
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
    workers: int | None = None,
    backend: str = "process",
    address: str | None = None,
    shared_disk: bool = False,
    progress: OnIteration | None = None,
    **settings: Any,
) -> Path:
    """Train on the `state` and `action` of a table, or of anything that `read` takes, and return the run's folder.

    `method` is "bc" for behaviour cloning, or "gail". Neither learns from any reward in `source` or from the
    environment's. Behaviour cloning steps `env` only to show how it is doing. `n_episodes` keeps only the first
    demonstrations, and `columns`, `time_limit` and `layout` are `read`'s. The other arguments are `train`'s.

    >>> states = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    >>> expert = pl.DataFrame({"state": states, "action": (states[:, 2] > 0).astype(int), "episode": 0})
    >>> run = tj.imitate(expert, "CartPole-v1", out="runs", n_iterations=1, batch_steps=64)
    >>> tj.Policy.load(run).act([[0, 0, -1, 0], [0, 0, 1, 0]], deterministic=True).tolist()
    [0, 1]
    """
    source = located(source, storage_options)
    methods = algorithm_names(imitates=True)
    if method not in methods or settings.get("algo") not in (None, method):
        raise TrajframeError(f"choose the learner with {' or '.join(option('method', m) for m in methods)}.")
    limit = None if n_episodes is None else require_whole("n_episodes", n_episodes)
    given = given_settings({**settings, "algo": method}, imitate)

    def job(launcher: Launcher) -> Path:
        task = task_to_learn(env, env_args, max_episode_steps, given)
        settled = settle(task, given, tuned=tuned, shared_disk=shared_disk)
        steps, origin = _read(source, columns, time_limit, layout)
        demonstrations = _encode(_first_episodes(steps, limit), task)
        del steps  # training holds the encoded rows alone
        record = {
            "demonstrations": origin,
            "demonstration_episodes": limit,
            "demonstration_steps": len(demonstrations.actions),
        }
        labels = RunInfo(run=name, seed=seed, group=group, tags=dict(tags or {}), settings=record)
        return start_run(
            launcher, task, settled, labels, out, demonstrations, shared_disk=shared_disk, progress=progress
        )

    return Engine(workers, backend, address).run(job)


def _read(
    source: Source | pl.DataFrame | pl.LazyFrame,
    columns: dict[str, str] | None,
    time_limit: int | None,
    layout: str | None,
) -> tuple[pl.DataFrame, str]:
    """The steps, and where they came from."""
    if not isinstance(source, pl.DataFrame | pl.LazyFrame):
        return read(source, columns=columns, time_limit=time_limit, layout=layout), source_text(source)
    table = source.lazy().collect()
    if table.is_empty():
        raise TrajframeError("the demonstrations have no rows. Check the filter that made them.")
    steps = open_table(table, columns=columns, time_limit=time_limit, layout=layout, needs=("state", "action"))
    return steps.lazy().collect(), "a table"


def _first_episodes(steps: pl.DataFrame, limit: int | None) -> pl.DataFrame:
    for name in ("state", "action"):
        if name not in steps.columns or steps[name].null_count() == steps.height:
            remedy = phrase(python=f'columns={{"{name}": NAME}}', shell=f"{option('columns')} {name}=NAME")
            raise TrajframeError(f"the demonstrations have no {name}. If it has another name, pass {remedy}.")
    if limit is None:
        return steps
    steps = with_keys(steps)
    episodes = steps.select("run", "episode").unique(maintain_order=True)
    if episodes.height < limit:
        note(f"the demonstrations have only {episodes.height} episodes, and all are used.")
    return steps.join(episodes.head(limit), on=["run", "episode"], how="semi", maintain_order="left")


def _encode(steps: pl.DataFrame, task: Task) -> Demonstrations:
    head, space = head_for(task.action_space), task.action_space
    try:
        features = encode(task.observation_space, as_batch(task.observation_space, steps["state"], "state"))
        actions = as_batch(space, steps["action"], "action")
        if not (np.isfinite(features).all() and np.isfinite(actions).all()):
            raise TrajframeError("state or action has NaN or infinity.")
        if isinstance(space, Box) and head.log_stds:
            # Logs often hold actions as they were sampled. What the expert did is what the environment got.
            actions = np.clip(actions, space.low, space.high)
        return Demonstrations(features, head.from_actions(actions))
    except TrajframeError as error:
        raise TrajframeError(f"the demonstrations do not fit {task.id}: {error}") from error
