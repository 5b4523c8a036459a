"""Which format a file is in, and what a reader makes of it: columns under their own names, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.formats.errors import NotSteps, Origin, Place, SourceError, reading
from trajframe.formats.names import Options
from trajframe.store.info import RunInfo

# The column in which every chunk says where each of its rows came from.
LINE = "__line"

_SUFFIXES = {
    "delimited": (".csv", ".tsv", ".tab"),
    "json": (".jsonl", ".ndjson", ".json"),
    "columnar": (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
    "npz": (".npz",),
    "hdf5": (".hdf5", ".h5", ".hdf"),
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_SIGNATURES = {b"PAR1": "columnar", b"ARROW1": "columnar", b"\x89HDF": "hdf5", b"{": "json"}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


class Sliceable(Protocol):
    """A NumPy array, or one in a file, which is sliced from its start to its end."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: Any, /) -> NDArray[Any]: ...


NamedArrays: TypeAlias = Mapping[str, Sliceable]


@dataclass(frozen=True)
class Raw:
    """The columns of a file or of an object in memory, and the caller's `options` for reading them.

    chunks, open: a table's rows, or else named arrays. Either may be called several times.
    shapes: of every array. A table's columns have one axis, whose length is not known.
    unit: what LINE counts.
    continues: whether it may hold the rest of an episode from the file before it.
    has_wrapped: whether it is a ring buffer whose oldest rows, perhaps an episode's first, have been overwritten.
    is_unrolled: whether lists of steps have already become rows.
    skipped, kept: the pickled columns, which are left out; and those that stay as they are, whatever their names.
    infos: the provenance of its runs by name. Where that is known, the types are already the right ones.
    """

    origin: Origin
    options: Options
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    chunks: Callable[[], Iterable[pl.DataFrame]] | None = None
    open: Callable[[], AbstractContextManager[NamedArrays]] = lambda: nullcontext({})
    unit: str = "row"
    continues: bool = True
    has_wrapped: bool = False
    is_unrolled: bool = False
    decimal_comma: bool = False
    skipped: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    infos: Mapping[str, RunInfo] = field(default_factory=dict)

    def place(self, line: int) -> Place:
        return Place(self.origin, self.unit, line)

    def has(self, *names: str) -> bool:
        return all(name in self.shapes for name in names)

    def by_role(self) -> dict[str, str]:
        return self.options.by_role(self.shapes)

    def whole(self, name: str) -> NDArray[Any]:
        with self.open() as arrays:
            return np.asanyarray(arrays[name][slice(None) if self.shapes[name] else ()])


def numbered(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """`frames` with LINE counting their rows from 0."""
    start = 0
    for frame in frames:
        yield frame.with_columns(pl.int_range(start, start + frame.height, eager=True).alias(LINE))
        start += frame.height


def _suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix == ".gz" else suffix


def may_hold_steps(path: Path) -> bool:
    return _suffix(path) in _FORMATS


def file_format(path: Path) -> str:
    """By the suffix, else by the first bytes."""
    if path.is_dir():
        return "tensordict" if _is_tensordict(path) else "minari"
    if may_hold_steps(path):
        return _FORMATS[_suffix(path)]
    with reading(path, "a file"), path.open("rb") as file:
        head = file.read(8)
    if _suffix(path) in _PICKLES or head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise SourceError(
            f"{path} is pickled, and pickles are never loaded",
            "If you trust the file, load it yourself and give its arrays or episodes to tj.as_steps.",
        )
    if _suffix(path) in (".xlsx", ".xls", ".ods"):
        raise NotSteps(f"{path} is a spreadsheet", "Save it as CSV.")
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), "delimited")


def dataset_folder(path: Path) -> Path | None:
    """The folder that is read as one thing, if this file is in one: Minari's `data`, or a saved TensorDict."""
    if nested := list(takewhile(_is_tensordict, path.parents)):
        return nested[-1]
    folder = path.parent.parent if path.parent.name.isdecimal() else path.parent
    is_piece = folder != path.parent and path.stem.startswith("part-")
    if (is_piece or path.name in ("metadata.json", "main_data.hdf5")) and (folder / "metadata.json").is_file():
        return folder if (folder / "main_data.hdf5").is_file() or (folder / "0" / "metadata.json").is_file() else None
    return None


def _is_tensordict(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and any(folder.glob("*.memmap"))
