"""A run as pieces that can each be worked on alone, in bounded memory and on any worker, and the work on one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, phrase
from trajframe.jobs.recompute.settings import AdvantageSettings, Estimates
from trajframe.kernels.types import Floats
from trajframe.store.files import AnyPath, exists
from trajframe.store.info import Footer
from trajframe.store.parts import Part, StoredRun, open_part, read_part
from trajframe.store.reading import RowRange, row_ranges
from trajframe.store.splice import copy_part, with_columns
from trajframe.store.writer import write_part
from trajframe.table import arrow
from trajframe.table.boundaries import require_no_holes
from trajframe.table.schema import with_all_columns

Scaling = dict[str, list[float]]


@dataclass(frozen=True)
class Piece:
    """The rows of `run` among `rows`, which make one output file.

    `neighbours` hold more of its `split` episodes, each of which is (episode, first step here, last step here).
    """

    rows: RowRange
    run: str
    split: tuple[tuple[int, int, int], ...] = ()
    neighbours: tuple["Piece", ...] = ()

    @property
    def is_own_file(self) -> bool:
        return self.rows.is_whole and self.rows.part.footer is not None

    def scan(self, columns: Sequence[str] | None) -> pl.LazyFrame:
        rows = self.rows.scan()
        rows = rows if self.rows.part.footer else rows.filter(pl.col("run").cast(pl.String) == self.run)
        return rows if columns is None else rows.select(pl.selectors.by_name(columns, require_all=False))

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """With all the format's columns, null where they are not among `columns`."""
        if not self.is_own_file:
            return self._in_format(arrow.from_polars(self.scan(columns).sort("episode", "step").collect()))
        names = [name for name in self.rows.part.schema.names if name != "run" and name in (columns or [name])]
        # Pieces are the parallelism, and Arrow's own threads take twice the processor time.
        return self._in_format(read_part(self.rows.part.path, names, threads=False))

    def context(self, columns: Sequence[str], horizon: int) -> list[pl.DataFrame]:
        """The rows elsewhere that this piece's numbers depend on: up to `horizon` steps past its own."""
        spans = pl.LazyFrame(self.split, dict.fromkeys(("episode", "_first", "_last"), pl.Int64), orient="row")
        tables = []
        for other in self.neighbours:
            rows = other.scan(columns).with_columns(pl.col("episode", "step").cast(pl.Int64)).join(spans, on="episode")
            rows = rows.filter(pl.col("step").is_between("_first", pl.col("_last") + horizon)).drop("_first", "_last")
            tables.append(pl.DataFrame(other._in_format(arrow.from_polars(rows.collect()))))
        return tables

    def _in_format(self, table: pa.Table) -> pa.Table:
        try:
            return with_all_columns(table, run=self.run, env=None)
        except pa.ArrowException as error:
            raise _unfit(self.rows.part, error) from error


def _unfit(part: Part, cause: object) -> TrajframeError:
    convert = phrase(python="tj.convert", shell="`trajframe convert`")
    return TrajframeError(f"{part.path} does not fit the steps table ({cause}). Use {convert}.")


def cut_into_pieces(run: StoredRun, horizon: int) -> list[Piece]:
    """A piece for each file, or several for a very large one. The same files always give the same pieces."""
    alone = [Piece(rows, run.name) for part in run.parts for rows in row_ranges(part)]
    spans = _split_episodes(alone)
    if spans is None:
        return alone
    # A gap between pieces is what a missing file leaves. Other faults show when a piece is worked on.
    require_no_holes(spans, run.name)
    pieces = list(alone)
    for (number,), own in spans.partition_by("piece", as_dict=True).items():
        near = own.join(spans.filter(pl.col("piece") != number), on="episode").filter(
            pl.col("last_right") >= pl.col("first"), pl.col("first_right") <= pl.col("last") + horizon
        )
        neighbours = tuple(alone[other] for other in near["piece_right"].unique().sort())
        split = tuple(own.select("episode", "first", "last").sort("episode").rows())
        pieces[number] = replace(alone[number], split=split, neighbours=neighbours)
    return pieces


def _split_episodes(pieces: Sequence[Piece]) -> pl.DataFrame | None:
    """A row for each piece of an episode that has several. Footers are not trusted: other tools copy them."""
    if len(pieces) == 1:
        return None
    episode, step = pl.col("episode"), pl.col("step")
    low, high = np.array([_episode_range(piece) for piece in pieces]).T
    found = []
    for number, piece in enumerate(pieces):
        lows, highs = np.maximum(low, low[number]), np.minimum(high, high[number])
        if (shared := (lows <= highs) & (np.arange(len(low)) != number)).any():
            rows = _keys(piece, ["episode", "step"]).filter(episode.is_between(lows[shared].min(), highs[shared].max()))
            found.append(rows.group_by(episode).agg(first=step.min(), last=step.max(), piece=pl.lit(number)))
    spans = pl.concat(found).filter(episode.is_duplicated()) if found else None
    return None if spans is None or spans.is_empty() else spans


def _episode_range(piece: Piece) -> tuple[int, int]:
    low, high = _keys(piece, ["episode"]).select(low=pl.min("episode"), high=pl.max("episode")).row(0)
    return (0, -1) if low is None else (low, high)


def _keys(piece: Piece, names: list[str]) -> pl.DataFrame:
    try:
        return piece.scan(None).select(names).cast(pl.Int64).collect()
    except pl.exceptions.PolarsError as error:
        raise _unfit(piece.rows.part, "episode and step must hold whole numbers") from error


@dataclass(frozen=True)
class PieceJob:
    """One output file. `rows` are a stored piece, or whole episodes that were read from another tool's file."""

    number: int
    path: AnyPath
    footer: Footer
    rows: Piece | pa.Table
    settings: AdvantageSettings
    outdated: Sequence[str]
    scaling: Scaling | None

    def compute(self, columns: Sequence[str] | None = None) -> tuple[pa.Table, Estimates]:
        settings = self.settings
        if not isinstance(self.rows, Piece):
            steps = with_all_columns(self.rows, run=str(self.footer.info.run), env=self.footer.info.env)
            return steps, settings.estimate(steps)
        steps = self.rows.read(columns)
        return steps, settings.estimate(steps, self.rows.context(settings.inputs, settings.horizon))


class PieceResult(NamedTuple):
    """`moments` has the count, mean and sum of squared deviations of the finite advantages, for each γ."""

    number: int
    rows: int
    stand_ins: int = 0
    was_kept: bool = False
    moments: Floats | None = None


def write_piece(job: PieceJob) -> PieceResult:
    """Safe to repeat: a file appears whole or not at all, so one that exists is done."""
    if exists(job.path):
        return PieceResult(job.number, open_part(job.path).rows, was_kept=True)
    source = _file_to_copy(job.rows)
    steps, (columns, stand_ins) = job.compute(job.settings.inputs if source else None)
    added = {column.name: column.to_arrow() for column in columns}
    if job.scaling is not None:
        added["advantage"] = arrow.from_numpy(_standardized(columns["advantage"], job.scaling))
    if source:
        copy_part(source, job.path, job.footer, pa.table(added), job.outdated)
    else:
        write_part(job.path, with_columns(steps, pa.table(added), job.outdated), job.footer)
    return PieceResult(job.number, steps.num_rows, stand_ins)


def _file_to_copy(rows: Piece | pa.Table) -> AnyPath | None:
    """The file that holds just these rows, if its columns are already the format's."""
    if not isinstance(rows, Piece) or not rows.is_own_file:
        return None
    part = rows.rows.part
    in_format = with_all_columns(pa.Table.from_batches([], part.schema), run="", env=None)
    # Through polars, to which Arrow's several forms of a string or a list are one type.
    return part.path if pl.Schema(in_format.schema) == pl.Schema(part.schema) else None


def advantage_moments(job: PieceJob) -> PieceResult:
    advantage = job.compute(job.settings.inputs)[1].columns["advantage"]
    moments = []
    for column in advantage.to_numpy().reshape(len(advantage), len(job.settings.gammas)).T:
        # One NaN would otherwise spread from its episode to the whole run.
        finite = column[np.isfinite(column)]
        moments.append((len(finite), finite.mean(), len(finite) * finite.var()) if len(finite) else (0, 0, 0))
    return PieceResult(job.number, len(advantage), moments=np.array(moments, np.float64).T)


def combine_moments(results: Sequence[PieceResult]) -> Scaling:
    count, mean, squares = np.stack([result.moments for result in results if result.moments is not None], axis=1)
    total = np.maximum(count.sum(axis=0), 1)
    centre = (count * mean).sum(axis=0) / total
    variance = (squares + count * (mean - centre) ** 2).sum(axis=0) / total
    return {"mean": centre.tolist(), "std": np.sqrt(variance).tolist()}


def _standardized(advantage: pl.Series, scaling: Scaling) -> Floats:
    mean, std = np.array(scaling["mean"]), np.array(scaling["std"])
    # A spread that is only rounding must not be blown up to 1.
    standardized: Floats = (advantage.to_numpy() - mean) / np.where(std > 1e-12 * np.abs(mean), std, 1)
    return standardized
