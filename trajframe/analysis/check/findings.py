"""What `check` can find: each fault's severity and remedy, and the table that reports them."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

import polars as pl

from trajframe.errors import TrajframeError, phrase
from trajframe.formats.assembly.fillers import Fillers
from trajframe.formats.errors import SourceError
from trajframe.store.files import PathError, StrPath
from trajframe.store.runs import RepeatedRun
from trajframe.table.boundaries import BrokenEpisode

SEVERITIES = ("error", "warning", "note")
# What a finding tells of a row. The linter adds `file` to the rows that it checks.
PLACE = ("episode", "step", "file")

FINDINGS_SCHEMA = pl.Schema(
    {
        "severity": pl.String(),
        "finding": pl.String(),
        "run": pl.String(),
        "episode": pl.Int64(),
        "step": pl.Int64(),
        "count": pl.Int64(),
        "message": pl.String(),
        "remedy": pl.String(),
        "file": pl.String(),
    }
)


def _remedies() -> dict[str, str]:
    """By kind of finding, in the caller's language."""
    name_column = phrase(python='columns={"reward": NAME}', shell="--column reward=NAME")
    convert = phrase(python="tj.convert(source, out, time_limit=N)", shell="`trajframe convert --time-limit N`")
    return {
        "unreadable": "Restore the file or move it away.",
        "missing_file": "Copy the run again in full: the episodes in that file are missing from every statistic.",
        "no_rows": (
            "Check the filter or the recorder that made the table. "
            f"A run trained with {phrase(python='store_every=0', shell='--store-every 0')} has only metrics."
        ),
        "missing_column": f"Say which column it is, as in {name_column}.",
        "wrong_type": "Cast the column, or convert the table with tj.as_steps.",
        "null": "Fill the nulls, or filter out their episodes.",
        "not_finite": (
            "Look at that step for the cause, often a diverged simulator or network, and filter out its episode."
        ),
        "hole": "Filter by whole episodes, not by rows. If rows were lost, drop the episode.",
        "repeated_key": "Drop the copies, or give each lane's and each run's episodes their own numbers.",
        "step_after_done": "Start a new episode after each done row. A lone extra row is an autoreset step: drop it.",
        "flags_disagree": "Set done = terminated | truncated.",
        "autoreset_row": "Drop the row that follows each done row in its lane, or record with tj.Recorder, which does.",
        "doubtful_reading": "Give the option that fits the data, and check again.",
        "time_limit_as_termination": (
            f"Mark them truncated and not terminated, so that values bootstrap: {convert} does. "
            "If the task really ends there, ignore this."
        ),
        "beyond_time_limit": (
            "Look for a reset that the recorder did not see, or lanes that were joined. Or else correct the limit."
        ),
        "value_scale": (
            "If the critic learnt from scaled rewards, store those too, and name them in tj.Recorder's reward_column. "
            "Advantages that mix the two scales are wrong."
        ),
        "no_final_value": "Give final_value on those rows, or run tj.with_values, which needs final_state.",
        "final_state_scale": "Go back to the table before the edit, and change both columns at once with tj.map_state.",
        "state_jump": (
            "Look for an unmarked reset, interleaved lanes, or an observation array that the environment reuses."
        ),
        "outside_space": "Record states and actions before any wrapper rescales them, or correct the space.",
        "positive_logprob": "Store the log of the action's probability: not the probability, a logit or its negative.",
        "other_policy": "Give the policy that acted, or recompute the column with tj.with_logprobs.",
        "policy_unchecked": (
            f"To check every iteration, train with {phrase(python='checkpoint_every=1', shell='--checkpoint-every 1')} "
            "and give the run's folder."
        ),
    }


@dataclass(frozen=True)
class Finding:
    """One kind of fault: how often it occurs, and where first."""

    severity: str
    finding: str
    message: str
    count: int = 1
    episode: int | str | None = None
    step: int | None = None
    run: str | None = None
    file: StrPath | None = None
    remedy: str | None = None
    subject: str = ""
    """What tells two findings of one kind apart, such as a column."""


def found_in(rows: pl.DataFrame, severity: str, finding: str, message: str, subject: str = "") -> Iterator[Finding]:
    """A finding placed at the first of the offending `rows`, if there are any."""
    if rows.height:
        episode, step, file = rows.select(PLACE).row(0)
        yield Finding(severity, finding, message, rows.height, episode, step, file=file, subject=subject)


def filler_rows(fillers: Fillers) -> Iterator[Finding]:
    if verdict := fillers.verdict():
        name = verdict.convention.name
        how = phrase(python=f"tj.as_steps(table, layout={name!r})", shell=f"`trajframe convert --layout {name}`")
        remedy = f"If so, import the original rows with {how}. If every row is a step, ignore this."
        yield Finding("warning", "filler_row", str(verdict), verdict.episodes, remedy=remedy)


def refusal(error: TrajframeError, path: StrPath | None) -> Finding:
    """The finding for a file or folder that could not be read."""
    found = Finding("error", "unreadable", str(error).rstrip("."), file=path, subject=str(error))
    if isinstance(error, PathError):
        found = replace(found, message=error.problem, remedy=f"{error.remedy}.", file=error.path)
    if isinstance(error, SourceError):
        found = replace(found, message=error.problem, remedy=error.remedy)
        found = replace(found, file=error.place.file) if error.place and error.place.file else found
    if isinstance(error, RepeatedRun):
        found = replace(found, message=error.problem, remedy=error.remedy)
        return replace(found, finding="repeated_run", run=error.run, file=None)
    if isinstance(error, BrokenEpisode) and error.kind:
        return replace(found, finding=error.kind, message=f"{found.message}; the rest of the file is not checked")
    return found


def findings_table(findings: Iterable[Finding]) -> pl.DataFrame:
    """The gravest first, with a run's findings of one kind and subject added up."""
    merged: dict[tuple[object, ...], Finding] = {}
    for new in findings:
        key = (new.run, new.finding, new.subject, new.severity)
        merged[key] = replace(merged[key], count=merged[key].count + new.count) if key in merged else new
    ordered = sorted(merged.values(), key=lambda found: SEVERITIES.index(found.severity))
    return pl.DataFrame([_row(found) for found in ordered], FINDINGS_SCHEMA)


def _row(found: Finding) -> dict[str, object]:
    row = asdict(found) | {"remedy": found.remedy or _remedies()[found.finding], "file": found.file and str(found.file)}
    if isinstance(found.episode, str):
        row |= {"episode": None, "message": f"{found.message} (first in episode {found.episode!r})"}
    return {name: row[name] for name in FINDINGS_SCHEMA}
