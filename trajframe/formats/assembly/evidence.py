"""Other columns can also mark episodes. They are used when nothing else does, and else checked against the episodes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import polars as pl

from trajframe.errors import counted, option
from trajframe.formats.assembly.cutting import BEGINS, IS_LAST, Conventions
from trajframe.formats.errors import column_option
from trajframe.formats.names import MARKER_ROLES, ColumnNames, RoleColumns, Roles
from trajframe.formats.readers.column_types import TypedTable, as_flags
from trajframe.formats.readers.records import runs_over_time

# How the name of a column ends if it looks like each role. The first that fits counts.
_ENDINGS = {
    "not_done": r"(not?|non) ?(done|terminal|terminated)s?|masks|cont|continues?|continuation|ongoing",
    "truncated": r"trunc|truncat(ed|ion)s?|time ?outs?|timed out|(time ?limit|max steps)( reached| hit| exceeded)?",
    "done": r"dones?|ends?|ended|last|over|finish(ed)?|termin(al|ated|ation)s?|eoe|boundary",
    "start": r"first|starts?|started|begins?|init|initial|new|resets?",
    "valid": r"valids?|validity|mask|filled",
    "padding": r"pad|padded|padding",
}
_AFTERTHOUGHTS = r"( (of|episode|ep|trajectory|traj|step|state|flags?|buf))*"
_LANE = r"\b(agent|player|actor|robot|worker|env|environment|lane|seed|rank)( (id|idx|index|name|num|number|no))?$"


def role_hinted(name: str) -> str | None:
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[-200:])).lower().strip()
    found = (role for role, ending in _ENDINGS.items() if re.search(rf"\b({ending}){_AFTERTHOUGHTS}$", words))
    return next(found, "lane" if re.search(_LANE, words) else None)


def sole_markers(table: TypedTable, roles: Roles, chosen: ColumnNames) -> Roles:
    """Where no column is known to tell episodes apart: the unused flags that look as if they do."""
    if roles.keys() & set(MARKER_ROLES) - {"truncated"}:
        return {}
    found: Roles = {}
    used = {name for match in roles.values() for name in match.columns}
    for name in table.schema:
        if (role := role_hinted(name)) in MARKER_ROLES and role not in (*chosen, *roles, *found) and name not in used:
            flags = pl.concat(as_flags(table.column(chunk, name)) for chunk in table.chunks())
            is_padding = "mask" in name and (~flags & ~flags.shift()).any()
            fits = flags[0] if role == "start" else (flags != (role == "not_done")).any() and not is_padding
            if fits and not flags.has_nulls():
                found[str(role)] = RoleColumns((name,))
    best = next((role for role in ("done", "not_done", "start") if role in found), None)
    return {role: match for role, match in found.items() if role in (best, "truncated")}


def next_state_column(table: TypedTable, roles: Roles) -> Roles:
    """Where nothing tells episodes apart: an unused column that mostly holds the following row's state."""
    if roles.keys() & {*MARKER_ROLES, "next_state"} or "state" not in roles or table.raw.options.time_limit:
        return {}
    head, used = next(table.chunks())[:1000], {name for match in roles.values() for name in match.columns}
    state = table.column(head, roles["state"].columns[0])
    for name in table.schema if roles["state"].form == "single" else ():
        if name not in used and table.schema[name] == state.dtype:
            column = table.column(head, name)
            if 2 * (column.eq_missing(state.shift(-1)) & column.ne_missing(state)).sum() > len(state):
                return {"next_state": RoleColumns((name,))}
    return {}


def holds_episodes(table: TypedTable, roles: Roles) -> str:
    """What shows that each row's state and action are as long as an episode, and what to do about it; or nothing."""
    names = [roles[role].columns[0] for role in ("state", "action") if role in roles]
    cells = [table.column(chunk[:1], name) for chunk in [next(table.chunks())] for name in names]
    if len(cells) < 2 or not all(isinstance(cell.dtype, pl.Array | pl.List) and cell[0] is not None for cell in cells):
        return ""
    states, actions = (cell[0] for cell in cells)
    inner = getattr(states.dtype, "shape", (0,) * states.dtype.is_nested())
    return runs_over_time((len(states), *inner), len(actions)) * (
        f"each row's {names[0]} and {names[1]} are {len(actions):,} long, as if it held an episode. If so, give "
        f"{option('layout', 'episodes')}; if it is one step, {option('layout', 'generic')}"
    )


class Evidence:
    """Counts where the episodes disagree with the `unused` columns, which are kept under their aliases."""

    def __init__(self, unused: Mapping[str, str], rules: Conventions, chosen: ColumnNames, long_rows: str) -> None:
        self._rules, self._long_rows, self._counts = rules, long_rows, Counter[object]()
        suspects = {
            name: role for name in unused if (role := role_hinted(name)) and name not in rules.stated.table.kept
        }
        # Whoever has named a role's column, or none, has settled it. A lane may need a second column, though.
        settled = {*chosen, *(["valid"] * ("not_done" in chosen))}
        if "lane" in rules.roles:
            settled = settled | {"lane"} if rules.stated.table.options.layout else settled - {"lane"}
        self._suspects = {(name, unused[name], role) for name, role in suspects.items() if role not in settled}

    def watch(self, steps: pl.DataFrame) -> None:
        for name, alias, role in list(self._suspects):
            column = steps.get_column(alias) if role == "lane" else as_flags(steps.get_column(alias))
            if column.dtype.is_float() or column.dtype.is_nested() or (role != "lane" and column.has_nulls()):
                self._suspects.remove((name, alias, role))
                continue
            is_set, fault = self._disagreement(name, role, pl.lit(column))
            counts = steps.select(is_set=is_set.sum(), faults=fault.sum()).row(0)
            self._counts.update(dict(zip([(name, "set"), (name, "faults")], counts, strict=True)))
        lengths = steps["step"].filter(steps.select(IS_LAST).to_series()) + 1
        self._counts.update({1: (lengths == 1).sum(), 2: (lengths == 2).sum(), "longer": (lengths > 2).sum()})
        self._counts["stuck"] += int(((lengths == 1) & (lengths.shift() == 1)).sum())

    def _disagreement(self, name: str, role: str, column: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
        """The rows on which a column says something, and those on which that is not what the episodes say."""
        roles, done = self._rules.roles, pl.col("done")
        guessed = pl.col("terminated") & ("terminated" not in roles)
        is_set = ~column if role in ("not_done", "valid") else column
        match role:
            case "lane":
                return ~pl.col(BEGINS), column.ne_missing(column.shift()) & ~pl.col(BEGINS)
            case "start":  # a reset may be logged on either side of it
                return is_set, is_set & (pl.col("step") > 0) & ~(IS_LAST & ("reset" in name.lower()))
            case "truncated":
                return is_set, is_set & (~done | guessed)
            case "done" | "not_done":
                return is_set, (is_set & ~done) | (~is_set & guessed & (role == "not_done" or "done" not in roles))
        return is_set, is_set & ~(done & ~pl.col(BEGINS) & name.lower().endswith("mask"))

    def doubts(self) -> Iterator[str]:
        roles, counts = self._rules.roles, self._counts
        for name, _, role in sorted(self._suspects):
            if counts[name, "set"] and (rows := counted(counts[name, "faults"], "row")) != "0 rows":
                yield _doubt(name, role, rows, roles)
        if self._long_rows and not counts[2] + counts["longer"]:
            yield f"{self._long_rows}."
        flags = [role for role in MARKER_ROLES if role in roles]
        is_stuck = counts["stuck"] and counts[2] <= counts["longer"] > 0 and counts[1] > 3 * counts[2]
        if (
            is_stuck
            and {"episode", "step", "start"}.isdisjoint(flags)
            and flags
            and not self._rules.stated.table.options.layout
        ):
            yield (
                f"{roles[flags[0]]} stays set for several rows, which makes {counts[1]:,} episodes of one step. If "
                f"those are padding, name a mask with {column_option('valid')}; if they belong to the episode before, "
                f"name its ids with {column_option('episode')}. If all is well, give {option('layout', 'generic')}."
            )


def _doubt(name: str, role: str, rows: str, roles: Roles) -> str:
    keep = f"If not, give {column_option(role, str(roles[role]) if role in roles else None)}."
    if role == "lane":
        keep = f"If not, name the layout with {option('layout')}." if role in roles else keep
        both = ",".join([*roles[role].columns, name] if role in roles else [name])
        advice = f"If it tells agents or environments apart, give {column_option(role, both)}."
        return f"{name} changes within episodes, on {rows}. {advice} {keep}"
    if role in ("valid", "padding"):
        return f"{name} seems to mark {rows} as padding. To leave those out, give {column_option(role, name)}. {keep}"
    meaning = {"start": "an episode's first step", "not_done": "that an episode goes on", "truncated": "time-outs"}
    instead = "truncated" if role == "done" and role in roles else role
    advice = f"If it flags {meaning.get(instead, 'the ends')}, give {column_option(instead, name)}."
    return f"{name} disagrees with the episodes on {rows}. {advice} {keep}"
