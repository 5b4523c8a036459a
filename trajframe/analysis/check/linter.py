"""`check`: a linter for rollouts. It reads a file at a time, and goes on past one that it cannot read."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import polars as pl

from trajframe.analysis.check.findings import Finding, findings_table
from trajframe.analysis.check.logprobs import LogprobAudit, Policies
from trajframe.analysis.check.run import RunCheck, Task, unusable_columns
from trajframe.analysis.inputs import Table
from trajframe.analysis.reshape import rows_within
from trajframe.envs.task import DEFAULT_TIME_LIMIT, EnvSource, find_task
from trajframe.errors import TrajframeError, TrajframeNote, note, require_whole
from trajframe.formats.names import USUAL_NAMES, ColumnNames, check_roles
from trajframe.formats.raw import NotSteps, listed
from trajframe.formats.readers.kinds import may_hold_steps, minari_folder
from trajframe.formats.sources import open_runs
from trajframe.nets.policy import Policy
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.store.metrics_log import metrics_path, read_metrics
from trajframe.store.parts import Part, Source, expand, list_files, open_part, read_part
from trajframe.table.boundaries import FLAGS, with_keys
from trajframe.table.space_json import space_from_json

_PIECE_BYTES = 256 * 2**20
_RECOGNISED = ("episode", "state", "action", "reward", *FLAGS, "logprob", "value", "next_state", "final_state")
# Other tools' files with these faults are refused as they are read, in these words.
_REFUSALS = {"hole": "within an episode", "repeated_key": "already has a row", "step_after_done": "goes on, though"}


def check(
    steps: Table | Source,
    *,
    policy: Policy | StrPath | None = None,
    env: EnvSource | None = None,
    env_args: Mapping[str, Any] | None = None,
    time_limit: int | None = None,
    columns: ColumnNames | None = None,
) -> pl.DataFrame:
    """A row for each kind of fault in each run: its severity, count, first place and remedy. Sound runs give no rows.

    With `policy`, the logprobs are recomputed; a training run's own folder checks each iteration with a checkpoint.
    Stored runs know their spaces and time limit. For other tables they come from `env` and `time_limit`, and without
    those the spaces go unchecked. Other tools' files are read as by `tj.scan`, with `columns` and `time_limit`.
    """
    check_roles(columns or {})
    limit = None if time_limit is None else require_whole("time_limit", time_limit)
    linter = _Linter(Task(time_limit=limit), _task_of(env, env_args), None if policy is None else Policies.open(policy))
    if not isinstance(steps, Table) and hasattr(steps, "__arrow_c_stream__"):  # pandas or pyarrow
        steps = pl.DataFrame(cast(Any, steps))
    if isinstance(steps, Table):
        linter.check_rows(_pieces(_with_standard_names(steps, columns or {}), None), {})
    else:
        linter.check_source(steps, columns)
    if not linter.found and not linter.has_seen_rows:
        linter.found.append(Finding("note" if linter.names else "warning", "no_rows", "there are no steps to check"))
    return findings_table(linter.found)


def _with_standard_names(steps: Table, columns: ColumnNames) -> Table:
    """Only renamed, since `as_steps` would mend or refuse some of the very faults that are looked for."""
    present = steps.collect_schema()
    for role, name in columns.items():
        if not isinstance(name, str) or name not in present:
            raise TrajframeError(f"columns gives {name!r} for {role}. Name one of the table's: {listed(present)}.")
    usual = {role: name for name in present for role in _RECOGNISED if name.lower() in USUAL_NAMES[role].split()}
    guessed = {
        role: name for role, name in usual.items() if role not in {*present, *columns} and name not in columns.values()
    }
    if guessed:
        note(f"read {'; '.join(f'{name} as {role}' for role, name in guessed.items())}.")
    return steps.with_columns(pl.col(name).alias(role) for role, name in {**guessed, **columns}.items() if name)


def _task_of(env: EnvSource | None, env_args: Mapping[str, Any] | None) -> Task:
    if env is None:
        return Task()
    with warnings.catch_warnings(action="ignore", category=TrajframeNote):  # of the limit that collecting would impose
        made = find_task(env, env_args, vectorize=False)
    limit = None if made.time_limit == DEFAULT_TIME_LIMIT else made.time_limit
    return Task(made.observation_space, made.action_space, limit)


def _recorded_task(info: RunInfo) -> Task:
    states, actions = (
        space_from_json(space) if space else None for space in (info.observation_space, info.action_space)
    )
    return Task(states, actions, info.max_episode_steps)


Piece = tuple[pl.DataFrame | Finding, str | None]


def _pieces(steps: Table, file: str | None) -> Iterator[Piece]:
    if faults := list(unusable_columns(steps.collect_schema())):
        yield from ((fault, file) for fault in faults)
    elif isinstance(steps, pl.DataFrame):
        yield with_keys(steps), file
    else:
        batches = with_keys(steps).collect_batches(chunk_size=rows_within(_PIECE_BYTES, steps.collect_schema()))
        yield from ((rows, file) for rows in batches)


class _Linter:
    def __init__(self, imposed: Task, fallback: Task, policies: Policies | None) -> None:
        self._imposed, self._fallback, self._policies = imposed, fallback, policies
        self.found: list[Finding] = []
        self.names: dict[str | None, str] = {}
        self.has_seen_rows = False

    @contextmanager
    def _unless_unreadable(self, path: Path) -> Iterator[None]:
        try:
            yield
        except TrajframeError as error:
            self.found.append(_unreadable(error, path))

    def check_rows(self, pieces: Iterable[Piece], infos: Mapping[str | None, RunInfo]) -> None:
        """`pieces` hold every row of their runs."""
        checks: dict[str | None, RunCheck] = {}
        for piece, file in pieces:
            if isinstance(piece, Finding):
                self.found.append(replace(piece, file=file))
                continue
            self.has_seen_rows |= piece.height > 0
            for name, rows in _by_run(piece):
                if name not in checks:
                    checks[name] = self._start(name, infos.get(name), file)
                checks[name].add(rows, file)
        self.found += [finding for run in checks.values() for finding in run.findings()]

    def _start(self, name: str | None, info: RunInfo | None, file: str | None) -> RunCheck:
        recorded = Task()
        if info is not None:
            with self._unless_unreadable(Path(file or "")):
                recorded = _recorded_task(info)
        audit = None
        if self._policies is not None:
            audit = LogprobAudit(self._policies, is_own_run=self._policies.belong_to(name, file))
        return RunCheck(name, self._imposed.otherwise(recorded).otherwise(self._fallback), audit)

    def check_source(self, source: Source, columns: ColumnNames | None) -> None:
        folders: dict[tuple[Path, str | None], list[Part]] = {}
        others: list[Path] = []
        for path in list_files(source):
            with self._unless_unreadable(path):
                part = open_part(path) if path.suffix.lower() == ".parquet" else None
                if part is not None and _is_stored(part, columns):
                    folders.setdefault((path.parent, part.footer.info.run_id if part.footer else None), []).append(part)
                elif may_hold_steps(path):
                    others.append(path)
        for (folder, _), parts in folders.items():
            self._check_stored(folder, parts)
        stored = [part.path for parts in folders.values() for part in parts]
        homes = [home for home in expand(source) if not any(path.is_relative_to(home) for path in stored)]
        units = [path for path in others if any(map(path.is_relative_to, homes))]
        if strays := [path for path in others if path not in units and path.suffix.lower() != ".json"]:
            note(f"passed over {listed(strays, 3)}, beside the stored runs. To check such a file, name it.")
        if units or not (stored or self.found):
            self._check_foreign(homes, units, columns)

    def _check_foreign(self, homes: Sequence[Path], files: Sequence[Path], columns: ColumnNames | None) -> None:
        """Together, since an episode may go on in the next file; one by one if that fails."""
        before = len(self.found)
        try:
            self._check_imported(homes, columns)
        except TrajframeError as error:
            if not files and homes[0].is_dir():
                raise
            del self.found[before:]
            for unit in dict.fromkeys(minari_folder(path) or path for path in files):
                with self._unless_unreadable(unit), suppress(NotSteps) if unit not in homes else nullcontext():
                    self._check_imported([unit], columns)
            if not any(found.finding == "unreadable" or found.finding in _REFUSALS for found in self.found):
                self.found.append(_unreadable(error, homes[0]))

    def _check_imported(self, paths: Sequence[Path], columns: ColumnNames | None) -> None:
        file = str(paths[0]) if len(paths) == 1 else None
        for run in open_runs(paths, columns=columns, time_limit=self._imposed.time_limit):
            pieces = (piece for batch in run.batches() for piece in _pieces(pl.DataFrame(batch), file))
            self.check_rows(pieces, {run.info.run: run.info})

    def _check_stored(self, folder: Path, parts: Sequence[Part]) -> None:
        footers = [part.footer for part in parts if part.footer]
        if footers:
            name = footers[0].info.run
            if (other := self.names.setdefault(name, str(folder))) != str(folder):
                message = f"two runs have this name, in {other} and {folder}"
                self.found.append(Finding("error", "repeated_run", message, run=name))
            self.found += [replace(finding, run=name) for finding in _missing_files(parts)]
        with self._unless_unreadable(metrics_path(folder)):
            read_metrics(folder)
        self.check_rows(self._read(parts), {footer.info.run: footer.info for footer in footers})

    def _read(self, parts: Sequence[Part]) -> Iterator[Piece]:
        for part in parts:
            rows = None
            with self._unless_unreadable(part.path):
                rows = pl.DataFrame(read_part(part.path))
            if rows is not None:
                yield from _pieces(rows, str(part.path))


def _unreadable(error: TrajframeError, path: Path) -> Finding:
    """An error's last sentence is its remedy."""
    cause, _, remedy = str(error).rpartition(". ")
    kind = next((kind for kind, words in _REFUSALS.items() if words in cause), "unreadable")
    message = cause if kind == "unreadable" else f"{cause}; the rest of the file is not checked"
    return Finding("error", kind, message or remedy, file=str(path), remedy=cause and remedy, subject=str(error))


def _is_stored(part: Part, columns: ColumnNames | None) -> bool:
    return part.footer is not None or (part.is_steps_table and "reward" in part.schema.names and not columns)


def _by_run(rows: pl.DataFrame) -> Iterator[tuple[str | None, pl.DataFrame]]:
    rows = rows.with_columns(pl.col("run").cast(pl.String))
    if rows.height and rows["run"].eq_missing(rows["run"][0]).all():
        yield rows["run"][0], rows
    else:
        yield from ((name, own) for (name,), own in rows.partition_by("run", as_dict=True).items())


def _missing_files(parts: Sequence[Part]) -> Iterator[Finding]:
    """Gaps in the numbering on disk, whichever of the files were asked for."""
    numbered = (re.fullmatch(r"(.*-)([0-9]{6})\.parquet", part.path.name) for part in parts)
    highest = {match[1]: int(match[2]) for match in numbered if match}
    paths = (parts[0].path.with_name(f"{stem}{n:06d}.parquet") for stem, top in highest.items() for n in range(top))
    if missing := [path for path in paths if not path.exists()]:
        message = f"{len(missing):,} of the run's numbered files {'is' if len(missing) == 1 else 'are'} missing"
        yield Finding("warning", "missing_file", message, len(missing), file=str(missing[0]))
