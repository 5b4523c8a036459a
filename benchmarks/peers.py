"""Stable-Baselines3 and sb3-contrib with rl-zoo's settings, as a process of their own.

python -m benchmarks.peers ALGO ENV STEPS [TARGET_RETURN [SEED]] prints the steps taken and the last 100 episodes' mean.
"""

import sys

import numpy as np
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

MUJOCO = {"n_steps": 1024, "batch_size": 128, "cg_max_steps": 25, "n_critic_updates": 20}
# From rl-baselines3-zoo's hyperparams/trpo.yml and ppo.yml: (environments, normalised, settings).
ZOO = {
    ("trpo", "CartPole-v1"): (
        2,
        False,
        {"n_steps": 512, "batch_size": 512, "cg_damping": 1e-3, "gae_lambda": 0.98, "n_critic_updates": 20},
    ),
    ("trpo", "Hopper-v5"): (2, True, MUJOCO),
    ("trpo", "Swimmer-v5"): (2, True, MUJOCO | {"gamma": 0.9999}),
    ("ppo", "CartPole-v1"): (
        8,
        False,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": lambda remaining: 1e-3 * remaining,
            "clip_range": lambda remaining: 0.2 * remaining,
        },
    ),
}


class StopAtTarget(BaseCallback):
    def __init__(self, target: float) -> None:
        super().__init__()
        self.target, self.returns = target, []

    def _on_step(self) -> bool:
        ended = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        self.returns += ended
        return not (ended and len(self.returns) >= 100 and np.mean(self.returns[-100:]) >= self.target)


def build(algo: str, env_id: str, seed: int) -> TRPO | PPO:
    torch.set_num_threads(1)  # quicker than two on networks this small
    count, is_normalised, settings = ZOO[algo, env_id]
    env = make_vec_env(env_id, count, seed=seed)
    if is_normalised:
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    return {"trpo": TRPO, "ppo": PPO}[algo]("MlpPolicy", env, seed=seed, device="cpu", **settings)


def main(algo: str, env_id: str, steps: str, target: str = "inf", seed: str = "0") -> None:
    model, stop = build(algo, env_id, int(seed)), StopAtTarget(float(target))
    model.learn(int(steps), callback=stop)
    print(model.num_timesteps, np.mean(stop.returns[-100:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
