"""Snapshots of the chance in an environment at a reset, from which `replay` begins the same episode again.

A snapshot is one line of JSON: the reset's `seed` or else the state of the environment's `generator`, and the reset's
`options`. Taking one draws no random number, so it changes no rollout.
"""

import json
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from trajframe.table.strict_json import jsonable


def before_reset(env: Any, seed: object = None, options: object = None) -> bytes | None:
    """Call this just before `env.reset(seed=seed, options=options)`. It is None where a snapshot would not help."""
    inner = getattr(env, "unwrapped", None)
    # CartPole's states say everything, and its episodes are so short that snapshots would be a tenth of a run.
    if not isinstance(inner, gymnasium.Env) or type(inner) is CartPoleEnv:
        return None
    snapshot: dict[str, object] = {"options": jsonable(options)} if options else {}
    if isinstance(seed, int | np.integer):
        snapshot["seed"] = int(seed)
    elif isinstance(inner.np_random, np.random.Generator):
        snapshot["generator"] = inner.np_random.bit_generator.state
    return json.dumps(snapshot, separators=(",", ":"), default=jsonable).encode()


class ResetTap:
    """Takes the place of the `reset` of one lane's environment, which a vector environment calls out of our sight.

    It leaves each snapshot in `taken`, under `lane`.
    """

    def __init__(self, env: Any, lane: int, taken: dict[int, bytes]) -> None:
        self._env, self._reset, self._lane, self._taken = env, env.reset, lane, taken
        env.reset = self

    def __call__(self, **arguments: Any) -> Any:
        if (snapshot := before_reset(self._env, arguments.get("seed"), arguments.get("options"))) is not None:
            self._taken[self._lane] = snapshot
        return self._reset(**arguments)

    def remove(self) -> None:
        if vars(self._env).get("reset") is self:
            del self._env.reset


class LaneResets:
    """The snapshots of a vector environment's lanes, if they are separate environments in this process."""

    def __init__(self, vector_env: Any) -> None:
        self._taken: dict[int, bytes] = {}
        lanes = getattr(vector_env.unwrapped, "envs", ())
        is_separate = isinstance(lanes, list) and all(isinstance(env, gymnasium.Env) for env in lanes)
        self._taps = [ResetTap(env, lane, self._taken) for lane, env in enumerate(lanes if is_separate else ())]

    def take(self) -> dict[int, bytes]:
        """By lane, those taken since the last call. Call it before each step: they belong to that step's rows."""
        taken = self._taken.copy()
        self._taken.clear()
        return taken

    def close(self) -> None:
        for tap in self._taps:
            tap.remove()
