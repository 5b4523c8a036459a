"""Any source as a steps table. The modules for other tools' formats are imported only when one turns up."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, note, require_whole
from trajframe.formats.names import ColumnNames, check_roles, role_of
from trajframe.formats.raw import listed
from trajframe.formats.readers.kinds import may_hold_steps, minari_folder
from trajframe.store.catalog import count_steps, runs_table, scan_runs, union
from trajframe.store.info import RunInfo
from trajframe.store.parts import (
    Names,
    Part,
    Source,
    StoredRun,
    group_runs,
    list_files,
    open_part,
    read_part,
    select_runs,
)

if TYPE_CHECKING:
    from trajframe.formats.foreign import Imported


@dataclass(frozen=True)
class Run:
    """One run of a source. `stored` has its Parquet files, and is None if it came from another tool's files.

    `batches` gives its whole episodes, each contiguous and in order, in bounded memory where the format allows.
    """

    info: RunInfo
    stored: StoredRun | None
    batches: Callable[[], Iterator[pa.Table]]
    _scan: Callable[[], pl.LazyFrame]

    @cached_property
    def steps(self) -> pl.LazyFrame:
        """Another tool's files are read into memory when this is first asked for."""
        return self._scan()


def open_runs(
    source: Source,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
) -> list[Run]:
    """Each run in `source`, with its provenance beside its steps. There is at least one."""
    check_roles(columns or {})
    time_limit = None if time_limit is None else require_whole("time_limit", time_limit)
    has_options = bool(columns or time_limit)
    parts, others, named = _sort_files(source, has_options=has_options)
    found = [_stored_run(stored) for stored in group_runs(parts)]
    if others:
        from trajframe.formats.foreign import import_files

        found += [
            each for imported in import_files(others, named, columns or {}, time_limit) for each in _runs_of(imported)
        ]
    elif not found:
        raise TrajframeError(f"no runs are in {source}. Make one with `trajframe collect --env CartPole-v1 --out DIR`.")
    elif has_options:
        note("stored runs say themselves what their columns are and how episodes end, so the options are not used.")
    by_name = {str(each.info.run): each for each in found}
    if len(by_name) < len(found):
        repeated = next(each.info.run for each in found if by_name[str(each.info.run)] is not each)
        raise TrajframeError(
            f"two runs are named {repeated!r}. Read them separately, or rename one with convert --name."
        )
    chosen = select_runs([StoredRun(name, each.info, ()) for name, each in by_name.items()], run=run, env=env)
    return [by_name[each.name] for each in chosen]


def _sort_files(source: Source, *, has_options: bool) -> tuple[list[Part], list[Path], set[Path]]:
    """The files of stored runs, the other files to read, and those that `source` names one by one."""
    files = list_files(source)
    named = {Path(entry).expanduser() for entry in ([source] if isinstance(source, str | os.PathLike) else source)}
    parts, others = [], []
    for path in files:
        is_parquet = path.suffix.lower() == ".parquet"
        if is_parquet and _is_stored(part := open_part(path), has_options=has_options):
            parts.append(part)
        elif may_hold_steps(path) or (path in named and (len(named) == 1 or path.suffix.lower() in (".txt", ".log"))):
            others.append(path)
    # Beside stored runs, a folder's other files are notes, plots and exports; a source of their own is read.
    homes = [path for path in named if path.is_dir() and not any(part.path.is_relative_to(path) for part in parts)]
    if parts and (
        strays := [path for path in others if path not in named and not any(map(path.is_relative_to, homes))]
    ):
        shown = dict.fromkeys(minari_folder(path) or path for path in strays if path.suffix.lower() != ".json")
        if shown:
            note(f"passed over {listed(shown, 3)}, beside the stored runs. To read such a file, name it.")
        others = sorted(set(others) - set(strays), key=others.index)
    return parts, others, named


def _is_stored(part: Part, *, has_options: bool) -> bool:
    """A file that lost its footer is still a steps table, unless it has another tool's names."""
    if part.footer is not None:
        return True
    roles = {role_of(name) for name in part.schema.names} & {"state", "action", "reward", "done"}
    return part.is_steps_table and not has_options and roles <= set(part.schema.names)


def _stored_run(stored: StoredRun) -> Run:
    return Run(stored.info, stored, partial(_stored_batches, stored), lambda: union(scan_runs([stored])))


def _stored_batches(stored: StoredRun) -> Iterator[pa.Table]:
    if not all(part.footer for part in stored.parts):
        from trajframe.formats.tables import as_steps

        yield as_steps(union(scan_runs([stored]))).to_arrow()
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


def _runs_of(imported: "Imported") -> list[Run]:
    @cache
    def everything() -> pl.LazyFrame:
        if not (frames := [pl.DataFrame(batch) for batch in imported.batches()]):
            raise TrajframeError(f"{imported.infos[0].run} holds no steps.")
        return pl.concat(frames, how="diagonal_relaxed").lazy()

    if len(imported.infos) == 1:
        return [Run(imported.infos[0], None, imported.batches, everything)]

    def batches(run: str | None) -> Iterator[pa.Table]:
        return (batch.filter((pl.Series(batch["run"]) == run).to_arrow()) for batch in imported.batches())

    def steps(run: str | None) -> pl.LazyFrame:
        return everything().filter(pl.col("run") == run)

    return [Run(info, None, partial(batches, info.run), partial(steps, info.run)) for info in imported.infos]


def _union(found: list[Run]) -> pl.LazyFrame:
    scans = [scan_runs([run.stored]) if run.stored else [(str(run.info.run), run.steps)] for run in found]
    return union([scan for each in scans for scan in each])


def scan(
    source: Source,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
) -> pl.LazyFrame:
    """The steps in a folder, file, glob or list of them, lazily. `run` and `env` choose among the runs.

    Other tools' files are read into memory at once; `tj.convert` stores those that are too large for that. For them,
    `columns` names what is not recognised, as in {"reward": "gain"}, and `time_limit` tells which ends are time-outs.
    """
    return _union(open_runs(source, run=run, env=env, columns=columns, time_limit=time_limit))


def read(
    source: Source,
    *,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
) -> pl.DataFrame:
    """`scan`, collected."""
    found = open_runs(source, run=run, env=env, columns=columns, time_limit=time_limit)
    try:
        return _union(found).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        for part in (part for each in found if each.stored for part in each.stored.parts):
            read_part(part.path)  # names the damaged file, which polars does not
        raise


def runs(source: Source, *, columns: ColumnNames | None = None, time_limit: int | None = None) -> pl.DataFrame:
    """A row for each run: run, env, seed, group, algo, gamma, lam, steps, status, tags, settings."""
    return runs_table(
        [
            (run.info, count_steps(run.stored), run.stored.status)
            if run.stored
            else (run.info, sum(batch.num_rows for batch in run.batches()), None)
            for run in open_runs(source, columns=columns, time_limit=time_limit)
        ]
    )
