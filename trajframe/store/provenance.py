"""What a table that is written again inherits from the stored runs that its rows came from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import polars as pl

from trajframe.errors import TrajframeError, warn
from trajframe.store.files import PATH_TYPES
from trajframe.store.info import RunInfo
from trajframe.store.parts import Source, StoredRun, source_text
from trajframe.store.reading import scan_runs, union
from trajframe.store.resets import TASK_FIELDS, all_snapshots
from trajframe.store.runs import stored_runs

_SPACE_OF = {"state": "observation_space", "action": "action_space"}


class Origin(NamedTuple):
    """Where some rows came from. `stored` is None if the caller gave the `info` itself, or none."""

    info: RunInfo
    stored: StoredRun | None = None

    def fitted_to(self, run: str | None, first_row: pl.DataFrame) -> "Origin":
        """What holds for the table's `run`, judged by one row of it, if it has one with a `global_step`.

        A state or action that was edited loses its space. Rows that are another run's borrow the `info` alone.
        """
        if self.stored is None or first_row.is_empty():
            return self
        names = [name for name in _SPACE_OF if name in first_row.columns]
        was = self._steps().filter(global_step=first_row["global_step"][0]).select(names).collect()
        # As text, NaN equals NaN, and an Array equals a List.
        edited = [
            name for name in names if len(was) == 1 and str(first_row[name].to_list()) != str(was[name].to_list())
        ]
        if run != self.stored.name and (edited or was.is_empty()):
            return Origin(self.info)
        spaces: dict[str, Any] = {_SPACE_OF[name]: None for name in edited}
        return self._replace(info=replace(self.info, **spaces))

    def snapshots(self, episodes: pl.DataFrame) -> dict[int, bytes]:
        """The reset snapshots of those `episodes` that begin as they did, by their `first_step` and `first_clock`."""
        found = all_snapshots(self.stored)
        if not found:
            return {}
        began = self._steps().filter(pl.col("step") == 0).select("episode", "global_step").collect()
        same = episodes.with_columns(pl.col("episode").cast(pl.Int64)).filter(first_step=0).join(began, on="episode")
        same = same.filter((pl.col("first_clock") == pl.col("global_step")).fill_null(True))
        return {number: found[number] for number in same["episode"] if number in found}

    def _steps(self) -> pl.LazyFrame:
        assert self.stored is not None
        return union(scan_runs([self.stored]))


def origins_in(info: RunInfo | Source | None) -> list[Origin]:
    """What the `info` of `write` names."""
    if info is None or isinstance(info, RunInfo):
        return [Origin(info or RunInfo())]
    if not all(isinstance(each, PATH_TYPES) for each in (info if isinstance(info, list | tuple) else [info])):
        raise TrajframeError(
            f"info must be a stored run's folder or a tj.RunInfo, as in tj.RunInfo(env='CartPole-v1'), not {info!r}."
        )
    if not (runs := [run for run in stored_runs(info) if run.is_own]):
        raise TrajframeError(f"{source_text(info)} holds no run that trajframe stored. Give info as a tj.RunInfo.")
    return [
        Origin(replace(run.info, history=[*run.info.history, {"command": "write", "source_run": run.info.run}]), run)
        for run in runs
    ]


def origin_of(run: str | None, origins: Sequence[Origin]) -> Origin:
    matches = origins if len(origins) == 1 else [origin for origin in origins if origin.info.run == run]
    if len(matches) != 1:
        raise TrajframeError(
            f"info names a folder of {len(origins)} runs, of which {len(matches) or 'none'} have the name {run!r}. "
            "Give the folder of the one run that the rows came from."
        )
    return matches[0]


def merged_info(infos: Sequence[RunInfo], offsets: Mapping[str | None, int], *, has_values: bool) -> RunInfo:
    """What all `infos` agree on. The history tells which of the `offsets` was added to each run's episode numbers."""
    shared: dict[str, Any] = {}
    for name in (field.name for field in fields(RunInfo)):
        first, *others = (getattr(info, name) for info in infos)
        if name in ("tags", "settings"):
            shared[name] = {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
        elif all(other == first for other in others):
            shared[name] = first
        elif has_values and name in ("gamma", "reward_column"):
            warn(
                f"the merged runs differ in {name}, so their values are not comparable. "
                "Drop value and final_value, or compute them again with tj.with_values."
            )
    sources = [{"run": run, "episode_offset": offset} for run, offset in offsets.items()]
    shared["history"] = [*shared.get("history", ()), {"command": "write", "source_runs": sources}]
    return RunInfo(**shared)


def with_task(snapshot: bytes, own: RunInfo, merged: RunInfo) -> bytes:
    """`snapshot`, with how its episode's environment was made if the merged run's footer cannot say."""
    task = {name: own.to_json()[name] for name in TASK_FIELDS if getattr(own, name) != getattr(merged, name)}
    if not task:
        return snapshot
    document = json.loads(snapshot)
    return json.dumps(document | {"task": task | document.get("task", {})}).encode()
