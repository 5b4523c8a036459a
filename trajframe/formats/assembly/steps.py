"""A layout's rows as steps: every column in its role, whole episodes, their flags and their final states."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import counted, note, option, warn
from trajframe.formats.assembly.cutting import (
    BEGINS,
    CLOSING,
    FILE,
    IS_LAST,
    SERIES,
    Conventions,
    cut_episodes,
    find_streams,
)
from trajframe.formats.assembly.evidence import Evidence, holds_episodes, next_state_column, sole_markers
from trajframe.formats.assembly.fillers import extra_row_shown, is_continuous
from trajframe.formats.assembly.roles import RoleParser, role_column
from trajframe.formats.errors import BadCell, NotSteps, Origin, SourceError, column_option, listed
from trajframe.formats.layouts.base import Rows
from trajframe.formats.layouts.conventions import is_blank
from trajframe.formats.names import (
    BUFFER_ROLES,
    LABEL_ROLES,
    MARKER_ROLES,
    ROLES,
    ColumnNames,
    Roles,
    extra_name,
    match_columns,
    role_of,
)
from trajframe.formats.readers.column_types import TypedTable, find_types
from trajframe.formats.readers.raw import LINE
from trajframe.store.info import RunInfo
from trajframe.table import arrow
from trajframe.table.endings import is_stored
from trajframe.table.flags import FLAGS, ends_episode, flags
from trajframe.table.schema import COLUMNS, KEY, final_type, with_all_columns
from trajframe.table.spaces import flatten_states

_NEXT_STATE, _NEXT_VALUE, _PROB = map(role_column, ("next_state", "next_value", "prob"))
_CLOSING_VALUE = "__closing_value"
_WORKING_COLUMNS = {LINE, FILE, SERIES, BEGINS, CLOSING, _CLOSING_VALUE, *map(role_column, ROLES)} - set(COLUMNS)
_MEANINGS = {"start": "the flag of an episode's first step", "prob": "exp(logprob)", "not_done": "the opposite of done"}


@dataclass(frozen=True)
class MatchedTable:
    """`chosen` has the roles that the caller or the layout gave."""

    layout: str
    rows: Rows
    types: TypedTable
    roles: Roles
    chosen: ColumnNames


def match_table(layout: str, rows: Rows) -> MatchedTable:
    """Find what each column is. Raises NotSteps if the table has neither rewards nor states with actions."""
    found, origin, options = find_types(rows.table), rows.table.origin, rows.table.options
    if not found.rows:
        raise NotSteps(f"{origin} has no rows")
    if role := next((role for role in BUFFER_ROLES if options.columns.get(role)), None):
        raise SourceError(f"{origin}: {role} does not apply to this layout or to a table", "Leave it out.")
    names = [name for name in found.schema if name not in found.blank]
    stems = {*names, *(name[:end] for name in names for end, mark in enumerate(name) if mark in "/.")}
    free = stems - set(options.given_names())
    chosen = {role: name for role, name in rows.roles.items() if name is None or name in free} | dict(options.columns)
    numeric = [name for name in names if found.schema[name].is_numeric()]
    try:
        roles = match_columns(names, chosen, origin, numeric=numeric)
    except SourceError as error:  # the options were not meant for a folder's side files
        given = options.without(*LABEL_ROLES, "step").given_names()
        is_aside = {"reward", "action"}.isdisjoint(map(role_of, names)) and stems.isdisjoint(given)
        raise NotSteps(error.problem, error.remedy) if is_aside else error from None
    if "step" not in chosen and str(roles.get("step")) == "t" and "t" in numeric and not found.is_whole("t"):
        del roles["step"]  # seconds
    if not any(roles.keys() >= set(enough) for enough in (["reward"], ["state", "action"], KEY)) and rows.home is None:
        raise NotSteps(
            f"{origin} has no column of rewards that trajframe knows by name",
            f"Name it with {column_option('reward')}; those with values are: {listed(names)}.",
        )
    roles |= sole_markers(found, roles, chosen)
    roles |= {} if "next_state" in chosen else next_state_column(found, roles)
    return MatchedTable(layout, rows, found, roles, chosen)


def _in_series(tables: Sequence[MatchedTable]) -> list[tuple[int, MatchedTable]]:
    """The tables in reading order, each beside a number that it shares with those that it may go on from."""
    said, first = tables[0].rows.table.options.continues, tables[0].rows
    if said is not None or not all(table.rows.link for table in tables):
        is_joined = first.table.continues if said is None else said
        return [(0 if is_joined else file, table) for file, table in enumerate(tables)]
    # A file that was saved again as it grew is there twice.
    own = {link[0]: table for table in sorted(tables, key=lambda table: table.types.rows) if (link := table.rows.link)}
    successors = dict(table.rows.link for table in own.values() if table.rows.link)
    later, found = set(successors.values()), []
    for series, name in enumerate(sorted(own, key=lambda name: (name in later, str(own[name].rows.table.origin)))):
        while name in own:
            found.append((series, own.pop(name)))
            name = successors[name]
    return found


class Assembly:
    """Tables with the same roles as the steps of one run, or of the runs that their `run` column names.

    `envs` has each run's environment.
    """

    def __init__(self, tables: Sequence[MatchedTable], *, name: str, origin: Origin) -> None:
        self._series, self._tables = zip(*_in_series(tables), strict=True)
        self._name, self._has_warned, self._blanks = name, False, Counter[str]()
        first, roles, options = tables[0], dict(tables[0].roles), tables[0].rows.table.options
        self._parser = RoleParser(roles, [table.types for table in tables])
        self._long_rows = "" if options.layout else holds_episodes(first.types, roles)
        self._require_markers(origin)
        is_own = all(str(roles.get(name)) == name for name in (*KEY, *FLAGS))
        is_counted = is_own or first.rows.is_buffer
        keys = [role for role in ("run", "env", "lane", *MARKER_ROLES) if role in roles]
        if roles.keys() & {"valid", "padding"} and next(self._chunks(keys), None) is None:
            raise NotSteps(f"{origin} has only padding")
        self._open_ends = self._join_files(keys)
        self._streams = streams = find_streams(self._markers(keys), self._parser.meanings(), first.rows, is_counted)
        clock = roles.pop("step") if streams.is_clock else None
        if clock and not roles.keys() & {"global_step", "lane"}:
            roles["global_step"] = clock
        is_bare = roles.keys() <= {*KEY, "global_step", "reward"} and "episode" in roles and first.rows.home is None
        if is_bare and streams.ends.height == sum(table.types.rows for table in tables) > 2:
            raise NotSteps(
                f"{origin} has one row for each {roles['episode']} and no states or actions",
                "It lists episodes, not steps. Read it with polars; tj.Recorder stores steps.",
            )
        self.envs = {run if "run" in roles else name: env for run, env in _envs(streams.ends).items()}
        self._rules = Conventions(
            self._parser.meanings(),
            first.rows,
            origin,
            place=lambda file, line: self._tables[file].rows.table.place(line),
            first_step=streams.first_step,
            allows_gaps=is_own,
            wrapped_files=[file for file, table in enumerate(self._tables) if table.rows.table.has_wrapped],
        )
        self._extras = {name: extra_name(name, self._parser.schema) for name in self._parser.extra_columns()}
        if pickled := dict.fromkeys(name for table in tables for name in table.types.pickled):
            note(f"{origin}: skipped {listed(pickled)}, as pickled content is never loaded.")
        values = [role for role in (*keys, "action", "reward") if role in roles]
        if first.rows.alternatives and ("final_row" in roles or first.rows.extra_row or self._may_have_fillers()):
            cut = partial(cut_episodes, self._chunks(values), streams)
            shown = extra_row_shown(cut, self._rules, first.layout)
            self._rules = replace(self._rules, stated=replace(first.rows, extra_row=shown))
        layout = first.rows.alternatives.get(self._rules.stated.extra_row, first.layout)
        said = [*self._reading(clock), *_assumptions(self._rules, streams.has_headless, self._blanks["empty"] > 0)]
        if said or layout != "generic" or not (is_own or isinstance(origin, str)):
            note(" ".join([f"{origin}: read in the {layout} layout.", *said]))

    def _markers(self, keys: list[str]) -> Iterator[pl.DataFrame]:
        """The columns of `keys`. Meanwhile the rewards that could be fillers are counted, or else the actions."""
        watched = [role for role in ("reward", "action") if role in self._parser.roles][:1]
        for chunk in self._chunks([*keys, *watched]):
            for cells in chunk.select(watched):
                self._blanks.update(rows=len(cells), any=int(is_blank(cells).sum()), empty=cells.null_count())
            yield chunk.drop(watched)

    def _may_have_fillers(self) -> bool:
        """A cheap test that spares most tables a pass. Where rewards are mostly 0, only a real-valued action tells."""
        if self._blanks["empty"] or 2 * self._blanks["any"] <= self._blanks["rows"]:
            return self._blanks["any"] > 0
        actions = takewhile(is_continuous, (chunk["action"] for chunk in self._chunks(["action"])))
        return "action" in self._parser.roles and any(is_blank(own).any() for own in actions)

    def _join_files(self, keys: list[str]) -> int:
        """How many separate files end within an episode. They are joined if all their next states lead on."""
        roles, first = self._parser.roles.keys(), self._tables[0].rows
        is_open = first.table.options.continues is None and not first.link and not first.whole_episodes
        if not (is_open and any(self._series) and keys and {*keys} <= {*FLAGS, "not_done"}):
            return 0
        states = ["state", "next_state"] if roles >= {"state", "next_state"} else []
        rows = pl.concat([chunk[[0, -1]] for chunk in self._chunks([*keys, *states])], how="vertical_relaxed")
        is_cut = rows.select((pl.col(FILE).shift(-1) > pl.col(FILE)) & ~ends_episode(rows.schema)).to_series()
        if states and is_cut.any() and rows["state"].dtype == rows[_NEXT_STATE].dtype:
            if rows["state"].shift(-1).eq_missing(rows[_NEXT_STATE]).filter(is_cut).all():
                self._series = (0,) * len(self._tables)
            return 0
        return int(is_cut.sum())

    def _require_markers(self, origin: Origin) -> None:
        roles, time_limit = self._parser.roles, self._tables[0].rows.table.options.time_limit
        if roles.keys() & MARKER_ROLES:
            return
        if self._long_rows and not (time_limit and "reward" in roles):
            raise SourceError(f"{origin}: {self._long_rows}")
        if not (roles.keys() >= {"state", "next_state"} or time_limit or self._tables[1:]):
            raise SourceError(
                f"{origin}: nothing says where episodes end",
                f"Name a column with {column_option('done')} (or as not_done, episode, start, step or next_state), or "
                f"give their length with {option('time_limit')}. The columns are: {listed(self._parser.schema)}.",
            )

    def batches(self) -> Iterator[pa.Table]:
        """Whole episodes with all the format's columns, in the order in which they began."""
        rules, losses, numbered = self._rules, Counter[str](), Counter[str]()
        evidence = Evidence({} if rules.allows_gaps else self._extras, rules, self._tables[0].chosen, self._long_rows)
        for rows in cut_episodes(self._chunks(self._parser.roles, self._extras), self._streams, rules):
            if (has_no_steps := rows[BEGINS] & rows[CLOSING]).any() and (rows := rows.filter(~has_no_steps)).is_empty():
                continue
            steps = _with_flags(_without_closing_rows(rows, rules, losses), rules)
            evidence.watch(steps)
            if not self._streams.keeps_ids:
                steps = self._renumbered(steps, numbered)
            if _PROB in steps.columns:
                steps = steps.with_columns(logprob=pl.col(_PROB).log())
            table = arrow.from_polars(_with_final_value(steps).drop(*_WORKING_COLUMNS, "final_state", strict=False))
            if (final_state := _final_state(steps, rows, rules, losses)) is not None:
                table = table.append_column("final_state", final_state)
            whole = with_all_columns(table, run=self._name, env=rules.stated.table.infos.get("", RunInfo()).env)
            yield whole.set_column(0, "run", table["run"].cast(pa.string())) if "run" in rules.roles else whole
        if not self._has_warned:
            self._has_warned = True
            for doubt in (*_warnings(losses, rules), *evidence.doubts()):
                warn(f"{rules.origin}: {doubt}")

    def _chunks(self, roles: Collection[str], extra_columns: Mapping[str, str] = {}) -> Iterator[pl.DataFrame]:
        run = {} if "run" in roles else {"run": pl.lit(0, pl.Int8)}
        for file, table in enumerate(self._tables):
            for raw in table.types.chunks():
                if (chunk := self._parser.parsed(raw, table.types, roles, extra_columns)).height:
                    yield chunk.with_columns(pl.lit(file).alias(FILE), pl.lit(self._series[file]).alias(SERIES), **run)

    def _renumbered(self, steps: pl.DataFrame, numbered: Counter[str]) -> pl.DataFrame:
        """Each run's episodes numbered on from its count in `numbered`, which is raised. Other ids are kept too."""
        if ids := self._rules.roles.get("episode"):
            steps = steps.rename({"episode": extra_name(str(ids), self._parser.schema)})
        runs = steps["run"].filter(steps[BEGINS])
        given = pl.col("run").replace_strict(numbered, default=0, return_dtype=pl.Int64)
        numbers = runs.to_frame().select(given + pl.int_range(pl.len()).over("run")).to_series()
        numbered.update(dict(runs.value_counts().rows()))
        return steps.with_columns(episode=numbers.gather(steps[BEGINS].cum_sum() - 1))

    def _reading(self, clock: object) -> Iterator[str]:
        """What the user is to be told of how the columns were read, as sentences."""
        rules, has, files = self._rules, self._parser.roles.keys(), len(self._tables)
        named = self._parser.roles.items()
        if renamed := [f"{names} as {_MEANINGS.get(role, role)}" for role, names in named if str(names) != role]:
            yield f"Took {'; '.join(renamed)}."
        if passed_over := [name for name in self._extras if role_of(name) in has - {"lane", "prob", "env"}]:
            yield f"Left {listed(passed_over)} as it is."
        if clock is not None:
            yield f"{clock} runs on from one episode into the next, so steps are counted afresh."
        if rules.first_step:
            yield f"{rules.roles['step']} counts from 1, so 1 is taken off."
        if rules.follows_states:
            yield f"Nothing else says where episodes end, so they do where {rules.roles['next_state']} does not follow."
        elif not has & MARKER_ROLES and not rules.time_limit:
            yield "Nothing else says where episodes end, so each file is one, unfinished."
        elif self._open_ends:
            cut = counted(self._open_ends, "file")
            yield f"An episode is left open in {cut}. If it goes on in the next, give {option('layout', 'continued')}."
        elif len(set(self._series)) < files and not has & {"episode", "step", "start"}:
            yield f"The {files:,} files follow one another, so an episode that one leaves open goes on in the next."
        if self._streams.is_interleaved and has & {"lane", "run", *MARKER_ROLES} == {"episode"}:
            yield (
                f"The rows that share a value of {rules.roles['episode']} are one episode, though they lie apart (if "
                f"ids restart for each seed or worker, name that column with {column_option('run')} or "
                f"{column_option('lane')})."
            )
        if "reward" not in has and not rules.allows_gaps:
            yield f"Found no rewards (name their column with {column_option('reward')})."


def _envs(streams: pl.DataFrame) -> dict[str, str | None]:
    env = pl.col("env") if "env" in streams.columns else pl.lit(None, pl.String)
    found = streams.select("run", env=env).group_by("run", maintain_order=True).agg(pl.col("env").unique())
    return {run: envs[0] if len(envs) == 1 else None for run, envs in found.rows()}


def _without_closing_rows(rows: pl.DataFrame, rules: Conventions, losses: Counter[str]) -> pl.DataFrame:
    """The step before each takes its flags and its value, and is marked CLOSING in its place."""
    if not rows[CLOSING].any():
        return rows
    is_closed = pl.col(CLOSING).shift(-1, fill_value=False)
    taken = [pl.col(name) | (is_closed & pl.col(name).shift(-1)) for name in FLAGS if name in rows.columns]
    taken += [pl.col(name).shift(-1) for name in rules.stated.lagging if name in rows.columns]
    if "value" in rows.columns:
        taken.append(pl.when(is_closed).then(pl.col("value").shift(-1)).alias(_CLOSING_VALUE))
    if "reward" in rows.columns:
        unused = rows["step"] == 0 if "reward" in rules.stated.lagging else rows[CLOSING]
        losses["rewards"] += int((~is_blank(rows["reward"].filter(unused))).sum())
    return rows.with_columns(is_closed, *taken).filter(~rows[CLOSING])


def _with_flags(steps: pl.DataFrame, rules: Conventions) -> pl.DataFrame:
    """With all three flags. The markers and the time limit supply what the table's own do not tell."""
    roles, (done, terminated, truncated) = rules.roles, map(pl.col, FLAGS)
    for role in () if rules.allows_gaps else ("reward", "action", "state"):
        if role in roles and steps[role].has_nulls() and (place := rules.first(steps, pl.col(role).is_null())):
            if role == "state" or (steps[role].is_null() & (steps["step"] > 0)).any():
                raise BadCell(place, role, str(roles[role]), "is empty")
            raise SourceError(
                f"{roles[role]} is empty on an episode's first row",
                f"If that row is only the reset, give {option('layout', 'reset_first')}; if its action is real and "
                f"each reward led to its row's state, {option('layout', 'late_rewards')}. Else fix the cell.",
                place,
            )
    if rules.stated.whole_episodes:
        steps = steps.with_columns(pl.col(name) & IS_LAST for name in FLAGS if name in roles)
    if "terminated" in roles and "final_row" in roles and roles.get("truncated") is roles["final_row"]:
        steps = steps.with_columns(truncated & ~terminated)
    if roles.keys() >= {"done", "terminated"}:
        unexplained = done & ~terminated & ~truncated if "truncated" in roles else False
        if place := rules.first(steps, (terminated & ~done) | unexplained):
            remedy = f"Fix the line, or leave one out, as with {column_option('done', None)}."
            raise SourceError(f"{roles['done']} disagrees with {roles['terminated']}", remedy, place)
    elif "truncated" not in roles and rules.time_limit:
        at_limit = IS_LAST & (pl.col("step") + 1 == rules.time_limit)
        steps = steps.with_columns(truncated=at_limit & ~terminated if "terminated" in roles else at_limit)
    if rules.assumes_ends:
        steps = steps.with_columns(done=IS_LAST)
    steps = steps.with_columns(**flags(steps.schema) | {"done": ends_episode(steps.schema)})
    if rules.stated.whole_episodes:
        steps = steps.with_columns(done=IS_LAST, truncated=truncated | (IS_LAST & ~done))
    return steps


def _with_final_value(steps: pl.DataFrame) -> pl.DataFrame:
    """From a column of its own, the next value or a closing row. Those two give 0 where the episode terminated.

    The next value also counts where `iteration` changes, since the next row's value is another critic's.
    """
    known = [pl.col("final_value").fill_nan(None)] if "final_value" in steps.columns else []
    is_cut = IS_LAST | (pl.col("iteration").diff(-1) != 0) if "iteration" in steps.columns else IS_LAST
    for name, holds in ((_NEXT_VALUE, is_cut), (_CLOSING_VALUE, pl.col(_CLOSING_VALUE).is_not_null())):
        if name in steps.columns:
            known.append(pl.when(holds).then(pl.when("terminated").then(pl.lit(0, pl.Float32)).otherwise(name)))
    return steps.with_columns(final_value=pl.coalesce(known)) if known else steps


def _final_state(steps: pl.DataFrame, rows: pl.DataFrame, rules: Conventions, losses: Counter[str]) -> pa.Array | None:
    """From a column of its own, a closing row, or the next state. That is kept where the next row's differs, too."""
    found: list[tuple[pl.Series, pl.Series]] = []
    with rules.comparing_states():
        if _NEXT_STATE in steps.columns:
            following, wanted = steps[_NEXT_STATE], steps.select(IS_LAST).to_series()
            if "state" in steps.columns:
                differs = following.cast(steps["state"].dtype).ne_missing(steps["state"].shift(-1))
                jumps = differs & following.is_not_null() & ~wanted
                losses["jumps"] += int(jumps.sum())
                wanted |= jumps
            found.append((wanted, following.filter(wanted)))
        if rows.height > steps.height and "state" in rows.columns:
            found.append((steps[CLOSING], rows["state"].filter(rows[CLOSING])))
        if "final_state" in steps.columns:
            found.append((stored := pl.Series(is_stored(steps["final_state"])), steps["final_state"].filter(stored)))
        if not found:
            return None
        kind = final_type(steps.get_column("state", default=found[0][1]).head(0).to_arrow().type)
        values = pa.concat_arrays([flatten_states(arrow.from_polars(own.rechunk())).cast(kind) for _, own in found])
    return arrow.scatter(values, np.concatenate([mask.arg_true().to_numpy() for mask, _ in found]), steps.height)


def _assumptions(rules: Conventions, has_headless: bool, has_empty_rows: bool) -> Iterator[str]:
    """What the user is to be told of the episodes' edges, as sentences."""
    roles, stated = rules.roles, rules.stated
    give_limit = f"If a time limit cut episodes short, give it with {option('time_limit')}."
    if stated.extra_row:
        yield f"Here {stated.extra_row.meaning}."
    elif has_empty_rows and not rules.allows_gaps:
        yield "A row that holds only a state is taken as the final state of its episode."
    if "terminated" not in roles and (rules.assumes_ends or roles.keys() & FLAGS == {"done"}):
        yield "Episodes' ends are counted as terminated."
        which = "so flagged" if "truncated" in roles else "at the time limit"
        yield f"Those {which} count as truncated." if "truncated" in roles or rules.time_limit else give_limit
    if rules.assumes_ends:
        yield "No flag tells whether the last episode was over; it is taken to be."
    if roles.keys() & FLAGS == {"terminated"} and not (rules.time_limit or stated.whole_episodes):
        yield f"No column flags time-outs, so only {roles['terminated']} ends an episode. {give_limit}"
    if (has_headless and not rules.allows_gaps) or rules.wrapped_files:
        how = " Its steps are counted from 1, so a time limit cannot tell its time-out." * (not rules.knows_heads)
        yield f"An episode that began before the table did cannot count as complete.{how}"


def _warnings(losses: Counter[str], rules: Conventions) -> Iterator[str]:
    if count := losses["rewards"]:
        yield (
            f"the reward is not 0 on {counted(count, 'row')} that this layout takes for no step, and is left out. If "
            f"every row is a step, give {option('layout', 'generic')}."
        )
    if count := losses["jumps"]:
        yield (
            f"at {counted(count, 'step')} within episodes, {rules.roles['next_state']} is not the next row's "
            f"{rules.roles['state']}; it is kept there as final_state. If time-outs are not flagged, give "
            f"{option('time_limit')}. If environments are interleaved, name their column with {column_option('lane')}."
        )
