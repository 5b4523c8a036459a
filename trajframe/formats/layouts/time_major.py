"""Time-major [T, N, …] rollout buffers, as Stable-Baselines3 and CleanRL keep them. A reward follows the action on its
row. Start flags or end flags cut each lane into episodes, and an array of shape [N, …] tells what came next.
Chunks in a folder or a list are one buffer, unless their values show that each begins afresh.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, note, option, warn
from trajframe.formats.errors import SourceError, column_option, listed
from trajframe.formats.layouts.base import Rows
from trajframe.formats.layouts.buffers import filled_rows
from trajframe.formats.names import BUFFER_ROLES
from trajframe.formats.readers.arrays import as_frame
from trajframe.formats.readers.raw import LINE, Raw
from trajframe.formats.readers.records import Arrays
from trajframe.table import arrow
from trajframe.table.flag_numbers import is_strict_flag
from trajframe.table.flags import FLAGS

_Mask: TypeAlias = NDArray[np.bool_]

# The arrays of shape [N, …] that tell what followed the last row, beside next_state and next_value.
AFTER_NAMES = {
    "state": ("last_obs", "last_observation"),
    "value": ("last_values", "last_value", "last_val"),
    "done": ("next_done", "last_done"),
}
# Where chunks were joined, this array has the value that each gave for what followed it, and NaN on other rows.
CUT_VALUES = "__cut_values"
_ENDS = ("not_done", *FLAGS)
_SCALARS = ("reward", "start", *_ENDS)
_SB3_ARRAYS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs")


def is_sb3_buffer(table: object) -> bool:
    return all(hasattr(type(table), name) or name in getattr(table, "__dict__", ()) for name in (*_SB3_ARRAYS, "pos"))


def sb3_arrays(buffer: Any) -> dict[str, Any]:
    """The rows filled so far. Once SB3 has trained on a buffer, some of its arrays are flat, a lane after another."""

    def time_major(name: str, array: Any) -> Any:
        if isinstance(array, Mapping):
            return {key: time_major(name, part) for key, part in array.items()}
        if buffer.generator_ready and len(array) == buffer.n_envs * buffer.buffer_size:
            shape = array.shape[1:] if name in ("observations", "actions") else ()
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


@dataclass(frozen=True)
class Buffer:
    """`arrays` all begin [T, N]. `after` has the "state", "value" and "done" that followed the last row, if known."""

    raw: Raw
    arrays: Arrays
    roles: dict[str, str]
    after: Arrays

    def flag(self, role: str) -> _Mask:
        return _flag(self.arrays[self.roles[role]], self.roles[role])

    @property
    def knows_last_ends(self) -> bool:
        """Start flags alone do not tell whether the last row ends an episode."""
        return "done" in self.after or not self.roles.keys().isdisjoint(_ENDS)

    @cached_property
    def ended(self) -> _Mask:
        """Which rows end an episode."""
        flags = [self.flag(role) ^ (role == "not_done") for role in _ENDS if role in self.roles]
        if flags:
            return np.asarray(np.logical_or.reduce(flags))
        if "start" not in self.roles:
            ways = f"{column_option('done')} (or as not_done or start). If each row is an episode, give"
            raise SourceError(
                "nothing says where episodes end",
                f"Name one of {listed(self.arrays)} in {ways} {option('layout', 'padded')}.",
            )
        starts = self.flag("start")
        return np.vstack([starts[1:], self.after.get("done", np.zeros_like(starts[0]))])


def ticks_and_lanes(raw: Raw) -> tuple[int, ...]:
    roles = raw.by_role()
    return next(raw.shapes[roles[role]][:2] for role in _SCALARS if role in roles)


def load(raw: Raw) -> Buffer:
    roles = raw.by_role()
    if roles.get("done") == "dones" and "done" not in raw.options.columns and not roles.keys() & {"start", *FLAGS[1:]}:
        raise SourceError(
            f"{raw.origin}: in a [T, N] buffer, dones may flag an episode's first row, as in CleanRL, or its last",
            f"Say which, with {column_option('start', 'dones')} or {column_option('done', 'dones')}.",
        )
    steps, lanes = ticks_and_lanes(raw)
    if roles.keys().isdisjoint(_SCALARS[1:]) and raw.shapes.get("masks", ())[:2] == (steps + 1, lanes):
        return load(replace(raw, options=replace(raw.options, columns={"not_done": "masks", **raw.options.columns})))
    with raw.open() as opened:
        arrays = {name: opened[name][:] for name, shape in raw.shapes.items() if shape}
    if raw.shapes.get(name := roles.get("iteration", "")) in ((), (1,)):
        arrays[name] = np.full((steps, lanes), raw.whole(name))
    after = _take_what_follows(arrays, roles, steps, lanes)
    for name, array in arrays.items():
        if array.shape[:2] != (steps, lanes):
            remedy = "Leave out its first row if that tells of the step before the buffer, and else its last."
            problem = f"{raw.origin}: {name} has shape {array.shape}, but the buffer has {steps} steps of {lanes} lanes"
            raise SourceError(problem, remedy if array.shape[:2] == (steps + 1, lanes) else "")
    if (spans := [range(steps)] if after else filled_rows(raw, steps)) != [range(steps)]:
        arrays = {name: array[[*chain(*spans)]] for name, array in arrays.items()}
    options = raw.options.without(*BUFFER_ROLES, *(f"next_{role}" for role in after))
    return Buffer(replace(raw, options=options, has_wrapped=len(spans) > 1), arrays, options.by_role(arrays), after)


def arrange(raw: Raw) -> Rows:
    if raw.options.autoreset not in (None, "next_step", "same_step"):
        raise TrajframeError(f'autoreset must be "next_step" or "same_step", not {raw.options.autoreset!r}.')
    buffer = load(raw)
    (steps, lanes), is_reset = buffer.ended.shape, _resets(buffer)
    keys = _episodes(buffer.ended, is_reset)
    heads = _counted_heads(buffer, keys)
    roles = {} if heads is None else {"step": "step"}
    if heads is None:
        is_midway = ~buffer.flag("start")[0] if "start" in buffer.roles else np.full(lanes, buffer.raw.has_wrapped)
        is_told = "start" in buffer.roles or buffer.raw.has_wrapped
        begun = "" if is_told else ", each taken to begin an episode on the first row"
        heads = np.isin(keys["first_row"], np.flatnonzero(is_midway))
    else:
        begun = f", whose episodes began as {buffer.roles['step']} counts"
    note(f"{raw.origin}: read as a time-major buffer of {steps:,} steps in {lanes:,} lanes{begun}.")
    flat = {name: array.reshape(steps * lanes, *array.shape[2:]) for name, array in buffer.arrays.items()}
    rows = as_frame(flat).drop(CUT_VALUES, strict=False)
    rows = rows.with_columns(*_finals(buffer, is_reset), pl.Series(LINE, np.repeat(np.arange(steps), lanes)))
    if buffer.roles.keys().isdisjoint(_ENDS):
        rows = rows.with_columns(done=buffer.ended.reshape(-1))
    rows = rows.rename({name: f"source_{name}" for name in ("episode", "step") if name in rows.columns})
    rows = keys.select("episode", pl.col("step") + heads.astype(np.int32)).hstack(rows[keys["row"]])
    return Rows(replace(buffer.raw, chunks=lambda: [rows]), roles, is_buffer=True)


def _take_what_follows(arrays: Arrays, roles: dict[str, str], steps: int, lanes: int) -> Arrays:
    """Remove the states, values and flags that come after the last step from `arrays`, and return them by role."""
    after = {}
    for role, names in AFTER_NAMES.items():
        for name in arrays.keys() & {*names, roles.get(f"next_{role}", "")}:
            if role == "state" and role in roles and arrays[name].shape == arrays[roles[role]].shape[1:]:
                after[role] = arrays.pop(name)
            elif role == "value" and arrays[name].size == lanes and (steps > 1 or arrays[name].ndim == 1):
                after[role] = arrays.pop(name).reshape(lanes)
            elif role == "done":
                after[role] = _flag(arrays.pop(name).reshape(1, -1), name, lanes)[0]
    for role, name in roles.items():
        if name not in arrays or arrays[name].shape[:2] != (steps + 1, lanes):
            continue
        if role == "not_done":  # as in pytorch-a2c-ppo-acktr, whose masks stand beside the states that they precede
            arrays[name] = arrays[name][1:]
        elif role == "start":
            arrays[name], after["done"] = arrays[name][:-1], _flag(arrays[name], name)[-1]
        elif role in ("state", "value"):
            arrays[name], last = arrays[name][:-1], arrays[name][-1]
            after[role] = last if role == "state" else last.reshape(-1)
    return after


def _flag(array: NDArray[Any], name: str, lanes: int | None = None) -> _Mask:
    array = np.ma.filled(array, 0)
    if not is_strict_flag(array).all() or array.size != array.shape[0] * (lanes or array.shape[1]):
        raise SourceError(f"{name} must hold one flag, true, false, 1 or 0, for each step of each lane")
    return array.reshape(array.shape[:2]).astype(bool)


def _resets(buffer: Buffer) -> _Mask:
    """The rows that are no steps, because the environment was only reset there."""
    ended, autoreset = buffer.ended, buffer.raw.options.autoreset
    follows_end = np.vstack(
        [buffer.flag("start")[0] if "start" in buffer.roles else np.zeros_like(ended[0]), ended[:-1]]
    )
    if autoreset == "next_step":
        return follows_end
    if autoreset is None and "reward" in buffer.roles and follows_end[1:].any():
        is_zero = buffer.arrays[buffer.roles["reward"]].reshape(ended.shape) == 0
        if is_zero[1:][follows_end[1:]].all() and is_zero[~follows_end].mean() < 0.5:
            warn(
                "the reward is 0 on every row after an episode's end, as in Gymnasium's default autoreset, where that "
                f"row is no step. If so give the arrays to tj.as_steps with {option('autoreset', 'next_step')}, and "
                f"else with {option('autoreset', 'same_step')}."
            )
    return np.zeros_like(ended)


def _finals(buffer: Buffer, is_reset: _Mask) -> Iterator[pl.Series]:
    """What follows a row is final if it is a reset row. What follows a chunk is, unless a reset came between."""
    arrays, roles, after, ended = buffer.arrays, buffer.roles, buffer.after, buffer.ended
    leads_on = ~ended | (buffer.raw.options.autoreset == "next_step")
    for role, column in (("state", "final_state"), ("value", "next_value")):
        if role not in roles or roles.keys() & {column, f"next_{role}"} or "/" in roles[role]:
            continue
        values = arrays[roles[role]].reshape(ended.shape) if role == "value" else arrays[roles[role]]
        is_final = np.vstack([is_reset[1:], leads_on[-1] & (role in after)])
        if not is_final.any() and CUT_VALUES not in arrays:
            continue
        following = arrow.concatenate([values[1:], after.get(role, values[-1])[None]])
        if role == "value" and CUT_VALUES in arrays:
            is_cut = leads_on & ~np.isnan(arrays[CUT_VALUES])
            following, is_final = np.where(is_cut, arrays[CUT_VALUES], following), is_final | is_cut
        if len(rows := np.flatnonzero(is_final)):
            yield pl.Series(column, arrow.scatter(arrow.flat_lists(following[is_final]), rows, ended.size))


def _episodes(ended: _Mask, is_reset: _Mask) -> pl.DataFrame:
    """The flat buffer's `row` for each `episode` and `step`, counted from the episode's `first_row` in the buffer."""
    from trajframe.table.assembler import Assembler  # loads numba, which flat arrays do without

    row, assembler = np.flatnonzero(~is_reset), Assembler(memory_budget=2**62)
    assembler.add(pl.DataFrame({"row": row, "done": ended.reshape(-1)[row]}).to_arrow(), row % ended.shape[1])
    episodes = assembler.take(unfinished=True)
    assert episodes is not None
    return pl.DataFrame(episodes.steps).with_columns(first_row=pl.when(step=0).then("row").forward_fill())


def _counted_heads(buffer: Buffer, keys: pl.DataFrame) -> NDArray[Any] | None:
    """How many steps of each row's episode came before the buffer, if its own counter restarts at 0 or 1 in each."""
    own = buffer.arrays.get(buffer.roles.get("step", ""))
    if own is None or own.size != buffer.ended.size or own.dtype.kind not in "iuf" or keys.is_empty():
        return None
    own, first_row = own.reshape(-1), keys["first_row"].to_numpy()
    firsts, is_later = own[first_row], first_row >= buffer.ended.shape[1]
    base = int(firsts.min() == 1)
    rises = (own[keys["row"].to_numpy()] == firsts + keys["step"].to_numpy()).all()
    return firsts - base if rises and firsts.min() >= 0 and (firsts[is_later] == base).all() else None
