"""Users' paths, run folders, and files that appear whole or not at all."""

import errno
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trajframe.errors import TrajframeError, option, phrase
from trajframe.store.remote import RemoteError, RemotePath, StorageOptions

TRAIN_FOLDER = "_train"
METRICS_FILE = "metrics.jsonl"
_LOCK_FILE = ".lock"
# Object storage has no empty folders, so this empty object holds a run's name until its first file appears.
_CLAIM = ".claim"

AnyPath = Path | RemotePath
# A path as the user may give it, and the same for `isinstance`.
StrPath = str | os.PathLike[str] | RemotePath
PATH_TYPES = (str, os.PathLike, RemotePath)


class PathError(TrajframeError):
    """Something is wrong with the file or folder `path`. The message is the `problem` and then its `remedy`."""

    def __init__(self, path: AnyPath, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}.")
        self.path, self.problem, self.remedy = path, problem, remedy


class DamagedFile(PathError):
    """A run's file cannot be read. `cause` says why, in a few words."""

    def __init__(self, path: AnyPath, cause: str | BaseException) -> None:
        self.cause = str(cause).strip().partition("\n")[0].rstrip(".")
        problem = f"cannot read {path}: it is damaged or not Parquet ({self.cause})"
        super().__init__(path, problem, "Restore it or move it away")


class RunExists(PathError):
    def __init__(self, path: AnyPath) -> None:
        super().__init__(path, f"the run {path} already exists", f"Choose another {option('name')} or {option('out')}")


def require_writable(path: AnyPath) -> None:
    """Refuse an address that can only be read."""
    if isinstance(path, RemotePath):
        path.require_writable()


def local_path(path: StrPath, purpose: str) -> Path:
    """`user_path`, for a `purpose` that object storage cannot serve."""
    if isinstance(found := user_path(path), RemotePath):
        raise TrajframeError(
            f"{purpose} needs a path on this machine, not {found}. Use one, and copy the result there."
        )
    return found


def user_path(path: StrPath, storage_options: StorageOptions = None) -> AnyPath:
    """A path as the user gave it, with `~` expanded where it names someone's home, as a shell does.

    An address such as s3://bucket/runs gives a `RemotePath`.
    """
    if not isinstance(path, PATH_TYPES):
        raise TrajframeError(f"a path is text or a Path, not {type(path).__name__}.")
    if isinstance(path, RemotePath):
        return path
    if remote := RemotePath.parse(os.fsdecode(path), storage_options):
        return remote
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for a file named ~a.csv)
    try:
        expanded.stat()
    except ValueError:
        raise PathError(expanded, f"{str(expanded)!r} cannot be a path", "Check how it is spelt") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES):
            raise PathError(expanded, f"cannot reach {expanded}: {error.strerror}", "Give another path") from None
    return expanded


def real_path(path: AnyPath) -> AnyPath:
    """`path` with its links followed. Unlike `Path.resolve`, it does not raise where they form a loop."""
    return path if isinstance(path, RemotePath) else Path(os.path.realpath(path))


def is_within(path: AnyPath, folder: AnyPath) -> bool:
    """Unlike `Path.is_relative_to`, this takes a local path beside a remote one."""
    if isinstance(path, RemotePath) or isinstance(folder, RemotePath):
        return bool(folder.parts) and path.parts[: len(folder.parts)] == folder.parts
    return path.is_relative_to(folder)


def exists(path: AnyPath) -> bool:
    """Whether the name is taken, be it by a link to nothing."""
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error with a remedy."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        other = phrase(python="another place", shell=f"another {option('out')}")
        remedy = f"Free some space, or choose {other}" if full else f"Choose {other}"
        problem = f"cannot write {path}: {cause}"
        raise PathError(user_path(path), problem, f"{remedy}; what was already stored is intact") from error


@contextmanager
def atomic_file(path: AnyPath, *, replace: bool = False) -> Iterator[Path]:
    """Yield a hidden name to write to. On success that file is synced and becomes `path`; else it is removed."""
    if isinstance(path, RemotePath):
        with writing(path), tempfile.TemporaryDirectory(prefix="trajframe-") as scratch:
            yield (local := Path(scratch, path.name))
            upload(local, path, replace=replace)
        return
    # The name must not end in .parquet: a glob reads hidden files too.
    temporary = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with writing(path):
            yield temporary
            _sync(temporary, os.O_RDWR)
            if replace:
                _replace(temporary, path)
            else:
                _link(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    sync_folder(path.parent)


def upload(local: Path, path: RemotePath, *, replace: bool = False) -> None:
    """Publish a local file at the remote `path`."""
    if not path.create(local, replace=replace):
        raise PathError(path, f"{path} already exists, and nothing is replaced", f"Choose another {option('out')}")
    if path.name in (part_name(0), part_name(0, 0, 0)):
        release_run_folder(path.parent)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # a mount that has no fsync
            raise
    finally:
        os.close(descriptor)


def _replace(temporary: Path, path: Path) -> None:
    """Windows refuses while another process has either file open, as a reader or a virus scanner briefly does."""
    for _ in range(50 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(0.1)
    temporary.replace(path)


def _link(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except OSError:
        if not exists(path):  # a file system with no hard links
            temporary.rename(path)
        elif not path.samefile(temporary):  # NFS repeats a request whose answer was lost, and finds its own link
            raise


def remove_temporaries(run: AnyPath) -> None:
    """Remove what a killed writer left half written. Nothing else may be writing to `run`."""
    if isinstance(run, RemotePath):
        return release_run_folder(run)
    for leftover in run.rglob(".*.tmp"):
        with suppress(OSError):
            leftover.unlink()


def safe_name(text: str) -> str:
    """`text` as part of a run's name."""
    return re.sub(r"[^\w.-]+", "-", text).strip("._-")[:100] or "run"


def new_run_name(env: str | None, seed: int | None) -> str:
    return "-".join([safe_name(env or ""), *([] if seed is None else [f"s{seed}"]), secrets.token_hex(3)])


def check_run_name(name: str) -> str:
    """Refuse a name that is no single folder, or that Parquet readers skip or take for a partition."""
    if not name.strip() or name[0] in "._" or re.search(r"[/\\=\x00-\x1f]", name) or len(name.encode()) > 200:
        raise TrajframeError(
            f"{name!r} cannot name a run. Use up to 200 characters, with no '/', '\\' or '=', and no '.' or '_' first."
        )
    return name


def free_run_folder(out: StrPath, name: str) -> AnyPath:
    """`out/name`, which must not exist, and must not be inside a run. Only `out` is made."""
    folder = user_path(out) / check_run_name(name)
    require_writable(folder)
    require_outside_runs(folder)
    if folder.parent.is_file():
        raise PathError(folder.parent, f"{folder.parent} is a file, not a folder", f"Choose another {option('out')}")
    if exists(folder):
        raise RunExists(folder)
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    return folder


def claim_run_folder(out: StrPath, name: str) -> AnyPath:
    """Make the `free_run_folder`. Of several processes that ask at once, one succeeds."""
    folder = free_run_folder(out, name)
    if isinstance(folder, RemotePath):
        if not (folder / _CLAIM).create(b""):
            raise RunExists(folder)
        if len(folder.files(most=2)) > 1:  # another writer has meanwhile claimed it, published and let go
            release_run_folder(folder)
            raise RunExists(folder)
        return folder
    with writing(folder):
        try:
            folder.mkdir()
        except FileExistsError:
            raise RunExists(folder) from None
    return folder


def release_run_folder(folder: AnyPath) -> None:
    """Undo `claim_run_folder`. A folder that has files stays."""
    with suppress(OSError, RemoteError):
        if isinstance(folder, RemotePath):
            (folder / _CLAIM).unlink()
        else:
            folder.rmdir()


def require_outside_runs(path: AnyPath) -> None:
    # Credentials often reach no higher than the folder that they are for.
    real = real_path(path)
    parents: Sequence[AnyPath] = [real.parent] if isinstance(real, RemotePath) else real.parents
    if run := next(filter(_is_run, parents), None):
        raise PathError(run, f"{run} is a run, and nothing is written into one", f"Choose another {option('out')}")


def _is_run(folder: AnyPath) -> bool:
    marks = (part_name(0), part_name(0, 0, 0), f"{TRAIN_FOLDER}/{METRICS_FILE}")
    return any(exists(folder / mark) for mark in marks)


def part_name(number: int, block: int | None = None, within_block: int = 0) -> str:
    """The name of a run's `number`th file, or of one of those that a block of lanes writes in its place."""
    return f"part-{number:06d}{'' if block is None else f'-{block:04d}-{within_block:06d}'}.parquet"


def numbered_parts(run: AnyPath) -> dict[AnyPath, tuple[int, ...]]:
    """The files that `part_name` named, in order, each with its numbers."""
    paths: list[AnyPath] = list(run.glob("part-*.parquet"))
    matches = {path: re.match(r"part-(\d+)(?:-(\d+)-(\d+))?", path.name) for path in sorted(paths, key=str)}
    return {path: tuple(map(int, filter(None, match.groups()))) for path, match in matches.items() if match}


def block_parts(run: AnyPath, number: int, block: int) -> list[AnyPath]:
    """The files that a block of lanes has written in place of the run's `number`th."""
    return [path for path, numbers in numbered_parts(run).items() if numbers[:2] == (number, block)]


def remove_unstarted(run: Path) -> None:
    """Remove a training run that was killed as it started, and has left only its folders and its lock."""
    if [path.name for path in sorted(run.rglob("*"))] in ([], [TRAIN_FOLDER], [TRAIN_FOLDER, _LOCK_FILE]):
        with suppress(OSError):
            (run / TRAIN_FOLDER / _LOCK_FILE).unlink(missing_ok=True)
            (run / TRAIN_FOLDER).rmdir()
        with suppress(OSError):
            run.rmdir()


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Be a training run's only writer. The system drops the lock when its holder dies."""
    with writing(run):
        (run / TRAIN_FOLDER).mkdir(exist_ok=True)
        file = (run / TRAIN_FOLDER / _LOCK_FILE).open("ab")
    with file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise PathError(run, f"{run} is locked: another process is training it", "Stop that one first") from None
        except OSError:  # some cluster file systems have no locks; files are still never replaced
            pass
        yield


def file_to_write(out: StrPath, what: str, suffixes: Collection[str]) -> AnyPath:
    """Where the user wants a chart or a table, checked before the work begins."""
    path = user_path(out)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise TrajframeError(f"cannot write {what} to {path}. Name a file that ends in {' or '.join(suffixes)}.")
    require_writable(path)
    require_outside_runs(path)
    return path


def replace_file(path: AnyPath, content: bytes) -> AnyPath:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, replace=True) as temporary:
        temporary.write_bytes(content)
    return path
