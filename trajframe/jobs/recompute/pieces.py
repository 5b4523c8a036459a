"""A stored run as pieces that can each be worked on alone, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.errors import TrajframeError
from trajframe.store.parts import Part, StoredRun, damaged
from trajframe.store.writer import FILE_BYTES
from trajframe.table.episode_index import broken_episode
from trajframe.table.schema import with_all_columns

_READ_ERRORS = (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


@dataclass(frozen=True)
class Rows:
    """One run's rows among `length` rows of a file. `is_own` if they are all of a file that trajframe wrote."""

    path: Path
    run: str
    offset: int
    length: int
    is_own: bool

    def scan(self) -> pl.LazyFrame:
        rows = pl.scan_parquet(self.path, glob=False, hive_partitioning=False).slice(self.offset, self.length)
        return rows if self.is_own else rows.filter(pl.col("run").cast(pl.String) == self.run)

    def collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        try:
            return query.collect()
        except _READ_ERRORS as error:
            raise damaged(self.path, error) from error

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """With all the format's columns, null where they are not among `columns`."""
        if not self.is_own:
            query = (
                self.scan() if columns is None else self.scan().select(pl.selectors.by_name(columns, require_all=False))
            )
            return _in_format(self.collect(query).sort("episode", "step"), self)
        try:
            with pa.OSFile(str(self.path)) as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
                names = [name for name in file.schema_arrow.names if name != "run" and name in (columns or [name])]
                # Pieces are the parallelism, and Arrow's own threads take twice the processor time.
                return with_all_columns(file.read(names, use_threads=False), run=self.run, env=None)
        except _READ_ERRORS as error:
            raise damaged(self.path, error) from error


def _in_format(table: pl.DataFrame, rows: Rows) -> pa.Table:
    try:
        return with_all_columns(table.to_arrow(), run=rows.run, env=None)
    except pa.ArrowException as error:
        raise TrajframeError(f"{rows.path} does not fit the steps table ({error}). Use `trajframe convert`.") from error


@dataclass(frozen=True)
class Piece:
    """The rows of one output file. `neighbours` hold more of its `split` episodes: (episode, first step, last step)."""

    number: int
    rows: Rows
    status: str | None
    split: tuple[tuple[int, int, int], ...] = ()
    neighbours: tuple[Rows, ...] = ()

    def context(self, columns: Sequence[str], horizon: int) -> list[pl.DataFrame]:
        """The rows elsewhere that this piece's numbers depend on: up to `horizon` steps past its own."""
        spans = pl.LazyFrame(self.split, dict.fromkeys(("episode", "_first", "_last"), pl.Int64), orient="row")
        tables = []
        for other in self.neighbours:
            rows = other.scan().select(pl.selectors.by_name(columns, require_all=False))
            rows = rows.with_columns(pl.col("episode", "step").cast(pl.Int64)).join(spans, on="episode")
            rows = rows.filter(pl.col("step").is_between("_first", pl.col("_last") + horizon)).drop("_first", "_last")
            tables.append(pl.DataFrame(_in_format(other.collect(rows), other)))
        return tables


def cut_into_pieces(run: StoredRun, horizon: int) -> list[Piece]:
    """A piece for each file, or several for a very large one. The same files always give the same pieces."""
    rows = [(part, stretch) for part in run.parts for stretch in _stretches(part, run.name)]
    pieces = [Piece(number, stretch, None) for number, (_, stretch) in enumerate(rows)]
    pieces[-1] = replace(pieces[-1], status=(last.status if (last := run.parts[-1].footer) else "finished"))
    spans = _split_episodes([piece.rows for piece in pieces])
    if spans is None:
        return pieces
    _require_unbroken(spans, run.name)
    for (number,), own in spans.partition_by("piece", as_dict=True).items():
        near = own.join(spans.filter(pl.col("piece") != number), on="episode").filter(
            pl.col("last_right") >= pl.col("first"), pl.col("first_right") <= pl.col("last") + horizon
        )
        neighbours = tuple(pieces[other].rows for other in near["piece_right"].unique().sort())
        split = tuple(own.select("episode", "first", "last").sort("episode").rows())
        pieces[number] = replace(pieces[number], split=split, neighbours=neighbours)
    return pieces


def _stretches(part: Part, run: str) -> list[Rows]:
    whole = Rows(part.path.absolute(), run, 0, part.rows, is_own=part.footer is not None)
    size = max(1, FILE_BYTES // sum(map(_width, part.schema.types)))
    if part.rows <= (4 * size if whole.is_own else size):
        return [whole]
    return [replace(whole, offset=offset, length=size, is_own=False) for offset in range(0, part.rows, size)]


def _width(kind: pa.DataType) -> int:
    """About the bytes that an entry takes in memory."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * _width(kind.value_type)
    if pa.types.is_struct(kind):
        return sum(_width(field.type) for field in kind)
    return max(int(kind.bit_width) // 8, 1) if pa.types.is_primitive(kind) and not pa.types.is_null(kind) else 16


def _split_episodes(stretches: Sequence[Rows]) -> pl.DataFrame | None:
    """A row for each piece of an episode that has several. Footers are not trusted: other tools copy them."""
    if len(stretches) == 1:
        return None
    episode, step = pl.col("episode").cast(pl.Int64), pl.col("step").cast(pl.Int64)
    low, high = np.array([_episode_range(rows) for rows in stretches]).T
    found = []
    for number, rows in enumerate(stretches):
        lows, highs = np.maximum(low, low[number]), np.minimum(high, high[number])
        if (shared := (lows <= highs) & (np.arange(len(low)) != number)).any():
            lows, highs = lows[shared], highs[shared]
            # In a run cut at arbitrary rows, only the episodes at a file's two edges are candidates.
            is_shared = (
                episode.is_in(lows.tolist()) if (lows == highs).all() else episode.is_between(lows.min(), highs.max())
            )
            query = rows.scan().filter(is_shared).group_by(episode).agg(first=step.min(), last=step.max())
            found.append(rows.collect(query.with_columns(piece=pl.lit(number, pl.Int32))))
    spans = pl.concat(found).filter(pl.col("episode").is_duplicated()) if found else None
    return None if spans is None or spans.is_empty() else spans


def _episode_range(rows: Rows) -> tuple[int, int]:
    episode = pl.col("episode").cast(pl.Int64)
    low, high = rows.collect(rows.scan().select(low=episode.min(), high=episode.max())).row(0)
    return (0, -1) if low is None else (low, high)


def _require_unbroken(spans: pl.DataFrame, run: str) -> None:
    """Refuse a gap between an episode's pieces, as a missing file leaves. Other faults show when it is worked on."""
    reached = pl.col("last").cum_max().shift(1).over("episode")
    gaps = spans.sort("episode", "first").with_columns(reached=reached).filter(pl.col("first") > pl.col("reached") + 1)
    if len(gaps):
        raise broken_episode(run, *gaps.select("episode", "reached", "first").row(0))
