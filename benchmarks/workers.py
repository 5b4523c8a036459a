"""Collecting Hopper with one worker and two, policy and writing included, against bare steps, SB3 and envpool."""

import time
from functools import partial

import envpool
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import trajframe as tj
from benchmarks.collect import sb3_rate
from benchmarks.harness import in_turns, report, scratch

ENV, STEPS = "Hopper-v5", 128_000


def bare_rate(steps: int = 16_000) -> float:
    """One environment, reset at each episode's end, with actions drawn beforehand as a fresh policy draws them."""
    env = gym.make(ENV)
    env.reset(seed=0)
    actions = np.random.default_rng(0).normal(0, 0.5, (steps, 3)).clip(-1, 1).astype(np.float32)
    start = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - start)


def envpool_rate(threads: int, lanes: int = 32, ticks: int = 1000) -> float:
    """Its bare steps, with no policy and nothing stored."""
    env = envpool.make_gymnasium(ENV, num_envs=lanes, num_threads=threads)
    env.reset()
    actions = np.random.default_rng(0).normal(0, 0.5, (ticks, lanes, 3)).clip(-1, 1)
    start = time.perf_counter()
    for action in actions:
        env.step(action)
    return ticks * lanes / (time.perf_counter() - start)


def our_rate(workers: int, stepper: str | None = None) -> float:
    """From the first round's end to the last one's. Like SB3's, it leaves out starting and ending the workers."""
    marks = []
    with scratch() as out:
        tj.collect(
            ENV,
            n_steps=STEPS,
            workers=workers,
            stepper=stepper,
            out=out,
            progress=lambda steps, _: marks.append((time.perf_counter(), steps)),
        )
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def peer_rate(kind: type, lanes: int) -> float:
    return sb3_rate(make_vec_env(ENV, lanes, vec_env_cls=kind), 2048 // lanes)


def main() -> None:
    with scratch() as out:
        tj.collect(ENV, n_steps=100, out=out)  # compiles the kernels
    measures = {"bare env.step": bare_rate, "one worker": lambda: our_rate(1), "two workers": lambda: our_rate(2)}
    measures |= {f"bare envpool, {threads} of its threads": partial(envpool_rate, threads) for threads in (1, 2)}
    measures["collect with envpool"] = lambda: our_rate(1, "envpool")
    for kind, lanes in [(DummyVecEnv, 16), (DummyVecEnv, 64), (SubprocVecEnv, 2), (SubprocVecEnv, 8)]:
        measures[f"SB3, {kind.__name__} × {lanes}"] = partial(peer_rate, kind, lanes)
    rates = in_turns(*measures.values(), rounds=3)
    for name, rate in zip(measures, rates, strict=True):
        report(name, rate, "steps/s")
    bare, one, two, _, bare_pool, pooled, *peers = rates
    report("one worker against bare steps", one / bare, "×")
    report("two workers against one", two / one, "×")
    report("two workers against SB3's best", two / max(peers), "×")
    report("collect with envpool against its bare steps on two threads", pooled / bare_pool, "×")


if __name__ == "__main__":
    main()
