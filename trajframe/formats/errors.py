"""What can be wrong with a source, as errors that carry their facts, and the wording that they share."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from trajframe.errors import TrajframeError, phrase
from trajframe.store.files import AnyPath
from trajframe.table.boundaries import Breakage, BrokenEpisode

# A file, or what a table in memory is called.
Origin: TypeAlias = Path | str
# Is told of a file or folder that cannot be read, where reading is to go on without it.
OnError: TypeAlias = Callable[[AnyPath, TrajframeError], None]
_LFS_HEADER = b"version https://git-lfs."


class Place(NamedTuple):
    """A line or a row, as `unit` says."""

    origin: Origin
    unit: str
    line: int

    @property
    def file(self) -> Path | None:
        return self.origin if isinstance(self.origin, Path) else None

    def __str__(self) -> str:
        return f"{self.origin}, {self.unit} {self.line}"


class SourceError(TrajframeError):
    """A source cannot be read as steps. `problem` has no full stop; `remedy` is whole sentences, or empty."""

    def __init__(self, problem: str, remedy: str = "", place: Place | None = None) -> None:
        self.problem, self.remedy, self.place = problem if place is None else f"{place}: {problem}", remedy, place
        super().__init__(f"{self.problem}. {remedy}".rstrip())


class NotSteps(SourceError):
    """A file holds something other than steps. In a folder it is passed over."""


class BrokenSourceEpisode(SourceError, BrokenEpisode):
    """The row at `place` does not follow the one before it in its episode."""

    def __init__(self, kind: Breakage, problem: str, remedy: str, place: Place) -> None:
        super().__init__(problem, remedy, place)
        self.kind = kind


class BadCell(SourceError):
    """A cell of `column` does not fit the `role` that the column plays."""

    def __init__(self, place: Place, role: str, column: str, fault: str) -> None:
        or_none = "" if role == "reward" else f" (or none, with {column_option(role, None)})"
        remedy = f"Fix the cell, or choose another column with {column_option(role)}{or_none}."
        super().__init__(f"{column} {fault}", remedy, place)
        self.role, self.column = role, column


def refuse_lfs_pointer(path: AnyPath) -> None:
    with suppress(OSError):  # the file's reader reports it
        if isinstance(path, Path) and 0 < path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_HEADER):
            raise SourceError(f"{path} is a Git LFS pointer, not the data", "Run `git lfs pull` in its repository.")


@contextmanager
def reading(path: Path, kind: str, *others: type[BaseException]) -> Iterator[None]:
    """Turn a library's complaint about `path` into an error with a remedy."""
    try:
        refuse_lfs_pointer(path)
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise SourceError(f"cannot read {path}: {error.strerror or error}") from error
    except (OSError, EOFError, ValueError, pa.ArrowException, *others) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        problem = f"cannot read {path}: it is damaged or not {kind} ({cause})"
        raise SourceError(problem, "Restore it or move it away.") from error


@contextmanager
def reporting(path: AnyPath, on_error: OnError | None) -> Iterator[None]:
    """Give an error to `on_error` and go on, or raise it if there is none."""
    try:
        yield
    except TrajframeError as error:
        if on_error is None:
            raise
        on_error(path, error)


def column_option(role: str, name: str | None = "NAME") -> str:
    """How the caller gives a role to a column, or to none."""
    quoted = "None" if name is None else json.dumps(name, ensure_ascii=False)
    return phrase(python=f'columns={{"{role}": {quoted}}}', shell="--column " + shlex.quote(f"{role}={name or ''}"))


def shown(cell: object) -> str:
    text = repr(cell)
    return text if len(text) <= 60 else f"{text[:56]} …"


def listed(names: Iterable[object], most: int = 20) -> str:
    texts = [str(name)[:300] for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
