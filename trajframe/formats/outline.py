"""A second pass over raw tables, for what must be known of the whole before any episode can be cut out.

A stream is the rows that share a run, environment, lane, episode id and file, as far as those tell episodes apart.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import polars as pl

from trajframe.formats.roles import role_column

FILE = "__file"
LANE, START = role_column("lane"), role_column("start")
END_FLAGS = ("done", "terminated", "truncated")
MARKERS = ("episode", "step", "start", *END_FLAGS)


@dataclass(frozen=True)
class Outline:
    """`streams` has each stream's `keys` and its `last_chunk`; `envs` has each run's environment.

    `is_clock` says that the step counter runs on from one episode into the next; `keeps_ids` that the ids are
    integers that tell a run's episodes apart.
    """

    keys: list[str]
    streams: pl.DataFrame
    envs: dict[str, str | None]
    lowest_step: int
    is_clock: bool
    keeps_ids: bool
    is_interleaved: bool

    def first_row_of_stream(self, rows: pl.DataFrame) -> pl.Series:
        return rows.select(self.keys).with_row_index("row").select(pl.min("row").over(self.keys)).to_series()


def has_ended(rows: pl.DataFrame) -> pl.Series:
    flags = [name for name in END_FLAGS if name in rows.columns]
    return rows.select(pl.any_horizontal(pl.repeat(False, pl.len()), *flags)).to_series()


def outline(chunks: Iterable[pl.DataFrame], roles: Collection[str], *, files_continue: bool) -> Outline:
    """`chunks` have `run`, FILE, and the columns of those among `roles` that mark episodes, lanes or environments."""
    keys = [role_column(role) for role in ("run", "env", "lane", "episode") if role == "run" or role in roles]
    summaries, counter, rows = [], _Counter([key for key in keys if key != "episode"]), 0
    for index, chunk in enumerate(chunks):
        unknown = {} if "step" in roles else {"step": pl.lit(None, pl.Int64)}
        chunk = chunk.with_columns(**unknown, ended=has_ended(chunk), row=pl.int_range(rows, rows + chunk.height))
        rows += chunk.height
        spans = chunk.with_columns(
            low="step", high="step", first_row="row", last_row="row", last_chunk=index, rows=pl.lit(1, pl.Int64)
        )
        summaries.append(_spans(spans, [*keys, FILE]))
        if "step" in roles:
            counter.watch(chunk)
    in_files = _spans(pl.concat(summaries), [*keys, FILE])
    if not files_continue or not set(MARKERS) & set(roles) or ("episode" in roles and _restart(in_files, keys, roles)):
        keys.append(FILE)
    streams = _spans(in_files, keys)
    if "episode" in roles:
        apart = [key for key in keys if key in ("run", FILE)]
        counter.runs_on = bool(streams.select((pl.max("low") > pl.min("high")).over(apart).any()).item())
    has_integer_ids = "episode" in roles and streams["episode"].dtype == pl.Int64
    return Outline(
        keys=keys,
        streams=streams.select(*keys, "last_chunk"),
        envs=_envs(streams),
        lowest_step=streams.select(pl.min("low").fill_null(0)).item(),
        is_clock=counter.runs_on and not counter.falls,
        keeps_ids=has_integer_ids and not streams.select("run", "episode").is_duplicated().any(),
        is_interleaved=(streams["last_row"] - streams["first_row"] >= streams["rows"]).any(),
    )


def _spans(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    return rows.group_by(keys, maintain_order=True).agg(
        pl.min("low", "first_row"),
        pl.max("high", "last_row", "last_chunk", "ended"),
        pl.sum("rows"),
    )


def _envs(streams: pl.DataFrame) -> dict[str, str | None]:
    env = pl.col("env") if "env" in streams.columns else pl.lit(None, pl.String)
    found = streams.select("run", env=env).group_by("run", maintain_order=True).agg(pl.col("env").unique())
    return {run: envs[0] if len(envs) == 1 else None for run, envs in found.rows()}


def _restart(in_files: pl.DataFrame, keys: list[str], roles: Collection[str]) -> bool:
    """Whether each file has ids of its own: one comes again in a later file, and not as the rest of its episode."""
    opens_file = pl.col("first_row") == pl.min("first_row").over(FILE)
    spans = in_files.with_columns(opens_file=opens_file).sort(*keys, FILE)
    if "step" in roles:
        goes_on = (pl.col("low") == pl.col("high").shift() + 1).fill_null(True)
    elif set(END_FLAGS) & set(roles):
        goes_on = ~pl.col("ended").shift()
    else:
        goes_on = (pl.col("first_row") == pl.col("last_row").shift() + 1) & ~pl.col("opens_file").shift()
    comes_again = pl.all_horizontal(pl.col(key).eq_missing(pl.col(key).shift()) for key in keys)
    return bool(spans.select((comes_again & ~goes_on).any()).item())


class _Counter:
    """Whether the step counter ever falls within a lane, and whether it rises past an episode's end."""

    def __init__(self, lanes: list[str]) -> None:
        self._lanes = [*lanes, FILE]
        self._latest: list[pl.DataFrame] = []
        self.falls = self.runs_on = False

    def watch(self, chunk: pl.DataFrame) -> None:
        if self.falls:
            return
        rows = pl.concat([*self._latest, chunk.drop_nulls("step")])
        rise = pl.col("step").diff().over(self._lanes)
        begins = pl.col("ended").shift().over(self._lanes) | (pl.col(START) if START in rows.columns else False)
        self.falls, rose = rows.select(fell=(rise < 0).any(), rose=((rise > 0) & begins).any()).row(0)
        self.runs_on |= rose
        self._latest = [rows.unique(self._lanes, keep="last", maintain_order=True)]
