"""Environments whose right answers can be read off. Importing this module registers some, for `--env module:Id`."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """The state counts 0, 1, 2, … in one reused array. `at` maps a count of steps ever taken to a mishap."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, pause=0.0, at=None, once=None):
        self.length, self.pause, self.at, self.once = length, pause, at or {}, once
        self.state, self.taken = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        self.state += 1
        self.taken += 1
        if self.pause:
            time.sleep(self.pause)
        reward = self.suffer(self.at.get(self.taken))
        return self.state, reward, bool(self.state[0] == self.length), False, {"pid": os.getpid()}

    def suffer(self, mishap):
        if mishap == "raise":
            raise ZeroDivisionError("the simulator diverged")
        if mishap == "interrupt":
            raise KeyboardInterrupt
        if mishap == "nan state":
            self.state[:] = np.nan
        if mishap == "die" and self.is_first():
            os.kill(os.getpid(), 9)
        return np.nan if mishap == "nan reward" else 1.0

    def is_first(self):
        try:
            if self.once:
                Path(self.once).mkdir()
        except FileExistsError:
            return False
        return True


class Echo(gym.Env):
    """Random states from any space. It insists on actions within their space, and tells them back in `info`."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return (
            self.observation_space.sample(),
            self.np_random.random(),
            self.np_random.random() < 0.2,
            False,
            {"got": action},
        )


class Fixed(gym.Env):
    """One step, which begins and ends in `state`, whether that fits the space or not."""

    observation_space, action_space = spaces.Box(0, 9, (2, 3)), spaces.Discrete(2)

    def __init__(self, state):
        self.state = state

    def reset(self, *, seed=None, options=None):
        return self.state, {}

    def step(self, action):
        return self.state, 1.0, True, False, {}


class FixedVector(gym.vector.VectorEnv):
    single_observation_space, single_action_space = Fixed.observation_space, Fixed.action_space

    def __init__(self, num_envs, state, max_episode_steps):
        self.num_envs, self.states = num_envs, np.stack([state] * num_envs)
        self.observation_space = gym.vector.utils.batch_space(Fixed.observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(Fixed.action_space, num_envs)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        return self.states, {}

    def step(self, actions):
        return self.states, np.ones(self.num_envs), np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool), {}


class Match(gym.Env):
    """One step, paid for each entry of the action that repeats the cue."""

    observation_space = spaces.Dict(cue=spaces.Discrete(2), noise=spaces.Tuple([spaces.Box(0, 1, (2,))]))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = {"cue": int(self.np_random.integers(2)), "noise": (self.np_random.random(2, np.float32),)}
        return self.state, {}

    def step(self, action):
        return self.state, -float(np.abs(np.asarray(action, float) - self.state["cue"]).mean()), True, False, {}


class Maze(gym.Env):
    """Random rooms, each of which forbids the action of its own number and raises if it is taken. Five steps at most.

    The masks are in the info, in `action_masks()` and, `in_state`, in a Dict state. The last room allows nothing.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, in_state=False):
        room = spaces.Discrete(3)
        self.in_state = in_state
        self.observation_space = spaces.Dict(room=room, legal=spaces.MultiBinary(3)) if in_state else room

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 6)
        state, info = self.enter()
        return state, info | {"began": True}

    def step(self, action):
        assert self.action_masks()[action], "a masked action was taken"
        self.left -= 1
        state, info = self.enter()
        return state, float(action), self.left == 0, False, info

    def enter(self):
        self.room = int(self.np_random.integers(3))
        mask = self.action_masks()
        return {"room": self.room, "legal": mask} if self.in_state else self.room, {
            "action_mask": mask,
            "at": self.room,
        }

    def action_masks(self):
        return ((np.arange(3) != self.room) & (self.left > 0)).astype(np.int8)


if "Counter-v0" not in gym.registry:
    gym.register("Counter-v0", Counter, max_episode_steps=100)
    gym.register("Maze-v0", Maze, max_episode_steps=100)
