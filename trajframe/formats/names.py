"""Which of a table's columns plays which role, by the names that people and tools use."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeAlias

from trajframe.errors import TrajframeError, phrase, require_whole
from trajframe.formats.errors import Origin, SourceError, column_option, listed
from trajframe.formats.limits import MAX_COLUMNS
from trajframe.store.parts import natural_key
from trajframe.table.flags import FLAGS
from trajframe.table.schema import COLUMNS

# Beside the steps table's columns: `lane` tells parallel environments apart, `start` flags an episode's first row,
# `next_state` and `next_value` supply the final columns, `prob` is exp(logprob), `valid` and `padding` tell steps from
# filler rows, and `final_row` flags a row that holds only the state that its episode ended in.
USUAL_NAMES = {
    "run": "",
    "episode": "episodes episode_id episode_index episode_idx episode_number episode_num episode_no eps_id ep ep_id "
    "ep_idx traj_id traj_ids collector/traj_ids trajectory trajectory_id traj_idx rollout_id",
    "step": "steps timestep timesteps step_id step_index step_idx step_number step_num episode_step ep_step "
    "transition_number frame_index t",
    "state": "states obs observation observations ob state_feature state_features s o",
    "action": "actions act acts ac acs a",
    "reward": "rewards rew rews r",
    "done": "dones dones_float is_done episode_end episode_ends d",
    "logprob": "logprobs logp logps logp_a log_pi log_probability action_logp action_log_prob action_log_probs "
    "infos/action_log_probs",
    "value": "values val vals vf_pred vf_preds vpred value_pred value_preds state_value",
    "terminated": "terminateds terminal terminals termination terminations is_terminal is_terminated term",
    "truncated": "truncateds truncation truncations timeout timeouts is_truncated trunc TimeLimit.truncated "
    "info/TimeLimit.truncated infos/TimeLimit.truncated",
    "final_state": "final_obs final_observation terminal_observation",
    "final_value": "",
    "iteration": "",
    "global_step": "",
    "env": "env_name env_id",
    "lane": "env_index env_idx env_num env_rank worker worker_id agent_index",
    "start": "episode_start episode_starts is_first first",
    "next_state": "next_states next_obs next_observation next_observations new_obs new_state obs_next obs_tp1 sp "
    "s_next next_s s_prime",
    "next_value": "next_values",
    "prob": "action_prob",
}
# No name gives one of these by itself: the caller, a layout or the evidence does.
_GIVEN_ROLES = ("not_done", "valid", "padding", "final_row")
ROLES = (*USUAL_NAMES, *_GIVEN_ROLES)
# These name a number and no column: how many of a buffer's rows are filled, and which it would write next.
BUFFER_ROLES = ("filled", "pointer")
LABEL_ROLES = ("run", "episode", "lane", "env")
SPACE_ROLES = ("state", "action", "final_state", "next_state")
FLAG_ROLES = (*FLAGS, "start", *_GIVEN_ROLES)
# The roles that tell a run's rows apart as episodes.
MARKER_ROLES = ("episode", "step", *FLAGS, "start", "not_done", "final_row")
# Columns of the steps table that a Minari export keeps among the infos. NaN stands for null.
KEPT_IN_INFOS = ("logprob", "value", "final_value", "iteration", "global_step")

ColumnNames: TypeAlias = Mapping[str, str | int | Sequence[str | int] | None]

_INDEXED = re.compile(r"(.*?)[ _.\[(-]*([0-9]{1,9})[\])]?")
_POSITIONS = re.compile(r"([0-9]+)(?::([0-9]+))?")
_PART = re.compile(r"([^/.]+)(?:/|\.(?![0-9]+$))(.+)", re.DOTALL)


@dataclass(frozen=True)
class RoleColumns:
    """The columns of one role: a single one, the entries of an Array, or the fields of a Struct."""

    columns: tuple[str, ...]
    form: Literal["single", "entries", "fields"] = "single"
    stem: str = ""

    def __str__(self) -> str:
        return ", ".join(self.columns) if len(self.columns) < 3 else f"{self.columns[0]} … {self.columns[-1]}"


Roles: TypeAlias = dict[str, RoleColumns]


@dataclass(frozen=True)
class Options:
    """What the caller says about how to read. `room` is the bytes of rows that may stay in memory between passes.

    `extra_row` and `continues` are the conventions among the words of `layout`, once `known.recognised` has split it.
    """

    columns: ColumnNames = field(default_factory=dict)
    time_limit: int | None = None
    layout: str | None = None
    autoreset: str | None = None
    room: float | None = None
    extra_row: str | None = None
    continues: bool | None = None

    @classmethod
    def checked(cls, columns: ColumnNames | None, time_limit: int | None, *others: Any) -> "Options":
        check_roles(columns := {} if columns is None else columns)
        return cls(columns, None if time_limit is None else require_whole("time_limit", time_limit), *others)

    def by_role(self, names: Iterable[str]) -> dict[str, str]:
        """The first of `names` in each role, unless another is chosen."""
        found = reversed(roles_of(names, self.columns).items())
        return {role: name for name, role in found if role and self.columns.get(role, name) == name}

    def has(self, role: str, names: Iterable[str]) -> bool:
        return role in self.columns or role in self.by_role(names)

    def without(self, *roles: str) -> "Options":
        return replace(self, columns={role: name for role, name in self.columns.items() if role not in roles})

    def given_names(self) -> list[str]:
        return [name for wanted in self.columns.values() for name in _parts(wanted)]

    @property
    def has_positions(self) -> bool:
        return any(map(_POSITIONS.fullmatch, self.given_names()))

    def with_positions_in(self, names: Sequence[str]) -> "Options":
        """With the names of the columns that are given by a position, such as 2, or by a range, such as "0:4"."""

        def named(part: str) -> Sequence[str]:
            at = None if part in names else _POSITIONS.fullmatch(part)
            stop = int(at[2] or int(at[1]) + 1) if at else 0
            return names[int(at[1]) : stop] if at and int(at[1]) < stop <= len(names) else [part]

        asked = {role: parts for role, wanted in self.columns.items() if (parts := _parts(wanted))}
        found = {role: [*chain(*map(named, parts))] for role, parts in asked.items() if _POSITIONS.fullmatch(parts[0])}
        return replace(self, columns={**self.columns, **{r: own if own[1:] else own[0] for r, own in found.items()}})


def _parts(wanted: object) -> list[str]:
    several = wanted.split(",") if isinstance(wanted, str) else wanted if isinstance(wanted, Iterable) else [wanted]
    return [str(part).strip() for part in several if part not in (None, "")]


@lru_cache(maxsize=MAX_COLUMNS)
def _plain(name: str) -> str:
    return re.sub(r"[\s_./-]+", "", unicodedata.normalize("NFKC", name).casefold())


_ROLES = {_plain(name): role for role, names in USUAL_NAMES.items() for name in (role, *names.split())}


@lru_cache(maxsize=MAX_COLUMNS)
def role_of(name: str) -> str | None:
    """The role that a column of this name would usually play, whole or as a part."""
    stem, form = _stem(name)
    role = _ROLES.get(_plain(stem))
    return role if form == "single" or role in SPACE_ROLES else None


def roles_of(names: Iterable[str], chosen: ColumnNames) -> dict[str, str | None]:
    """The role that is `chosen` for each name, else its usual one. Rivals for a role are not yet told apart."""
    given = {name: role for role, name in chosen.items() if isinstance(name, str)}
    return {name: given.get(name) or role_of(str(name)) for name in names}


def extra_name(name: str, names: Collection[str]) -> str:
    """The name of a column that plays no role: its own, unless the steps table needs that."""
    if name and name not in COLUMNS:
        return name
    name = f"source_{name or 'index'}"
    while name in names:
        name += "_"
    return name


def _stem(name: str) -> tuple[str, Literal["single", "entries", "fields"]]:
    if (part := _PART.fullmatch(name)) and _ROLES.get(_plain(part[1])) in SPACE_ROLES:
        return part[1], "fields"
    if _plain(name) not in _ROLES and (indexed := _INDEXED.fullmatch(name[:200])):
        return indexed[1], "entries"
    return name, "single"


def check_roles(chosen: ColumnNames) -> None:
    if not isinstance(chosen, Mapping):
        raise TrajframeError(f'columns must be a dict such as {{"reward": "r"}}, not {chosen!r}.')
    for role, name in chosen.items():
        if role not in (*ROLES, *BUFFER_ROLES):
            is_swapped = isinstance(name, str) and name in ROLES
            form = phrase(python="columns takes {role: name}", shell="--column takes ROLE=NAME")
            hint = f" Did you mean {column_option(str(name), role)}?" if is_swapped else ""
            raise TrajframeError(f"{form}, and {role!r} is none of: {listed((*ROLES, *BUFFER_ROLES), 30)}.{hint}")


def match_columns(names: Sequence[str], chosen: ColumnNames, origin: Origin, *, numeric: Collection[str] = ()) -> Roles:
    """The columns of each role: those `chosen` (none for an empty name), else those with a usual name."""
    roles = {role: _find(role, wanted, names, origin) for role, wanted in chosen.items() if _parts(wanted)}
    taken = {name for match in roles.values() for name in match.columns}
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name in names:
        role = role_of(name)
        if role == "env" and name in numeric:
            role = "lane"
        if role is not None and role not in chosen and name not in taken:
            groups.setdefault((role, *_stem(name)), []).append(name)
    rivals: dict[str, list[tuple[int, RoleColumns]]] = {}
    for (role, stem, _), members in groups.items():
        if (match := _gather(members, origin, strict=len(stem) > 1)) is not None:
            rank = 0 if _plain(stem) == _plain(role) else 1 if len(stem) > 1 else 2
            rivals.setdefault(role, []).append((rank, match))
    roles |= {role: _best(role, ranked, origin) for role, ranked in rivals.items()}
    if "logprob" in roles:
        roles.pop("prob", None)
    return {role: roles[role] for role in ROLES if role in roles}


def _best(role: str, ranked: list[tuple[int, RoleColumns]], origin: Origin) -> RoleColumns:
    """The role's own name comes before other words, and those before single letters."""
    best, *equals = [match for rank, match in ranked if rank == min(rank for rank, _ in ranked)]
    if equals:
        raise SourceError(
            f"{origin}: both {best} and {equals[0]} could be {role}",
            f"Choose one, as in {column_option(role, _stem(best.columns[0])[0])}.",
        )
    return best


def _gather(members: list[str], origin: Origin, *, strict: bool) -> RoleColumns | None:
    stem, form = _stem(members[0])
    if form != "entries":
        return RoleColumns(tuple(members), form, stem)
    index = {name: int(re.findall(r"[0-9]+", name)[-1]) for name in members}
    ordered = sorted(members, key=index.__getitem__)
    for expected, name in enumerate(ordered, min(index[ordered[0]], 1)):
        if index[name] != expected:
            if not strict or len(members) == 1:
                return None
            raise SourceError(
                f"{origin}: the entries of {stem} have {name} where number {expected} should be",
                f"Restore that column, or take them as they are with {column_option(str(role_of(name)), stem + '*')}.",
            )
    return RoleColumns(tuple(ordered), form)


def _find(role: str, wanted: Any, names: Sequence[str], origin: Origin) -> RoleColumns:
    """`wanted` is a name or, for a state or an action, a stem, a pattern with *, or several names."""
    if isinstance(wanted, str | int):
        wanted = str(wanted)
        if same := [name for name in names if name == wanted] or [n for n in names if _plain(n) == _plain(wanted)]:
            return _best(role, [(0, RoleColumns((name,))) for name in same], origin)
        if role in SPACE_ROLES and (several := _find_several(wanted, names)):
            return several
        if role not in (*SPACE_ROLES, "lane") or "," not in wanted:
            raise SourceError(f"{origin} has no column {wanted!r} to be {role}", f"It has: {listed(names)}.")
    if role not in (*SPACE_ROLES, "lane"):
        raise TrajframeError(f"{role} is one column, not {wanted!r}. Only states, actions and lanes gather several.")
    members = (name for part in _parts(wanted) for name in _find(role, part, names, origin).columns)
    return RoleColumns(tuple(members), "entries")


def _find_several(wanted: str, names: Sequence[str]) -> RoleColumns | None:
    if fields := [name for name in names if re.match(rf"{re.escape(wanted)}(?:/|\.(?![0-9]+$)).", name)]:
        return RoleColumns(tuple(fields), "fields", wanted)
    stems = {name: indexed[1] for name in names if (indexed := _INDEXED.fullmatch(name[:200]))}
    found = [name for name, stem in stems.items() if _plain(stem) == _plain(wanted)]
    found = found or [name for name in names if "*" in wanted and fnmatch.fnmatchcase(name, wanted)]
    if all(name in stems for name in found):
        found.sort(key=lambda name: natural_key(Path(name)))
    return RoleColumns(tuple(found), "entries") if found else None
