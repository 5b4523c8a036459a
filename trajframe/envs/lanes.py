"""Environments stepped side by side, as separate objects or in their own vectorised form.

`observe(wanted)` gives each lane's state, and which of the wanted lanes are `valid`: about to take a real step.
`step(actions, valid)` takes it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trajframe.envs.task import Task, environment_error
from trajframe.errors import TrajframeError
from trajframe.table import spaces
from trajframe.table.spaces import SpaceValues

Mask = NDArray[np.bool_]


class Outcome(NamedTuple):
    """One step of every lane. All are new arrays; `next_state` is the final state where an episode ended."""

    next_state: SpaceValues
    reward: NDArray[np.float64]
    terminated: Mask
    truncated: Mask
    infos: Sequence[dict[str, Any]] = ()


class SeparateLanes:
    """An environment for each lane. One whose episode has ended is reset when it is next wanted."""

    def __init__(self, task: Task, seeds: Sequence[int]) -> None:
        self._task, self._space = task, task.observation_space
        self.envs = [task.make() for _ in seeds]
        self.observations: list[Any] = [None] * len(seeds)
        self._state = spaces.empty(self._space, len(seeds))
        self._to_reset: dict[int, int | None] = dict(enumerate(seeds))

    def observe(self, wanted: Mask) -> tuple[SpaceValues, Mask]:
        if starting := [lane for lane in self._to_reset if wanted[lane]]:
            self._state = spaces.map_batches(np.copy, self._state)
        for lane in starting:
            try:
                observation, _ = self.envs[lane].reset(seed=self._to_reset.pop(lane))
            except Exception as error:
                raise environment_error(self._task.id, "in reset", error) from error
            self._put(lane, observation)
        return self._state, wanted

    def step(self, actions: Any, valid: Mask) -> Outcome:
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
        return Outcome(self._state, reward, terminated, truncated, infos)

    def _put(self, lane: int, observation: Any) -> None:
        self.observations[lane] = observation
        try:
            spaces.put(self._space, self._state, lane, observation)
        except (ValueError, TypeError, LookupError) as error:
            raise TrajframeError(f"{self._task.id} gave a state that does not fit {self._space}: {error}") from error

    def close(self) -> None:
        for env in self.envs:
            env.close()


class VectorLanes:
    """One vectorised environment. After an episode ends, its lane spends a tick on a reset, which is no step."""

    def __init__(self, task: Task, seeds: Sequence[int]) -> None:
        self._task, self._dtype = task, spaces.stored_dtype(task.observation_space)
        self._env = task.make_vector(len(seeds))
        self._state = np.array(self._env.reset(seed=seeds[0])[0], self._dtype, order="C")
        self._resetting = np.zeros(len(seeds), np.bool_)

    def observe(self, wanted: Mask) -> tuple[SpaceValues, Mask]:
        return self._state, wanted > self._resetting

    def step(self, actions: Any, valid: Mask) -> Outcome:
        try:
            observation, reward, terminated, truncated, _ = self._env.step(actions)
        except Exception as error:
            raise environment_error(self._task.id, "in step", error) from error
        self._state = np.array(observation, self._dtype, order="C")
        outcome = Outcome(
            self._state, np.array(reward, np.float64), np.array(terminated, bool), np.array(truncated, bool)
        )
        self._resetting = outcome.terminated | outcome.truncated
        return outcome

    def close(self) -> None:
        self._env.close()
