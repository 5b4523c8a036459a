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
HOPPER_STEPS, HOPPER_ROUNDS = 10_000, 7


def seconds_per_step(env_id: str, steps: int, wrap: Callable, finish: Callable = lambda env: None) -> float:
    """Random actions, drawn beforehand. The clock runs from wrapping until the files are written."""
    bare = gym.make(env_id)
    bare.action_space.seed(0)
    actions = [bare.action_space.sample() for _ in range(steps)]
    start = time.perf_counter()
    env = wrap(bare)
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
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
    report("recording CartPole, writing included, against Minari", theirs / ours, "×", at_least=10)

    # In turns, so that a change in the machine's speed falls on both.
    rounds = [
        [seconds_per_step("Hopper-v5", HOPPER_STEPS, wrap) for wrap in (lambda env: env, record)]
        for _ in range(HOPPER_ROUNDS)
    ]
    bare, recorded = map(min, zip(*rounds, strict=True))
    report("Hopper, not recorded", 1 / bare, "steps/s")
    report("cost of recording Hopper, writing included", 100 * (recorded / bare - 1), "%", at_most=5)


if __name__ == "__main__":
    with scratch() as name:
        main(Path(name))
