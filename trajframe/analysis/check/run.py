"""Every check on one run, which arrives piece by piece."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from trajframe.analysis.check import episodes as episode_checks
from trajframe.analysis.check import rows as row_checks
from trajframe.analysis.check.autoreset import autoreset_rows
from trajframe.analysis.check.findings import Finding, found_in
from trajframe.analysis.check.logprobs import LogprobAudit
from trajframe.table.boundaries import FLAGS
from trajframe.table.spaces import Space

_NUMBERS = ("step", "reward", "logprob", "value", "final_value")


class Task(NamedTuple):
    """What is known of the environment."""

    observation_space: Space | None = None
    action_space: Space | None = None
    time_limit: int | None = None

    def otherwise(self, other: "Task") -> "Task":
        return Task._make(own if own is not None else theirs for own, theirs in zip(self, other, strict=True))


def unusable_columns(schema: pl.Schema) -> Iterator[Finding]:
    """Faults that leave nothing else to check."""
    for name in (name for name in (*_NUMBERS, *FLAGS) if name in schema):
        if not (schema[name].is_numeric() or schema[name] in (pl.Boolean, pl.Null)):
            kind = "flags" if name in FLAGS else "numbers"
            yield Finding("error", "wrong_type", f"{name} holds {schema[name]}, not {kind}", subject=name)
    if not {"episode", "step", *FLAGS} & set(schema):
        message = "nothing tells episodes apart: there is no done, terminated, truncated, episode or step column"
        yield Finding("error", "missing_column", message, subject="done")


class RunCheck:
    """Holds a few numbers for each episode, never the rows."""

    def __init__(self, name: str | None, task: Task, audit: LogprobAudit | None) -> None:
        self._name, self._task, self._audit = name, task, audit
        self._stretches: list[pl.DataFrame] = []
        self._found: list[Finding] = []

    def add(self, rows: pl.DataFrame, file: str | None) -> None:
        """`rows` have been through `with_keys`."""
        self._found += [replace(found, file=file) for found in self._examine(rows, file)]

    def _examine(self, rows: pl.DataFrame, file: str | None) -> Iterator[Finding]:
        rows = rows.with_columns(pl.col("step").cast(pl.Int64, strict=False), _episode_key(rows["episode"]))
        for name in ("episode", "step", "done"):
            if rows[name].has_nulls():
                yield from found_in(rows.filter(rows[name].is_null()), "error", "null", f"{name} is null", name)
        rows = _in_key_order(rows.drop_nulls(["episode", "step"]).with_columns(pl.col(FLAGS).fill_null(False)))
        if not rows.height:
            return
        self._stretches.append(episode_checks.stretches(rows, file))
        if "reward" not in rows.columns:
            yield Finding("error", "missing_column", "there is no reward column", subject="reward")
        yield from row_checks.nulls(rows)
        yield from row_checks.not_finite(rows)
        yield from row_checks.flags_disagree(rows)
        yield from row_checks.no_final_value(rows)
        yield from row_checks.state_jumps(rows)
        yield from row_checks.outside_spaces(rows, self._task.observation_space, self._task.action_space)
        yield from row_checks.positive_logprobs(rows, self._task.action_space)
        yield from autoreset_rows(rows)
        if self._audit is not None:
            self._audit.add(rows, file)

    def findings(self) -> list[Finding]:
        found = list(self._found)
        if self._stretches:
            table = pl.concat(self._stretches, how="vertical_relaxed")
            found += [*episode_checks.broken_keys(table), *episode_checks.time_limits(table, self._task.time_limit)]
            found += self._audit.findings() if self._audit else ()
        return [replace(finding, run=self._name) for finding in found]


def _episode_key(episode: pl.Series) -> pl.Series:
    return episode.cast(pl.Int64 if episode.dtype.is_numeric() else pl.String, strict=False)


def _in_key_order(rows: pl.DataFrame) -> pl.DataFrame:
    episode, step = pl.col("episode"), pl.col("step")
    rises = (episode > episode.shift()) | ((episode == episode.shift()) & (step >= step.shift()))
    return rows if rows.select(rises.all()).item() else rows.sort("episode", "step", maintain_order=True)
