"""Choosing one episode among runs, and reading what `replay` needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
from gymnasium.spaces import Dict

from trajframe.errors import TrajframeError, argument, option, require_whole
from trajframe.formats.errors import listed
from trajframe.formats.sources import Run
from trajframe.store.info import RunInfo
from trajframe.store.resets import info_for, run_snapshots
from trajframe.table import arrow, spaces
from trajframe.table.boundaries import BrokenEpisode
from trajframe.table.episodes import episodes
from trajframe.table.spaces import NUMERIC, Space, SpaceValues


@dataclass(frozen=True)
class StoredEpisode:
    """`final_state` has one entry or none. `reset` is the snapshot from which the episode began, if its run has one."""

    info: RunInfo
    number: int
    first_step: int
    episode_return: float | None
    states: pa.ChunkedArray
    final_state: pa.ChunkedArray | None
    actions: pa.ChunkedArray | None
    reset: bytes | None
    is_from_files: bool

    @property
    def steps(self) -> int:
        return len(self.states)

    @property
    def has_final_state(self) -> bool:
        return self.final_state is not None

    def states_in(self, space: Space) -> SpaceValues:
        """The states and then the final one, as a batch."""
        columns = [self.states] if self.final_state is None else [self.states, self.final_state]
        return spaces.concatenate([_as_batch(space, column, "state") for column in columns])

    def actions_in(self, space: Space) -> SpaceValues:
        if self.actions is None:
            raise TrajframeError("the steps have no action column, so the episode cannot be run again.")
        return _as_batch(space, self.actions, "action")


def _as_batch(space: Space, column: pa.ChunkedArray, name: str) -> SpaceValues:
    inner = spaces.parts(space)
    if inner is None and not isinstance(space, NUMERIC):
        return np.fromiter(column.to_pylist(), object)
    if inner is not None and pa.types.is_struct(column.type):
        fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        if fields.keys() == set(map(str, inner)):
            batches = {key: _as_batch(part, fields[str(key)], name) for key, part in inner.items()}
            return batches if isinstance(space, Dict) else tuple(batches.values())
    try:
        return spaces.as_batch(space, column, f"the stored {name}")
    except TrajframeError as error:
        raise TrajframeError(
            f"{error} If the environment had wrappers, give it with them as {argument('env')}."
        ) from error


def find_episode(runs: Sequence[Run], episode: int | str) -> StoredEpisode:
    """`episode` is a number, "best" or "worst"."""
    run, number = _ranked(runs, episode) if episode in ("best", "worst") else _numbered(runs, episode)
    rows = run.steps.filter(pl.col("episode") == number).collect().sort("step")
    if rows.is_empty():
        first, last = run.steps.select(first=pl.min("episode"), last=pl.max("episode")).collect().row(0)
        held = "It holds no steps." if first is None else f"Its episodes lie between {first} and {last}."
        raise TrajframeError(f"{run.info.run} has no episode {number}. {held}")
    if "state" not in rows.columns:
        raise TrajframeError("the steps have no state column, so there is nothing to replay.")
    step = rows["step"].to_numpy()
    if len(gaps := np.flatnonzero(np.diff(step) != 1)):
        raise BrokenEpisode.between(run.info.run, number, *step[gaps[0] : gaps[0] + 2].tolist())
    table = arrow.from_polars(rows, compat_level=pl.CompatLevel.oldest())
    has_final_state = "final_state" in rows.columns and rows["final_state"].is_not_null()[-1]
    reset = next((file[number] for file in run_snapshots(run.stored) if number in file), None) if step[0] == 0 else None
    return StoredEpisode(
        info=info_for(reset, run.info),
        number=number,
        first_step=int(step[0]),
        episode_return=episodes(rows)["episode_return"].item(),
        states=table["state"],
        final_state=table["final_state"][-1:] if has_final_state else None,
        actions=table["action"] if "action" in rows.columns else None,
        reset=reset,
        is_from_files=run.path is not None,
    )


def _numbered(runs: Sequence[Run], episode: int | str) -> tuple[Run, int]:
    if isinstance(episode, str) and not episode.isdecimal():
        raise TrajframeError(f"{argument('episode')} takes an episode's number, best or worst, not {episode!r}.")
    if len(runs) > 1:
        raise TrajframeError(f"each run numbers its own episodes. Choose one with {option('run')}: {_names(runs)}.")
    return runs[0], require_whole("episode", int(episode) if isinstance(episode, str) else episode, least=0, most=2**62)


def _ranked(runs: Sequence[Run], which: int | str) -> tuple[Run, int]:
    if len({run.info.env for run in runs}) > 1:
        raise TrajframeError(
            f"returns in different environments cannot be ranked. Choose one run with {option('run')}: {_names(runs)}."
        )
    found = []
    for place, run in enumerate(runs):
        complete = episodes(run.steps).filter("complete", pl.col("episode_return").is_not_nan())
        returns = pl.col("episode_return") * (-1 if which == "best" else 1)
        first = complete.select(returns, "episode").sort(pl.all()).head(1).collect()
        found += [(rank, place, number) for rank, number in first.rows()]
    if not found:
        raise TrajframeError(f"no complete episode has a return, so none is the {which}. Give an episode's number.")
    _, place, number = min(found)
    return runs[place], number


def _names(runs: Sequence[Run]) -> str:
    return listed([str(run.info.run) for run in runs])
