"""Time-major [T, N, …] rollout buffers, as Stable-Baselines3 and CleanRL keep them. A reward follows the action on its
row. Start flags or end flags cut each lane into episodes, and an array of shape [N, …] tells what came next.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, note, option, warn
from trajframe.formats.errors import SourceError, column_option, listed
from trajframe.formats.layouts.base import Rows
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.raw import LINE, Raw
from trajframe.table import arrow
from trajframe.table.flag_numbers import is_strict_flag
from trajframe.table.flags import FLAGS

_Buffer: TypeAlias = dict[str, NDArray[Any]]
_Mask: TypeAlias = NDArray[np.bool_]

_SCALARS = ("reward", "start", "not_done", *FLAGS)
_SB3_ARRAYS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs")


def is_sb3_buffer(table: object) -> bool:
    return all(hasattr(type(table), name) or name in getattr(table, "__dict__", ()) for name in (*_SB3_ARRAYS, "pos"))


def sb3_arrays(buffer: Any) -> dict[str, Any]:
    """The rows filled so far. Once SB3 has trained on a buffer, some of its arrays are flat, a lane after another."""

    def time_major(name: str, array: Any) -> Any:
        if isinstance(array, Mapping):
            return {key: time_major(name, part) for key, part in array.items()}
        if buffer.generator_ready and name not in ("rewards", "episode_starts"):
            shape = () if name in ("values", "log_probs") else array.shape[1:]
            array = array.reshape(buffer.n_envs, buffer.buffer_size, *shape).swapaxes(0, 1)
        is_choice = name == "actions" and type(buffer.action_space).__name__ == "Discrete"
        return array[: buffer.pos, :, 0].astype(np.int64) if is_choice else array[: buffer.pos]

    warn(
        "Stable-Baselines3 has added γ·V(final state) to the reward of each time-out in its buffer, and does not say "
        "which those are. Its advantages are reproduced as it is; for true rewards use tj.SB3Recorder."
    )
    return {name: time_major(name, getattr(buffer, name)) for name in _SB3_ARRAYS}


def recognises(raw: Raw) -> bool:
    """Whether rewards and flags have a second axis, which states and actions share."""
    roles = raw.by_role()
    scalars = [raw.shapes[roles[role]] for role in _SCALARS if role in roles]
    if not scalars or raw.infos or raw.has("ep_rets") or any(len(shape) < 2 for shape in scalars):
        return False
    state = raw.shapes[roles["state"]] if "state" in roles else ()
    return (
        bool(raw.options.layout) or scalars[0][1] > 1 or (len(state) > 2 and state[1] == 1 and "episode" not in roles)
    )


def arrange(raw: Raw) -> Rows:
    origin, columns, autoreset, roles = raw.origin, raw.options.columns, raw.options.autoreset, raw.by_role()
    if autoreset not in (None, "next_step", "same_step"):
        raise TrajframeError(f'autoreset must be "next_step" or "same_step", not {autoreset!r}.')
    arrays = {name: raw.whole(name) for name, shape in raw.shapes.items() if shape}
    steps, lanes = next(arrays[roles[role]].shape[:2] for role in _SCALARS if role in roles)
    if roles.get("done") == "dones" and "done" not in columns and not roles.keys() & {"start", *FLAGS[1:]}:
        raise SourceError(
            f"{origin}: in a [T, N] buffer, dones may flag an episode's first row, as in CleanRL, or its last",
            f"Say which, with {column_option('start', 'dones')} or {column_option('done', 'dones')}.",
        )
    after = _take_what_follows(arrays, roles, steps, lanes)
    for name, array in arrays.items():
        if array.shape[:2] != (steps, lanes):
            raise SourceError(f"{name} has shape {array.shape}, but the buffer has {steps} steps of {lanes} lanes")
    ended, is_headless = _ends(arrays, roles, after)
    begun = "" if "start" in roles else ", each taken to begin an episode on the first row"
    note(f"{origin}: read as a time-major buffer of {steps:,} steps in {lanes:,} lanes{begun}.")
    is_reset = _resets(arrays, roles, ended, autoreset)
    rows = as_frame({name: array.reshape(steps * lanes, *array.shape[2:]) for name, array in arrays.items()})
    rows = rows.with_columns(
        *_finals(arrays, roles, after, ended, is_reset), pl.Series(LINE, np.repeat(np.arange(steps), lanes))
    )
    if not roles.keys() & {*FLAGS, "not_done"}:
        rows = rows.with_columns(done=ended.reshape(-1))
    keys = _episodes(ended, is_reset, is_headless)
    rows = rows.rename({name: f"source_{name}" for name in ("episode", "step") if name in rows.columns})
    rows = pl.concat([keys.drop("row"), rows[keys["row"]]], how="horizontal")
    return Rows(replace(raw, chunks=lambda: [rows]), is_buffer=True)


def _take_what_follows(arrays: _Buffer, roles: dict[str, str], steps: int, lanes: int) -> _Buffer:
    """Remove the states, values and flags that come after the last step from `arrays`, and return them by role."""
    after = {}
    for name in arrays.keys() & {"next_done", "last_done"}:
        after["done"] = _flag(arrays.pop(name).reshape(1, -1), name, lanes)[0]
    name = "last_values" if "last_values" in arrays else roles.get("next_value", "")
    if name in arrays and arrays[name].size == lanes:
        after["value"] = arrays.pop(name).reshape(lanes)
    name = roles.get("next_state", "")
    if name and "state" in roles and arrays[name].shape == arrays[roles["state"]].shape[1:]:
        after["state"] = arrays.pop(name)
    for role, name in roles.items():
        if role in ("state", "value") and arrays[name].shape[:2] == (steps + 1, lanes):
            arrays[name], last = arrays[name][:-1], arrays[name][-1]
            after[role] = last if role == "state" else last.reshape(-1)
    return after


def _flag(array: NDArray[Any], name: str, lanes: int | None = None) -> _Mask:
    array = np.ma.filled(array, 0)
    if not is_strict_flag(array).all() or array.size != array.shape[0] * (lanes or array.shape[1]):
        raise SourceError(f"{name} must hold one flag, true, false, 1 or 0, for each step of each lane")
    return array.reshape(array.shape[:2]).astype(bool)


def _ends(arrays: _Buffer, roles: dict[str, str], after: _Buffer) -> tuple[_Mask, _Mask]:
    """Which rows end an episode, and which lanes were in the middle of one when the buffer began."""
    flags = [_flag(arrays[roles[role]], roles[role]) for role in FLAGS if role in roles]
    flags += [~_flag(arrays[roles[role]], roles[role]) for role in roles.keys() & {"not_done"}]
    if "start" not in roles:
        if not flags:
            ways = f"{column_option('done')} (or as not_done or start). If each row is an episode, give"
            raise SourceError(
                "nothing says where episodes end",
                f"Name one of {listed(arrays)} in {ways} {option('layout', 'padded')}.",
            )
        return np.logical_or.reduce(flags), np.zeros(flags[0].shape[1], bool)
    starts = _flag(arrays[roles["start"]], roles["start"])
    last = after.get("done", np.zeros(starts.shape[1], bool))
    return np.logical_or.reduce(flags) if flags else np.concatenate([starts[1:], last[None]]), ~starts[0]


def _resets(arrays: _Buffer, roles: dict[str, str], ended: _Mask, autoreset: str | None) -> _Mask:
    first = _flag(arrays[roles["start"]], "")[:1] if "start" in roles else np.zeros_like(ended[:1])
    follows_end = np.concatenate([first, ended[:-1]])
    if autoreset == "next_step":
        return follows_end
    if autoreset is None and "reward" in roles and follows_end[1:].any():
        is_zero = arrays[roles["reward"]].reshape(ended.shape) == 0
        if is_zero[1:][follows_end[1:]].all() and is_zero[~follows_end].mean() < 0.5:
            warn(
                "the reward is 0 on every row after an episode's end, as in Gymnasium's default autoreset, where that "
                f"row is no step. If so give the arrays to tj.as_steps with {option('autoreset', 'next_step')}, and "
                f"else with {option('autoreset', 'same_step')}."
            )
    return np.zeros_like(ended)


def _finals(arrays: _Buffer, roles: dict[str, str], after: _Buffer, ended: _Mask, is_reset: _Mask) -> list[pl.Series]:
    """What follows a row is its final state if that is a reset row; after the last row, if no reset came between."""
    has_resets = bool(is_reset.any())
    finals = []
    for role, column in (("state", "final_state"), ("value", "next_value")):
        is_given = f"final_{role}" in roles or roles.get(f"next_{role}") in arrays
        if role not in roles or is_given or "/" in roles[role]:
            continue
        values = arrays[roles[role]].reshape(ended.shape) if role == "value" else arrays[roles[role]]
        last = (np.ones_like(ended[-1]) if has_resets else ~ended[-1]) & (role in after)
        time, lane = np.nonzero(np.concatenate([is_reset[1:], last[None]]))
        if len(time):
            following = arrow.concatenate([values[1:], after.get(role, values[-1])[None]])[time, lane]
            rows = time * ended.shape[1] + lane
            finals.append(pl.Series(column, arrow.scatter(arrow.flat_lists(following), rows, ended.size)))
    return finals


def _episodes(ended: _Mask, is_reset: _Mask, is_headless: _Mask) -> pl.DataFrame:
    """The buffer's `row` for each `episode` and `step`. Where the head is missing, steps count from 1."""
    from trajframe.table.assembler import Assembler  # loads numba, which flat arrays do without

    row = np.flatnonzero(~is_reset)
    assembler = Assembler(midway_lanes=np.flatnonzero(is_headless).tolist(), memory_budget=2**62)
    assembler.add(pl.DataFrame({"row": row, "done": ended.reshape(-1)[row]}).to_arrow(), row % ended.shape[1])
    episodes = assembler.take(unfinished=True)
    assert episodes is not None
    return pl.DataFrame(episodes.steps).drop("done")
