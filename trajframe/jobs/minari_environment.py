"""Which environment a Minari export may name: only one that gives the exported episodes again."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace

import polars as pl
from gymnasium.envs.registration import EnvSpec

from trajframe.errors import TrajframeError, note
from trajframe.formats.sources import Run
from trajframe.rollout.replay import gives_again, stored_task
from trajframe.table.episodes import episodes


def environment_of(runs: Sequence[Run]) -> EnvSpec | None:
    """A run does not say what wrappers its environment had, so its best and worst episodes are played again."""
    if not any(run.info.env for run in runs):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            first, *others = map(_confirmed_spec, runs)
        if any(other != first for other in others):
            raise TrajframeError("The runs come from different ones.")
    except TrajframeError as error:
        note(f"the dataset names no environment, so Minari cannot recover one. {error}")
        return None
    return first


def _confirmed_spec(run: Run) -> EnvSpec:
    info = run.info
    if info.env_args and run.stored is None:
        raise TrajframeError(f"{info.env} is not made with arguments that came from another tool's file.")
    task = stored_task(info, None, 2**31 - 1)
    assert isinstance(task.source, EnvSpec)
    limit = info.max_episode_steps or task.source.max_episode_steps
    spec = _as_minari_loads(replace(task.source, kwargs=task.source.kwargs | task.env_args, max_episode_steps=limit))
    made, totals = task.provenance(), pl.col("episode_return")
    has_spaces = all(getattr(info, name) in (None, made[name]) for name in ("observation_space", "action_space"))
    extremes = episodes(run.steps).select(pl.col("episode").sort_by(totals).gather([0, -1]).unique()).collect()
    task = replace(task, source=spec, env_args={})
    if not (has_spaces and all(gives_again(task, run, number) for number in extremes["episode"])):
        raise TrajframeError(
            f"{info.env} does not give the episodes of {info.run} again: it had wrappers, or they cannot be replayed."
        )
    return spec


def _as_minari_loads(spec: EnvSpec) -> EnvSpec:
    """After the trip through JSON, in which a class or function has to be one that another process can import."""
    entry = spec.entry_point
    if not isinstance(entry, str):
        module, name = getattr(entry, "__module__", "__main__"), getattr(entry, "__qualname__", "")
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not entry:
            raise TrajframeError(f"{spec.id} is defined where no other process can import it.")
        entry = f"{module}:{name}"
    vector = spec.vector_entry_point if isinstance(spec.vector_entry_point, str) else None
    try:
        return EnvSpec.from_json(replace(spec, entry_point=entry, vector_entry_point=vector).to_json())
    except (TypeError, ValueError) as error:
        raise TrajframeError(f"{spec.id} has arguments that JSON cannot hold.") from error
