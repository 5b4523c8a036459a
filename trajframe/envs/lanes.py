"""Environments stepped side by side: as separate objects, in their own vectorised form, or by a stepper."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from trajframe.envs.resets import LaneResets, before_reset
from trajframe.envs.steppers import seeded_reset
from trajframe.envs.task import Task, environment_error
from trajframe.envs.vectors import VectorReader
from trajframe.errors import TrajframeError, option, warn
from trajframe.kernels.types import Flags
from trajframe.table import spaces
from trajframe.table.copies import copy_values, host
from trajframe.table.spaces import NUMERIC, Space, SpaceValues

StepResult: TypeAlias = tuple[SpaceValues, NDArray[np.float64], Flags, Flags]
Infos: TypeAlias = Sequence[Mapping[str, Any]]

_SUSPICIONS_TO_WARN = 2


class Lanes(ABC):
    """A tick is `observe` and then `step`. Every array has an entry for each lane, and is never changed afterwards.

    Between the two calls, `fresh` marks the lanes that begin an episode, and `resets` has their snapshots, by lane.
    `observations` are the environments' own objects, where there is one for each lane. If the lanes `can_wait`, one
    that has ended and is not wanted shows its final state for one more tick. If episodes begin from given seeds,
    `episode_seeds` has that of each lane's episode.
    """

    fresh: Flags
    resets: dict[int, bytes]
    observations: Sequence[Any] | None = None
    episode_seeds: NDArray[np.int64] | None = None
    can_wait = True

    def __init__(self, task: Task) -> None:
        self._task = task

    @abstractmethod
    def observe(self, wanted: Flags) -> tuple[SpaceValues, Flags]:
        """Each lane's state, and which of the `wanted` lanes are valid: about to take a real step."""

    @abstractmethod
    def step(self, actions: SpaceValues, valid: Flags, given: Any = None) -> StepResult:
        """The next states, rewards, terminations and truncations. Where an episode ended, the state is its final one.

        Box actions are clipped to their bounds. `given` may hold the policy's own object for each lane's action.
        """

    def acting(self, valid: Flags) -> Flags:
        """The lanes whose actions reach an environment."""
        return valid

    def make_harmless(self, actions: SpaceValues) -> None:  # noqa: B027
        """Overwrite the actions of the lanes that are not `acting`, if an environment could still refuse them."""

    @abstractmethod
    def state_infos(self, keys: Iterable[str] | None = None) -> Infos:
        """What came with each lane's state, from a reset or a step. It has at least those of the `keys` that came."""

    @abstractmethod
    def step_infos(self, keys: Iterable[str] | None, valid: Flags) -> Infos:
        """What the latest step returned, for each valid lane."""

    @abstractmethod
    def has_method(self, name: str) -> bool: ...

    @abstractmethod
    def call(self, name: str, acting: Flags) -> Sequence[Any]:
        """The answer of an environment's method, for each lane that is `acting`."""

    @abstractmethod
    def close(self) -> None: ...

    def _misfit(self, error: Exception) -> TrajframeError:
        task = self._task
        return TrajframeError(
            f"{task.id} gave a state that does not fit {task.observation_space}: {error}. "
            "Correct the state or the space."
        )


def open_lanes(task: Task, seeds: Sequence[int], reset_seeds: Sequence[int] = ()) -> Lanes:
    """A lane for each of `seeds`. Only separate environments can follow `reset_seeds`."""
    if task.stepper is not None:
        return StepperLanes(task, seeds)
    return VectorLanes(task, seeds) if task.is_vectorized else SeparateLanes(task, seeds, reset_seeds)


def _own_copy(space: Space, actions: SpaceValues) -> SpaceValues:
    """The environment is free to change what it is given."""
    if isinstance(space, Box):
        return np.minimum(np.maximum(actions, space.low), space.high)
    return actions.copy() if type(actions) is np.ndarray else spaces.map_batches(np.copy, actions)


class SeparateLanes(Lanes):
    """An environment for each lane. One whose episode has ended is reset when it is next wanted.

    Each lane's first reset takes its entry of `seeds`. With `reset_seeds`, lane i of n instead begins its episodes from
    entries i, i + n, … of those.
    """

    observations: list[Any]

    def __init__(self, task: Task, seeds: Sequence[int], reset_seeds: Sequence[int] = ()) -> None:
        super().__init__(task)
        self._space = task.observation_space
        self.envs = [task.make() for _ in seeds]
        self.observations = [None] * len(seeds)
        self._infos: list[Mapping[str, Any]] = [{}] * len(seeds)
        self._state = spaces.empty(self._space, len(seeds))
        self._to_reset: dict[int, int | None] = dict(enumerate(seeds))
        self._coming_seeds = [iter(reset_seeds[lane :: len(seeds)]) for lane in range(len(seeds))]
        self.episode_seeds = np.zeros(len(seeds), np.int64) if reset_seeds else None
        self.fresh = self._none = np.zeros(len(seeds), np.bool_)
        self.resets = {}

    def observe(self, wanted: Flags) -> tuple[SpaceValues, Flags]:
        if starting := [lane for lane in self._to_reset if wanted[lane]]:
            self._state, self.fresh = spaces.map_batches(np.copy, self._state), self.fresh.copy()
        for lane in starting:
            seed, self.fresh[lane] = self._to_reset.pop(lane), True
            if self.episode_seeds is not None:
                self.episode_seeds = self.episode_seeds.copy()
                self.episode_seeds[lane] = seed = next(self._coming_seeds[lane])
            if (snapshot := before_reset(self.envs[lane], seed)) is not None:
                self.resets[lane] = snapshot
            try:
                observation, info = self.envs[lane].reset(seed=seed)
            except Exception as error:
                raise environment_error(self._task.id, "in reset", error) from error
            self._put(lane, observation, info)
        return self._state, wanted

    def step(self, actions: SpaceValues, valid: Flags, given: Any = None) -> StepResult:
        count, given = len(self.envs), self._by_lane(actions) if given is None else given
        reward, terminated, truncated = np.zeros(count), np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        self._state, self.fresh, self.resets = spaces.map_batches(np.copy, self._state), self._none, {}
        for lane in valid.nonzero()[0].tolist():
            try:
                observation, earned, ended, cut, info = self.envs[lane].step(given[lane])
            except Exception as error:
                raise environment_error(self._task.id, "in step", error) from error
            try:
                reward[lane] = earned.item() if type(earned) is np.ndarray else float(earned)
            except (ValueError, TypeError) as error:
                raise TrajframeError(f"{self._task.id} gave the reward {earned!r}, which is not one number.") from error
            self._put(lane, observation, info)
            if ended or cut:
                terminated[lane], truncated[lane], self._to_reset[lane] = bool(ended), bool(cut), None
        return self._state, reward, terminated, truncated

    def _by_lane(self, actions: SpaceValues) -> Any:
        space = self._task.action_space
        if isinstance(space, NUMERIC):
            return actions.tolist() if isinstance(space, Discrete) else _own_copy(space, actions)
        own = _own_copy(space, actions)
        return [spaces.take(own, lane) for lane in range(len(self.envs))]

    def _put(self, lane: int, observation: Any, info: Mapping[str, Any]) -> None:
        self.observations[lane], self._infos[lane] = observation, info or {}
        try:
            spaces.put(self._space, self._state, lane, observation)
        except (ValueError, TypeError, LookupError) as error:
            raise self._misfit(error) from error

    def state_infos(self, keys: Iterable[str] | None = None) -> Infos:
        return self._infos

    def step_infos(self, keys: Iterable[str] | None, valid: Flags) -> Infos:
        return [self._infos[lane] for lane in valid.nonzero()[0].tolist()]

    def has_method(self, name: str) -> bool:
        return self.envs[0].has_wrapper_attr(name) and callable(self.envs[0].get_wrapper_attr(name))

    def call(self, name: str, acting: Flags) -> Sequence[Any]:
        return [self.envs[lane].get_wrapper_attr(name)() for lane in acting.nonzero()[0].tolist()]

    def close(self) -> None:
        for env in self.envs:
            env.close()


class VectorLanes(Lanes):
    """One vectorised environment. After an episode ends, its lane spends a tick on a reset, which is no step.

    Lanes that are no longer wanted go on being stepped, as the environment cannot leave any out.
    """

    _info: Any

    def __init__(self, task: Task, seeds: Sequence[int]) -> None:
        super().__init__(task)
        self._count, self.resets = len(seeds), {}
        self._none = np.zeros(len(seeds), np.bool_)
        space = task.observation_space
        self._usual_form = (
            ((len(seeds), *(space.shape or ())), spaces.stored_dtype(space)) if isinstance(space, NUMERIC) else None
        )
        self._env = task.make_vector(len(seeds), seeds[0])
        mode = AutoresetMode.NEXT_STEP if task.stepper is None else task.stepper.mode
        self._reader = VectorReader(self._env, mode, remedy=None)
        self._reset_all(seeds[0])

    def _reset_all(self, seed: int | None) -> None:
        try:
            observations, self._info = self._env.reset() if seed is None else seeded_reset(self._env, seed)
        except Exception as error:
            raise environment_error(self._task.id, "in reset", error) from error
        self._reader.saw_reset(self._info)
        self._state = self._copy(observations)
        self.fresh, self._resetting, self._restarted = ~self._none, self._none, self._none

    def observe(self, wanted: Flags) -> tuple[SpaceValues, Flags]:
        return self._state, wanted > self._resetting

    def acting(self, valid: Flags) -> Flags:
        return ~self._resetting

    def make_harmless(self, actions: SpaceValues) -> None:
        for space, values in spaces.leaves(self._task.action_space, actions):
            values[self._resetting] = (
                np.clip(0, space.low, space.high) if isinstance(space, Box) else getattr(space, "start", 0)
            )

    def step(self, actions: SpaceValues, valid: Flags, given: Any = None) -> StepResult:
        try:
            observations, reward, terminated, truncated, self._info = self._env.step(
                _own_copy(self._task.action_space, actions)
            )
        except Exception as error:
            raise environment_error(self._task.id, "in step", error) from error
        self._state = self._copy(observations)
        try:
            reward = self._one_each(reward, np.float64)
            terminated, truncated = self._one_each(terminated, np.bool_), self._one_each(truncated, np.bool_)
        except (ValueError, TypeError) as error:
            remedy = "" if self._task.stepper else f", or pass {option('vectorize', False)}"
            raise TrajframeError(
                f"the vectorised {self._task.id} did not give one reward and one of each flag for each lane. "
                f"Mend it{remedy}."
            ) from error
        self.fresh, self._resetting = self._resetting, terminated | truncated
        return self._state, reward, terminated, truncated

    def _one_each(self, values: Any, dtype: type) -> NDArray[Any]:
        if type(values) is np.ndarray and values.shape == self._none.shape:
            return values.astype(dtype)
        return np.array(host(values), dtype).reshape(self._count)

    def _copy(self, observations: Any) -> SpaceValues:
        if type(observations) is np.ndarray and (observations.shape, observations.dtype) == self._usual_form:
            return observations.copy()
        try:
            return copy_values(self._task.observation_space, observations, self._count)
        except (ValueError, TypeError, LookupError) as error:
            raise self._misfit(error) from error

    def state_infos(self, keys: Iterable[str] | None = None) -> Infos:
        lanes = enumerate(self._restarted.tolist())
        return [self._reader.state_info(self._info, lane, keys, restarted=restarted) for lane, restarted in lanes]

    def step_infos(self, keys: Iterable[str] | None, valid: Flags) -> Infos:
        lanes = valid.nonzero()[0].tolist()
        return [self._reader.step_info(self._info, lane, keys, restarted=self._restarted[lane]) for lane in lanes]

    def has_method(self, name: str) -> bool:
        inner = self._env.unwrapped
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            return all(inner.call("has_wrapper_attr", name))
        return callable(getattr(inner, name, None))

    def call(self, name: str, acting: Flags) -> Sequence[Any]:
        inner = self._env.unwrapped
        answers = (
            inner.call(name) if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else host(getattr(inner, name)())
        )
        return [answers[lane] for lane in acting.nonzero()[0].tolist()]

    def close(self) -> None:
        self._env.close()


class StepperLanes(VectorLanes):
    """A stepper's vector environment, in any autoreset mode.

    Not every one can reset a single lane. So a lane that reaches a time limit which the environment does not keep is
    `overdue`: its steps are dropped until the environment ends its episode, or until all lanes can be reset together.
    """

    _reset_info: Any

    def __init__(self, task: Task, seeds: Sequence[int]) -> None:
        self._snapshots: LaneResets | None = None
        self._suspicions: int | None = 0
        super().__init__(task, seeds)

    def _reset_all(self, seed: int | None) -> None:
        self._snapshots = self._snapshots or LaneResets(self._env)
        super()._reset_all(seed)
        self._length, self._overdue = np.zeros(self._count, np.int64), self._none
        self._ended, self._reset_info = self._none, None

    @property
    def can_wait(self) -> bool:  # type: ignore[override]
        return self._reader.mode == AutoresetMode.NEXT_STEP

    def observe(self, wanted: Flags) -> tuple[SpaceValues, Flags]:
        if self._reader.mode == AutoresetMode.DISABLED and self._ended.any():
            self._reset_some(self._ended)
        assert self._snapshots is not None
        self.resets = self._snapshots.take(self.fresh)
        return self._state, wanted > (self._resetting | self._overdue)

    def _reset_some(self, lanes: Flags) -> None:
        try:
            observations, self._reset_info = self._env.reset(options={"reset_mask": lanes.copy()})
        except Exception as error:
            raise environment_error(self._task.id, "in reset", error) from error
        before, self._state = self._state, self._copy(observations)
        if not self._agree(before, self._state, ~lanes):
            raise TrajframeError(
                f"{type(self._env.unwrapped).__name__} ignores reset_mask and resets every lane, which would break "
                "the others' episodes. Make it with next-step or same-step autoreset."
            )
        self.fresh, self._ended = lanes, self._none

    def step(self, actions: SpaceValues, valid: Flags, given: Any = None) -> StepResult:
        if self._overdue.any() and not valid.any():
            self._reset_all(None)
            return self._state, np.zeros(self._count), self._none, self._none
        before, was_resetting = self._state, self._resetting
        states, reward, terminated, truncated = super().step(actions, valid)
        self._ended, self._restarted, self._reset_info = self._resetting > was_resetting, self._none, None
        finals = self._reader.final_states(self._ended, self._info)
        self._resetting = self._ended if self.can_wait else self._none
        if finals:
            self.fresh = self._restarted = self._ended
            states = self._with_finals(finals)
            if self._suspicions is not None:
                self._doubt_finals(before, states)
        self._length += ~was_resetting
        truncated = truncated | (self._length == self._task.time_limit)
        self._length[self._ended] = 0
        self._overdue = self._length >= self._task.time_limit
        return states, reward, terminated, truncated

    def _agree(self, one: SpaceValues, other: SpaceValues, lanes: Flags) -> bool:
        return spaces.are_equal(self._task.observation_space, spaces.take(one, lanes), spaces.take(other, lanes))

    def _doubt_finals(self, before: SpaceValues, finals: SpaceValues) -> None:
        """Warn if, time after time, a step seems to have led to the very state that the next episode begins in."""
        if not self._agree(finals, self._state, self._ended):
            self._suspicions = None
        elif self._suspicions is not None and not self._agree(before, finals, self._ended):
            self._suspicions += 1
            if self._suspicions == _SUSPICIONS_TO_WARN:
                warn(
                    f"each final state of {self._task.id} is the next episode's first. If the environment reuses its "
                    "array, the reset has overwritten them: return a copy, or use next-step autoreset."
                )

    def _with_finals(self, finals: Mapping[int, Any]) -> SpaceValues:
        states = spaces.map_batches(np.copy, self._state)
        try:
            for lane, final in finals.items():
                spaces.put(self._task.observation_space, states, lane, final)
        except (ValueError, TypeError, LookupError) as error:
            raise self._misfit(error) from error
        return states

    def state_infos(self, keys: Iterable[str] | None = None) -> Infos:
        infos = list(super().state_infos(keys))
        if self._reset_info is not None:
            for lane in self.fresh.nonzero()[0].tolist():
                infos[lane] = self._reader.state_info(self._reset_info, lane, keys, restarted=False)
        return infos

    def close(self) -> None:
        if self._snapshots is not None:
            self._snapshots.close()
        super().close()
