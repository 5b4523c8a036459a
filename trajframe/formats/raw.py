"""What each reader gives: a table under the file's own column names, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError
from trajframe.formats.errors import NotSteps as NotSteps
from trajframe.formats.errors import Place
from trajframe.store.info import RunInfo

# The column in which every chunk says where each of its rows came from.
LINE = "__line"


@dataclass(frozen=True)
class RawTable:
    """`chunks` may be called several times.

    `unit` is what LINE counts. A table that `continues` may hold the rest of an episode from the file before it. An
    `exact` one already follows all of the steps table's conventions. In one that `is_buffer`, steps count from 0,
    or from 1 where an episode began earlier. `infos` has the provenance of runs by name.
    """

    label: str
    chunks: Callable[[], Iterable[pl.DataFrame]]
    unit: str = "row"
    continues: bool = True
    exact: bool = False
    decimal_comma: bool = False
    is_buffer: bool = False
    infos: Mapping[str, RunInfo] = field(default_factory=dict)

    def place(self, line: int) -> Place:
        return Place(self.label, self.unit, line)


def numbered(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """`frames` with LINE counting their rows from 0."""
    start = 0
    for frame in frames:
        yield frame.with_columns(pl.int_range(start, start + frame.height, eager=True).alias(LINE))
        start += frame.height


@contextmanager
def reading(path: Path, kind: str, *others: type[BaseException]) -> Iterator[None]:
    """Turn a library's complaint about `path` into an error with a remedy."""
    try:
        yield
    except (OSError, EOFError, ValueError, pa.ArrowException, *others) as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise TrajframeError(f"cannot read {path}: {error.strerror or error}.") from error
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TrajframeError(
            f"cannot read {path}: it is damaged or not {kind} ({cause}). Restore it or move it away."
        ) from error


def shown(cell: object) -> str:
    text = repr(cell)
    return text if len(text) <= 60 else f"{text[:56]} …"


def listed(names: Iterable[object], most: int = 20) -> str:
    texts = [str(name)[:300] for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
