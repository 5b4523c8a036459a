"""A Gymnasium wrapper that stores every step of somebody else's training loop."""

import copy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate
from numpy import ndarray

from trajframe.envs.resets import LaneResets, before_reset
from trajframe.envs.task import own_time_limit
from trajframe.errors import TrajframeError, require_between, warn
from trajframe.record.recording import Recording, environment_id, status_after, warn_of_altering_wrappers
from trajframe.record.steps import RecordedStep, host, snapshot, unpacked, with_finals
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.table import spaces
from trajframe.table.spaces import NUMERIC, Space, SpaceValues

_VECTOR_ARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")


class _SingleOrVector:
    # In a class of its own, since `help` would show the signature of a `__new__` beside `__init__` in place of that.
    def __new__(cls, env: Any, *_: Any, **__: Any) -> Self:
        """Make a wrapper of the environment's own kind."""
        if not isinstance(env, gymnasium.Env | VectorEnv):
            advice = " For Stable-Baselines3, use tj.SB3Recorder." if hasattr(env, "step_wait") else ""
            raise TrajframeError(f"Recorder wraps a Gymnasium environment, not {type(env).__name__}.{advice}")
        return object.__new__(VectorRecorder if isinstance(env, VectorEnv) else SingleRecorder)  # type: ignore[return-value]


class Recorder(_SingleOrVector):
    """Wrap a single or vector environment, and store its steps as a new run in the folder `out`.

    Nothing that the caller sees changes. `info` names keys of the steps' info to keep as columns; `gamma` is the
    discount that annotated values belong to. Closing the recorder, or leaving Python, stores open episodes as
    unfinished; so does a reset before an episode's end.
    """

    env: Any
    _state: SpaceValues = None

    def __init__(
        self,
        env: "gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]",
        out: StrPath,
        *,
        info: Iterable[str] = (),
        name: str | None = None,
        group: str | None = None,
        tags: Mapping[str, Any] | None = None,
        algo: str | None = None,
        gamma: float | None = None,
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        lanes = env.num_envs if isinstance(env, VectorEnv) else None
        description, time_limit = _describe(env)
        warn_of_altering_wrappers(description, "Wrap the other way round, with the recorder inside.")
        spec = env.spec
        provenance = RunInfo(
            env=spec.id if spec else environment_id(description),
            env_args={key: value for key, value in spec.kwargs.items() if key not in _VECTOR_ARGS} if spec else {},
            max_episode_steps=time_limit,
            group=group,
            tags=dict(tags or {}),
            algo=algo,
            gamma=None if gamma is None else require_between("gamma", gamma, 0, 1),
            critic="external",
            settings={"lanes": lanes or 1},
        )
        prefix = "" if lanes is None else "single_"
        own = getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
        self._recording = Recording(out, provenance, own, name=name, lanes=lanes, info_keys=info)
        self._copy_state, self._copy_action = (self._copier(kind) for kind in ("observation", "action"))
        self._resets_on_next_step = "<Autoreset<" in description and lanes is None
        self._has_ended: Any = False if lanes is None else np.zeros(lanes, bool)
        self._next_state: SpaceValues = None
        self._lane_resets = LaneResets(env)

    def _copier(self, kind: str) -> Callable[[Any], SpaceValues]:
        whole: Space = getattr(self.env, f"{kind}_space")
        is_vector = isinstance(self.env, VectorEnv)
        space: Space = getattr(self.env, f"single_{kind}_space") if is_vector else whole
        if isinstance(space, NUMERIC):
            return lambda value: value.copy() if type(value) is np.ndarray else np.array(host(value))
        if all(isinstance(leaf, NUMERIC) for leaf, _ in spaces.leaves(space)):
            return lambda value: snapshot(space, value)
        return lambda value: spaces.stack(space, list(iterate(whole, value)) if is_vector else [value])

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._recording.path

    @property
    def next_state(self) -> Any:
        """What the latest step led to. Where an episode ended this is its final state, never the next one's first."""
        return copy.deepcopy(unpacked(self._next_state, self._recording.state_space))

    def annotate(self, **columns: Any) -> None:
        """Attach columns to the next step: `logprob`, `value`, the unclipped `action`, or any of your own.

        For a vector environment give a row for each lane, or one value for all. `iteration` holds until it is changed.
        """
        self._recording.annotate(self._with_copied_action(columns))

    def annotate_last(self, **columns: Any) -> None:
        """Attach columns to the step just taken, such as `final_value`, the value of `next_state`."""
        self._recording.annotate_last(self._with_copied_action(columns))

    def _with_copied_action(self, columns: dict[str, Any]) -> dict[str, Any]:
        if columns.get("action") is not None:
            columns["action"] = self._copy_action(columns["action"])
            self._recording.check_action(columns["action"])
        return columns

    @property
    def spec(self) -> EnvSpec | None:
        """The wrapped environment's, so that what is made from it is not recorded too."""
        return self.env.spec  # type: ignore[no-any-return]

    def close(self, **kwargs: Any) -> None:
        """Store everything, and close the environment."""
        self._lane_resets.close()
        try:
            self._recording.close()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        self._lane_resets.close()
        try:
            self._recording.close(status_after(error))
        finally:
            self.env.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, as a planner makes, is of the environment alone: its steps are not this run's."""
        return copy.deepcopy(self.env, memo)

    def __reduce__(self) -> Any:
        raise TrajframeError("a recorder cannot be pickled. Make one in each process; they can share one out folder.")


def _describe(env: Any) -> tuple[str, int | None]:
    """How the environment prints itself, ending with its first lane's own, and its time limit."""
    if not isinstance(env, VectorEnv):
        return str(env), own_time_limit(env)
    inner = env.unwrapped
    if not hasattr(inner, "call"):
        limit = getattr(inner, "max_episode_steps", None) or (env.spec and env.spec.max_episode_steps)
        return f"{env}<{type(inner).__name__} instance>", limit or None
    # Only plain values are asked for: a lane in another process dies on a missing attribute.
    has_limit = all(inner.call("has_wrapper_attr", "_max_episode_steps"))
    return f"{env}{inner.call('__str__')[0]}", max(inner.call("_max_episode_steps")) if has_limit else None


def _unstarted() -> TrajframeError:
    return TrajframeError("the recorder has not seen the first observation. Call reset() after wrapping, then step().")


class SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc, override]
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        reset = before_reset(self.env, seed, options)
        observation, info = self.env.reset(seed=seed, options=options)
        recording = self._recording
        recording.next_resets = None if reset is None else {0: reset}
        if not self._has_ended:
            recording.cut()
        if self._state is None:
            recording.begin(self._copy_state(observation), seed)
            self._dtypes = [_vector_dtype(space) for space in (recording.state_space, recording.action_space)]
        is_plain = type(observation) is ndarray and observation.dtype is self._dtypes[0]
        self._state, self._has_ended = observation.tobytes() if is_plain else self._copy_state(observation), False
        return observation, info

    def step(self, action: Any) -> Any:
        # A simulator's step leaves the caches cold, so each call here costs a microsecond: the usual case makes few.
        recording, state = self._recording, self._state
        if state is None:
            raise _unstarted()
        state_dtype, action_dtype = self._dtypes
        is_plain = type(action) is ndarray and action.dtype is action_dtype
        given = action.tobytes() if is_plain else self._copy_action(action)
        result = observation, reward, terminated, truncated, info = self.env.step(action)
        is_plain = type(observation) is ndarray and observation.dtype is state_dtype
        after = self._state = self._next_state = observation.tobytes() if is_plain else self._copy_state(observation)
        is_real = not self._has_ended or self._went_on_unreset()
        terminated, truncated = bool(terminated), bool(truncated)
        self._has_ended = terminated or truncated
        infos = [recording.infos.pick(info)] if recording.infos.keys else ()
        reward = reward if isinstance(reward, float) else _number(reward)
        recording.add(RecordedStep(state, given, reward, terminated, truncated, after, infos, is_real))
        return result

    def _went_on_unreset(self) -> bool:
        if not self._resets_on_next_step:
            warn("step() was called after an episode's end, with no reset(). It is recorded as a new episode's first.")
        return not self._resets_on_next_step


def _vector_dtype(space: Space) -> np.dtype[Any] | None:
    """Only a vector is kept as its bytes, which would hide that a matrix was transposed."""
    return space.dtype if isinstance(space, Box) and len(space.shape) == 1 else None


def _number(reward: Any) -> float:
    if isinstance(reward, int | np.number):
        return float(reward)
    try:
        return float(np.asarray(host(reward)).item())
    except (TypeError, ValueError):
        raise TrajframeError(
            f"cannot record the reward {reward!r}: it must be one number. Keep its parts in info."
        ) from None


class VectorRecorder(Recorder, VectorWrapper):  # type: ignore[override]
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", True)  # the environment takes it out of `options`
        observations, info = self.env.reset(seed=seed, options=options)
        lanes = np.broadcast_to(np.array(host(mask), bool), self.num_envs)
        self._recording.cut(lanes)
        self._state, self._has_ended = self._copy_state(observations), self._has_ended & ~lanes
        self._recording.begin(self._state, seed[0] if isinstance(seed, list | tuple) else seed)
        # The metadata may be shared with other environments of the class, so the attribute is asked first.
        mode = getattr(self.unwrapped, "autoreset_mode", self.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = AutoresetMode(mode)
        return observations, info

    def step(self, actions: Any) -> Any:
        if self._state is None:
            raise _unstarted()
        recording, given = self._recording, self._copy_action(actions)
        recording.next_resets = self._lane_resets.take()
        result = observations, rewards, terminations, truncations, info = self.env.step(actions)
        terminated, truncated = np.array(host(terminations), bool), np.array(host(truncations), bool)
        is_real = ~self._has_ended if self._mode == AutoresetMode.NEXT_STEP else True
        state, self._state, self._has_ended = self._state, self._copy_state(observations), terminated | truncated
        restarted = np.flatnonzero(self._has_ended).tolist() if self._mode == AutoresetMode.SAME_STEP else []
        finals = {lane: _of_lane(info, lane, ("final_obs", "final_info")) for lane in restarted}
        self._next_state = with_finals(
            recording.state_space, self._state, {lane: _final_state(f) for lane, f in finals.items()}
        )
        infos = []
        if keys := {name for key in recording.infos.keys for name in (key, key.partition(".")[0])}:
            own = [
                finals[lane].get("final_info") or {} if lane in finals else _of_lane(info, lane, keys)
                for lane in range(self.num_envs)
            ]
            infos = [recording.infos.pick(each) for each in own]
        reward = np.array(host(rewards), np.float64)
        recording.add(RecordedStep(state, given, reward, terminated, truncated, self._next_state, infos, is_real))
        return result


def _final_state(finals: Mapping[str, Any]) -> Any:
    if finals.get("final_obs") is None:
        raise TrajframeError('the environment resets in the same step, but its info has no "final_obs" to record.')
    return finals["final_obs"]


def _of_lane(info: Any, lane: int, keys: Iterable[str]) -> dict[str, Any]:
    """One lane's part of a vector environment's info, in which "_key" says which lanes have "key"."""
    if isinstance(info, list):
        return dict(info[lane])
    present = {key: info[key] for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][lane])}
    return {
        key: _of_lane(value, lane, value) if isinstance(value, Mapping) else value[lane] if np.ndim(value) else value
        for key, value in present.items()
    }
