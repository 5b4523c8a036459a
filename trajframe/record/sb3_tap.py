"""What a Stable-Baselines3 vector environment really gives, and what can be asked of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.envs.infos import InfoColumns
from trajframe.envs.resets import LaneResets
from trajframe.errors import TrajframeError
from trajframe.record.steps import with_finals
from trajframe.table.copies import copier
from trajframe.table.spaces import SpaceValues


@dataclass
class TappedStep:
    """`midway_lanes` is None unless somebody else used the environment since the model's previous step."""

    state: SpaceValues
    state_infos: list[tuple[object, ...]]
    reward: NDArray[np.float64]
    next_state: SpaceValues
    resets: dict[int, bytes]
    midway_lanes: list[int] | None


class Tap:
    """Copies what a VecEnv returns, before the wrappers around it change that.

    Another callback may reset and step the same environment. The model counts its step only after taking it, so its
    own is the last one taken at each reading of its `clock`. `on_error` is given any error that stops a step.
    """

    def __init__(
        self,
        env: Any,
        state: SpaceValues,
        is_fresh: NDArray[np.bool_],
        clock: Callable[[], int],
        infos: InfoColumns,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._copy_state, self._on_error = copier(env.observation_space, env.num_envs, "an observation"), on_error
        self._env, self._step_wait, self._reset, self._clock = env, env.step_wait, env.reset, clock
        env.step_wait, env.reset = self._tapped_step, self._tapped_reset
        self._lane_resets = LaneResets(env)
        self._state, self._is_fresh, self._was_reset, self._infos = state, is_fresh, False, infos
        self._steps: dict[int, TappedStep] = {}
        self._before_step([{}] * env.num_envs)

    def _before_step(self, infos: Any) -> None:
        """Once the next step has begun, lanes in other processes can no longer be asked anything."""
        self._resets = self._lane_resets.take(self._is_fresh)
        of_reset = innermost(self._env).reset_infos if self._infos.keys else []
        lanes = zip(self._is_fresh, of_reset, infos, strict=False)
        self._state_infos = [self._infos.pick(first if is_fresh else later) for is_fresh, first, later in lanes]

    def _tapped_reset(self) -> Any:
        observations = self._reset()
        self._state, self._was_reset = self._copy_state(observations), True
        self._is_fresh = np.ones(self._env.num_envs, bool)
        self._before_step([{}] * self._env.num_envs)
        return observations

    def _tapped_step(self) -> Any:
        try:
            return self._copied_step()
        except BaseException as error:
            self._on_error(error)
            raise

    def _copied_step(self) -> Any:
        result = observations, rewards, dones, infos = self._step_wait()
        space, now = self._env.observation_space, self._clock()
        finals = {lane: infos[lane].get("terminal_observation") for lane in np.flatnonzero(dones).tolist()}
        if any(final is None for final in finals.values()):
            raise TrajframeError('the VecEnv ended an episode, but its info has no "terminal_observation" to record.')
        state = self._copy_state(observations)
        midway = np.flatnonzero(~self._is_fresh).tolist() if self._was_reset or now in self._steps else None
        reward, next_state = np.array(rewards, np.float64), with_finals(space, state, finals)
        self._steps[now] = TappedStep(self._state, self._state_infos, reward, next_state, self._resets, midway)
        self._state, self._is_fresh, self._was_reset = state, np.array(dones, bool), False
        self._before_step(infos)
        return result

    def models_step(self) -> TappedStep:
        """The step that the model has just counted."""
        return self._steps.pop(self._clock() - self._env.num_envs)

    def remove(self) -> None:
        del self._env.step_wait, self._env.reset
        self._lane_resets.close()


def innermost(env: Any) -> Any:
    return innermost(env.venv) if "venv" in vars(env) else env


def has_separate_lanes(env: Any) -> bool:
    """Other VecEnvs answer calls on their lanes in their own ways. Isaac Lab's passes `indices` on to the method."""
    return any(kind.__name__ in ("DummyVecEnv", "SubprocVecEnv") for kind in type(innermost(env)).__mro__)


def lanes_attribute(env: Any, name: str) -> list[Any] | None:
    """An attribute of each lane's environment or of one of its wrappers, if they have it."""
    return list(env.get_attr(name)) if has_separate_lanes(env) and env.has_attr(name) else None
