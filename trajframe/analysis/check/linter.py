"""`check`: a linter for rollouts. It reads a piece at a time, and goes on past a file that it cannot read."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import polars as pl
import pyarrow as pa

from trajframe.analysis.check import rows as row_checks
from trajframe.analysis.check.episodes import AutoresetAudit, beyond_time_limit, broken_episodes, time_limits
from trajframe.analysis.check.final_states import FinalStateAudit
from trajframe.analysis.check.findings import Finding, filler_rows, findings_table, found_in, refusal
from trajframe.analysis.check.logprobs import LogprobAudit, Policies
from trajframe.analysis.check.scale import HELD_ROWS, scale_columns, values_off_scale
from trajframe.analysis.inputs import MOST_STEPS
from trajframe.analysis.reshape import rows_within
from trajframe.envs.task import DEFAULT_TIME_LIMIT, EnvSource, find_task
from trajframe.errors import TrajframeError, TrajframeNote, TrajframeWarning, note, require_whole, warn, withholding
from trajframe.formats.assembly.fillers import Fillers
from trajframe.formats.errors import NotSteps, listed
from trajframe.formats.names import USUAL_NAMES, ColumnNames, check_roles
from trajframe.formats.sources import Run, open_runs
from trajframe.rollout.behaviors import PolicySource
from trajframe.store.files import AnyPath, DamagedFile, StrPath, numbered_parts, part_name
from trajframe.store.info import RunInfo
from trajframe.store.metrics_log import metrics_path, read_metrics
from trajframe.store.parts import Part, Source, StoredRun, located, read_batches, source_text
from trajframe.store.remote import StorageOptions
from trajframe.table.boundaries import Table, stretches, with_keys
from trajframe.table.chunks import collect_batches
from trajframe.table.flags import FLAGS
from trajframe.table.space_json import space_from_json
from trajframe.table.spaces import Space

_PIECE_BYTES = 64 * 2**20
_RECOGNISED = ("episode", "state", "action", "reward", *FLAGS, "logprob", "value", "next_state", "final_state")


def check(
    steps: Table | Source,
    *,
    policy: PolicySource | None = None,
    env: EnvSource | None = None,
    env_args: Mapping[str, Any] | None = None,
    time_limit: int | None = None,
    columns: ColumnNames | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """A row for each kind of fault in each run: its severity, count, first place and remedy. Sound runs give no rows.

    With `policy`, the logprobs are recomputed; a training run's own folder checks each iteration with a checkpoint.
    Stored runs know their spaces and time limit. For other tables they come from `env` and `time_limit`, and without
    those the spaces go unchecked. Other tools' files are read as by `tj.scan`, with `columns` and `time_limit`.

    >>> steps = tj.collect("Pendulum-v1", n_episodes=1)
    >>> tj.check(steps).is_empty()
    True
    >>> tj.check(steps.filter(pl.col("step") != 3)).select("severity", "finding").rows()
    [('error', 'hole')]
    """
    steps, policy = located(steps, storage_options), located(policy, storage_options)
    check_roles(columns or {})
    limit = None if time_limit is None else require_whole("time_limit", time_limit, most=MOST_STEPS)
    linter = _Linter(limit, _EnvFacts.of_env(env, env_args), None if policy is None else Policies.open(policy))
    if not isinstance(steps, Table) and hasattr(steps, "__arrow_c_stream__"):  # pandas or pyarrow
        steps = pl.DataFrame(cast(Any, steps))
    if isinstance(steps, Table):
        linter.check_table(_with_standard_names(steps, columns or {}))
    else:
        linter.check_source(steps, columns, layout)
    if not linter.found and not linter.has_seen_rows:
        severity = "warning" if isinstance(steps, Table) else "note"
        linter.found.append(Finding(severity, "no_rows", "there are no steps to check"))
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
    return steps.with_columns(pl.col(str(name)).alias(role) for role, name in {**guessed, **columns}.items() if name)


class _EnvFacts(NamedTuple):
    """What is known of the environment."""

    observation_space: Space | None = None
    action_space: Space | None = None
    time_limit: int | None = None

    @classmethod
    def of_env(cls, env: EnvSource | None, env_args: Mapping[str, Any] | None) -> "_EnvFacts":
        if env is None:
            return cls()
        with warnings.catch_warnings(action="ignore", category=TrajframeNote):  # of the limit that collecting imposes
            task = find_task(env, env_args, vectorize=False)
        limit = None if task.time_limit == DEFAULT_TIME_LIMIT else task.time_limit
        return cls(task.observation_space, task.action_space, limit)

    @classmethod
    def of_run(cls, info: RunInfo) -> "_EnvFacts":
        states, actions = (space_from_json(one) if one else None for one in (info.observation_space, info.action_space))
        return cls(states, actions, info.max_episode_steps)

    def otherwise(self, other: "_EnvFacts") -> "_EnvFacts":
        return _EnvFacts._make(own if own is not None else theirs for own, theirs in zip(self, other, strict=True))


class _Linter:
    """Reads tables and files in pieces, and hands each run's rows to its `_RunAudit`."""

    def __init__(self, time_limit: int | None, env: _EnvFacts, policies: Policies | None) -> None:
        self._time_limit, self._env, self._policies = time_limit, env, policies
        self._refusals: set[str] = set()
        self.found: list[Finding] = []
        self.has_seen_rows = False

    def check_table(self, steps: Table) -> None:
        self._check_runs(((rows, None) for rows in self._keyed_pieces(steps, None)), [])

    def check_source(self, source: Source, columns: ColumnNames | None, layout: str | None) -> None:
        try:
            with self._reporting_doubts(None):
                runs = open_runs(
                    source, columns=columns, time_limit=self._time_limit, layout=layout, on_error=self._report
                )
        except NotSteps as error:
            return self._report(source_text(source), error)
        # Files without footers can hold several runs, and are read once for them all.
        neighbours: dict[tuple[AnyPath, str], list[StoredRun]] = {}
        for run in runs:
            if run.stored is None:
                with self._reporting_doubts(run.info.run):
                    self._check_runs(self._imported_pieces(run), [run.info], is_imported=True)
            else:
                neighbours.setdefault((run.stored.folder, run.info.run_id), []).append(run.stored)
        for (folder, _), stored in neighbours.items():
            self.found += [finding for run in stored for finding in _missing_files(run)]
            with self._reporting(metrics_path(folder)):
                read_metrics(folder)
            parts = {part.path: part for run in stored for part in run.parts}
            self._check_runs(self._stored_pieces(parts.values()), [run.info for run in stored])

    def _report(self, path: StrPath | None, error: TrajframeError) -> None:
        """Runs that share a file each meet its error, which counts once."""
        if str(error) not in self._refusals:
            self._refusals.add(str(error))
            self.found.append(refusal(error, path))

    @contextmanager
    def _reporting(self, path: AnyPath | None) -> Iterator[None]:
        try:
            yield
        except TrajframeError as error:
            self._report(path, error)

    @contextmanager
    def _reporting_doubts(self, run: str | None) -> Iterator[None]:
        """What reading another tool's files warns of is a finding, unless an error in the rows already tells of it."""
        known = len(self.found)
        with withholding(TrajframeWarning) as doubts:
            yield
        for doubt in doubts:
            if run and any(found.severity == "error" for found in self.found[known:]):
                warn(doubt)
            else:
                self.found.append(Finding("warning", "doubtful_reading", doubt.rstrip("."), run=run, subject=doubt))

    def _stored_pieces(self, parts: Iterable[Part]) -> Iterator[tuple[pl.DataFrame, AnyPath | None]]:
        for part in parts:
            with self._reporting(part.path):
                unread = part.rows
                for batch in read_batches(part.path, rows_within(_PIECE_BYTES, pl.Schema(part.schema))):
                    unread -= batch.num_rows
                    yield from self._pieces_of(batch, part.path)
                if unread:
                    raise DamagedFile(part.path, "its counts of rows disagree")

    def _imported_pieces(self, run: Run) -> Iterator[tuple[pl.DataFrame, AnyPath | None]]:
        with self._reporting(run.path):
            for batch in run.batches():
                yield from self._pieces_of(batch, run.path)

    def _pieces_of(
        self, batch: pa.RecordBatch | pa.Table, file: AnyPath | None
    ) -> Iterator[tuple[pl.DataFrame, AnyPath | None]]:
        # With `pl.DataFrame(batch)`, each small column that an audit keeps would hold the memory of all the others.
        steps = pl.DataFrame(pl.from_arrow(batch, rechunk=False))
        return ((rows, file) for rows in self._keyed_pieces(steps, file))

    def _keyed_pieces(self, steps: Table, file: AnyPath | None) -> Iterator[pl.DataFrame]:
        schema = steps.collect_schema()
        if faults := [replace(fault, file=file) for fault in row_checks.unusable_columns(schema)]:
            self.found += [fault for fault in faults if fault not in self.found]
        elif isinstance(steps, pl.DataFrame):
            yield with_keys(steps)
        else:
            yield from collect_batches(with_keys(steps), rows_within(_PIECE_BYTES, schema))

    def _check_runs(
        self,
        pieces: Iterable[tuple[pl.DataFrame, AnyPath | None]],
        infos: Sequence[RunInfo],
        *,
        is_imported: bool = False,
    ) -> None:
        """`pieces` hold every row of their runs, each beside its file. Importing has already judged their fillers."""
        audits: dict[str | None, _RunAudit] = {}
        for piece, file in pieces:
            self.has_seen_rows |= piece.height > 0
            for name, rows in _by_run(piece):
                if name not in audits:
                    audits[name] = self._start(name, next((info for info in infos if info.run == name), None), file)
                audits[name].add(rows, file, may_have_fillers=not is_imported)
        self.found += [replace(finding, run=name) for name, audit in audits.items() for finding in audit.findings()]

    def _start(self, name: str | None, info: RunInfo | None, file: AnyPath | None) -> "_RunAudit":
        facts = _EnvFacts(time_limit=self._time_limit)
        if info is not None:
            with self._reporting(file):
                facts = facts.otherwise(_EnvFacts.of_run(info))
        policies = self._policies
        logprobs = LogprobAudit(policies, is_own_run=policies.belong_to(name, file)) if policies else None
        return _RunAudit(facts.otherwise(self._env), info or RunInfo(), logprobs)


def _by_run(rows: pl.DataFrame) -> Iterator[tuple[str | None, pl.DataFrame]]:
    rows = rows.with_columns(pl.col("run").cast(pl.String))
    if rows.height and rows["run"].eq_missing(rows["run"][0]).all():
        yield rows["run"][0], rows
    else:
        yield from ((name, own) for (name,), own in rows.partition_by("run", as_dict=True).items())


def _missing_files(run: StoredRun) -> Iterator[Finding]:
    """Gaps in the numbering on disk, up to the files that were asked for."""
    on_disk = numbered_parts(run.folder)
    asked = [on_disk[part.path] for part in run.parts if part.footer and part.path in on_disk]
    # A block's files stand in for the run's file of that number.
    present = {*on_disk.values(), *(numbers[:1] for numbers in on_disk.values())}
    for series, highest in {numbers[:-1]: numbers[-1] for numbers in sorted(asked)}.items():
        below = {numbers[-1] for numbers in present if numbers[:-1] == series and numbers[-1] < highest}
        if count := highest - len(below):
            gap = next(number for number in range(highest) if number not in below)
            first = run.folder / (part_name(series[0], series[1], gap) if series else part_name(gap))
            yield Finding("warning", "missing_file", "numbered files are missing", count, run=run.name, file=first)


class _RunAudit:
    """Every check on one run, which arrives piece by piece. Where the pieces are cut does not change what is found."""

    def __init__(self, env: _EnvFacts, info: RunInfo, logprobs: LogprobAudit | None) -> None:
        self._env, self._info, self._logprobs, self._autoresets = env, info, logprobs, AutoresetAudit()
        self._final_states, self._latest_values = FinalStateAudit(), pl.DataFrame()
        self._stretches: list[pl.DataFrame] = []
        self._last_row, self._fillers = pl.DataFrame(), Fillers()
        self._has_reward = True
        self._unknown = set(row_checks.OPTIONAL_COLUMNS)
        self._found: list[Finding] = []

    def add(self, rows: pl.DataFrame, file: AnyPath | None, *, may_have_fillers: bool) -> None:
        """`rows` have been through `with_keys`."""
        episode = pl.col("episode").cast(pl.Int64 if rows["episode"].dtype.is_numeric() else pl.String, strict=False)
        place = pl.lit(file and str(file), pl.Categorical)
        rows = rows.with_columns(episode, pl.col("step").cast(pl.Int64, strict=False), file=place)
        for name in (name for name in ("episode", "step", "done") if rows[name].has_nulls()):
            self._found += found_in(rows.filter(rows[name].is_null()), "error", "null", f"{name} is null", name)
        rows = _in_key_order(rows.drop_nulls(["episode", "step"]).with_columns(pl.col(FLAGS).fill_null(False)))
        if rows.is_empty():
            return
        self._found += self._in_rows(rows)
        self._has_reward &= "reward" in rows.columns
        self._unknown = {name for name in self._unknown if not row_checks.is_known(rows, name)}
        # A flag that disagrees with `done` is one finding, and not also the start of steps after the end.
        agreeing = rows.select("episode", "step", pl.col(FLAGS) & pl.col("done"))
        self._stretches.append(stretches(agreeing).with_columns(file=place))
        self._autoresets.add(rows)
        self._final_states.add(rows)
        if may_have_fillers and self._fillers.fitting():
            known = [name for name in ("action", "reward") if row_checks.is_known(rows, name)]
            self._fillers.add(rows.select("step", "done", *known), pl.col("step") == 0, pl.col("done"))
        if self._logprobs is not None:
            self._logprobs.add(rows)
        if row_checks.is_known(rows, "value") and self._info.critic != "untrained":
            values = rows.select(scale_columns(rows.schema, self._info.reward_column))
            self._latest_values = pl.concat([self._latest_values, values], how="diagonal_relaxed").tail(HELD_ROWS)
        self._last_row = rows[[-1]]

    def _in_rows(self, rows: pl.DataFrame) -> Iterator[Finding]:
        yield from row_checks.nulls(rows)
        yield from row_checks.not_finite(rows)
        yield from row_checks.flags_disagree(rows)
        yield from row_checks.no_final_value(rows)
        if self._last_row.schema == rows.schema:
            yield from row_checks.state_jumps(pl.concat([self._last_row, rows.head(1)]))
        yield from row_checks.state_jumps(rows)
        yield from row_checks.outside_spaces(rows, self._env.observation_space, self._env.action_space)
        yield from row_checks.positive_logprobs(rows, self._env.action_space)

    def findings(self) -> Iterator[Finding]:
        if not self._has_reward:
            yield Finding("error", "missing_column", "there is no reward column", subject="reward")
        yield from (found for found in self._found if found.finding != "null" or found.subject not in self._unknown)
        if self._stretches:
            table = pl.concat(self._stretches, how="vertical_relaxed")
            yield from self._autoresets.findings()
            yield from self._final_states.findings()
            yield from filler_rows(self._fillers)
            yield from broken_episodes(table)
            yield from time_limits(table, self._env.time_limit)
            yield from beyond_time_limit(table, self._env.time_limit)
            yield from values_off_scale(self._latest_values, self._info.gamma, self._info.reward_column)
            yield from self._logprobs.findings() if self._logprobs else ()


def _in_key_order(rows: pl.DataFrame) -> pl.DataFrame:
    episode, step = pl.col("episode"), pl.col("step")
    rises = (episode > episode.shift()) | ((episode == episode.shift()) & (step >= step.shift()))
    return rows if rows.select(rises.all()).item() else rows.sort("episode", "step", maintain_order=True)
