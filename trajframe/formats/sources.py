"""Finding and selecting the runs of a source. The modules for other tools' formats are imported when one turns up."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, note, one_note, option, phrase
from trajframe.formats.errors import OnError, listed, refuse_lfs_pointer, reporting
from trajframe.formats.names import ColumnNames, Options, role_of
from trajframe.formats.readers.raw import dataset_folder, may_hold_steps
from trajframe.formats.spool import Spool, joined
from trajframe.store.catalog import count_steps, runs_table, scan_runs, union
from trajframe.store.files import PATH_TYPES, AnyPath, is_within
from trajframe.store.info import RunInfo
from trajframe.store.mirror import with_local_copies
from trajframe.store.parts import (
    Names,
    Part,
    Source,
    StoredRun,
    expand,
    list_files,
    located,
    named_paths,
    open_part,
    read_part,
    source_text,
)
from trajframe.store.reading import without_clashes
from trajframe.store.remote import StorageOptions
from trajframe.store.runs import RepeatedRun, group_runs
from trajframe.table import arrow
from trajframe.table.boundaries import with_keys
from trajframe.table.schema import KEY

if TYPE_CHECKING:
    from trajframe.formats.files import ImportedRuns


@dataclass(frozen=True, eq=False)
class Run:
    """One run of a source or table. `stored` has its Parquet files; `path` is its folder, or another tool's file.

    `batches` gives its whole episodes, each contiguous and in order, in bounded memory where the format allows.
    """

    info: RunInfo
    stored: StoredRun | None
    batches: Callable[[], Iterator[pa.Table]]
    _scan: Callable[[], pl.LazyFrame]
    path: AnyPath | None = None

    @cached_property
    def steps(self) -> pl.LazyFrame:
        """A query verifies the stored pages that it reads. Another tool's files are read into memory at once."""
        return self._scan()


@one_note()
def open_runs(
    source: Source,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    on_error: OnError | None = None,
    room: float | None = None,
) -> list[Run]:
    """Each run in `source`, with its provenance beside its steps.

    There is at least one, unless `on_error` was told of a file. It is told of each that cannot be opened, which is
    left out, and of each `RepeatedRun`, which is kept. A fault that only a run's rows show is raised as they are read.
    If one of the foreign files of a run is left out, each of the others comes as a `Run` of that name.
    """
    options = Options.checked(columns or None, time_limit, layout, None, room)
    # A caller that looks for faults holds stored runs against the time limit too, as they stand.
    has_options = bool(columns or layout or (time_limit and on_error is None))
    source = with_local_copies(source, partial(_is_stored, has_options=has_options))
    entries = set(named_paths(source))
    parts, others, is_empty = [], [], True
    for path in list_files(source):
        is_parquet = path.suffix.lower() == ".parquet"
        is_empty &= not is_parquet
        with reporting(path, on_error):
            if is_parquet:
                refuse_lfs_pointer(path)
            if is_parquet and _is_stored(part := open_part(path), has_options=has_options):
                parts.append(part)
            elif isinstance(path, Path) and (may_hold_steps(path) or _is_named_log(path, entries)):
                others.append(path)
    found = [_stored_run(stored) for stored in group_runs(parts, partial(reporting, on_error=on_error))]
    if others := _without_strays(others, parts, source, entries):
        from trajframe.formats.files import import_files

        imports = import_files(others, entries, options, on_error)
        found += [each for imported in imports for each in _runs_of(imported)]
    elif is_empty:
        how = phrase(
            python='tj.collect("CartPole-v1", out=...)', shell="`trajframe collect --env CartPole-v1 --out DIR`"
        )
        raise TrajframeError(f"no runs are in {source_text(source)}. Make one with {how}.")
    elif has_options and found:
        note("stored runs say themselves what their columns are and how episodes end, so the options are not used.")
    _require_distinct_names(found, on_error)
    return select_runs(found, run=run, env=env)


def is_source(given: object) -> bool:
    """Whether `given` names files, and is no table in memory."""
    return all(isinstance(item, PATH_TYPES) for item in (given if isinstance(given, list | tuple) else [given]))


def table_runs(steps: pl.DataFrame | pl.LazyFrame) -> list[Run]:
    """The runs of a table in memory. There is at least one."""
    keyed = with_keys(steps.lazy()) if isinstance(steps, pl.LazyFrame) else with_keys(steps).lazy()
    name, env = pl.col("run").cast(pl.String), pl.col("env") if "env" in keyed.collect_schema() else pl.lit(None)
    rows = keyed.select(name, env=env).with_row_index().group_by("run", maintain_order=True)
    found = rows.agg(pl.first("env"), pl.len(), start=pl.min("index"), stop=pl.max("index") + 1).collect()
    if found.is_empty():
        raise TrajframeError("the table has no rows. Check the filter that made it.")

    def as_run(run: str | None, env: str | None, size: int, start: int, stop: int) -> Run:
        is_slice = isinstance(steps, pl.DataFrame) and size == stop - start
        own = keyed if found.height == 1 else keyed[start:stop] if is_slice else keyed.filter(name.eq_missing(run))
        info = RunInfo(run=run, env=env, versions={})
        return Run(info, None, lambda: iter([arrow.from_polars(own.sort(KEY).collect())]), lambda: own)

    return [as_run(*row) for row in found.rows()]


def select_runs(runs: Sequence[Run], *, run: Names = None, env: Names = None) -> list[Run]:
    """The runs with one of the given names and environments. A name that matches nothing is an error."""
    for keyword, wanted in (("run", run), ("env", env)):
        if wanted is None:
            continue
        names = [wanted] if isinstance(wanted, str) else list(wanted)
        known = [each.info.run if keyword == "run" else each.info.env for each in runs]
        present, chosen = set(known), set(names)
        if missing := [name for name in names if name not in present]:
            raise TrajframeError(
                f"no run has {option(keyword, missing[0])}. There are: {listed(sorted(set(map(str, known))))}."
            )
        runs = [each for each, name in zip(runs, known, strict=True) if name in chosen]
    return list(runs)


def _is_named_log(path: Path, entries: set[AnyPath]) -> bool:
    """Whether the user named this file as one that holds steps, though its suffix does not say so."""
    return path in entries and (len(entries) == 1 or path.suffix.lower() in (".txt", ".log"))


def _without_strays(others: list[Path], parts: list[Part], source: Source, entries: set[AnyPath]) -> list[Path]:
    """Beside stored runs, a folder's other files are notes, plots and exports. A folder of their own is read."""
    if not parts or not others:
        return others
    homes = [path for path in expand(source) if path.is_dir() and not any(is_within(p.path, path) for p in parts)]
    strays = dict.fromkeys(
        path for path in others if path not in entries and not any(is_within(path, home) for home in homes)
    )
    if shown := dict.fromkeys(dataset_folder(path) or path for path in strays if path.suffix.lower() != ".json"):
        note(f"passed over {listed(shown, 3)}, beside the stored runs. To read such a file, name it.")
    return [path for path in others if path not in strays]


def _require_distinct_names(runs: Sequence[Run], on_error: OnError | None) -> None:
    def home(run: Run) -> AnyPath:
        return run.stored.parts[0].path if run.stored else run.path or Path()

    firsts: dict[str, Run] = {}
    for run in runs:
        if (first := firsts.setdefault(name := str(run.info.run), run)) is not run:
            if not (first.stored or run.stored) and first.info.run_id == run.info.run_id:
                continue
            with reporting(home(run), on_error):
                raise RepeatedRun(name, home(first), home(run))


def _is_stored(part: Part, *, has_options: bool) -> bool:
    """A file that lost its footer is still a steps table, unless it has another tool's names."""
    if part.footer is not None:
        return True
    roles = {role_of(name) for name in part.schema.names} & {"state", "action", "reward", "done"}
    return part.is_steps_table and not has_options and roles <= set(part.schema.names)


def _stored_run(stored: StoredRun) -> Run:
    return Run(stored.info, stored, partial(_stored_batches, stored), lambda: union(scan_runs([stored])), stored.folder)


def _stored_batches(stored: StoredRun) -> Iterator[pa.Table]:
    if not stored.is_own:
        from trajframe.formats.memory import as_steps

        yield arrow.from_polars(as_steps(union(scan_runs([stored]))))
        return
    pieces = []
    for part in stored.parts:
        table = read_part(part.path)
        if split := part.footer and part.footer.split_episodes:
            is_split = pl.Series(table["episode"]).is_in(split)
            pieces.append(table.filter(is_split.to_arrow()))
            table = table.filter((~is_split).to_arrow())
        yield table
    if pieces:
        yield pa.concat_tables(pieces, promote_options="permissive").sort_by(
            [("episode", "ascending"), ("step", "ascending")]
        )


def _runs_of(imported: "ImportedRuns") -> list[Run]:
    """The runs of one file are parted in one pass, however many there are."""

    @cache
    def pieces() -> dict[str | None, list[Callable[[], pl.DataFrame]]]:
        found, spool = {info.run: list[Callable[[], pl.DataFrame]]() for info in imported.infos}, Spool()
        for batch in imported.batches():
            for rows in pl.DataFrame(batch).partition_by("run"):
                found[rows["run"][0]].append(spool.put(rows))
        return found

    def batches(run: str | None) -> Iterator[pa.Table]:
        return (arrow.from_polars(load()) for load in pieces()[run]) if imported.infos[1:] else imported.batches()

    def steps(run: str | None) -> pl.LazyFrame:
        return joined(batches(run), run).lazy()

    return [
        Run(info, None, partial(batches, info.run), partial(steps, info.run), imported.path) for info in imported.infos
    ]


def _scans(found: list[Run], *, verify: bool) -> list[tuple[str, pl.LazyFrame]]:
    """`open_runs` gives the stored runs first."""
    stored = scan_runs([run.stored for run in found if run.stored], verify=verify)
    return stored + [(str(run.info.run), run.steps) for run in found if not run.stored]


def scan(
    source: Source,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.LazyFrame:
    """The steps in a folder, file, glob or list of them, lazily. A lazy scan cannot verify checksums; `tj.read` does.

    Other tools' files are read into memory at once; `tj.convert` stores those that are too large for that.

    run, env: only the runs with these names, or in these environments.
    columns: for other tools' files, the columns that are not recognised, as in {"reward": "gain"}.
    time_limit: for those, the length at which an episode's end is a time-out.
    layout: for those, one of `trajframe convert --list-layouts`. By default it is recognised.
    storage_options: for a source at s3://, gs://, az://, https:// or hf://, settings such as `endpoint`,
        `access_key_id` and `secret_access_key`. By default they come from the environment.

    >>> _ = tj.collect("Pendulum-v1", n_episodes=2, out="runs")
    >>> tj.scan("runs").select(pl.len()).collect().item()
    400
    """
    source = located(source, storage_options)
    found = open_runs(source, run=run, env=env, columns=columns, time_limit=time_limit, layout=layout, room=math.inf)
    return union(_scans(found, verify=False))


def read(
    source: Source,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """`scan`, collected, with the checksum of each stored page verified.

    >>> pl.DataFrame({"gain": [1, 2, 5], "done": [0, 1, 1]}).write_csv("log.csv")
    >>> tj.read("log.csv", columns={"reward": "gain"}).select("episode", "step", "reward").rows()
    [(0, 0, 1.0), (0, 1, 2.0), (1, 0, 5.0)]
    """
    source = located(source, storage_options)
    found = open_runs(source, run=run, env=env, columns=columns, time_limit=time_limit, layout=layout, room=math.inf)
    # One query of many scans takes more than the sum of their times.
    return pl.concat([rows.collect() for rows in without_clashes(_scans(found, verify=True))], how="diagonal_relaxed")


def runs(
    source: Source,
    *,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """A row for each run: run, env, seed, group, algo, gamma, lam, steps, status, tags, settings.

    >>> _ = tj.collect("Pendulum-v1", n_episodes=1, out="runs", name="first")
    >>> tj.runs("runs").select("run", "env", "steps").rows()
    [('first', 'Pendulum-v1', 200)]
    """
    source = located(source, storage_options)
    return runs_table(
        [
            (run.info, count_steps(run.stored), run.stored.status)
            if run.stored
            else (run.info, sum(batch.num_rows for batch in run.batches()), None)
            for run in open_runs(source, columns=columns, time_limit=time_limit, layout=layout)
        ]
    )
