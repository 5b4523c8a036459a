"""The names that a run gives to the entries of its states and actions.

Names are a list with one for each entry, in the order of the column, or for a Dict a mapping from some of its keys to
their names. A Discrete value has one entry, so several names for it are those of its choices.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import pyarrow as pa

from trajframe.errors import TrajframeError, argument, counted
from trajframe.store.info import RunInfo
from trajframe.table.schema import COLUMNS
from trajframe.table.space_json import space_from_json
from trajframe.table.spaces import arrow_type

EntryNames: TypeAlias = Sequence[str] | Mapping[str, Any] | None

NAMED_COLUMNS = ("state", "action")
_KNOWN_STATES = {
    "Acrobot": ["cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "θ₁ velocity", "θ₂ velocity"],
    "Blackjack": ["player's sum", "dealer's card", "usable ace"],
    "CartPole": ["cart position", "cart velocity", "pole angle", "pole angular velocity"],
    "MountainCar": ["position", "velocity"],
    "MountainCarContinuous": ["position", "velocity"],
    "Pendulum": ["cos θ", "sin θ", "angular velocity"],
}


def with_names(
    info: RunInfo,
    state_names: EntryNames,
    action_names: EntryNames,
    *,
    types: Mapping[str, pa.DataType] | None = None,
    taken: Collection[str] = (),
) -> RunInfo:
    """`info` with these names, once they are checked. None keeps the names that it has.

    They must fit the `types` of the columns, by default those of the run's spaces, and differ from the format's
    columns and from the further columns that are `taken`.
    """
    checked: dict[str, Any] = {}
    for column, given in zip(NAMED_COLUMNS, (state_names, action_names), strict=True):
        if given is None:
            continue
        keyword = f"{column}_names"
        names = checked[keyword] = _plain(given, argument(keyword))
        kind = arrow_type(space_from_json(_space(info, column))) if types is None else types.get(column, pa.null())
        if pa.types.is_null(kind):
            raise TrajframeError(f"the table has no {column} to name. Leave out {argument(keyword)}.")
        if _are_choices(names, kind, _space(info, column)):
            labels, reserved = names, set()
        else:
            labels = [label for _, label in _pairs(names, kind, column, argument(keyword))]
            reserved = {*COLUMNS, *taken} - {column}
        if repeated := [label for label, count in Counter(labels).items() if count > 1]:
            raise TrajframeError(f"{argument(keyword)} has {repeated[0]!r} twice. Give each its own name.")
        if clashes := [label for label in labels if label in reserved]:
            raise TrajframeError(
                f"{argument(keyword)} has {clashes[0]!r}, which is a column of the table. "
                f"Choose another name, such as '{column}_{clashes[0]}'."
            )
    return replace(info, **checked)


def entry_names(info: RunInfo, column: str, kind: pa.DataType, *, known_tasks: bool = False) -> dict[str, str]:
    """The run's name for each named entry of `column`, by the entry's default name: {"state_0": "position"}.

    `kind` is the column's type. Names that do not fit it are not given. With `known_tasks`, the state of a classic task
    has its usual names if the run stores none.
    """
    names = getattr(info, f"{column}_names") if column in NAMED_COLUMNS else None
    if names is None and known_tasks and column == "state":
        names = _KNOWN_STATES.get(str(info.env).rpartition("-v")[0])
    try:
        return dict(_pairs(_plain(names, column), kind, column, column))
    except TrajframeError:
        return {}


def choice_names(info: RunInfo, column: str, kind: pa.DataType) -> dict[int, str]:
    """The run's name for each value of a Discrete `column`, such as {0: "left", 1: "right"}. It may have none."""
    names: Any = getattr(info, f"{column}_names") if column in NAMED_COLUMNS else None
    space = _space(info, column)
    return dict(enumerate(map(str, names), space.get("start", 0))) if _are_choices(names, kind, space) else {}


def _space(info: RunInfo, column: str) -> dict[str, Any]:
    return (info.observation_space if column == "state" else info.action_space) or {}


def _are_choices(names: Any, kind: pa.DataType, space: Mapping[str, Any]) -> bool:
    """A table of whole numbers that came with no space may have any number of choices."""
    if not (isinstance(names, list) and len(names) > 1 and pa.types.is_integer(kind)):
        return False
    return not space or space.get("n") == len(names)


def _plain(names: Any, keyword: str) -> Any:
    """`names` as the lists and dicts that a footer holds."""
    if isinstance(names, Mapping):
        return {str(key): _plain(part, keyword) for key, part in names.items()}
    is_ordered = isinstance(names, Iterable) and not isinstance(names, str | set | frozenset)
    listed = list(names) if is_ordered else [names]
    if not all(isinstance(name, str) and name.strip() for name in listed):
        raise TrajframeError(f"{keyword} must be a list of names, none of them empty, not {names!r}.")
    return [str(name) for name in listed]


def _pairs(names: Any, kind: pa.DataType, prefix: str, keyword: str) -> Iterator[tuple[str, str]]:
    """The default name and the given one of each entry that `names` names."""
    if isinstance(names, dict):
        parts = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
        for key, part in names.items():
            if key not in parts:
                remedy = f"Its keys are {', '.join(parts)}." if parts else "It is no Dict, so give a list."
                raise TrajframeError(f"{keyword} has the key {key!r}, and {prefix} has not. {remedy}")
            yield from _pairs(part, parts[key], f"{prefix}_{key}", keyword)
        return
    defaults = list(_default_names(kind, prefix))
    if (count := len(defaults)) != len(names):
        remedy = "Give one name, or one for each choice" if pa.types.is_integer(kind) else "Give one for each"
        by_key = f", or a dict by key: {', '.join(field.name for field in kind)}" if pa.types.is_struct(kind) else ""
        raise TrajframeError(
            f"{keyword} has {counted(len(names), 'name')}, and {prefix} has {count:,} "
            f"{'entry' if count == 1 else 'entries'}. {remedy}{by_key}."
        )
    yield from zip(defaults, names, strict=True)


def _default_names(kind: pa.DataType, prefix: str) -> Iterator[str]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _default_names(field.type, f"{prefix}_{field.name}")
    elif pa.types.is_fixed_size_list(kind):
        for place in range(kind.list_size):
            yield from _default_names(kind.value_type, f"{prefix}_{place}")
    else:
        yield prefix
