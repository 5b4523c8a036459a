"""`imitate`: learn a policy from demonstrations, by behaviour cloning or GAIL."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from gymnasium.spaces import Box

from trajframe.envs.task import EnvSource, Task
from trajframe.errors import TrajframeError, note, require_whole
from trajframe.formats.sources import read
from trajframe.learn.demonstrations import Demonstrations
from trajframe.learn.settings import IMITATION_METHODS
from trajframe.learn.training import Request, start
from trajframe.nets.features import encode
from trajframe.nets.heads import head_for
from trajframe.store.files import StrPath
from trajframe.store.parts import Source
from trajframe.table.boundaries import with_keys
from trajframe.table.spaces import as_batch


def imitate(
    source: Source | pl.DataFrame | pl.LazyFrame,
    env: EnvSource,
    *,
    out: StrPath,
    method: str = "bc",
    n_episodes: int | None = None,
    columns: dict[str, str] | None = None,
    **options: Any,
) -> Path:
    """Train on the `state` and `action` of a table, or of anything that `read` takes, and return the run's folder.

    `n_episodes` keeps only the first demonstrations. Neither method learns from any reward in `source` or from the
    environment's. Behaviour cloning steps the environment only to show how it is doing. Other options are `train`'s.
    """
    if method not in IMITATION_METHODS or options.get("algo") not in (None, method):
        raise TrajframeError(f"choose the learner with method: {' or '.join(IMITATION_METHODS)}.")
    limit = None if n_episodes is None else require_whole("episodes", n_episodes)
    request, given = Request.split({**options, "env": env, "algo": method})

    def demonstrate(task: Task) -> tuple[Demonstrations, dict[str, Any]]:
        is_table = isinstance(source, pl.DataFrame | pl.LazyFrame)
        steps = (
            source.lazy().collect()
            if isinstance(source, pl.DataFrame | pl.LazyFrame)
            else read(source, columns=columns)
        )
        steps = _first_episodes(steps, limit)
        record = {"demonstrations": "a table" if is_table else str(source), "demonstration_episodes": limit}
        return _encode(steps, task), record | {"demonstration_steps": steps.height}

    return start(request, given, out, demonstrate)


def _first_episodes(steps: pl.DataFrame, limit: int | None) -> pl.DataFrame:
    for name in ("state", "action"):
        if name not in steps.columns or steps[name].null_count() == steps.height:
            raise TrajframeError(
                f"the demonstrations have no {name}. If it has another name, pass --column {name}=NAME."
            )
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
