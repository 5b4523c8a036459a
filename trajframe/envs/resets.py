"""Snapshots of the chance in an environment at a reset, from which `replay` begins the same episode again.

A snapshot is one line of JSON. It has the reset's `options`, and one of: its `seed`; the state of the environment's
`generator` before it; or that state `after` it, where the reset itself could not be seen. An Atari game adds the state
of its `emulator`'s generator. Taking a snapshot draws no random number, so it changes no rollout.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from numpy.typing import NDArray

from trajframe.table.strict_json import jsonable

_BIT_GENERATORS = {kind.__name__: kind for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937)}
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=jsonable)
# How far a generator is wound back in search of the reset that left it where it was.
_MOST_DRAWS = 512
# ALE saves a Mersenne Twister as text, and the last one decides which actions stick.
_TWISTER = re.compile(rb"(?:\d+ ){624}\d+")
_TWISTER_WORDS = 624
_EMULATOR_HEADER_BYTES = 24
# Vector environments whose lanes are in other processes, each with its way to call a method on them.
_IN_PROCESSES = {"AsyncVectorEnv": "call", "SubprocVecEnv": "env_method"}


def before_reset(env: Any, seed: object = None, options: object = None) -> bytes | None:
    """Call this just before `env.reset(seed=seed, options=options)`. It is None where a snapshot would not help."""
    inner = getattr(env, "unwrapped", None)
    # CartPole's states say everything, and its episodes are so short that snapshots would swell a run.
    if not isinstance(inner, gymnasium.Env) or type(inner) is CartPoleEnv:
        return None
    snapshot: dict[str, object] = {"options": jsonable(options)} if options else {}
    if isinstance(seed, int | np.integer):
        return _encoded(snapshot | {"seed": int(seed)})
    if not isinstance(inner.np_random, np.random.Generator):
        return None
    if (emulator := getattr(inner, "ale", None)) and (twisters := _TWISTER.findall(_saved(emulator))):
        snapshot["emulator"] = list(map(int, twisters[-1].split()))
    return _encoded(snapshot | {"generator": inner.np_random.bit_generator.state})


def _encoded(snapshot: dict[str, object]) -> bytes:
    return _ENCODER.encode(snapshot).encode()


def _saved(emulator: Any) -> bytes:
    """The console and the generators, which ALE keeps behind a header and their length."""
    whole: bytes = emulator.cloneState(True).serialize()
    start = _EMULATOR_HEADER_BYTES + 4
    return whole[start : start + int.from_bytes(whole[start - 4 : start], "little")]


def reset_again(env: gymnasium.Env[Any, Any], encoded: bytes, is_first_state: Callable[[Any], bool]) -> Any:
    """Reset `env` as the snapshot says, and return its observation. `is_first_state` knows the right one."""
    snapshot = json.loads(encoded)
    options, inner = snapshot.get("options"), env.unwrapped
    if "seed" in snapshot:
        return env.reset(seed=snapshot["seed"], options=options)[0]
    observation, _ = env.reset(seed=0)
    if "generator" in snapshot:
        inner.np_random = np.random.Generator(_bit_generator(snapshot["generator"]))
        if "emulator" in snapshot:
            _set_emulator_generator(vars(inner)["ale"], snapshot["emulator"])
        return env.reset(options=options)[0]
    for draws in range(_MOST_DRAWS):
        inner.np_random = np.random.Generator(_bit_generator(snapshot["after"]).advance(-draws))
        observation, _ = env.reset(options=options)
        if inner.np_random.bit_generator.state["state"] == snapshot["after"]["state"] and is_first_state(observation):
            break
    inner.np_random = np.random.Generator(_bit_generator(snapshot["after"]))
    return observation


def _bit_generator(state: dict[str, Any]) -> Any:
    generator: Any = _BIT_GENERATORS[state["bit_generator"]]()
    generator.state = state
    return generator


def _set_emulator_generator(emulator: Any, numbers: list[int]) -> None:
    """The emulator trusts a saved state, so it gets its own with nothing of the file's but checked numbers."""
    *words, position = np.array(numbers, np.uint32).tolist()
    if len(words) != _TWISTER_WORDS or position > _TWISTER_WORDS:
        raise ValueError("the snapshot does not hold an emulator's generator")
    text, saved, state = (
        b" ".join(b"%d" % word for word in [*words, position]),
        _saved(emulator),
        emulator.cloneState(True),
    )
    *_, own = _TWISTER.finditer(saved)
    changed = saved[: own.start() - 4] + len(text).to_bytes(4, "little") + text + saved[own.end() :]
    emulator.restoreState(type(state)(state, changed))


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
    """The snapshots of a Gymnasium or Stable-Baselines3 vector environment whose lanes are separate environments."""

    def __init__(self, vector_env: Any) -> None:
        inner = vector_env.unwrapped
        lanes = getattr(inner, "envs", None)
        lanes = lanes if isinstance(lanes, list) and all(isinstance(env, gymnasium.Env) for env in lanes) else []
        self._taken: dict[int, bytes] = {}
        self._taps = [ResetTap(env, lane, self._taken) for lane, env in enumerate(lanes)]
        self._generators: Callable[[], Sequence[Any]] | None = None
        if lanes and type(lanes[0].unwrapped) is not CartPoleEnv:
            self._generators = lambda: [env.np_random for env in lanes]
        elif asks := _IN_PROCESSES.get(type(inner).__name__):
            is_cartpole = "<CartPoleEnv<" in getattr(inner, asks)("__str__")[0]
            self._generators = None if is_cartpole else partial(inner.get_attr, "np_random")

    def take(self, fresh: NDArray[np.bool_] | None = None) -> dict[int, bytes]:
        """The snapshots, by lane, of the episodes that the coming step begins. Call it before each step.

        `fresh` marks those lanes. It serves the ones whose reset was not seen, as it was in another process or came
        before this object was made.
        """
        taken = self._taken.copy()
        self._taken.clear()
        if self._generators and fresh is not None and (unseen := set(fresh.nonzero()[0].tolist()) - set(taken)):
            generators = self._generators()
            for lane in unseen:
                if isinstance(getattr(generators[lane], "bit_generator", None), np.random.PCG64):
                    taken[lane] = _encoded({"after": generators[lane].bit_generator.state})
        return taken

    def close(self) -> None:
        for tap in self._taps:
            tap.remove()
