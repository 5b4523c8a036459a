"""How to read a vector environment: when it resets, and where it puts each lane's final state and info."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, argument, warn
from trajframe.table.copies import host
from trajframe.table.spaces import Space, parts

AnyVectorEnv: TypeAlias = "VectorEnv[Any, Any, Any]"

# ManiSkill keeps the name that Gymnasium used before 1.0.
_FINAL_STATE_KEYS = ("final_obs", "final_observation")
_ENVPOOL_UNLIMITED = 2**31 - 1


def require_mode(mode: AutoresetMode | str) -> AutoresetMode:
    """A mode, or its name in any spelling: "same_step", "same-step" or "SameStep"."""
    letters = str(getattr(mode, "value", mode)).lower().replace("_", "").replace("-", "")
    for known in AutoresetMode:
        if known.value.lower() == letters:
            return known
    names = ", ".join(repr(known.name.lower()) for known in AutoresetMode)
    raise TrajframeError(f"{argument('autoreset')} must be one of {names}, not {mode!r}.")


def declared_mode(env: AnyVectorEnv) -> AutoresetMode | None:
    # Making one environment can write to the metadata of all others of its class, and ale-py writes to VectorEnv's own.
    is_inherited = env.metadata is VectorEnv.metadata or env.metadata is gymnasium.Env.metadata
    listed = None if is_inherited else env.metadata.get("autoreset_mode")
    mode = getattr(env.unwrapped, "autoreset_mode", listed)
    return None if mode is None else require_mode(mode)


def is_batched(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether `env` steps `num_envs` lanes at once although it is no `VectorEnv`, as Isaac Lab's environments do."""
    inner = env.unwrapped
    if not isinstance(lanes := getattr(inner, "num_envs", None), int | np.integer):
        return False
    has_lanes = hasattr(inner, "single_action_space") or _one_lane(env.action_space, int(lanes)) is not None
    return bool(getattr(inner, "is_vector_env", False) or (lanes > 1 and has_lanes))


def lane_space(env: Any, name: str) -> Space:
    """One lane's "observation_space" or "action_space", in an environment that `is_batched`."""
    space, inner = getattr(env, name), env.unwrapped
    # A wrapper that changes the space leaves the single one as it was.
    if space is getattr(inner, name) and env.has_wrapper_attr(f"single_{name}"):
        single: Space = env.get_wrapper_attr(f"single_{name}")
        return single
    of_lane = _one_lane(space, inner.num_envs)
    return space if of_lane is None else of_lane


def _one_lane(space: Space, lanes: int) -> Space | None:
    """`space` without its first axis. None if that is not an axis of `lanes`."""
    if (inner := parts(space)) is not None:
        found = {key: part for key, batch in inner.items() if (part := _one_lane(batch, lanes)) is not None}
        if len(found) < len(inner):
            return None
        is_dict = isinstance(space, Mapping)
        return gymnasium.spaces.Dict(list(found.items())) if is_dict else gymnasium.spaces.Tuple(found.values())
    if not isinstance(space, Box | MultiDiscrete) or space.shape[:1] != (lanes,):
        return None
    if isinstance(space, Box):
        return Box(np.asarray(space.low[0]), np.asarray(space.high[0]), space.shape[1:], space.dtype)
    return space[0]


class VectorReader:
    """Tells what a vector environment's steps gave apart from what its automatic resets did.

    If no `mode` is given or declared, it warns, ending with `remedy`, and learns the mode when an episode first ends.
    With no `remedy`, the user has been warned already.
    """

    def __init__(self, env: AnyVectorEnv, mode: AutoresetMode | str | None = None, *, remedy: str | None) -> None:
        self._name = type(env.unwrapped).__name__
        batch_size = getattr(env.unwrapped, "batch_size", envpool_config(env).get("batch_size"))
        if hasattr(env.unwrapped, "recv") and batch_size is not None and batch_size != env.num_envs:
            raise TrajframeError(f"{self._name} steps only some of its lanes at a time. Make it without a batch_size.")
        self.mode = declared_mode(env) if mode is None else require_mode(mode)
        self._reset_keys: set[str] = set()
        self._has_warned = False
        if self.mode is None and remedy is not None:
            warn(
                f"{self._name} declares no autoreset mode. It is taken to reset in the same step if its info then "
                f"holds the final state, and otherwise in the next. {remedy}"
            )

    def saw_reset(self, info: Any) -> None:
        """Take the info that `reset` returned."""
        self._reset_keys.update(*(info if isinstance(info, list) else [info]))

    def final_states(self, ended: NDArray[np.bool_], info: Any, *, required: bool = True) -> dict[int, Any]:
        """The lanes that a step has both `ended` and reset, each with the state that the reset replaced.

        One that the info lacks is refused if it is `required`, and is otherwise None.
        """
        if self.mode not in (None, AutoresetMode.SAME_STEP):
            return {}
        finals = {lane: _final_state(info, lane) for lane in np.flatnonzero(ended).tolist()}
        lacks_some = any(final is None for final in finals.values())
        if self.mode is None and finals:
            self.mode = AutoresetMode.NEXT_STEP if lacks_some else AutoresetMode.SAME_STEP
        elif lacks_some and required:
            raise TrajframeError(f'{self._name} resets in the same step, but its info has no "final_obs" to store.')
        return finals if self.mode is AutoresetMode.SAME_STEP else {}

    def state_info(self, info: Any, lane: int, keys: Iterable[str] | None, *, restarted: bool) -> dict[str, Any]:
        """What came with one lane's state. If it has `restarted`, that is only what a reset gives."""
        own = lane_info(info, lane, keys)
        return {key: value for key, value in own.items() if key in self._reset_keys} if restarted else own

    def step_info(self, info: Any, lane: int, keys: Iterable[str] | None, *, restarted: bool) -> dict[str, Any]:
        """What one lane's step gave. If it has `restarted`, that is its "final_info" and the vector wrappers' keys."""
        own = lane_info(info, lane, keys)
        if not restarted:
            return own
        final = lane_info(info, lane, ["final_info"]).get("final_info")
        if final is None and not self._has_warned and (lost := sorted(own.keys() & self._reset_keys)):
            self._has_warned = True
            warn(
                f'{self._name} resets in the same step and gives no "final_info", so each episode\'s last step has no '
                f"{', '.join(lost)}. Next-step autoreset keeps them."
            )
        return {key: value for key, value in own.items() if key not in self._reset_keys} | dict(final or {})


def keep_final_states(env: AnyVectorEnv) -> None:
    """Gymnasium's same-step reset would overwrite the final state of an environment that reuses its array."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv) and inner.autoreset_mode == AutoresetMode.SAME_STEP:
        for lane in inner.envs:
            vars(lane)["step"] = partial(_step_with_own_final_state, lane.step)


def _step_with_own_final_state(step: Callable[[Any], Any], action: Any) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, info = step(action)
    return copy.deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info


def _final_state(info: Any, lane: int) -> Any:
    return final_state_in(lane_info(info, lane, _FINAL_STATE_KEYS))


def final_state_in(info: Mapping[str, Any]) -> Any:
    """The state that a reset in the same step replaced, from one environment's info. None if it is not there."""
    return next((info[key] for key in _FINAL_STATE_KEYS if info.get(key) is not None), None)


def lane_info(info: Any, lane: int, keys: Iterable[str] | None) -> dict[str, Any]:
    """One lane's part of a vector environment's info: what came with the state that was returned.

    The key "a.b" brings all of "a". In the info, "_a" says which lanes have "a". None stands for every key.
    """
    if keys is None:
        own = info[lane] if isinstance(info, list) else info
        keys = [key for key in own if not (str(key).startswith("_") and key[1:] in own)]
    names = {name for key in keys for name in (key, str(key).partition(".")[0])}
    if isinstance(info, list):
        return {name: info[lane][name] for name in names if name in info[lane]}
    present = (name for name in names if name in info and (f"_{name}" not in info or info[f"_{name}"][lane]))
    return {name: _of_lane(info[name], lane) for name in present}


def _of_lane(value: Any, lane: int) -> Any:
    if isinstance(value, Mapping):
        return lane_info(value, lane, None)
    is_batch = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return host(value[lane] if is_batch else value)


def envpool_config(env: AnyVectorEnv) -> Mapping[str, Any]:
    """The settings of one of envpool's environments, whose `spec` is not Gymnasium's. Empty for any other."""
    return env.unwrapped.config if type(env.unwrapped).__name__.endswith("EnvPool") else {}  # type: ignore[attr-defined]


def vector_time_limit(env: AnyVectorEnv) -> int | None:
    inner = env.unwrapped
    if config := envpool_config(env):
        return None if config["max_episode_steps"] == _ENVPOOL_UNLIMITED else int(config["max_episode_steps"])
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        # Only plain values are asked for: a lane in another process dies on a missing attribute.
        has_limit = all(inner.call("has_wrapper_attr", "_max_episode_steps"))
        return max(inner.call("_max_episode_steps")) if has_limit else None
    return getattr(inner, "max_episode_steps", None) or getattr(env.spec, "max_episode_steps", None)


def warn_of_altered_scores(env: AnyVectorEnv) -> None:
    """ale-py and envpool can clip rewards, and end an episode at each lost life, with no wrapper to show it."""
    consequence = "so stored returns are not the game's scores"
    settings = envpool_config(env)
    if settings.get("reward_clip"):
        warn(f"this envpool environment clips rewards, {consequence}. Make it with reward_clip=False.")
    elif type(env.unwrapped).__name__ == "AtariVectorEnv":
        # It does not keep its settings, which only the spec from make_vec can tell.
        settings = env.spec.kwargs if env.spec else {}
        if settings.get("reward_clipping", True):
            warn(
                f"AtariVectorEnv clips rewards by default, {consequence}. "
                "Make it with gymnasium.make_vec(..., reward_clipping=False)."
            )
    if settings.get("episodic_life"):
        warn(f"this environment's episodes are lives and not games, {consequence}. Make it with episodic_life=False.")
