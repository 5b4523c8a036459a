"""Gymnasium's classic control tasks, whose observations tell their whole state."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import (
    AcrobotEnv,
    CartPoleEnv,
    Continuous_MountainCarEnv,
    MountainCarEnv,
    PendulumEnv,
)
from numpy.typing import NDArray

from trajframe.envs.task import GymEnv

_Vector = NDArray[np.float64]


def _pendulum(observation: _Vector) -> _Vector:
    cosine, sine, speed = observation
    return np.array([np.arctan2(sine, cosine), speed])


def _acrobot(observation: _Vector) -> _Vector:
    return np.concatenate([np.arctan2(observation[[1, 3]], observation[[0, 2]]), observation[4:]])


_STATE_OF: dict[type, Callable[[_Vector], _Vector]] = {
    CartPoleEnv: np.copy,
    MountainCarEnv: np.copy,
    Continuous_MountainCarEnv: np.copy,
    PendulumEnv: _pendulum,
    AcrobotEnv: _acrobot,
}


def can_be_placed(env: GymEnv) -> bool:
    """A subclass may have more state, and a wrapper that changes the space shows something else."""
    return type(env.unwrapped) in _STATE_OF and env.observation_space == env.unwrapped.observation_space


def place(env: GymEnv, observation: NDArray[Any]) -> None:
    """Put an environment that `can_be_placed` into the state in which it gave `observation`."""
    inner: Any = env.unwrapped
    inner.state = _STATE_OF[type(inner)](observation.astype(np.float64))
