"""sb3-contrib's TRPO with rl-zoo's settings, scored as docs/scores.md scores ours.

python -m benchmarks.peer_score ENV STEPS SEED
"""

import sys

from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.peers import build

FRESH_SEEDS_FROM = 1_000_000


def main(env_id: str, steps: str, seed: str) -> None:
    model = build("trpo", env_id, int(seed)).learn(int(steps))
    if normaliser := model.get_vec_normalize_env():
        normaliser.training = False
    env = model.get_env()
    env.seed(FRESH_SEEDS_FROM + int(seed) * env.num_envs)
    # The returns come from the Monitor under the normaliser, and so are the task's own.
    mean, _ = evaluate_policy(model, env, n_eval_episodes=20, deterministic=True)
    print(f"{env_id}, seed {seed}: {mean:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
