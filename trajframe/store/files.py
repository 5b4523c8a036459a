"""Run folders, and files that appear whole or not at all."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trajframe.errors import TrajframeError

TRAIN_FOLDER = "_train"
METRICS_FILE = "metrics.jsonl"

StrPath = str | os.PathLike[str]


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error with a remedy."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or choose another --out" if full else "Choose another --out"
        raise TrajframeError(f"cannot write {path}: {cause}. {remedy}; what was already stored is intact.") from error


@contextmanager
def atomic_file(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a hidden name to write to. On success that file is synced and becomes `path`; else it is removed."""
    # The name must not end in .parquet: a glob reads hidden files too.
    temporary = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with writing(path):
            yield temporary
            _sync(temporary, os.O_RDWR)
            if replace:
                temporary.replace(path)
            else:
                _publish(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # not every system can sync a folder
        _sync(path.parent, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except OSError:
        if os.path.lexists(path):
            raise
        temporary.rename(path)  # a file system with no hard links


def new_run_name(env: str | None, seed: int | None) -> str:
    stem = re.sub(r"[^\w.-]+", "-", env or "").strip("._-")[:100] or "run"
    return "-".join([stem, *([] if seed is None else [f"s{seed}"]), secrets.token_hex(3)])


def check_run_name(name: str) -> str:
    """Refuse a name that is no single folder, or that Parquet readers skip or take for a partition."""
    if not name.strip() or name[0] in "._" or re.search(r"[/\\=\x00-\x1f]", name) or len(name.encode()) > 200:
        raise TrajframeError(
            f"{name!r} cannot name a run. Use up to 200 characters, with no '/', '\\' or '=', and no '.' or '_' first."
        )
    return name


def claim_run_folder(out: StrPath, name: str) -> Path:
    """Make `out/name`, which must not exist, in a folder that is not itself inside a run."""
    folder = Path(out).expanduser() / check_run_name(name)
    if run := next(filter(_is_run, folder.resolve().parents), None):
        raise TrajframeError(f"{run} is a run, and nothing is written into one. Choose another --out.")
    if folder.parent.is_file():
        raise TrajframeError(f"{folder.parent} is a file, not a folder. Choose another --out.")
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            raise TrajframeError(f"the run {folder} already exists. Choose another --name or --out.") from None
    return folder


def _is_run(folder: Path) -> bool:
    marks = ("part-000000.parquet", "part-000000-0000-000000.parquet", f"{TRAIN_FOLDER}/{METRICS_FILE}")
    return any(os.path.lexists(folder / mark) for mark in marks)
