"""PPO on CartPole in rejax or rlox. It needs only that library, so it can run in an environment of its own.

python -m benchmarks.compiled_peers rejax|rlox REPEATS trains once, and then REPEATS more times. It prints, as JSON,
the best of the repeats' seconds and the last policy's mean return.
"""

import json
import sys
import time
from collections.abc import Callable

# trajframe's tuned settings for this task.
STEPS, LANES, BATCH, EPOCHS, MINIBATCHES, RATE = 76_800, 32, 2048, 6, 8, 1e-3
# Training, which gives a function that scores what it learnt.
Train = Callable[[], Callable[[], float]]


def rejax_ppo() -> Train:
    import jax
    from rejax import PPO

    scored = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=STEPS,
        eval_freq=STEPS,
        skip_initial_evaluation=True,
        num_envs=LANES,
        num_steps=BATCH // LANES,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=RATE,
        max_grad_norm=0.5,
        ent_coef=0.0,
        normalize_observations=True,
    )
    compiled, key = jax.jit(scored.replace(eval_callback=lambda *_: 0).train), jax.random.PRNGKey(0)

    def train() -> Callable[[], float]:
        state, _ = jax.block_until_ready(compiled(key))
        return lambda: float(scored.eval_callback(scored, state, key)[1].mean())

    return train


def rlox_ppo() -> Train:
    import gymnasium
    import torch
    from rlox import Trainer

    torch.set_num_threads(1)  # quicker than two on networks this small
    settings = {"n_envs": LANES, "n_steps": BATCH // LANES, "n_epochs": EPOCHS, "batch_size": BATCH // MINIBATCHES}
    settings |= {"learning_rate": RATE, "ent_coef": 0.0, "anneal_lr": False}

    def score(trainer: Trainer, episodes: int = 20) -> float:
        """`Trainer.evaluate` gives Gymnasium an action that it refuses."""
        env, total = gymnasium.make("CartPole-v1"), 0.0
        for seed in range(episodes):
            state, is_over = env.reset(seed=seed)[0], False
            while not is_over:
                state, reward, terminated, truncated, _ = env.step(int(trainer.predict(state, deterministic=False)))
                total, is_over = total + reward, terminated or truncated
        return total / episodes

    def train() -> Callable[[], float]:
        trainer = Trainer("ppo", env="CartPole-v1", seed=0, config=settings)
        trainer.train(total_timesteps=STEPS)
        return lambda: score(trainer)

    return train


def main(peer: str, repeats: str = "3") -> None:
    train, seconds = {"rejax": rejax_ppo, "rlox": rlox_ppo}[peer](), []
    for _ in range(1 + int(repeats)):
        start = time.perf_counter()
        score = train()
        seconds.append(time.perf_counter() - start)
    if int(repeats):
        print(json.dumps({"warm": min(seconds[1:]), "mean_return": score()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
