"""The recorder for Gymnasium's single, vector and batched environments."""

import copy
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy import ndarray
from numpy.typing import NDArray

from trajframe.envs.resets import LaneResets, before_reset
from trajframe.envs.task import own_time_limit
from trajframe.envs.vectors import (
    VectorReader,
    declared_mode,
    final_state_in,
    keep_final_states,
    lane_space,
    vector_time_limit,
    warn_of_altered_scores,
)
from trajframe.errors import TrajframeError, note, warn
from trajframe.record.recorder import Recorder, is_refused_action, unstarted
from trajframe.record.recording import Recording, identity, warn_of_altering_wrappers
from trajframe.record.steps import RecordedStep, as_reward, blank_floats, unpacked, with_finals
from trajframe.rollout.columns import ChosenColumns
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo
from trajframe.table import spaces
from trajframe.table.copies import host
from trajframe.table.spaces import Space, SpaceValues


class _GymnasiumRecorder(Recorder):
    _recording: Recording
    _state: SpaceValues = None
    _next_state: SpaceValues = None
    _has_noted_no_finals = False

    def _provenance(self, labels: RunInfo, description: str, time_limit: int | None) -> RunInfo:
        warn_of_altering_wrappers(description, "Wrap the other way round, with the recorder inside.")
        return replace(labels, **identity(self.env.spec, description), max_episode_steps=time_limit)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._recording.check()
        try:
            return self._reset(seed, options)
        except BaseException as error:
            self._recording.break_off(error)
            raise

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def _note_no_finals(self) -> None:
        if not self._has_noted_no_finals:
            self._has_noted_no_finals = True
            note('the environment resets in the same step and gives no "final_obs", so final_state is null.')

    @property
    def next_state(self) -> Any:
        return copy.deepcopy(unpacked(self._next_state, self._recording.state_space))


class SingleRecorder(_GymnasiumRecorder, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc, override]
    def _start(self, out: StrPath, labels: RunInfo, columns: ChosenColumns, mode: AutoresetMode | None) -> None:
        env, description = self.env, str(self.env)
        info = self._provenance(labels, description, own_time_limit(env))
        self._recording = Recording(out, info, (env.observation_space, env.action_space), columns, lanes=None)
        self._mode = mode or (AutoresetMode.NEXT_STEP if "<Autoreset<" in description else AutoresetMode.DISABLED)
        self._has_ended = False

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        reset = before_reset(self.env, seed, options)
        observation, info = self.env.reset(seed=seed, options=options)
        recording = self._recording
        recording.next_resets = None if reset is None else {0: reset}
        state = recording.copy_state(observation)
        if self._state is None:
            recording.begin(state, seed)
            self._vectors = (*_vector_type(recording.state_space), *_vector_type(recording.action_space))
        self._state_info = recording.state_infos.pick(info)
        self._state, self._has_ended = state.tobytes() if self._is_plain_state(state) else state, False
        recording.restart()
        return observation, info

    def _is_plain_state(self, state: SpaceValues) -> bool:
        return type(state) is ndarray and state.dtype is self._vectors[0]

    def step(self, action: Any) -> Any:
        # A simulator's step leaves the caches cold, so each call here costs a microsecond: the usual case makes few.
        recording, state = self._recording, self._state
        if state is None:
            raise unstarted()
        recording.check()
        state_dtype, state_shape, action_dtype, action_shape = self._vectors
        is_plain = type(action) is ndarray and action.dtype is action_dtype and action.shape == action_shape
        given = action.tobytes() if is_plain else recording.copy_action(action)
        is_real = not self._has_ended or self._goes_on_unreset()
        reset = None if is_real else before_reset(self.env)
        result = None
        try:
            result = seen, reward, terminated, truncated, info = self.env.step(action)
            is_plain = type(seen) is ndarray and seen.dtype is state_dtype and seen.shape == state_shape
            after = self._state = self._next_state = seen.tobytes() if is_plain else recording.copy_state(seen)
            terminated, truncated = bool(terminated), bool(truncated)
            self._has_ended = terminated or truncated
            reward = reward if isinstance(reward, float) else as_reward(reward)
            step = RecordedStep(state, given, reward, terminated, truncated, after, is_real)
            has_reset = self._has_ended and self._mode is AutoresetMode.SAME_STEP
            own_info = self._undo_reset(step, info) if has_reset else info
            if recording.keeps_infos:
                step.infos, step.state_infos = [recording.infos.pick(own_info)], [self._state_info]
                self._state_info = recording.state_infos.pick(info)
            recording.add(step, is_real)
        except BaseException as error:
            if result is not None or not is_refused_action(error, self.env.action_space, action):
                recording.break_off(error)
            raise
        if reset is not None:
            recording.next_resets = {0: reset}
        return result

    def _undo_reset(self, step: RecordedStep, info: Mapping[str, Any]) -> Mapping[str, Any]:
        """Give a step in which the environment reset itself its true next state. Returns its true info."""
        recording, final = self._recording, final_state_in(info)
        self._has_ended, step.lacks_next_state = False, final is None
        step.next_state = self._next_state = recording.copy_state(self.next_state if final is None else final)
        if final is None:
            blank_floats(recording.state_space, step.next_state)
            self._note_no_finals()
        return info.get("final_info") or {}

    def _goes_on_unreset(self) -> bool:
        if self._mode is not AutoresetMode.NEXT_STEP:
            warn("step() was called after an episode's end, with no reset(). It is recorded as a new episode's first.")
        return self._mode is not AutoresetMode.NEXT_STEP


def _vector_type(space: Space) -> tuple[np.dtype[Any] | None, tuple[int, ...] | None]:
    """The dtype and shape of the values that are kept as their bytes, which are those of a Box with one axis."""
    return (space.dtype, space.shape) if isinstance(space, Box) and len(space.shape) == 1 else (None, None)


class _LanesRecorder(_GymnasiumRecorder):
    num_envs: int

    def _lane_spaces(self) -> tuple[Space, Space]:
        return self.env.single_observation_space, self.env.single_action_space

    def _reset_mask(self, options: Mapping[str, Any]) -> Any:
        return options.get("reset_mask", True)

    def _start(self, out: StrPath, labels: RunInfo, columns: ChosenColumns, mode: AutoresetMode | None) -> None:
        env, lanes = self.env, self.num_envs
        remedy = 'Say which with autoreset="next_step", "same_step" or "disabled".'
        self._reader = VectorReader(env, mode, remedy=remedy)
        warn_of_altered_scores(env)
        keep_final_states(env)
        self._has_separate_lanes = isinstance(inner := env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        first_lane = inner.call("__str__")[0] if self._has_separate_lanes else f"<{type(inner).__name__} instance>"
        info = self._provenance(labels, f"{env!r}{first_lane}", vector_time_limit(env))
        self._recording = Recording(out, info, self._lane_spaces(), columns, lanes=lanes)
        self._has_ended, self._is_fresh = np.zeros(lanes, bool), np.ones(lanes, bool)
        self._state_infos: list[tuple[object, ...]] = [()] * lanes
        self._lane_resets = LaneResets(env)

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        mask = self._reset_mask(options or {})  # the environment takes it out of `options`
        observations, info = self.env.reset(seed=seed, options=options)
        state = self._recording.copy_state(observations)
        lanes = self._lanes_reset(np.broadcast_to(np.array(host(mask), bool), self.num_envs), state)
        self._recording.restart(lanes)
        self._state, self._has_ended, self._is_fresh = state, self._has_ended & ~lanes, self._is_fresh | lanes
        self._recording.begin(state, seed[0] if isinstance(seed, list | tuple) else seed)
        self._reader.saw_reset(info)
        self._keep_state_infos(info, lanes)
        return observations, info

    def _lanes_reset(self, asked: NDArray[np.bool_], state: SpaceValues) -> NDArray[np.bool_]:
        """Some environments ignore `reset_mask`, which shows in the other lanes' states."""
        if self._state is None:
            return np.ones_like(asked)
        if asked.all() or self._has_separate_lanes:
            return asked
        before, after = (spaces.take(each, ~asked) for each in (self._state, state))
        if spaces.are_equal(self._recording.state_space, before, after):
            return asked
        warn(
            f"{type(self.env.unwrapped).__name__} ignored reset_mask and reset every lane. "
            "Their open episodes are stored as unfinished."
        )
        return np.ones_like(asked)

    def _keep_state_infos(self, info: Any, lanes: NDArray[np.bool_], restarted: Container[int] = ()) -> None:
        columns = self._recording.state_infos
        for lane in np.flatnonzero(lanes).tolist() if columns.keys else ():
            self._state_infos[lane] = columns.pick(
                self._reader.state_info(info, lane, columns.keys, restarted=lane in restarted)
            )

    def step(self, actions: Any) -> Any:
        if self._state is None:
            raise unstarted()
        recording = self._recording
        recording.check()
        given = recording.copy_action(actions)
        try:
            return self._step(actions, given)
        except BaseException as error:
            recording.break_off(error)
            raise

    def _step(self, actions: Any, given: SpaceValues) -> Any:
        """`given` is the copy of `actions` to store."""
        recording, reader, state = self._recording, self._reader, self._state
        recording.next_resets = self._lane_resets.take(self._is_fresh)
        result = observations, rewards, terminations, truncations, info = self.env.step(actions)
        terminated, truncated = (np.array(host(flags), bool).reshape(-1) for flags in (terminations, truncations))
        is_real = ~self._has_ended if reader.mode is AutoresetMode.NEXT_STEP else np.ones(self.num_envs, bool)
        self._state, self._has_ended = self._recording.copy_state(observations), terminated | truncated
        finals = reader.final_states(self._has_ended, info, required=False)
        self._is_fresh = self._has_ended if finals else ~is_real
        self._next_state = with_finals(recording.state_space, self._state, finals)
        reward = np.array(host(rewards), np.float64)
        if reward.size != self.num_envs:
            raise TrajframeError(f"cannot record rewards of shape {reward.shape}: each lane's must be one number.")
        step = RecordedStep(state, given, reward, terminated, truncated, self._next_state, is_real)
        if unknown := [lane for lane, final in finals.items() if final is None]:
            step.lacks_next_state = np.isin(np.arange(self.num_envs), unknown)
            self._note_no_finals()
        if keys := recording.infos.keys:
            own = (reader.step_info(info, lane, keys, restarted=lane in finals) for lane in range(self.num_envs))
            step.infos = list(map(recording.infos.pick, own))
        if recording.state_infos.keys:
            step.state_infos = self._state_infos.copy()
            self._keep_state_infos(info, np.ones(self.num_envs, bool), finals)
        recording.add(step, int(np.count_nonzero(is_real)))
        return result

    def _close(self, status: str, arguments: Mapping[str, Any]) -> None:
        self._lane_resets.close()
        super()._close(status, arguments)


class VectorRecorder(_LanesRecorder, VectorWrapper):  # type: ignore[override]
    pass


class BatchedRecorder(_LanesRecorder, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc, override]
    """For a `gymnasium.Env` with `num_envs` lanes. Unless it says otherwise, it resets them in the same step."""

    def _start(self, out: StrPath, labels: RunInfo, columns: ChosenColumns, mode: AutoresetMode | None) -> None:
        self.num_envs = int(self.env.unwrapped.num_envs)
        super()._start(out, labels, columns, mode or declared_mode(self.env) or AutoresetMode.SAME_STEP)

    def _lane_spaces(self) -> tuple[Space, Space]:
        return lane_space(self.env, "observation_space"), lane_space(self.env, "action_space")

    def _reset_mask(self, options: Mapping[str, Any]) -> Any:
        if options.get("env_idx") is None:  # how ManiSkill names the lanes to reset
            return super()._reset_mask(options)
        mask = np.zeros(self.num_envs, bool)
        mask[host(options["env_idx"])] = True
        return mask

    def __getattr__(self, name: str) -> Any:
        """Such environments' loops read `device` and the like, which Gymnasium's wrappers do not pass on."""
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)
