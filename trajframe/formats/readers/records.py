"""Episodes that each have arrays of their own, as rows; and whether a list's records are episodes or steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import note, option
from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, Place, SourceError, column_option, listed
from trajframe.formats.names import FLAG_ROLES, Options, roles_of
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.raw import LINE
from trajframe.table import arrow
from trajframe.table.flags import FLAGS
from trajframe.table.named_arrays import named_arrays

Arrays: TypeAlias = dict[str, NDArray[Any]]


def step_count(shapes: Mapping[str, tuple[int, ...]], options: Options, where: object) -> int:
    roles = roles_of(shapes, options.columns)
    for role in ("reward", "action", "step"):
        if lengths := [shape[0] for name, shape in shapes.items() if roles[name] == role and shape]:
            return lengths[0]
    raise NotSteps(
        f"{where} has no array of rewards or actions that trajframe knows by name",
        f"Name them with {column_option('reward')}; it has: {listed(shapes)}.",
    )


def per_step(
    shapes: Mapping[str, tuple[int, ...]], length: int, options: Options, where: object
) -> tuple[list[str], list[str]]:
    """The arrays with an entry for each step, and the states and values with one more."""
    roles = roles_of(shapes, options.columns)
    names = [name for name, shape in shapes.items() if shape[:1] == (length,)]
    longer = [name for name in shapes if roles[name] in ("state", "value") and shapes[name][:1] == (length + 1,)]
    for name in shapes.keys() - {*names, *longer}:
        if roles[name] in ("state", "action", "reward", "logprob", "value", *FLAG_ROLES):
            size = f"shape {shapes[name]}, but there are {length:,} steps"
            size = f"{shapes[name][0]:,} entries for {length:,} rewards" if isinstance(where, Place) else size
            raise SourceError(f"{where}: {name} has {size}", "Give each array an entry for each step.")
    return names, longer


def closing_row(arrays: Mapping[str, Any], longer: Sequence[str], length: int, options: Options) -> Arrays:
    """The row that holds only the state after the last step, and what says whose that is. There may be none."""
    roles = roles_of(arrays, options.columns)
    if not any(roles[name] == "state" for name in longer):
        return {}
    keys = [name for name in arrays if name == LINE or roles[name] in ("run", "episode", "lane")]
    last = {name: arrays[name][length - 1 : length] for name in keys if arrays[name].shape[:1] == (length,)}
    return last | {name: arrays[name][length:] for name in longer}


def episode_frames(
    episodes: Iterable[tuple[object, Arrays]], options: Options, *, exact: bool = False
) -> Iterator[pl.DataFrame]:
    """The rows of episodes, each given beside what to call it in an error. Those that are alike share a frame."""
    waiting: list[tuple[Arrays, Arrays]] = []
    size, latest, left_out = 0, None, set[str]()
    for where, arrays in episodes:
        steps, closing = _spread(arrays, options, where)
        if others := arrays.keys() - steps.keys() - left_out:
            note(f"{where}: left out {listed(sorted(others))}, for want of an entry for each step.")
            left_out |= others
        form = [
            {name: (array.shape[1:], array.dtype.kind) for name, array in part.items()} for part in (steps, closing)
        ]
        if waiting and (form != latest or size > limits.CHUNK_BYTES):
            yield _joined(waiting, exact)
            waiting, size = [], 0
        if len(next(iter(steps.values()))):
            waiting.append((steps, closing))
        size, latest = size + sum(array.nbytes for array in steps.values()), form
    if waiting:
        yield _joined(waiting, exact)


def _spread(arrays: Arrays, options: Options, where: object) -> tuple[Arrays, Arrays]:
    """A value that is no array belongs to every step, or to the last if it is a flag. A reset's info is dropped."""
    length = step_count({name: array.shape for name, array in arrays.items()}, options, where)
    for name, role in roles_of(arrays, options.columns).items():
        if (array := arrays[name]).ndim == 0:
            is_flag = role in FLAGS and array.dtype.kind in "biuf"
            arrays[name] = (np.arange(length) == length - 1) & bool(array) if is_flag else np.full(length, array)
        elif len(array) == length + 1 and name.startswith("infos/"):
            arrays[name] = array[1:]
    names, longer = per_step({name: array.shape for name, array in arrays.items()}, length, options, where)
    return {name: arrays[name][:length] for name in (*names, *longer)}, closing_row(arrays, longer, length, options)


def _joined(episodes: list[tuple[Arrays, Arrays]], exact: bool) -> pl.DataFrame:
    steps, closing = (
        as_frame({name: arrow.concatenate([part[name] for part in parts]) for name in parts[0]}, exact=exact)
        for parts in zip(*episodes, strict=True)
    )
    if closing.is_empty():
        return steps
    ends = np.cumsum([len(next(iter(own.values()))) for own, _ in episodes])
    order = np.insert(np.arange(steps.height), ends, steps.height + np.arange(len(ends)))
    return pl.concat([steps, closing], how="diagonal_relaxed")[order]


def runs_over_time(state: tuple[int, ...], actions: int) -> bool:
    """Whether a state's shape suggests a sequence. A vector or an image's channels may match an action by chance."""
    return bool(state) and state[0] - actions in (0, 1) and actions > {1: 32, 2: 1}.get(len(state), 8)


def are_episodes(records: Sequence[Mapping[Any, Any]], options: Options, where: object) -> bool:
    """Whether records that have no rewards to tell it by hold an episode each, and not a step."""
    if options.layout in ("episodes", "generic"):
        return options.layout == "episodes"
    lengths, ended, ids = set(), [], []
    for record in records:
        arrays = named_arrays(record)
        roles = options.by_role(arrays)
        marks = [arrays[roles[role]] for role in (*FLAGS, "step") if role in roles]
        if any(mark.size > 1 for mark in marks):
            return True
        state, action = (arrays[roles[role]].shape if role in roles else () for role in ("state", "action"))
        if "step" in roles or not action or state[:1] not in ((), (action[0],), (action[0] + 1,)):
            return False
        lengths.add(action[0])
        ended.append(any(mark.dtype.kind in "biuf" and mark.any() for mark in marks))
        ids += [str(arrays[roles["episode"]])] if "episode" in roles else []
    if len(lengths) != 1 or len(set(ids)) < len(ids):
        return len(lengths) > 1
    if (seldom_ends := 0 < np.mean(ended) < 0.5) and runs_over_time(state, action[0]):
        raise SourceError(
            f"{where}: each record may be an episode of {action[0]:,} steps, or one step with a state of shape {state}",
            f"Say which, with {option('layout', 'episodes')} or {option('layout', 'generic')}.",
        )
    return not seldom_ends and (runs_over_time(state, action[0]) or roles["action"].endswith("s"))
