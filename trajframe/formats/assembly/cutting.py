"""Cutting rows into episodes: by ids, end flags, start flags, a counter or a time limit.

A stream is the rows that share a run, environment, lane, episode id and file, as far as those tell episodes apart.
One pass over the markers finds the streams; after it the rows can be cut a few chunks at a time.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from trajframe.errors import option
from trajframe.formats import limits
from trajframe.formats.assembly.roles import role_column
from trajframe.formats.errors import BadCell, BrokenSourceEpisode, Origin, Place, SourceError, column_option
from trajframe.formats.layouts.base import Rows
from trajframe.formats.names import MARKER_ROLES, Roles
from trajframe.formats.readers.raw import LINE
from trajframe.table.boundaries import continues_episode, starts_episode, steps_since
from trajframe.table.flags import FLAGS, ends_episode

# A closing row is no step: it holds only the state that its episode ended in.
FILE, BEGINS, CLOSING, START = "__file", "__begins", "__closing", role_column("start")
# The files of one series go on from one another, as far as the markers bear that out.
SERIES = "__series"

_step, _begins, _closing = pl.col("step"), pl.col(BEGINS), pl.col(CLOSING)
_EXTREMES = pl.min("low", "first_row"), pl.first("started"), pl.max("high", "last_row", "last_chunk", "ended")
IS_LAST = _begins.shift(-1, fill_value=True)


@dataclass(frozen=True)
class Streams:
    """`ends` has each stream's `keys`, its `last_chunk`, and whether it `is_oldest` in its lane.

    `is_clock` says that the step counter runs on from one episode into the next; `keeps_ids` that the ids are
    integers that tell a run's episodes apart.
    """

    keys: list[str]
    ends: pl.DataFrame
    first_step: int
    is_clock: bool
    keeps_ids: bool
    is_interleaved: bool
    has_headless: bool


@dataclass(frozen=True)
class Conventions:
    """How a table's rows are to be read. `place` names a file's line; `first_step` is what the counter starts from.

    A table that `allows_gaps` has the steps table's own keys, and may be null anywhere else, as a stored run may.
    """

    roles: Roles
    stated: Rows
    origin: Origin
    place: Callable[[int, int], Place]
    first_step: int
    allows_gaps: bool
    wrapped_files: list[int]

    @property
    def time_limit(self) -> int | None:
        return self.stated.table.options.time_limit

    def reaches_end(self, ended: pl.Expr) -> pl.Expr:
        """The last rows of the episodes that are over, given the rows with a flag. That may be the row before."""
        flags_all = self.roles.keys() & {"done", "truncated"} and not self.stated.whole_episodes
        return IS_LAST & (ended | (ended.shift(fill_value=False) & ~_begins)) if flags_all else IS_LAST

    @property
    def knows_heads(self) -> bool:
        """If not, an episode that began before the table did is counted from 1, as a stand-in."""
        return "step" in self.roles and (not self.stated.is_buffer or "step" in self.stated.roles)

    @property
    def follows_states(self) -> bool:
        return self.roles.keys() & {*MARKER_ROLES, "state", "next_state"} == {"state", "next_state"}

    @property
    def assumes_ends(self) -> bool:
        """Whether episodes are told apart without any flag that would say that one is over."""
        has_keys = self.follows_states or bool(self.roles.keys() & {"episode", "step", "start"})
        return has_keys and not self.roles.keys() & {"done", "terminated", "final_row"}

    def first(self, rows: pl.DataFrame, fault: pl.Expr) -> Place | None:
        """Where the earliest row with a `fault` came from, if any has one."""
        found = rows.select(pl.col(FILE, LINE).filter(fault))
        return self.place(*found.sort(FILE, LINE).row(0)) if found.height else None

    @contextmanager
    def comparing_states(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pa.ArrowException, ValueError) as error:
            role = "next_state" if "next_state" in self.roles else "final_state"
            raise SourceError(
                f"{self.origin}: {self.roles[role]} does not have the type or shape of {self.roles.get('state')}",
                f"Name the right column with {column_option(role)}, or none with {column_option(role, None)}.",
            ) from error


def find_streams(chunks: Iterable[pl.DataFrame], roles: Collection[str], stated: Rows, is_counted: bool) -> Streams:
    """`chunks` have `run`, FILE, SERIES, and those of `roles` that mark episodes, lanes or environments."""
    keys = [role_column(role) for role in ("run", "env", "lane", "episode") if role == "run" or role in roles]
    lanes = [key for key in keys if key != "episode"]
    summaries, counter, rows = [], _CounterTrend(lanes), 0
    for index, chunk in enumerate(chunks):
        step, row = _step if "step" in roles else pl.lit(None, pl.Int64), pl.int_range(rows, rows + chunk.height)
        chunk = chunk.with_columns(low=step, high=step, first_row=row, last_row=row, last_chunk=index)
        chunk = chunk.with_columns(ended=ends_episode(chunk.schema), started=START if "start" in roles else True)
        rows += chunk.height
        stretches = chunk.group_by(stretch=_changes(keys).cum_sum().set_sorted(), maintain_order=True)
        found = stretches.agg(pl.first(*keys, FILE, SERIES), *_EXTREMES, rows=pl.len().cast(pl.Int64))
        summaries.append(_spans(found, [*keys, FILE, SERIES]))
        if "step" in roles:
            counter.watch(chunk)
    in_files = _spans(pl.concat(summaries), [*keys, FILE, SERIES])

    def keys_given(markers: Collection[str]) -> list[str]:
        restart = "episode" in roles and stated.home is None and _ids_restart(in_files, keys, markers)
        return [*keys, SERIES if markers and not restart else FILE]

    markers = set(MARKER_ROLES).intersection(roles)
    apart = keys_given(markers)
    if "episode" in roles:
        rises = (pl.max("low") > pl.min("high")).over([key for key in apart if key in ("run", FILE, SERIES)])
        counter.runs_on = _spans(in_files, apart).select(rises.any()).item()
    if is_clock := not is_counted and counter.runs_on and not counter.falls:
        apart = keys_given(markers - {"step"})
    spans = _spans(in_files, apart)
    is_oldest = pl.col("first_row") == pl.min("first_row").over([*lanes, apart[-1]])
    first_step = int(spans["low"].min() == 1 and not is_clock and not is_counted)
    return Streams(
        keys=apart,
        ends=spans.select(*apart, "last_chunk", is_oldest=is_oldest),
        first_step=first_step,
        is_clock=is_clock,
        keeps_ids=spans.schema.get("episode") == pl.Int64 and not spans.select("run", "episode").is_duplicated().any(),
        is_interleaved=(spans["last_row"] - spans["first_row"] >= spans["rows"]).any(),
        has_headless=not spans["started"].all() or (not is_clock and (spans["low"] > first_step).any()),
    )


def _spans(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    return rows.group_by(keys, maintain_order=True).agg(*_EXTREMES, pl.sum("rows"))


def _changes(keys: list[str]) -> pl.Expr:
    """Where a stretch of rows of one stream begins. Grouping and joining those is far quicker than doing so by row."""
    return pl.any_horizontal(pl.col(keys).ne_missing(pl.col(keys).shift()))


def _ids_restart(in_files: pl.DataFrame, keys: list[str], markers: Collection[str]) -> bool:
    """Whether each file has ids of its own: one comes again in a later file, and not as the rest of its episode."""
    opens_file = pl.col("first_row") == pl.min("first_row").over(FILE)
    spans = in_files.with_columns(opens_file=opens_file).sort(*keys, FILE)
    if "step" in markers:
        goes_on = (pl.col("low") == pl.col("high").shift() + 1).fill_null(True)
    elif set(FLAGS).intersection(markers):
        goes_on = ~pl.col("ended").shift()
    else:
        goes_on = (pl.col("first_row") == pl.col("last_row").shift() + 1) & ~pl.col("opens_file").shift()
    return bool(spans.select((~_changes(keys) & ~goes_on).any()).item())


class _CounterTrend:
    """Whether the step counter ever falls within a lane, and whether it rises past an episode's end."""

    def __init__(self, lanes: list[str]) -> None:
        self._lanes = [*lanes, FILE]
        self._latest: list[pl.DataFrame] = []
        self.falls = self.runs_on = False

    def watch(self, chunk: pl.DataFrame) -> None:
        if self.falls:
            return
        rows = pl.concat([*self._latest, chunk.drop_nulls("step")])
        rise = _step.diff().over(self._lanes)
        begins = pl.col("ended").shift().over(self._lanes) | (pl.col(START) if START in rows.columns else False)
        self.falls, rose = rows.select(fell=(rise < 0).any(), rose=((rise > 0) & begins).any()).row(0)
        self.runs_on |= rose
        self._latest = [rows.unique(self._lanes, keep="last", maintain_order=True)]


def cut_episodes(chunks: Iterable[pl.DataFrame], streams: Streams, rules: Conventions) -> Iterator[pl.DataFrame]:
    """The rows of whole episodes, each contiguous and in order, with `step`, BEGINS and CLOSING.

    Episodes come in the order in which they began. So rows are held until their episode, and every one that began
    before it, can have no more.
    """
    held: list[pl.DataFrame] = []
    new_bytes = held_bytes = 0.0
    last_chunk = streams.ends["last_chunk"].max()
    for index, chunk in enumerate(chunks):
        held.append(chunk)
        new_bytes += chunk.estimated_size()
        if new_bytes < max(held_bytes, limits.CHUNK_BYTES) and index != last_chunk:
            continue
        rows = pl.concat(held, how="vertical_relaxed", rechunk=False)
        marks = _with_beginnings(_markers(rows, streams, rules, index), rules)
        waits = (pl.col("first_row") >= pl.col("first_row").filter("is_open").min()).fill_null(False)
        rest = _taken(rows, marks.filter(waits)["row"].sort())
        if (marks := marks.filter(~waits)).height:
            marks = _with_steps(marks.with_columns(_closing_rows(rules).alias(CLOSING)), rules)
            _require_unbroken(marks, rules)
            yield _in_order(rows, marks, streams)
        held, held_bytes, new_bytes = [rest], rest.estimated_size(), 0


def _closing_rows(rules: Conventions) -> pl.Expr:
    if rules.stated.lagging:
        return IS_LAST
    is_unmarked = rules.stated.extra_row and "final_row" not in rules.roles
    return _closing | rules.reaches_end(pl.col("done")) if is_unmarked else _closing


def _markers(rows: pl.DataFrame, streams: Streams, rules: Conventions, chunk: int) -> pl.DataFrame:
    """What marks episodes on each `row`, a stream after another. A stream's latest row `is_open` if more is to come."""
    row, changes = pl.int_range(pl.len()), rows.select(_changes(streams.keys)).to_series()
    heads = rows.select(*streams.keys, row=row).filter(changes)
    heads = heads.join(streams.ends, on=streams.keys, how="left", nulls_equal=True, maintain_order="left")
    own = heads.select("is_oldest", stream=pl.min("row").over(streams.keys), is_open=pl.col("last_chunk") > chunk)
    empty = [pl.col(name).is_null() for name in ("reward", "action") if name in rules.roles]
    may_close = empty and "state" in rules.roles and not rules.allows_gaps and not rules.stated.lagging
    only_state = pl.all_horizontal([pl.col("state").is_not_null(), *empty] if may_close else False)
    marks = rows.select(
        FILE,
        LINE,
        *(name for name in ("step", START) if name in rows.columns),
        (pl.col(role_column("final_row")) if "final_row" in rules.roles else only_state).alias(CLOSING),
        row=row,
        done=ends_episode({} if rules.stated.whole_episodes else rows.schema),
    ).hstack(own[changes.cum_sum() - 1])
    by = ["stream", FILE, "step", "row"] if rules.roles.keys() >= {"episode", "step"} else ["stream", "row"]
    stream = pl.col("stream")
    follows = (stream > stream.shift()) | ((stream == stream.shift()) & (pl.col(by[-2]) >= pl.col(by[-2]).shift()))
    is_sorted = marks.select(follows.fill_null(row == 0).all()).item()
    marks = (marks if is_sorted else marks.sort(by, nulls_last=True)).with_columns(
        pl.col("is_open") & stream.ne_missing(stream.shift(-1)), opens_stream=stream.ne_missing(stream.shift())
    )
    return marks.with_columns(done=_jumps(rows, marks, rules)) if rules.follows_states else marks


def _jumps(rows: pl.DataFrame, marks: pl.DataFrame, rules: Conventions) -> pl.Series:
    """Where a next state is not the state on the stream's next row."""
    with rules.comparing_states():
        state, following = rows.select("state", role_column("next_state"))[marks["row"]]
        jumps = following.cast(state.dtype).ne_missing(state.shift(-1))
    jumps &= ~marks["opens_stream"].shift(-1, fill_value=True)
    if jumps.sum() > max(1, 0.5 * len(jumps)) and not rules.time_limit:
        raise SourceError(
            f"{rules.origin}: nothing says where episodes end, and {rules.roles['next_state']} is seldom the next "
            f"row's {rules.roles['state']}",
            f"If environments are interleaved, name their column with {column_option('lane')}. If the rows are "
            f"shuffled, name their ids and order with {column_option('episode')} and {column_option('step')}.",
        )
    return jumps


def _with_beginnings(marks: pl.DataFrame, rules: Conventions) -> pl.DataFrame:
    """With BEGINS, and the `first_row` of each row's episode."""
    roles, opens_stream, done = rules.roles, pl.col("opens_stream"), pl.col("done")
    if "step" in roles:
        if place := rules.first(marks, _step.is_null() & ~_closing):
            raise BadCell(place, "step", str(roles["step"]), "is empty")
        counter = pl.when(_closing).then(_step.shift().fill_null(0) + 1).otherwise(_step)
        marks = marks.with_columns(step=counter - rules.first_step)
    if "episode" in roles:
        return marks.with_columns(opens_stream.alias(BEGINS), first_row="stream")
    ends = done | (_closing & done.shift(fill_value=False))
    flagged = pl.col(START) if "start" in roles else pl.lit(False)
    begins = opens_stream | ((starts_episode(ends, _step if "step" in roles else None) | flagged) & ~_closing)
    if "final_row" in roles:
        begins |= flagged | _closing.shift(fill_value=False)
    if rules.time_limit and roles.keys() & MARKER_ROLES in (set(), {"terminated"}, {"done", "not_done"}):
        begins |= (steps_since(begins) % (rules.time_limit + bool(rules.stated.extra_row)) == 0) & ~_closing
    marks = marks.with_columns(begins.alias(BEGINS)).with_columns(first_row=pl.when(BEGINS).then("row").forward_fill())
    midway = _begins & ~opens_stream & (pl.col(FILE) == pl.col(FILE).shift()) & (_step != 0)
    if "step" in roles and (found := marks.filter(midway).sort("row")).height:
        raise SourceError(
            f"an episode seems to begin where {roles['step']} is {found['step'][0] + rules.first_step}",
            f"If environments are interleaved, name their column with {column_option('lane')} or "
            f"{column_option('episode')}. If {roles['step']} does not count an episode's steps, say so with "
            f"{column_option('step', None)}.",
            rules.first(found, pl.lit(True)),
        )
    return marks


def _with_steps(marks: pl.DataFrame, rules: Conventions) -> pl.DataFrame:
    """An episode that began before the table did is counted from 1, unless it fills the time limit."""
    position = steps_since(_begins)
    if "step" not in rules.roles:
        may_be_overwritten = pl.col("is_oldest") & pl.col(FILE).is_in(rules.wrapped_files)
        is_midway = ~pl.col(START) if "start" in rules.roles else may_be_overwritten
        is_headless = pl.when(_begins).then(pl.col("opens_stream") & is_midway).forward_fill()
        marks = marks.with_columns(step=position + is_headless)
    if rules.time_limit and not rules.knows_heads:
        is_whole = (~_closing).sum().over("first_row") == rules.time_limit
        marks = marks.with_columns(step=pl.when(is_whole).then(position).otherwise(_step))
    return marks


def _require_unbroken(marks: pl.DataFrame, rules: Conventions) -> None:
    needs_step = not (rules.stated.extra_row or "final_row" in rules.roles)
    if place := rules.first(marks, _closing & ((_begins & needs_step) | ~IS_LAST)):
        if final_row := rules.roles.get("final_row"):
            remedy = f"Fix the line, or go by the flags alone, with {column_option('episode', None)}."
            raise SourceError(f"this episode goes on, though {final_row} marks its final state", remedy, place)
        empty = [role for role in ("reward", "action") if role in rules.roles]
        raise SourceError(
            f"{' and '.join(str(rules.roles[role]) for role in empty)} {'are' if empty[1:] else 'is'} empty",
            "Only the line after an episode's last step may hold a state alone. Fix the line, or choose another column "
            f"with {column_option(empty[0])}. If episodes open with one, give {option('layout', 'reset_first')}.",
            place,
        )
    breaks = ~_begins & ~_closing & ~continues_episode(marks.schema)
    if (found := marks.with_columns(earlier=_step.shift()).filter(breaks).sort("row")).height:
        file, line, earlier, later = found.select(FILE, LINE, pl.col("earlier", "step") + rules.first_step).row(0)
        raise _broken_episode(rules, earlier, later, rules.place(file, line))
    limit = rules.time_limit or 2**31 - 1
    if place := rules.first(marks, (_step >= limit) & ~_closing):
        remedy = f"Give the environment's own limit with {option('time_limit')}."
        raise SourceError(f"this episode runs past the time limit of {limit:,} steps", remedy, place)


def _broken_episode(rules: Conventions, earlier: int, later: int, place: Place) -> BrokenSourceEpisode:
    roles = rules.roles
    name, lane, no_ids = roles.get("step"), column_option("lane"), column_option("episode", None)
    if later == earlier:
        remedy = (
            f"Delete the repeat; or, if environments or seeds share ids, name their column with {lane} or "
            f"{column_option('run')}; or do without the ids, with {no_ids}."
        )
        problem = f"this episode already has a row where {name} is {later}"
        return BrokenSourceEpisode("repeated_key", problem, remedy, place)
    if later != earlier + 1:
        remedy = (
            f"Restore the rows between; or name the column of parallel environments with {lane}; "
            f"or, if {name} does not count steps, say so with {column_option('step', None)}."
        )
        return BrokenSourceEpisode("hole", f"{name} goes from {earlier} to {later} within an episode", remedy, place)
    given = [role for role in FLAGS if role in roles]
    remedy = rules.stated.remedy or (
        f"If the flag marks first rows, say {column_option('start')}; if environments or seeds share ids, {lane}; if "
        f"it stays set, as one of success does, {column_option(given[0], None)}; if an id has several episodes, "
        f"{no_ids}."
    )
    flags = " or ".join(str(roles[role]) for role in given)
    problem = f"this episode goes on, though {flags} ended it a step before"
    return BrokenSourceEpisode("step_after_done", problem, remedy, place)


def _in_order(rows: pl.DataFrame, marks: pl.DataFrame, streams: Streams) -> pl.DataFrame:
    """Episodes by their first rows; in a shuffled table, where those mean nothing, by id."""
    is_shuffled = streams.keeps_ids and marks.select(((pl.col("row").diff() < 0) & ~_begins).any()).item()
    by = rows.select("run", "episode")[marks["row"]].get_columns() if is_shuffled else [marks["first_row"]]
    if is_shuffled or not marks["first_row"].is_sorted():
        marks = marks.sort([pl.lit(key) for key in by], maintain_order=True)
    return _taken(rows, marks["row"]).with_columns(marks.select(_step.cast(pl.Int32), BEGINS, CLOSING))


def _taken(rows: pl.DataFrame, order: pl.Series) -> pl.DataFrame:
    """Without a copy, where they lie together."""
    return rows.slice(order[0] if len(order) else 0, len(order)) if (order.diff() == 1).all() else rows[order]
