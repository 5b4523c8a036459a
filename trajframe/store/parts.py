"""Finding a store's Parquet files and reading their footers."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.errors import TrajframeError
from trajframe.store.files import StrPath
from trajframe.store.info import FOOTER_KEY, Footer, RunInfo
from trajframe.table.schema import KEY

Source = StrPath | Sequence[StrPath]
Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Part:
    """One Parquet file. `footer` is None if another tool wrote it."""

    path: Path
    schema: pa.Schema
    rows: int
    footer: Footer | None

    @property
    def is_steps_table(self) -> bool:
        return self.footer is not None or set(KEY) <= set(self.schema.names)


@dataclass(frozen=True)
class StoredRun:
    """The files that hold one run's rows. A file without a footer may hold other runs' rows too."""

    name: str
    info: RunInfo
    parts: tuple[Part, ...]

    @property
    def folder(self) -> Path:
        return self.parts[0].path.parent

    @property
    def status(self) -> str | None:
        """How the run ended; "unfinished" if it is still going or was killed; None if no footer tells."""
        footers = [part.footer for part in self.parts if part.footer]
        return (footers[-1].status or "unfinished") if footers else None


def natural_key(path: Path) -> list[list[tuple[int, str]]]:
    """Sorts log-2 before log-10."""
    pieces = (re.split(r"([0-9]+)", name) for name in path.parts)
    return [[(int(piece) if index % 2 else -1, piece) for index, piece in enumerate(name)] for name in pieces]


def expand(source: Source) -> list[Path]:
    """The files and folders that `source` names, with globs expanded. Each must exist."""
    entries = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(entries, Sequence) or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise TrajframeError(f"a source is a folder, a file, a glob or a list of them, not {type(source).__name__}.")
    paths = []
    for entry in entries:
        path = Path(entry).expanduser()
        found = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        if not found or not os.fspath(entry):
            raise TrajframeError(f"nothing is at {os.fspath(entry)!r}. Give a folder of runs, a file or a glob.")
        paths += sorted(found, key=natural_key)
    return paths


def list_files(source: Source) -> list[Path]:
    """Every file in `source`, once each, in natural order. In a folder, names that start with . or _ are skipped."""
    seen: set[Path] = set()
    return [file for path in expand(source) for file in _walk(path, seen)]


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := path.resolve()) in seen:
        return
    seen.add(real)
    if not path.is_dir():
        yield path
        return
    try:
        entries = sorted(path.iterdir(), key=natural_key)
    except OSError as error:
        raise TrajframeError(f"cannot list {path}: {error.strerror}.") from error
    for entry in entries:
        if entry.name[0] not in "._":
            yield from _walk(entry, seen)


def damaged(path: Path, error: Exception) -> TrajframeError:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return TrajframeError(f"cannot read {path}: it is damaged or not Parquet ({cause}). Restore it or move it away.")


def open_part(path: Path) -> Part:
    try:
        with pa.OSFile(str(path)) as stream, pq.ParquetFile(stream) as file:
            schema, metadata = file.schema_arrow, file.metadata
    except (pa.ArrowException, OSError, ValueError) as error:
        raise damaged(path, error) from error
    text = (metadata.metadata or {}).get(FOOTER_KEY.encode())
    return Part(path, schema.remove_metadata(), metadata.num_rows, None if text is None else Footer.decode(text, path))


def read_part(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    """A file's rows, with the checksum of each page verified."""
    try:
        with pa.OSFile(str(path)) as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
            return file.read(columns)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise damaged(path, error) from error


def group_runs(parts: Iterable[Part]) -> list[StoredRun]:
    """The runs that steps-table files hold, in order of appearance. Two runs of one name are refused."""
    members: dict[str, list[Part]] = {}
    infos: dict[str, RunInfo] = {}
    for part in parts:
        for info in _runs_in(part):
            name = str(info.run)
            others = members.setdefault(name, [])
            known = infos.setdefault(name, info)
            differs = bool(info.run_id and known.run_id) and info.run_id != known.run_id
            if others and (differs or others[0].path.parent.resolve() != part.path.parent.resolve()):
                raise TrajframeError(
                    f"two runs are named {name!r}: one in {others[0].path} and one in {part.path}. "
                    "Read them separately, or store one under another name with tj.write(steps, out, name=...)."
                )
            others.append(part)
            infos[name] = info if part.footer else known
    return [StoredRun(name, infos[name], tuple(files)) for name, files in members.items()]


def _runs_in(part: Part) -> list[RunInfo]:
    if part.footer is not None:
        return [part.footer.info]
    names = [name for name in ("run", "env") if name in part.schema.names]
    pairs = read_part(part.path, names).group_by(names, use_threads=False).aggregate([]).to_pylist()
    envs = {pair["run"]: pair.get("env") for pair in pairs} or {part.path.parent.name: None}
    return [RunInfo(run=str(run), run_id="", env=env, versions={}) for run, env in envs.items()]


def select_runs(runs: Sequence[StoredRun], *, run: Names = None, env: Names = None) -> list[StoredRun]:
    """The runs with one of the given names and environments. A name that matches nothing is an error."""
    for label, wanted in (("run", run), ("env", env)):
        if wanted is None:
            continue
        names = [wanted] if isinstance(wanted, str) else list(wanted)
        found = [stored.name if label == "run" else stored.info.env for stored in runs]
        if missing := [name for name in names if name not in found]:
            known = ", ".join(sorted({str(name) for name in found})[:20])
            raise TrajframeError(f"no run has {label}={missing[0]!r}. The source has: {known}.")
        runs = [stored for stored, name in zip(runs, found, strict=True) if name in names]
    return list(runs)


def stored_runs(source: Source) -> list[StoredRun]:
    """The runs among the Parquet steps tables in `source`. There may be none."""
    parts = (open_part(path) for path in list_files(source) if path.suffix.lower() == ".parquet")
    return group_runs(part for part in parts if part.is_steps_table)
