"""What recording costs: against Minari's DataCollector on CartPole, and against not recording on Hopper."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import minari

import trajframe as tj
from benchmarks.harness import report, scratch

CARTPOLE_STEPS, MINARI_STEPS = 200_000, 10_000
HOPPER_TURNS, TURN_STEPS = 500, 100


def play(env: gym.Env, actions: list) -> None:
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def hopper_cost(record: Callable) -> float:
    """The same steps with and without recording, in short turns, so that a change in speed falls on both."""
    envs, seconds = [gym.make("Hopper-v5"), record(gym.make("Hopper-v5"))], [0.0, 0.0]
    envs[0].action_space.seed(0)
    for env in envs:
        env.reset(seed=0)
    for _ in range(HOPPER_TURNS):
        actions = [envs[0].action_space.sample() for _ in range(TURN_STEPS)]
        for side, env in enumerate(envs):
            start = time.perf_counter()
            play(env, actions)
            seconds[side] += time.perf_counter() - start
    start = time.perf_counter()
    envs[1].close()
    return (seconds[1] + time.perf_counter() - start) / seconds[0] - 1


def seconds_per_step(env_id: str, steps: int, wrap: Callable, finish: Callable = lambda env: None) -> float:
    """Random actions, drawn beforehand. The clock runs from wrapping until the files are written."""
    bare = gym.make(env_id)
    bare.action_space.seed(0)
    actions = [bare.action_space.sample() for _ in range(steps)]
    start = time.perf_counter()
    env = wrap(bare)
    env.reset(seed=0)
    play(env, actions)
    finish(env)
    env.close()
    return (time.perf_counter() - start) / steps


def main(folder: Path) -> None:
    def record(env: gym.Env) -> gym.Env:
        return tj.Recorder(env, folder / "runs")

    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    seconds_per_step("CartPole-v1", 100, record)  # loads the compiled kernels, once for the process
    ours = min(seconds_per_step("CartPole-v1", CARTPOLE_STEPS, record) for _ in range(3))
    with warnings.catch_warnings(action="ignore"):
        theirs = seconds_per_step(
            "CartPole-v1", MINARI_STEPS, minari.DataCollector, lambda env: env.create_dataset("a-v0")
        )
    report("CartPole, not recorded", 1 / seconds_per_step("CartPole-v1", CARTPOLE_STEPS, lambda env: env), "steps/s")
    report("CartPole, tj.Recorder", 1 / ours, "steps/s")
    report("CartPole, Minari's DataCollector", 1 / theirs, "steps/s")
    report("recording CartPole, writing included, against Minari", theirs / ours, "×")

    report("cost of recording Hopper, writing included", 100 * hopper_cost(record), "%")


if __name__ == "__main__":
    with scratch() as name:
        main(Path(name))
