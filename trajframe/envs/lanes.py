"""Environments stepped side by side, as separate objects or in their own vectorised form.

`observe(wanted)` gives each lane's state, and which of the wanted lanes are `valid`: about to take a real step.
`step(actions, valid)` takes it, and returns what Gymnasium's does, in new arrays with an entry for each lane. Where an
episode ended, the state is its final one. Only the valid lanes have an info. `resets` has, by lane, the snapshots of
the episodes that the latest `observe` began.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from trajframe.envs.resets import before_reset
from trajframe.envs.task import Task, environment_error
from trajframe.errors import TrajframeError, option
from trajframe.table import spaces
from trajframe.table.spaces import SpaceValues

StepResult: TypeAlias = tuple[
    SpaceValues, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Sequence[dict[str, Any]]
]


def actions_to_give(task: Task, actions: SpaceValues) -> Any:
    """A copy of a batch of numeric actions for `step`, clipped to a Box's bounds."""
    space = task.action_space
    if isinstance(space, Box):
        return np.minimum(np.maximum(actions, space.low), space.high)
    return actions.tolist() if isinstance(space, Discrete) and not task.is_vectorized else actions.copy()


def _misfit(task: Task, error: Exception) -> TrajframeError:
    return TrajframeError(
        f"{task.id} gave a state that does not fit {task.observation_space}: {error}. Correct the state or the space."
    )


class SeparateLanes:
    """An environment for each lane. One whose episode has ended is reset when it is next wanted."""

    def __init__(self, task: Task, seeds: Sequence[int]) -> None:
        self._task, self._space = task, task.observation_space
        self.envs = [task.make() for _ in seeds]
        self.observations: list[Any] = [None] * len(seeds)
        self._state = spaces.empty(self._space, len(seeds))
        self._to_reset: dict[int, int | None] = dict(enumerate(seeds))
        self.resets: dict[int, bytes] = {}

    def observe(self, wanted: NDArray[np.bool_]) -> tuple[SpaceValues, NDArray[np.bool_]]:
        self.resets = {}
        if starting := [lane for lane in self._to_reset if wanted[lane]]:
            self._state = spaces.map_batches(np.copy, self._state)
        for lane in starting:
            seed = self._to_reset.pop(lane)
            if (snapshot := before_reset(self.envs[lane], seed)) is not None:
                self.resets[lane] = snapshot
            try:
                observation, _ = self.envs[lane].reset(seed=seed)
            except Exception as error:
                raise environment_error(self._task.id, "in reset", error) from error
            self._put(lane, observation)
        return self._state, wanted

    def step(self, actions: Any, valid: NDArray[np.bool_]) -> StepResult:
        count = len(self.envs)
        reward, terminated, truncated = np.zeros(count), np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        self._state = spaces.map_batches(np.copy, self._state)
        infos = []
        for lane in valid.nonzero()[0].tolist():
            try:
                observation, earned, ended, cut, info = self.envs[lane].step(actions[lane])
            except Exception as error:
                raise environment_error(self._task.id, "in step", error) from error
            try:
                reward[lane] = earned.item() if type(earned) is np.ndarray else float(earned)
            except (ValueError, TypeError) as error:
                raise TrajframeError(f"{self._task.id} gave the reward {earned!r}, which is not one number.") from error
            self._put(lane, observation)
            infos.append(info)
            if ended or cut:
                terminated[lane], truncated[lane], self._to_reset[lane] = bool(ended), bool(cut), None
        return self._state, reward, terminated, truncated, infos

    def _put(self, lane: int, observation: Any) -> None:
        self.observations[lane] = observation
        try:
            spaces.put(self._space, self._state, lane, observation)
        except (ValueError, TypeError, LookupError) as error:
            raise _misfit(self._task, error) from error

    def close(self) -> None:
        for env in self.envs:
            env.close()


class VectorLanes:
    """One vectorised environment. After an episode ends, its lane spends a tick on a reset, which is no step."""

    def __init__(self, task: Task, seeds: Sequence[int]) -> None:
        self._task, self._count = task, len(seeds)
        self._env = task.make_vector(len(seeds))
        try:
            observations, _ = self._env.reset(seed=seeds[0])
        except Exception as error:
            raise environment_error(task.id, "in reset", error) from error
        self._state = self._copy(observations)
        self._resetting = np.zeros(len(seeds), np.bool_)
        self.resets: dict[int, bytes] = {}

    def observe(self, wanted: NDArray[np.bool_]) -> tuple[SpaceValues, NDArray[np.bool_]]:
        return self._state, wanted > self._resetting

    def step(self, actions: Any, valid: NDArray[np.bool_]) -> StepResult:
        try:
            observations, reward, terminated, truncated, _ = self._env.step(actions)
        except Exception as error:
            raise environment_error(self._task.id, "in step", error) from error
        self._state = self._copy(observations)
        try:
            reward = np.array(reward, np.float64).reshape(self._count)
            terminated = np.array(terminated, np.bool_).reshape(self._count)
            truncated = np.array(truncated, np.bool_).reshape(self._count)
        except (ValueError, TypeError) as error:
            raise TrajframeError(
                f"the vectorised {self._task.id} did not give one reward and one of each flag for each lane. "
                f"Mend it, or pass {option('vectorize', False)}."
            ) from error
        self._resetting = terminated | truncated
        return self._state, reward, terminated, truncated, ()

    def _copy(self, observations: Any) -> SpaceValues:
        try:
            return spaces.conform(self._task.observation_space, observations, (self._count,)).copy()
        except ValueError as error:
            raise _misfit(self._task, error) from error

    def close(self) -> None:
        self._env.close()
