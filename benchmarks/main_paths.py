"""The work that `regressions` times. It uses only public names, so that it runs on earlier versions too.

Each path prepares its input in the working folder, and returns the call to time. As a script, this reads a path's name
from each line of its input, and prints the seconds of one call.
"""

import math
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import count

import gymnasium as gym
import numpy as np

import trajframe as tj

Work = Callable[[], object]
FOLDERS = (f"out-{number}" for number in count())


@cache
def long_run() -> str:
    tj.collect("CartPole-v1", n_steps=500_000, out="long", workers=1)
    return "long"


@cache
def sweep() -> str:
    steps = tj.collect("CartPole-v1", n_episodes=20)
    for seed in range(100):
        tj.write(steps, "sweep", name=f"run-{seed}", info=tj.RunInfo(group=f"group {seed % 4}", seed=seed))
    return "sweep"


def command(*words: str) -> Work:
    program = [sys.executable, "-m", "trajframe", *words]
    return lambda: subprocess.run([*program, "--out", next(FOLDERS)], check=True, capture_output=True)


def recording(env_id: str, steps: int, lanes: int | None = None) -> Work:
    make = partial(gym.make, env_id) if lanes is None else partial(gym.make_vec, env_id, lanes)
    space = make().action_space
    space.seed(0)
    actions = [space.sample() for _ in range(steps)]

    def record() -> None:
        with tj.Recorder(make(), next(FOLDERS)) as env:
            env.reset(seed=0)
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if lanes is None and (terminated or truncated):
                    env.reset()

    return record


def writer() -> Work | None:
    random, shape = np.random.default_rng(0), (32, 4096)
    chunk = {name: random.random((*shape, width), np.float32) for name, width in (("state", 48), ("action", 12))}
    chunk |= {"reward": random.random(shape), "terminated": random.random(shape) < 0.02}
    chunk["truncated"] = np.zeros(shape, np.bool_)

    def write() -> None:
        with tj.Writer(next(FOLDERS)) as chunks:
            for _ in range(4):
                chunks.add(chunk)

    return write if hasattr(tj, "Writer") else None


def sampler() -> Work | None:
    if not hasattr(tj, "Sampler"):
        return None
    transitions = tj.Sampler(long_run(), ["state", "action", "reward", "terminated", "next_state"])
    return lambda: [transitions.sample(256) for _ in range(2000)]


def gae() -> Work:
    steps = tj.read(long_run())
    return lambda: [steps.select(tj.gae(0.99, 0.95)) for _ in range(50)]


def csv() -> Work:
    steps = tj.unnest_state(tj.read(long_run()).select("state", "action", "reward", "terminated", "truncated"))
    steps.write_csv("log.csv")
    return partial(tj.read, "log.csv")


def estimate() -> Work:
    steps = tj.collect("FrozenLake-v1", "random", n_episodes=2000)
    policy = tj.Policy.new(gym.spaces.Discrete(16), gym.spaces.Discrete(4))
    return partial(tj.estimate, steps, policy, gamma=0.99)


PATHS: dict[str, Callable[[], Work | None]] = {
    "collect-command": partial(command, "collect", "--env", "CartPole-v1", "--steps", "10000"),
    "train-command": partial(command, "train", "--env", "CartPole-v1", "--target-return", "475"),
    "collect": lambda: lambda: tj.collect("CartPole-v1", n_steps=500_000, out=next(FOLDERS)),
    "ppo": lambda: lambda: tj.train("CartPole-v1", algo="ppo", n_steps=40_000, out=next(FOLDERS)),
    "recorder": partial(recording, "CartPole-v1", 20_000),
    "vector-recorder": partial(recording, "CartPole-v1", 2000, lanes=64),
    "writer": writer,
    "sampler": sampler,
    "gae": gae,
    "advantages": lambda: lambda: tj.recompute(long_run(), next(FOLDERS)),
    "read": lambda: partial(tj.read, long_run()),
    "check": lambda: partial(tj.check, long_run()),
    "write": lambda: lambda: tj.write(tj.scan(long_run()), next(FOLDERS), info=long_run()),
    "csv": csv,
    "estimate": estimate,
    "read-sweep": lambda: partial(tj.read, sweep()),
    "describe-sweep": lambda: partial(tj.describe, sweep()),
    "compare-sweep": lambda: partial(tj.compare, sweep()),
    "report-sweep": lambda: lambda: tj.plot.report(sweep(), f"{next(FOLDERS)}.html"),
}


@cache
def warmed(path: str) -> Work | None:
    if (work := PATHS[path]()) is not None:
        work()
    return work


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        work, start = warmed(line.strip()), time.perf_counter()
        if work is not None:
            work()
        print(math.nan if work is None else time.perf_counter() - start, flush=True)
