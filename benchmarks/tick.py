"""A tick of 32 CartPole lanes, with policy, critic and table, against the bare vector `step`."""

import time

import gymnasium as gym
import numpy as np

import trajframe as tj
from benchmarks.harness import in_turns, report, scratch

LANES, TICKS = 32, 10_000


def bare_tick() -> float:
    env = gym.make_vec("CartPole-v1", LANES)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(TICKS, LANES))
    start = time.perf_counter()
    for action in actions:
        env.step(action)
    return (time.perf_counter() - start) / TICKS


def our_tick() -> float:
    """A whole `collect`, with its files written. A lane spends one tick on each step, and one on each reset."""
    with scratch() as out:
        start = time.perf_counter()
        steps = tj.collect("CartPole-v1", n_steps=LANES * TICKS, lanes=LANES, out=out)
        seconds = time.perf_counter() - start
        done = steps.select("done").collect()["done"]
    return seconds / ((len(done) + done.sum()) / LANES)


def main() -> None:
    our_tick()  # compiles the kernels
    bare, ours = in_turns(bare_tick, our_tick, rounds=7)
    report("the bare vector step", bare * 1e6, "µs")
    report("a tick of collect", ours * 1e6, "µs")
    report("ratio", ours / bare, "×")


if __name__ == "__main__":
    main()
