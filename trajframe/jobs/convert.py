"""Storing any source as runs, or exporting it for another tool."""

import os
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from trajframe.errors import TrajframeError
from trajframe.formats.exports.contents import contents
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run, open_runs
from trajframe.store.files import StrPath, writing
from trajframe.store.info import RunInfo
from trajframe.store.parts import Names, Source
from trajframe.store.writer import RunWriter

TARGETS = ("parquet", "csv", "npz", "minari")


class Conversion(NamedTuple):
    path: Path
    to: str
    runs: list[str]
    steps: int
    episodes: int


def convert(
    source: Source,
    out: StrPath,
    *,
    to: str | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    run: Names = None,
    env: Names = None,
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Path:
    """Store `source` as runs in the folder `out`, or export it as the file or Minari dataset `out`.

    `to` is "parquet", "csv", "npz" or "minari"; by default a suffix of `out` says, and else it is "parquet". `columns`,
    `time_limit`, `run` and `env` are as in `tj.scan`. Returns the new run's folder, `out` if there are several, or the
    export. Nothing is replaced, and if anything fails nothing is left.
    """
    return run_conversion(
        source, out, to=to, columns=columns, time_limit=time_limit, run=run, env=env, name=name, group=group, tags=tags
    ).path


def run_conversion(
    source: Source,
    out: StrPath,
    *,
    to: str | None,
    name: str | None,
    group: str | None,
    tags: Mapping[str, Any] | None,
    **choice: Any,
) -> Conversion:
    """`convert`, with an account of what it wrote."""
    path = Path(out).expanduser()
    to = target_of(path, to)
    if to != "parquet" and (name or group or tags):
        raise TrajframeError("--name, --group and --tag label a stored run. Leave them out of an export.")
    if to != "parquet" and os.path.lexists(path):
        raise TrajframeError(f"{path} already exists. Choose another --out.")
    found = open_runs(source, **choice)
    if to != "parquet":
        held = contents(found)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        getattr(import_module(f"trajframe.formats.{to}_export"), f"export_{to}")(held, path)
        return Conversion(path, to, [str(each.info.run) for each in found], held.steps, held.episodes)
    if name is not None and len(found) > 1:
        raise TrajframeError(f"--name names one run, and the source holds {len(found)}. Choose one with --run.")
    options = {key: choice[key] for key in ("columns", "time_limit") if choice[key]}
    return _store(found, [_derived(each.info, options, group, tags or {}) for each in found], path, name)


def target_of(out: Path, to: str | None) -> str:
    suffix = out.suffix.lower().lstrip(".")
    if to is not None and to not in TARGETS:
        raise TrajframeError(f"cannot convert to {to!r}. Choose --to {'|'.join(TARGETS)}.")
    to = to or (suffix if suffix in TARGETS else "parquet")
    if to == "parquet" and suffix in (*TARGETS, "tsv", "json", "jsonl", "hdf5", "h5", "arrow", "xlsx"):
        raise TrajframeError(
            f"--out {out} names a file, but runs are stored in a folder. Give one, or export to .csv or .npz."
        )
    if to in ("csv", "npz") and suffix != to:
        raise TrajframeError(f"--to {to} writes one file. Give its name, as in --out {out / f'steps.{to}'}.")
    return to


def _derived(info: RunInfo, options: dict[str, Any], group: str | None, tags: Mapping[str, Any]) -> RunInfo:
    entry = {"command": "convert", "source_run": info.run, **options}
    return replace(
        info,
        run_id=secrets.token_hex(16),
        group=group or info.group,
        tags={**info.tags, **tags},
        history=[*info.history, entry],
        versions=info.versions or RunInfo().versions,
    )


def _store(runs: list[Run], infos: list[RunInfo], out: Path, name: str | None) -> Conversion:
    writers: list[RunWriter] = []
    steps = episodes = 0
    try:
        writers.extend(RunWriter.create(out, info, name=info.run if name is None else name) for info in infos)
        for run, writer in zip(runs, writers, strict=True):
            for batch in run.batches():
                writer.add(batch)
                steps, episodes = steps + batch.num_rows, episodes + len(batch["episode"].unique())
            writer.close()
            if not writer.folder.exists():
                raise TrajframeError(f"{run.info.run} holds no steps.")
    except BaseException:
        for writer in writers:
            shutil.rmtree(writer.folder, ignore_errors=True)
        raise
    path = writers[0].folder if len(writers) == 1 else out
    return Conversion(path, "parquet", [writer.folder.name for writer in writers], steps, episodes)
