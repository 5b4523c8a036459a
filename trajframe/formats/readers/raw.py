"""Which format a file is in, and what a reader makes of it: a table under its own column names, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from trajframe.formats.errors import NotSteps, Origin, Place, SourceError, reading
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


@dataclass(frozen=True)
class RawTable:
    """`chunks` may be called several times.

    `unit` is what LINE counts. A table that `continues` may hold the rest of an episode from the file before it. An
    `exact` one already follows all of the steps table's conventions. In one that `is_buffer`, steps count from 0,
    or from 1 where an episode began earlier. `infos` has the provenance of runs by name.
    """

    origin: Origin
    chunks: Callable[[], Iterable[pl.DataFrame]]
    unit: str = "row"
    continues: bool = True
    exact: bool = False
    decimal_comma: bool = False
    is_buffer: bool = False
    infos: Mapping[str, RunInfo] = field(default_factory=dict)

    def place(self, line: int) -> Place:
        return Place(self.origin, self.unit, line)


def numbered(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """`frames` with LINE counting their rows from 0."""
    start = 0
    for frame in frames:
        yield frame.with_columns(pl.int_range(start, start + frame.height, eager=True).alias(LINE))
        start += frame.height


@dataclass
class ChunkCache:
    """Keeps the chunks of tables between passes, while they fit in `room` bytes."""

    room: float

    def keep(self, table: RawTable) -> RawTable:
        kept: list[pl.DataFrame] = []

        def read() -> Iterator[pl.DataFrame]:
            seen: list[pl.DataFrame] = []
            size = 0.0
            for chunk in table.chunks():
                seen.append(chunk)
                if (size := size + chunk.estimated_size()) > self.room:
                    seen.clear()
                yield chunk
            self.room -= size if seen else 0
            kept[:] = seen

        return replace(table, chunks=lambda: kept or read())


def _suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix == ".gz" else suffix


def may_hold_steps(path: Path) -> bool:
    return _suffix(path) in _FORMATS


def file_format(path: Path) -> str:
    """By the suffix, else by the first bytes."""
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


def minari_folder(path: Path) -> Path | None:
    """The `data` folder of the Minari dataset that this file belongs to, if any."""
    folder = path.parent.parent if path.parent.name.isdecimal() else path.parent
    is_minaris = path.name in ("metadata.json", "main_data.hdf5") or (
        folder != path.parent and path.stem.startswith("part-")
    )
    if is_minaris and (folder / "metadata.json").is_file():
        return folder if (folder / "main_data.hdf5").is_file() or (folder / "0" / "metadata.json").is_file() else None
    return None
