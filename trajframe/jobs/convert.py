"""Storing any source as runs, or exporting it for another tool."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trajframe.errors import TrajframeError, option
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run
from trajframe.in_memory import runs_from
from trajframe.store.files import AnyPath, StrPath, exists, local_path, require_writable, user_path, writing
from trajframe.store.info import RunInfo
from trajframe.store.parts import Names, located
from trajframe.store.remote import StorageOptions
from trajframe.store.resets import all_snapshots, snapshots_in
from trajframe.store.writer import new_runs

TARGETS = ("parquet", "csv", "npz", "minari")


class Conversion(NamedTuple):
    path: AnyPath
    to: str
    runs: list[str]
    steps: int
    episodes: int


def convert(
    source: Any,
    out: StrPath,
    *,
    to: str | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
    run: Names = None,
    env: Names = None,
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
) -> AnyPath:
    """Store `source` as runs in the folder `out`, or export it as the file or Minari dataset `out`.

    It returns the new run's folder, `out` if there are several, or the export. Nothing is replaced, and if anything
    fails nothing is left.

    source: what `tj.scan` reads, or a table in memory, of any kind that `tj.as_steps` takes.
    to: "parquet", "csv", "npz" or "minari". By default a suffix of `out` says, and else it is "parquet".
    columns, time_limit, layout, run, env: as in `tj.scan`.
    name, group, tags: labels for the stored run.

    >>> folder = tj.convert({"reward": [1.0, 2.0], "done": [False, True]}, "runs", name="mine")
    >>> tj.read(tj.convert(folder, "mine.csv"))["reward"].to_list()
    [1.0, 2.0]
    """
    return run_conversion(
        source,
        out,
        to=to,
        columns=columns,
        time_limit=time_limit,
        layout=layout,
        run=run,
        env=env,
        name=name,
        group=group,
        tags=tags,
        storage_options=storage_options,
    ).path


def run_conversion(
    source: Any,
    out: StrPath,
    *,
    to: str | None,
    name: str | None,
    group: str | None,
    tags: Mapping[str, Any] | None,
    columns: ColumnNames | None,
    time_limit: int | None,
    layout: str | None,
    run: Names,
    env: Names,
    storage_options: StorageOptions,
) -> Conversion:
    """`convert`, with an account of what it wrote."""
    source, path = located(source, storage_options), user_path(located(out, storage_options))
    to = _target(path, to)
    require_writable(local_path(path, "a Minari dataset") if to == "minari" else path)
    if to != "parquet" and (name or group or tags):
        labels = f"{option('name')}, {option('group')} and {option('tags')}"
        raise TrajframeError(f"{labels} label a stored run. Leave them out of an export.")
    if to != "parquet" and exists(path):
        raise TrajframeError(f"{path} already exists. Choose another {option('out')}.")
    found = runs_from(source, run=run, env=env, columns=columns, time_limit=time_limit, layout=layout, needs=None)
    if to != "parquet":
        return _export(found, path, to)
    if name is not None and len(found) > 1:
        raise TrajframeError(
            f"{option('name')} names one run, and the source holds {len(found)}. Choose one with {option('run')}."
        )
    options = {
        key: value for key, value in {"columns": columns, "time_limit": time_limit, "layout": layout}.items() if value
    }
    return _store(found, [_derived(each.info, options, name, group, tags or {}) for each in found], path)


def _target(out: AnyPath, to: str | None) -> str:
    suffix = out.suffix.lower().lstrip(".")
    if to is not None and to not in TARGETS:
        raise TrajframeError(f"cannot convert to {to!r}. Choose {option('to')} from {', '.join(TARGETS)}.")
    to = to or (suffix if suffix in TARGETS else "parquet")
    if to == "parquet" and suffix in (*TARGETS, "tsv", "json", "jsonl", "hdf5", "h5", "arrow", "xlsx"):
        raise TrajframeError(
            f"{option('out', str(out))} names a file, but runs are stored in a folder. "
            "Give one, or export to .csv or .npz."
        )
    if to in ("csv", "npz") and suffix != to:
        example = option("out", str(out / f"steps.{to}"))
        raise TrajframeError(f"{option('to', to)} writes one file. Give its name, as in {example}.")
    return to


def _derived(
    info: RunInfo, options: Mapping[str, object], name: str | None, group: str | None, tags: Mapping[str, Any]
) -> RunInfo:
    entry = {"command": "convert", "source_run": info.run, **options}
    return replace(
        info,
        run=info.run if name is None else name,
        run_id=secrets.token_hex(16),
        group=group or info.group,
        tags={**info.tags, **tags},
        history=[*info.history, entry],
        versions=info.versions or RunInfo().versions,
    )


def _store(runs: list[Run], infos: list[RunInfo], out: AnyPath) -> Conversion:
    steps = episodes = 0
    with new_runs(out, infos) as writers:
        for run, writer in zip(runs, writers, strict=True):
            resets = all_snapshots(run.stored)
            for batch in run.batches():
                writer.add(batch, resets=snapshots_in(batch, resets))
                steps, episodes = steps + batch.num_rows, episodes + len(batch["episode"].unique())
            writer.close(run.stored.status_of_copy if run.stored else "finished")
    path = writers[0].folder if len(writers) == 1 else out
    return Conversion(path, "parquet", [writer.folder.name for writer in writers], steps, episodes)


def _export(runs: list[Run], path: AnyPath, to: str) -> Conversion:
    from trajframe.formats.exports.contents import contents
    from trajframe.formats.exports.csv import export_csv
    from trajframe.formats.exports.npz import export_npz

    held = contents(runs)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if to == "minari":
        from trajframe.formats.exports.minari import export_minari
        from trajframe.jobs.minari_environment import environment_of

        export_minari(held, local_path(path, "a Minari dataset"), environment_of(runs))
    else:
        (export_csv if to == "csv" else export_npz)(held, path)
    return Conversion(path, to, [str(each.info.run) for each in runs], held.steps, held.episodes)
