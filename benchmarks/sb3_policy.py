"""Collecting CartPole with an SB3 model, logprobs and values stored, against two other ways to run that model."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from stable_baselines3 import PPO

import trajframe as tj
from benchmarks.collect import peer_rate
from benchmarks.harness import in_turns, report, scratch

ENV = "CartPole-v1"


def our_rate(policy: PPO | Callable[[Any], Any], steps: int) -> float:
    torch.set_num_threads(1)
    with scratch() as out:
        start = time.perf_counter()
        stored = tj.collect(ENV, policy, n_steps=steps, out=out)
        seconds = time.perf_counter() - start
        return stored.select("step").collect().height / seconds


def main() -> None:
    model = PPO("MlpPolicy", ENV, seed=0, device="cpu")
    our_rate(model, 1000)  # compiles the kernels
    one_by_one = partial(our_rate, lambda state: model.predict(state)[0], 5000)
    batched, single, own = in_turns(partial(our_rate, model, 1_000_000), one_by_one, peer_rate, rounds=3)
    report("the model as the policy, 1M steps", batched, "steps/s")
    report("a function of one observation that calls predict", single, "steps/s")
    report("SB3's collect_rollouts, 256 lanes", own, "steps/s")
    report("against the function", batched / single, "×")
    report("against SB3", batched / own, "×")


if __name__ == "__main__":
    main()
