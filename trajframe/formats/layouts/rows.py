"""The layout that every table ends in: a row for each step, under whatever names, with any markers of episodes."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import counted, note, option, warn
from trajframe.formats.errors import BadCell, NotSteps, Origin, Place, SourceError, column_option, listed
from trajframe.formats.layouts.episodes import BEGINS, CLOSING, FILE, START, Conventions, cut_episodes, find_streams
from trajframe.formats.layouts.roles import RoleParser, riding_name, role_column
from trajframe.formats.names import MARKER_ROLES, ColumnNames, RoleColumns, Roles, match_columns, role_of
from trajframe.formats.readers.column_types import ColumnTypes, find_types
from trajframe.formats.readers.raw import LINE, RawTable
from trajframe.table import arrow
from trajframe.table.flags import FLAGS, ends_episode, flags
from trajframe.table.schema import KEY, final_type, with_all_columns
from trajframe.table.spaces import flatten_states

_LANE, _NEXT_STATE, _NEXT_VALUE, _PROB = map(role_column, ("lane", "next_state", "next_value", "prob"))
_CLOSING_VALUE = "__closing_value"
_WORKING_COLUMNS = (LINE, FILE, BEGINS, CLOSING, START, _CLOSING_VALUE, _LANE, _NEXT_STATE, _NEXT_VALUE, _PROB)
_IS_LAST = pl.col(BEGINS).shift(-1, fill_value=True)
_MEANINGS = {
    "lane": "the index of the parallel environment",
    "start": "the flag of an episode's first step",
    "next_state": "the next state",
    "next_value": "the next state's value",
    "prob": "exp(logprob)",
}


@dataclass(frozen=True)
class MatchedTable:
    raw: RawTable
    types: ColumnTypes
    roles: Roles


@dataclass
class _Assumed:
    """How often each thing was assumed in one pass over the rows."""

    final_states: int = 0
    terminations: int = 0
    headless_episodes: int = 0
    jumps: int = 0


def match_table(table: RawTable, chosen: ColumnNames) -> MatchedTable:
    """Find what each column is. Raises NotSteps if the table has neither rewards nor states with actions."""
    given = {name for names in chosen.values() for name in ([names] if isinstance(names, str) else names or ())}
    found = find_types(table, given)
    if not found.rows:
        raise NotSteps(f"{table.origin} has no rows")
    if list(found.names)[:3] == ["r", "l", "t"] and "reward" not in chosen:
        raise NotSteps(
            f"{table.origin} is a Stable-Baselines3 monitor file, which has a line for each episode and no steps",
            "Record steps with tj.Recorder or tj.SB3Recorder.",
        )
    numeric = [name for name in found.types if found.dtype(name).is_numeric()]
    roles = match_columns(list(found.types), chosen, table.origin, numeric=numeric)
    if "step" not in chosen and str(roles.get("step")) == "t" and "t" in found.fractional:
        del roles["step"]  # seconds
    if "reward" not in roles and not roles.keys() >= {"state", "action"} and not roles.keys() >= set(KEY):
        raise NotSteps(
            f"{table.origin} has no column of rewards that trajframe knows by name",
            f"Name it with {column_option('reward')}; those with values are: {listed(found.types)}.",
        )
    return MatchedTable(table, found, roles)


class RowLayout:
    """Tables with the same roles as the steps of one run, or of the runs that their `run` column names.

    `envs` has each run's environment.
    """

    def __init__(self, tables: Sequence[MatchedTable], *, name: str, origin: Origin, time_limit: int | None) -> None:
        self._tables, self._name, self._has_told = [table.raw for table in tables], name, False
        self._types = types = ColumnTypes()
        for table in tables:
            types.merge(table.types, table.raw.origin)
        roles, raw = dict(tables[0].roles), tables[0].raw
        if not roles.keys() & MARKER_ROLES and time_limit is None and len(tables) == 1:
            raise SourceError(
                f"{origin}: nothing says where episodes end",
                f"Name a column with {column_option('done')} (or as episode, start or step), or give their length "
                f"with {option('time_limit')}. The columns are: {listed(types.types)}.",
            )
        self._parser = RoleParser(roles, types, raw.exact)
        is_own = raw.exact or all(str(roles.get(name)) == name for name in (*KEY, *FLAGS))
        is_counted = is_own or raw.is_buffer
        keys = [role for role in ("run", "env", "lane", *MARKER_ROLES) if role in roles]
        self._streams = streams = find_streams(
            self._chunks(keys, {}), keys, files_continue=raw.continues, may_be_clock=not is_counted
        )
        clock = roles.pop("step") if streams.is_clock else None
        if clock and not roles.keys() & {"global_step", "lane"}:
            roles["global_step"] = clock
        is_bare = roles.keys() <= {*KEY, "global_step", "reward"}
        if is_bare and "episode" in roles and streams.ends.height == types.rows > 2:
            raise SourceError(
                f"{origin} has one row for each {roles['episode']} and no states or actions",
                "It lists episodes, not steps. Read it with polars; tj.Recorder stores steps.",
            )
        self.envs = _envs(streams.ends)
        first_step, knows_heads = int(streams.counts_from_one and not is_counted), "step" in roles and not raw.is_buffer
        self._rules = Conventions(roles, origin, self._place, time_limit, first_step, is_own, knows_heads)
        self._riders = {name: riding_name(name, types.types) for name in self._parser.riders()}
        if said := list(self._reading(clock)):
            note(f"{origin}: {'. '.join([said[0], *map(_as_sentence, said[1:])])}.")

    def batches(self) -> Iterator[pa.Table]:
        """Whole episodes with all the format's columns, in the order in which they began."""
        rules, assumed, numbered = self._rules, _Assumed(), Counter[str]()
        for rows in cut_episodes(self._chunks(rules.roles, self._riders), self._streams, rules):
            steps = _with_flags(_without_closing_rows(rows), rules, assumed)
            assumed.final_states += rows.height - steps.height
            assumed.headless_episodes += int((steps["step"].filter(steps[BEGINS]) > 0).sum())
            if not self._streams.keeps_ids:
                steps = self._renumbered(steps, numbered)
            if _PROB in steps.columns:
                steps = steps.with_columns(logprob=pl.col(_PROB).log())
            table = _with_final_value(steps).drop(*_WORKING_COLUMNS, "final_state", strict=False).to_arrow()
            if (final_state := _final_state(steps, rows, rules, assumed)) is not None:
                table = table.append_column("final_state", final_state)
            yield with_all_columns(table, run="", env=None).set_column(0, "run", table["run"].cast(pa.string()))
        if not self._has_told:
            self._has_told = True
            _tell(assumed, rules)

    def _place(self, file: int, line: int) -> Place:
        return self._tables[file].place(line)

    def _chunks(self, roles: Collection[str], riders: dict[str, str]) -> Iterator[pl.DataFrame]:
        run = {} if "run" in roles else {"run": pl.lit(self._name)}
        for file, table in enumerate(self._tables):
            for raw in (chunk for chunk in table.chunks() if chunk.height):
                columns = [self._parser.column(role, raw, table) for role in roles]
                columns += [self._types.column(raw, name).alias(alias) for name, alias in riders.items()]
                yield pl.DataFrame([raw[LINE], *columns]).with_columns(pl.lit(file).alias(FILE), **run)

    def _renumbered(self, steps: pl.DataFrame, numbered: Counter[str]) -> pl.DataFrame:
        """Each run's episodes numbered on from its count in `numbered`, which is raised. Other ids ride along."""
        if ids := self._rules.roles.get("episode"):
            steps = steps.rename({"episode": riding_name(str(ids), self._types.types)})
        runs = steps["run"].filter(steps[BEGINS])
        given = pl.col("run").replace_strict(numbered, default=0, return_dtype=pl.Int64)
        numbers = runs.to_frame().select(given + pl.int_range(pl.len()).over("run")).to_series()
        numbered.update(dict(runs.value_counts().rows()))
        return steps.with_columns(episode=numbers.gather(steps[BEGINS].cum_sum() - 1))

    def _reading(self, clock: RoleColumns | None) -> Iterator[str]:
        """What the user is to be told of how the columns were read."""
        rules, has, files = self._rules, self._rules.roles.keys(), len(self._tables)
        if renamed := [
            f"{names} as {_MEANINGS.get(role, role)}" for role, names in rules.roles.items() if str(names) != role
        ]:
            yield f"read {'; '.join(renamed)}"
        if passed_over := [name for name in self._riders if role_of(name) in has - {"lane", "prob", "env"}]:
            yield f"left {listed(passed_over)} as it is"
        if clock is not None:
            yield f"{clock} runs on from one episode into the next, so steps are counted afresh"
        if rules.first_step:
            yield f"{rules.roles['step']} counts from 1, so 1 is taken off"
        if not has & MARKER_ROLES and not rules.time_limit:
            yield "nothing else says where episodes end, so each file is one, unfinished"
        elif files > 1 and FILE not in self._streams.keys and not has & {"episode", "step", "start"}:
            yield f"the {files:,} files follow one another, so an episode that one leaves open goes on in the next"
        if self._streams.is_interleaved and has & {"lane", "run", *MARKER_ROLES} == {"episode"}:
            yield (
                f"the rows that share a value of {rules.roles['episode']} are one episode, though they lie apart (if "
                f"ids restart for each seed or worker, name that column with {column_option('run')} or "
                f"{column_option('lane')})"
            )
        if "reward" not in has and not rules.allows_gaps:
            yield f"found no rewards (name their column with {column_option('reward')})"


def _as_sentence(text: str) -> str:
    return text[0].upper() + text[1:] if text.startswith(("left ", "nothing ", "the ", "found ")) else text


def _envs(streams: pl.DataFrame) -> dict[str, str | None]:
    env = pl.col("env") if "env" in streams.columns else pl.lit(None, pl.String)
    found = streams.select("run", env=env).group_by("run", maintain_order=True).agg(pl.col("env").unique())
    return {run: envs[0] if len(envs) == 1 else None for run, envs in found.rows()}


def _without_closing_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """The step before each takes its flags and its value, and is marked CLOSING in its place."""
    if not rows[CLOSING].any():
        return rows
    is_closed = pl.col(CLOSING).shift(-1, fill_value=False)
    taken = [pl.col(name) | (is_closed & pl.col(name).shift(-1)) for name in FLAGS if name in rows.columns]
    if "value" in rows.columns:
        taken.append(pl.when(is_closed).then(pl.col("value").shift(-1)).alias(_CLOSING_VALUE))
    return rows.with_columns(is_closed, *taken).filter(~rows[CLOSING])


def _ends_are_assumed(roles: Collection[str]) -> bool:
    """Whether episodes are told apart without any flag that would say that one is over."""
    return not {"done", "terminated"} & set(roles) and bool({"episode", "step", "start"} & set(roles))


def _with_flags(steps: pl.DataFrame, rules: Conventions, assumed: _Assumed) -> pl.DataFrame:
    """With all three flags. The markers and the time limit supply what the table's own do not tell."""
    roles, (done, terminated, truncated) = rules.roles, map(pl.col, FLAGS)
    for role in () if rules.allows_gaps else ("reward", "action", "state"):
        if role in roles and (place := rules.first(steps, pl.col(role).is_null())):
            raise BadCell(place, role, str(roles[role]), "is empty")
    if roles.keys() >= {"done", "terminated"}:
        unexplained = done & ~terminated & ~truncated if "truncated" in roles else False
        if place := rules.first(steps, (terminated & ~done) | unexplained):
            remedy = f"Fix the line, or leave one out, as with {column_option('done', None)}."
            raise SourceError(f"{roles['done']} disagrees with {roles['terminated']}", remedy, place)
    elif "truncated" not in roles and rules.time_limit:
        at_limit = _IS_LAST & (pl.col("step") + 1 == rules.time_limit)
        steps = steps.with_columns(truncated=at_limit & ~terminated if "terminated" in roles else at_limit)
    if _ends_are_assumed(roles):
        steps = steps.with_columns(done=_IS_LAST)
    steps = steps.with_columns(**flags(steps.schema) | {"done": ends_episode(steps.schema)})
    if "terminated" not in roles and not roles.keys() >= {"done", "truncated"}:
        assumed.terminations += int(steps["terminated"].sum())
    return steps


def _with_final_value(steps: pl.DataFrame) -> pl.DataFrame:
    """From a column of its own, the next value or a closing row. Those two give 0 where the episode terminated."""
    known = [pl.col("final_value")] if "final_value" in steps.columns else []
    for name, holds in ((_NEXT_VALUE, _IS_LAST), (_CLOSING_VALUE, pl.col(_CLOSING_VALUE).is_not_null())):
        if name in steps.columns:
            known.append(pl.when(holds).then(pl.when("terminated").then(pl.lit(0, pl.Float32)).otherwise(name)))
    return steps.with_columns(final_value=pl.coalesce(known)) if known else steps


def _final_state(steps: pl.DataFrame, rows: pl.DataFrame, rules: Conventions, assumed: _Assumed) -> pa.Array | None:
    """From a column of its own, a closing row, or the next state. That is kept where the next row's differs, too."""
    found: list[tuple[pl.Series, pl.Series]] = []
    try:
        if _NEXT_STATE in steps.columns:
            following, wanted = steps[_NEXT_STATE], steps.select(_IS_LAST).to_series()
            if "state" in steps.columns:
                differs = following.cast(steps["state"].dtype).ne_missing(steps["state"].shift(-1))
                jumps = differs & following.is_not_null() & ~wanted
                assumed.jumps += int(jumps.sum())
                wanted |= jumps
            found.append((wanted, following.filter(wanted)))
        if rows.height > steps.height:
            found.append((steps[CLOSING], rows["state"].filter(rows[CLOSING])))
        if "final_state" in steps.columns:
            found.append((steps["final_state"].is_not_null(), steps["final_state"].drop_nulls()))
        if not found:
            return None
        kind = final_type(steps.get_column("state", default=found[0][1]).head(0).to_arrow().type)
        values = pa.concat_arrays([flatten_states(states.rechunk().to_arrow()).cast(kind) for _, states in found])
    except (pl.exceptions.PolarsError, pa.ArrowException, ValueError) as error:
        role = "next_state" if "next_state" in rules.roles else "final_state"
        raise SourceError(
            f"{rules.origin}: {rules.roles[role]} does not have the type or shape of {rules.roles.get('state')}",
            f"Name the right column with {column_option(role)}, or none with {column_option(role, None)}.",
        ) from error
    return arrow.scatter(values, np.concatenate([mask.arg_true().to_numpy() for mask, _ in found]), steps.height)


def _tell(assumed: _Assumed, rules: Conventions) -> None:
    origin, roles = rules.origin, rules.roles
    give_limit = f"If a time limit cut episodes short, give it with {option('time_limit')}."
    if count := assumed.final_states:
        note(f"{origin}: {counted(count, 'row')} held only a state, which is taken as the final state of the episode.")
    if count := assumed.terminations:
        remedy = give_limit
        if "truncated" in roles or rules.time_limit:
            remedy = f"Those {'so flagged' if 'truncated' in roles else 'at the time limit'} count as truncated."
        last = " No flag tells whether the last episode was over; it is taken to be." * _ends_are_assumed(roles)
        note(f"{origin}: {counted(count, 'episode end')} counted as terminated. {remedy}{last}")
    if roles.keys() & FLAGS == {"terminated"} and not rules.time_limit:
        note(f"{origin}: no column flags time-outs, so only {roles['terminated']} ends an episode. {give_limit}")
    if (count := assumed.headless_episodes) and not rules.allows_gaps:
        how = " Their steps are counted from 1, so a time limit cannot tell their time-outs." * (not rules.knows_heads)
        note(f"{origin}: {counted(count, 'episode')} began before the table did, and cannot count as complete.{how}")
    if count := assumed.jumps:
        warn(
            f"{origin}: at {counted(count, 'step')} within episodes, {roles['next_state']} is not the next row's "
            f"{roles['state']}; it is kept there as final_state. If time-outs are not flagged, give "
            f"{option('time_limit')}. If environments are interleaved, name their column with {column_option('lane')}."
        )
