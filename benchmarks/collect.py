"""`trajframe collect` on CartPole, whole process with files written, against SB3's rollout collection."""

import json

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks.harness import Process, best_seconds, in_turns, report, run_trajframe, scratch


def sb3_rate(env: VecEnv, ticks: int, threads: int = 1) -> float:
    """Steps a second in `collect_rollouts` with the default 64, 64 actor-critic, start-up left out."""
    torch.set_num_threads(threads)
    model = PPO("MlpPolicy", env, n_steps=ticks, device="cpu")
    _, callback = model._setup_learn(10**9)
    seconds = best_seconds(lambda: model.collect_rollouts(env, callback, model.rollout_buffer, ticks), repeats=2)
    env.close()
    return ticks * env.num_envs / seconds


def collect(env: str, steps: int, *options: object) -> tuple[Process, int]:
    with scratch() as out:
        process = run_trajframe("collect", "--env", env, "--steps", steps, "--out", out, "--json", *options)
    return process, json.loads(process.stdout)["steps"]


def our_rate() -> float:
    process, steps = collect("CartPole-v1", 5_000_000)
    return steps / process.seconds


def peer_rate() -> float:
    return max(sb3_rate(make_vec_env("CartPole-v1", 256, vec_env_cls=DummyVecEnv), 128, threads) for threads in (1, 2))


def main() -> None:
    collect("CartPole-v1", 10_000)  # compiles the kernels, as only the first run after installing does
    report("trajframe, 10,000 steps: mostly start-up", collect("CartPole-v1", 10_000)[0].seconds, "s")
    ours, peer = in_turns(our_rate, peer_rate, rounds=3)
    report("SB3, 256 lanes", peer, "steps/s")
    report("trajframe, 5M steps", ours, "steps/s")
    report("ratio", ours / peer, "×")
    report("peak memory, 5M steps", collect("CartPole-v1", 5_000_000)[0].peak_mb, "MB")
    process, steps = collect("CartPole-v1", 50_000_000)
    report("trajframe, 50M steps", steps / process.seconds, "steps/s")
    report("peak memory, 50M steps", process.peak_mb, "MB")


if __name__ == "__main__":
    main()
