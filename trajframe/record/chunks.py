"""A caller's [T, N, ...] arrays: checking them, and copying them into a `StepBatch`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.envs.infos import column_dtype
from trajframe.errors import TrajframeError, note, warn
from trajframe.formats.names import role_of
from trajframe.table import arrow, spaces
from trajframe.table.batch import StepBatch
from trajframe.table.copies import host
from trajframe.table.flag_numbers import is_strict_flag
from trajframe.table.flags import FLAGS
from trajframe.table.named_arrays import as_mapping
from trajframe.table.schema import COLUMNS
from trajframe.table.spaces import Space, SpaceValues

# Arrays by their columns' names, each with a row for every lane of every tick. A state or an action may have parts.
Columns = dict[str, SpaceValues]

_SPACE_COLUMNS = ("state", "action", "next_state")
_SCALAR_DTYPES: dict[str, type] = {
    "reward": np.float64,
    "iteration": np.int32,
    **dict.fromkeys(("logprob", "value", "next_value"), np.float32),
    **dict.fromkeys(FLAGS, np.bool_),
}
_KNOWN = (*_SPACE_COLUMNS, *_SCALAR_DTYPES)


class BadChunk(TrajframeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} This chunk was not stored, and the earlier ones are safe.")


class _Entry(NamedTuple):
    """What an array holds for each step."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def named_columns(chunk: Any, renames: Mapping[str, str]) -> Columns:
    """The chunk's arrays under their columns' names. `renames` maps the chunk's own names to those."""
    if not isinstance(tree := _tree(chunk), dict) or type(chunk) is tuple:
        raise BadChunk(f"a chunk is a dict, NamedTuple or TensorDict of arrays, not a {type(chunk).__name__}.")
    found = dict(_flattened(tree, renames))
    if absent := [name for name in renames if name not in found]:
        raise BadChunk(f"columns names {absent[0]!r}, and the chunk has only {', '.join(found)}.")
    columns = {renames.get(name, name): values for name, values in found.items()}
    if taken := [column for column in renames.values() if column in found and column not in renames]:
        raise BadChunk(f"columns gives another array the name {taken[0]}, which the chunk has too. Rename that one.")
    return columns


def _tree(value: Any) -> Any:
    """Nested dicts of what NumPy reads. A tuple's keys are its positions, and an entry that is None is left out."""
    value = as_mapping(value)
    parts = dict(enumerate(value)) if isinstance(value, tuple) else value
    if isinstance(parts, Mapping):
        return {str(key): _tree(part) for key, part in parts.items() if part is not None}
    return host(value)


def _flattened(tree: Mapping[Any, Any], renames: Mapping[str, str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested arrays get dotted names, except for the parts of a state or an action."""
    for key, values in tree.items():
        name = f"{prefix}{key}"
        if isinstance(values, dict) and renames.get(name, name) not in _SPACE_COLUMNS:
            yield from _flattened(values, renames, f"{name}.")
        else:
            yield name, values


class ChunkFormat:
    """The names, lanes, shapes and types of a run's first chunk, which every later chunk must have."""

    def __init__(self, columns: Columns) -> None:
        _require_names(columns)
        arrays = dict(_arrays(columns))
        self.lanes = _ticks_and_lanes(arrays)[1]
        self._entries = {name: _stored_entry(name, x) for name, x in arrays.items() if not _is_in(name, "next_state")}
        self.step_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._entries.values())
        if "next_state" in columns:
            self._entries |= {f"next_{name}": entry for name, entry in self._entries.items() if _is_in(name, "state")}
        self.further = [name for name in columns if name not in _KNOWN]
        self.spaces = self._space("state", columns["state"]), self._space("action", columns["action"])

    def _space(self, name: str, values: SpaceValues) -> Space:
        """A space of the right structure. Its bounds mean nothing, so it is not for the footers."""
        if isinstance(values, dict):
            return gymnasium.spaces.Dict([(key, self._space(f"{name}.{key}", part)) for key, part in values.items()])
        return gymnasium.spaces.Box(0, 1, self._entries[name].shape, self._entries[name].dtype.type)

    def conformed(self, columns: Columns) -> Columns:
        """Copies of `columns` in their stored types, tick after tick. Only `next_state` may not be a copy."""
        arrays = dict(_arrays(columns))
        if lacking := [name for name in self._entries if name not in arrays]:
            raise BadChunk(
                f"the chunk lacks {lacking[0]}. Every chunk has the same arrays, and next_state is like state."
            )
        if new := [name for name in arrays if name not in self._entries]:
            raise BadChunk(f"{new[0]} is unexpected. Every chunk has the same arrays, and next_state is like state.")
        leading = _ticks_and_lanes(arrays)[0], self.lanes
        return _mapped(columns, lambda name: self._rows(name, arrays[name], leading))

    def _rows(self, name: str, array: NDArray[Any], leading: tuple[int, int]) -> NDArray[Any]:
        shape, dtype = self._entries[name]
        needed = (*leading, *shape)
        if array.shape != needed and not (name in _SCALAR_DTYPES and array.shape == (*needed, 1)):
            advice = " Sum it over the action's entries." if name == "logprob" and array.shape[:2] == leading else ""
            raise BadChunk(f"{name} has shape {array.shape}, and needs {needed}: ticks first, then lanes.{advice}")
        if (array.dtype.kind == "U") != (dtype.kind == "U"):
            raise BadChunk(f"{name} holds {array.dtype}, and needs {'text' if dtype.kind == 'U' else dtype}.")
        if name in FLAGS and array.dtype != np.bool_ and not is_strict_flag(array).all():
            raise BadChunk(f"{name} holds {array[~is_strict_flag(array)][0]}, and a flag is true or false, or 1 or 0.")
        with np.errstate(invalid="ignore", over="ignore"):
            rows = array.astype(dtype, order="C", copy=not _is_in(name, "next_state"))
        may_round = name in _SCALAR_DTYPES and dtype.kind == "f"
        if not (may_round or np.can_cast(array.dtype, dtype) or np.array_equal(rows, array, equal_nan=True)):
            raise BadChunk(f"{name} holds {array.dtype} that its column, of {dtype}, cannot hold. Keep to one type.")
        return rows.reshape(leading[0] * leading[1], *shape)

    def tell_of_unused_names(self) -> None:
        """Speak of further columns that seem meant for a role, and of a `done` that stands alone."""
        flags = [name for name in FLAGS if name in self._entries]
        roles = {"logprob", "value", "next_state", "next_value", *(FLAGS if len(flags) == 1 else ())}
        roles -= {name.partition(".")[0] for name in self._entries}
        if meant := {role: name for role, name in _usual_roles(self.further).items() if role in roles}:
            tell = warn if meant.keys() & FLAGS else note
            tell(f"the chunk's {', '.join(meant.values())} will only be stored. To use it, give columns={meant}.")
        elif flags == ["done"]:
            note("done alone is stored as terminated. If some episodes end at a time limit, give truncated too.")


def _require_names(columns: Columns) -> None:
    lacking = [name for name in ("state", "action", "reward") if name not in columns]
    if lacking := lacking + ["terminated"] * columns.keys().isdisjoint(FLAGS):
        usual = {role: name for role, name in _usual_roles(columns).items() if role in _KNOWN and role not in columns}
        examples = usual | {role: "NAME" for role in lacking if role not in usual and role not in FLAGS}
        examples |= {"terminated": "NAME"} if {*columns, *usual}.isdisjoint(FLAGS) else {}
        raise BadChunk(
            f"the chunk has no {' or '.join(lacking)}, only {', '.join(columns) or 'nothing'}. "
            f"Say which array is which, as in tj.Writer(..., columns={examples})."
        )
    for name in columns:
        if name in ("final_state", "final_value"):
            raise BadChunk(f"{name} is made from next_{name[6:]}, which has what each step led to. Give that instead.")
        if name in COLUMNS and name not in _KNOWN:
            raise BadChunk(f"the writer fills in {name} itself. Rename it, as with columns={ {f'my_{name}': name} }.")


def _usual_roles(names: Iterable[str]) -> dict[str, str]:
    """The name that would usually play each role, for advice. That of a state with parts is the parts' parent."""
    found: dict[str, str] = {}
    for name in names:
        parent, last = name.partition(".")[0], name.rpartition(".")[2]
        if (role := role_of(parent)) in _SPACE_COLUMNS:
            found.setdefault(str(role), parent)
        elif role := role_of(name) or (last if last in _SCALAR_DTYPES else None):
            found.setdefault(role, name)
    return found


def _is_in(name: str, column: str) -> bool:
    return name.partition(".")[0] == column


def _mapped(columns: Columns, function: Callable[[str], NDArray[Any]], prefix: str = "") -> Columns:
    """`columns` with `function` of each array's dotted name in its place."""
    return {
        key: _mapped(values, function, f"{prefix}{key}.") if isinstance(values, dict) else function(prefix + key)
        for key, values in columns.items()
    }


def _arrays(columns: Columns) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each innermost array, with its dotted name."""
    for name, values in columns.items():
        if isinstance(values, dict) and values:
            yield from _arrays({f"{name}.{key}": part for key, part in values.items()})
            continue
        try:
            array = np.asarray(values)
        except ValueError:
            raise BadChunk(f"the rows of {name} differ in shape.") from None
        is_known = name.partition(".")[0] in _KNOWN
        if array.dtype.kind not in ("biuf" if is_known else "biufU") or np.ma.is_masked(values):
            raise BadChunk(f"{name} must be an array of numbers with none masked, and is {values!r:.60}.")
        if array.ndim < 2 or 0 in array.shape[1:]:
            raise BadChunk(f"{name} has shape {array.shape}, and needs a value for each tick and lane: (T, N, ...).")
        yield name, array


def _ticks_and_lanes(arrays: Mapping[str, NDArray[Any]]) -> tuple[int, ...]:
    """As most of the arrays have them, so that an error names the odd one."""
    return Counter(array.shape[:2] for array in arrays.values()).most_common(1)[0][0]


def _stored_entry(name: str, array: NDArray[Any]) -> _Entry:
    """The types are those that the recorder stores."""
    shape, dtype = array.shape[2:], array.dtype.newbyteorder("=")
    if name in _SCALAR_DTYPES:
        return _Entry((), np.dtype(_SCALAR_DTYPES[name]))
    if dtype.kind == "U":
        return _Entry((), np.dtype(str))
    if name.partition(".")[0] not in _SPACE_COLUMNS:
        return _Entry(shape, column_dtype(dtype, shape))
    if dtype.kind == "f":
        return _Entry(shape, np.promote_types(dtype, np.float32))
    return _Entry(shape, np.dtype(np.int64) if not shape and dtype.kind != "b" else dtype)


def end_flags(columns: Columns) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """`terminated` and `truncated`, from whichever flags are given, as `table.flags` reads a table's."""
    done, terminated, truncated = (columns.get(name) for name in FLAGS)
    never = np.zeros(len(columns["reward"]), np.bool_)
    if terminated is None:
        terminated = never if done is None else done if truncated is None else done & ~truncated
    if truncated is None:
        truncated = never if done is None else done & ~terminated
    if done is not None and not np.array_equal(done, terminated | truncated):
        raise BadChunk("done is not terminated | truncated. Each flag marks an episode's last step, not its first.")
    return terminated, truncated


def chunk_batch(columns: Columns, lanes: int, iteration: NDArray[np.int32]) -> StepBatch:
    """All rows of conformed `columns`. An unknown final value is NaN.

    The last tick has final columns too, which the assembler clears if its episodes go on in the same iteration.
    """
    terminated, truncated = end_flags(columns)
    ends = terminated | truncated
    ends[:-lanes] |= iteration[:-lanes] != iteration[lanes:]
    ends[-lanes:] = True
    rows = np.flatnonzero(ends)
    final_value = None
    if "value" in columns or "next_value" in columns:
        given = columns["next_value"][rows] if "next_value" in columns else np.nan
        final_value = np.where(terminated[rows], 0, given).astype(np.float32)
    further = {name: values for name, values in columns.items() if name not in _KNOWN}
    return StepBatch(
        lane=np.tile(np.arange(lanes, dtype=np.int32), len(ends) // lanes),
        state=columns["state"],
        action=columns["action"],
        reward=columns["reward"],
        terminated=terminated,
        truncated=truncated,
        logprob=columns.get("logprob"),
        value=columns.get("value"),
        iteration=iteration,
        final_rows=rows,
        final_state=spaces.take(columns.get("next_state", columns["state"]), rows),
        lacks_final_state=None if "next_state" in columns else np.ones_like(ends),
        final_value=final_value,
        extras={name: pa.array(x) if x.dtype.kind == "U" else arrow.from_numpy(x) for name, x in further.items()},
    )
