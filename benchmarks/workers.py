"""Collecting Hopper with one worker and two, policy and writing included, against bare steps and against SB3."""

import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import trajframe as tj
from benchmarks.collect import sb3_rate
from benchmarks.harness import report, scratch

ENV, STEPS = "Hopper-v5", 128_000


def bare_rate(steps: int = 30_000) -> float:
    """One environment, reset at each episode's end, with actions drawn beforehand as a fresh policy draws them."""
    env = gym.make(ENV)
    env.reset(seed=0)
    actions = np.random.default_rng(0).normal(0, 0.5, (steps, 3)).clip(-1, 1).astype(np.float32)
    start = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - start)


def our_rates(workers: int) -> tuple[float, float]:
    """From the first round's end until the last file is written; and over the whole call."""
    marks = []
    with scratch() as out:
        start = time.perf_counter()
        tj.collect(
            ENV,
            n_steps=STEPS,
            workers=workers,
            out=out,
            progress=lambda steps, _: marks.append((time.perf_counter(), steps)),
        )
        end = time.perf_counter()
    return (marks[-1][1] - marks[0][1]) / (end - marks[0][0]), marks[-1][1] / (end - start)


def main() -> None:
    with scratch() as out:
        tj.collect(ENV, n_steps=100, out=out)  # compiles the kernels
    before, (one, one_whole), after, (two, two_whole) = bare_rate(), our_rates(1), bare_rate(), our_rates(2)
    bare = (before + after) / 2
    configurations = [(DummyVecEnv, 16), (DummyVecEnv, 64), (SubprocVecEnv, 2), (SubprocVecEnv, 8)]
    peers = {
        f"{kind.__name__} × {lanes}": sb3_rate(make_vec_env(ENV, lanes, vec_env_cls=kind), 4096 // lanes)
        for kind, lanes in configurations
    }
    rates = {"bare env.step": bare, "one worker": one, "two workers": two}
    for name, rate in (
        rates | {"one worker, with start-up": one_whole, "two workers, with start-up": two_whole} | peers
    ).items():
        report(name, rate, "steps/s")
    report("one worker against bare steps", one / bare, "×", at_least=0.85)
    report("two workers against one", two / one, "×", at_least=1.7)
    report("two workers against SB3's best", two / max(peers.values()), "×", at_least=1.7)


if __name__ == "__main__":
    main()
