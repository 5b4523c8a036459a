"""Addresses such as s3://bucket/runs, as a type that has those methods of `Path` that runs need."""

import io
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import total_ordering
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple, NoReturn, TypeAlias
from urllib.parse import unquote

from trajframe.errors import TrajframeError
from trajframe.store.services import Bucket, Service, ServiceFailure, Stored, service
from trajframe.store.storage_options import Options, normalized

StorageOptions: TypeAlias = Mapping[str, Any] | None

_BUCKETS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "azure": "az",
    "abfs": "abfs",
    "abfss": "abfss",
}
_WEB = ("http", "https")
# pathlib turns the two slashes into one, and on Windows each slash into a backslash.
_ADDRESS = re.compile(rf"([a-z][a-z0-9+]+)(?=://)://(.*)|({'|'.join([*_BUCKETS, *_WEB, 'hf'])}):[/\\](.*)", re.DOTALL)
# Parquet's footer lies in about this many bytes at a file's end, and several readers want it.
_TAIL_BYTES = 2**16
_COPY_BYTES = 32 * 2**20
# Each waits on the network and not on a core.
REQUESTS_AT_ONCE = 16


class RemoteError(TrajframeError):
    """A service failed, which says nothing about the file."""


class _Status(NamedTuple):
    st_size: int


@total_ordering
@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or folder in object storage or on the web.

    It carries its credentials to the workers, and never shows them. A folder is whatever has objects below it.
    `known` is what a listing has said of a file.
    """

    root: str
    names: tuple[str, ...]
    options: Options = field(compare=False)
    known: Stored | None = field(default=None, compare=False)
    _tail: list[bytes] = field(default_factory=list, compare=False)

    @classmethod
    def parse(cls, text: str, options: StorageOptions = None) -> "RemotePath | None":
        """None for a local path."""
        if not (match := _ADDRESS.fullmatch(text)):
            return None
        scheme, rest = match[1] or match[3], match[2] or match[4] or ""
        if text[len(scheme) + 1] == "\\":
            rest = rest.replace("\\", "/")
        if scheme not in (*_BUCKETS, *_WEB, "hf"):
            raise TrajframeError(
                f"{scheme}:// is not supported. Use a local path, s3://, gs://, az://, https:// or hf://."
            )
        rest, mark, query = rest.partition("#")[0].partition("?") if scheme in _WEB else (rest, "", "")
        names = [name for name in rest.split("/") if name not in ("", ".")]
        depth = 1 if scheme != "hf" else 3 if names[:1] in (["datasets"], ["spaces"]) else 2
        if scheme in _BUCKETS and names and ":" in names[0]:
            raise TrajframeError("an address cannot hold credentials. Set them in the environment or storage_options.")
        if len(names) < depth or ".." in names:
            example = "hf://datasets/OWNER/NAME/FOLDER" if scheme == "hf" else f"{scheme}://BUCKET/FOLDER"
            raise TrajframeError(f"an address has the form {example}, with no '..' in it.")
        root = f"{_BUCKETS.get(scheme, scheme)}://{'/'.join(names[:depth])}{mark}{query}"
        return cls(root, tuple(names[depth:]), normalized(options))

    @property
    def parts(self) -> tuple[str, ...]:
        """A web address loses its password and its query, which may be a signature."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.root) if self.root.startswith(_WEB) else self.root, *self.names

    def __str__(self) -> str:
        return "/".join(self.parts)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    if not TYPE_CHECKING:  # so that mypy, too, refuses a RemotePath where a local path is needed

        def __fspath__(self) -> NoReturn:
            raise TrajframeError(f"{self} is not on this machine, and this needs a local path.")

    def __lt__(self, other: "RemotePath | Path") -> bool:
        return self.parts < other.parts

    def _at(self, names: tuple[str, ...], known: Stored | None = None) -> "RemotePath":
        return replace(self, names=names, known=known, _tail=[])

    def __truediv__(self, relative: str | Path) -> "RemotePath":
        return self._at((*self.names, *PurePosixPath(*Path(relative).parts).parts))

    @property
    def parent(self) -> "RemotePath":
        return self._at(self.names[:-1])

    @property
    def name(self) -> str:
        """A web address keeps its escapes, but its name is spelt out, apart from any slash."""
        name = self.parts[-1].rpartition("/")[2]
        return re.sub(r"[/\\]", "-", unquote(name)) if self.root.startswith(_WEB) else name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    @property
    def _key(self) -> str:
        return "/".join(self.names)

    @contextmanager
    def _service(self, verb: str) -> Iterator[Service]:
        try:
            yield service(self.root, self.options)
        except ServiceFailure as failure:
            service.cache_clear()  # so that another try reads credentials that have been renewed meanwhile
            raise RemoteError(f"cannot {verb} {self}: {failure.cause}. {failure.remedy}.") from None

    def _find(self) -> Stored | None:
        if self.known is not None or not self.names:
            return self.known
        with self._service("reach") as found:
            return found.find(self._key)

    def is_file(self) -> bool:
        return self._find() is not None

    def is_dir(self) -> bool:
        if self.known is not None:
            return False
        with self._service("reach") as found:
            return found.is_folder(self._key)

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def head(self) -> Stored:
        """The object's size and version, from the listing that found it or else from a HEAD request."""
        if (found := self._find()) is None:
            raise RemoteError(f"nothing is at {str(self)!r}.")
        return found

    def as_file(self) -> "RemotePath":
        """This file, which then needs no more requests to tell its size."""
        return self if self.known else self._at(self.names, self.head())

    def stat(self) -> _Status:
        return _Status(self.head().size)

    def files(self, most: int | None = None) -> list["RemotePath"]:
        """Every file below this folder, at any depth."""
        with self._service("list") as found:
            listed = found.below(self._key, most)
        # Consoles mark a folder with an empty object, whose slash the client drops.
        folders = {each.key[:end] for each in listed for end, letter in enumerate(each.key) if letter == "/"}
        return [
            self._at(tuple(each.key.split("/")), each)
            for each in listed
            if each.size or (each.key != self._key and each.key not in folders)
        ]

    def glob(self, pattern: str) -> list["RemotePath"]:
        """The files and folders that match."""
        wanted, depth = tuple(pattern.split("/")), len(self.names)
        found: dict[RemotePath, None] = {}
        for file in self.files():
            ends = (end for end in range(depth + 1, len(file.names) + 1) if _matches(file.names[depth:end], wanted))
            found |= dict.fromkeys(file if end == len(file.names) else self._at(file.names[:end]) for end in ends)
        return list(found)

    def rglob(self, pattern: str) -> list["RemotePath"]:
        return self.glob(f"**/{pattern}")

    def expand(self) -> list["RemotePath"]:
        """What this address names, as a path or else as a glob."""
        fixed = next((depth for depth, name in enumerate(self.names) if re.search(r"[*?[]", name)), None)
        if self.is_dir():
            return [self]
        if (found := self._find()) is not None:
            return [self._at(self.names, found)]
        if self.root.startswith(_WEB):
            raise RemoteError(
                f"no file is at {str(self)!r}. A web address cannot be a folder or a glob: list its files."
            )
        return [] if fixed is None else self._at(self.names[:fixed]).glob("/".join(self.names[fixed:]))

    def tail(self) -> bytes:
        """The file's last bytes, which are fetched once."""
        if not self._tail:
            size = self.stat().st_size
            self._tail.append(self._read(max(0, size - _TAIL_BYTES), size))
        return self._tail[0]

    def read_range(self, start: int, stop: int) -> bytes:
        size = self.stat().st_size
        if start >= (tail := max(0, size - _TAIL_BYTES)):
            return self.tail()[start - tail : stop - tail]
        return self._read(start, min(stop, size))

    def _read(self, start: int, stop: int) -> bytes:
        with self._service("read") as found:
            data = found.read(self._key, start, stop) if start < stop else b""
        if len(data) != max(0, stop - start):
            raise RemoteError(f"{self} has changed since it was opened. Read it again.")
        return data

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        if mode != "rb":
            raise TrajframeError(f"{self} is not on this machine, and opens only as 'rb'.")
        return _RangeReader(self.as_file())

    def read_bytes(self) -> bytes:
        return self.open().read()

    def download(self, local: Path) -> Path:
        local.parent.mkdir(parents=True, exist_ok=True)
        with self.open() as source, local.open("wb") as file:
            shutil.copyfileobj(source, file, _COPY_BYTES)
        return local

    @contextmanager
    def _bucket(self) -> Iterator[Bucket]:
        self.require_writable()
        with self._service("write") as found:
            assert isinstance(found, Bucket)
            yield found

    def require_writable(self) -> None:
        if self.root.partition(":")[0] not in _BUCKETS:
            raise TrajframeError(f"cannot write to {self}. Write to a local folder, s3://, gs:// or az://.")

    def create(self, contents: bytes | Path, *, replace: bool = False) -> bool:
        """Store an object, which appears whole or not at all. Without `replace`, False means that the name is taken."""
        with self._bucket() as bucket:
            if bucket.put(self._key, contents, replace=replace):
                return True
        # A request whose answer was lost is repeated, and then meets its own object.
        with io.BytesIO(contents) if isinstance(contents, bytes) else contents.open("rb") as own:
            if not (size := own.seek(0, io.SEEK_END)) or self.stat().st_size != size:
                return False
            stored, _ = self.open(), own.seek(0)
            return all(stored.read(_COPY_BYTES) == own.read(_COPY_BYTES) for _ in range(0, size, _COPY_BYTES))

    def unlink(self) -> None:
        with self._bucket() as bucket:
            bucket.delete(self._key)

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """There is nothing to make."""
        self.require_writable()


def _matches(names: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """As in a shell, a wildcard passes over hidden names."""
    if not pattern or not names:
        return not names and set(pattern) <= {"**"}
    is_visible = not names[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or (is_visible and _matches(names[1:], pattern))
    return is_visible and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


class _RangeReader(io.RawIOBase, BinaryIO):
    """A remote file that fetches just the bytes that are read."""

    def __init__(self, path: RemotePath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a place before the file's start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        data = self._path.read_range(self._position, self._size if size is None or size < 0 else self._position + size)
        self._position += len(data)
        return data
