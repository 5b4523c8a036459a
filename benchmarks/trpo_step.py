"""One policy step on all rows, against sb3-contrib's: up to 10 CG iterations and a squared residual of 1e-10 each."""

import copy
import time

import gymnasium as gym
import numpy as np
import polars as pl
import torch
from sb3_contrib import TRPO
from stable_baselines3.common.logger import Logger

import trajframe as tj
from benchmarks.harness import best_seconds, report
from trajframe.workers.threads import one_blas_thread, usable_threads

# Rows, state entries and action entries: the sizes of CartPole, HalfCheetah and Humanoid in the TRPO-GAE gist.
SIZES = [(5_000, 4, None), (25_000, 17, 6), (50_000, 348, 17)]


class Shapes(gym.Env):
    def __init__(self, states: int, actions: int | None) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (states,))
        self.action_space = gym.spaces.Discrete(2) if actions is None else gym.spaces.Box(-1, 1, (actions,))


def products_at_peak(rows: int, width: int, actions: int | None) -> float:
    """The seconds that a step's matrix products would take, if each core ran them as fast as one large product."""
    first, later = width * 64, 64 * 64 + 64 * (actions or 2)
    forward, derivative = first + later, first + 2 * later
    # Two forward passes, the gradient, and a tangent and a gradient for each iteration of conjugate gradient.
    multiplications = rows * (2 * forward + (1 + 2 * 10) * derivative)
    square = np.ones((1024, 1024), np.float32)
    with one_blas_thread():
        return multiplications * best_seconds(lambda: square @ square, 20) / 1024**3 / usable_threads()


def ours(env: gym.Env, states: np.ndarray, advantage: np.ndarray) -> float:
    policy = tj.Policy.new(env.observation_space, env.action_space, initial_std=1.0)
    actions = policy.act(states, seed=0)
    batch = pl.DataFrame(
        {"state": states, "action": actions, "logprob": policy.logprob(states, actions), "advantage": advantage}
    )
    assert tj.trpo_step(policy, batch)[1].outcome == "accepted"
    return best_seconds(lambda: tj.trpo_step(policy, batch))


def theirs(env: gym.Env, states: np.ndarray, advantage: np.ndarray, threads: int) -> float:
    torch.set_num_threads(threads)
    rows = len(states)
    model = TRPO(
        "MlpPolicy", env, n_steps=rows, batch_size=rows, cg_max_steps=10, n_critic_updates=0, seed=0, device="cpu"
    )
    model.set_logger(Logger(None, []))
    with torch.no_grad():
        actions, _, logprob = model.policy(torch.as_tensor(states))
    start, times = copy.deepcopy(model.policy.state_dict()), []
    for _ in range(3):
        model.policy.load_state_dict(start)
        buffer = model.rollout_buffer
        buffer.reset()
        buffer.observations[:, 0], buffer.actions[:, 0] = states, actions.numpy().reshape(rows, -1)
        buffer.log_probs[:, 0], buffer.advantages[:, 0], buffer.full = logprob.numpy(), advantage, True
        began = time.perf_counter()
        model.train()
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    rng = np.random.default_rng(0)
    for rows, width, actions in SIZES:
        case = (Shapes(width, actions), rng.standard_normal((rows, width), np.float32), rng.standard_normal(rows))
        own, peer = ours(*case), min(theirs(*case, threads) for threads in (1, 2))
        report(f"{rows:,} × {width}: {own * 1e3:.0f} ms against {peer * 1e3:.0f} ms", peer / own, "×")
        report("  time over its matrix products at peak", own / products_at_peak(rows, width, actions), "×")


if __name__ == "__main__":
    main()
