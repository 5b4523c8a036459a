"""Which of a table's columns plays which role, by the names that people and tools use."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeAlias

from trajframe.errors import TrajframeError, phrase
from trajframe.formats.errors import Origin, SourceError, column_option, listed
from trajframe.store.parts import natural_key
from trajframe.table.flags import FLAGS

# Beside the steps table's columns: `lane` tells parallel environments apart, `start` flags an episode's first row,
# `next_state` and `next_value` supply the final columns, and `prob` is exp(logprob).
USUAL_NAMES = {
    "run": "",
    "episode": "episodes episode_id episode_index episode_idx episode_number episode_num episode_no eps_id ep ep_id "
    "ep_idx traj_id trajectory trajectory_id traj_idx rollout_id",
    "step": "steps timestep timesteps step_id step_index step_idx step_number step_num episode_step ep_step "
    "transition_number frame_index t",
    "state": "states obs observation observations ob state_feature s o",
    "action": "actions act acts ac acs a",
    "reward": "rewards rew rews r",
    "done": "dones is_done episode_end episode_ends d",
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
    "next_state": "next_states next_obs next_observation next_observations new_obs new_state obs_next obs_tp1",
    "next_value": "next_values",
    "prob": "action_prob",
}
SPACE_ROLES = ("state", "action", "final_state", "next_state")
FLAG_ROLES = (*FLAGS, "start")
# The roles that tell a run's rows apart as episodes.
MARKER_ROLES = ("episode", "step", *FLAG_ROLES)

ColumnNames: TypeAlias = Mapping[str, str | Sequence[str] | None]

_INDEXED = re.compile(r"(.*?)[ _.\[(-]*([0-9]{1,9})[\])]?")
_PART = re.compile(r"([^/.]+)(?:/|\.(?![0-9]+$))(.+)", re.DOTALL)


@dataclass(frozen=True)
class RoleColumns:
    """The columns of one role: a single one, the entries of an Array, or the fields of a Struct."""

    columns: tuple[str, ...]
    form: Literal["single", "entries", "fields"] = "single"

    def __str__(self) -> str:
        return ", ".join(self.columns) if len(self.columns) < 3 else f"{self.columns[0]} … {self.columns[-1]}"


Roles: TypeAlias = dict[str, RoleColumns]


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_./-]+", "", unicodedata.normalize("NFKC", name).casefold())


_ROLES = {_plain(name): role for role, names in USUAL_NAMES.items() for name in (role, *names.split())}


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """The role that a column of this name would usually play, whole or as a part."""
    stem, form = _stem(name)
    role = _ROLES.get(_plain(stem))
    return role if form == "single" or role in SPACE_ROLES else None


def roles_of(names: Iterable[str], chosen: ColumnNames) -> dict[str, str | None]:
    """The role that is `chosen` for each name, else its usual one. Rivals for a role are not yet told apart."""
    given = {name: role for role, name in chosen.items() if isinstance(name, str)}
    return {name: given.get(name) or role_of(str(name)) for name in names}


def field_path(name: str) -> list[str]:
    """["arm", "angle"] for obs/arm/angle."""
    part = _PART.fullmatch(name)
    return part[2].split("/") if part else [name]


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
        if role not in USUAL_NAMES:
            is_swapped = isinstance(name, str) and name in USUAL_NAMES
            form = phrase(python="columns takes {role: name}", shell="--column takes ROLE=NAME")
            hint = f" Did you mean {column_option(str(name), role)}?" if is_swapped else ""
            raise TrajframeError(f"{form}, and {role!r} is none of: {listed(USUAL_NAMES, 30)}.{hint}")


def match_columns(names: Sequence[str], chosen: ColumnNames, origin: Origin, *, numeric: Collection[str] = ()) -> Roles:
    """The columns of each role: those `chosen` (none for an empty name), else those with a usual name."""
    roles = {role: _find(role, wanted, names, origin) for role, wanted in chosen.items() if wanted}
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
    return {role: roles[role] for role in USUAL_NAMES if role in roles}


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
        return RoleColumns(tuple(members), form)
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


def _find(role: str, wanted: str | Sequence[str], names: Sequence[str], origin: Origin) -> RoleColumns:
    """`wanted` is a name or, for a state or an action, a stem, a pattern with *, or several names."""
    if isinstance(wanted, str):
        if same := [name for name in names if name == wanted] or [n for n in names if _plain(n) == _plain(wanted)]:
            return _best(role, [(0, RoleColumns((name,))) for name in same], origin)
        if role in SPACE_ROLES and (several := _find_several(wanted, names)):
            return several
        if role not in SPACE_ROLES or "," not in wanted:
            raise SourceError(f"{origin} has no column {wanted!r} to be {role}", f"It has: {listed(names)}.")
        wanted = wanted.split(",")
    if role not in SPACE_ROLES:
        raise TrajframeError(f"{role} is one column, not {wanted!r}. Only states and actions gather several.")
    return RoleColumns(
        tuple(name for part in wanted for name in _find(role, part.strip(), names, origin).columns), "entries"
    )


def _find_several(wanted: str, names: Sequence[str]) -> RoleColumns | None:
    if fields := [name for name in names if (part := _PART.fullmatch(name)) and part[1] == wanted]:
        return RoleColumns(tuple(fields), "fields")
    stems = {name: indexed[1] for name in names if (indexed := _INDEXED.fullmatch(name[:200]))}
    found = [name for name, stem in stems.items() if _plain(stem) == _plain(wanted)]
    found = found or [name for name in names if "*" in wanted and fnmatch.fnmatchcase(name, wanted)]
    if all(name in stems for name in found):
        found.sort(key=lambda name: natural_key(Path(name)))
    return RoleColumns(tuple(found), "entries") if found else None
