import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from trajframe.record.sb3 import SB3Recorder

sb3 = pytest.importorskip("stable_baselines3")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")


def lanes(env_id, truth=None, count=2, limit=12):
    """With `truth`, each lane is also recorded from the inside."""

    def make():
        env = gym.make(env_id, max_episode_steps=limit)
        return tj.Recorder(env, truth) if truth else env

    return vec_env.DummyVecEnv([make] * count)


class Advantages(sb3.common.callbacks.BaseCallback):
    def _on_training_start(self):
        self.seen = []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.seen.append(self.model.rollout_buffer.advantages.copy())


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_the_stored_rows_give_sb3s_own_advantages(tmp_path, env_id):
    model = sb3.PPO("MlpPolicy", lanes(env_id, limit=16), n_steps=40, batch_size=80, n_epochs=2, seed=0)
    theirs = Advantages()
    model.learn(240, [SB3Recorder(tmp_path), theirs])
    steps = tj.read(tmp_path).with_columns(tj.gae(model.gamma, model.gae_lambda)).sort("global_step")
    assert steps["truncated"].any() and steps["iteration"].to_list() == [0] * 80 + [1] * 80 + [2] * 80
    np.testing.assert_allclose(steps["advantage"], np.concatenate(theirs.seen).reshape(-1), rtol=1e-4, atol=1e-4)
    assert tj.runs(tmp_path).select("env", "algo", "gamma", "lam", "seed").row(0) == (env_id, "ppo", 0.99, 0.95, 0)


def test_unclipped_actions_reproduce_their_logprobs(tmp_path):
    model = sb3.PPO(
        "MlpPolicy",
        lanes("Pendulum-v1"),
        n_steps=64,
        learning_rate=0,
        n_epochs=1,
        policy_kwargs={"log_std_init": 1},
        seed=0,
    )
    model.learn(128, SB3Recorder(tmp_path))
    steps = tj.read(tmp_path)
    assert np.abs(steps["action"].to_numpy()).max() > 2
    values, logprobs, _ = model.policy.evaluate_actions(steps["state"].to_torch(), steps["action"].to_torch())
    np.testing.assert_allclose(steps["logprob"], logprobs.detach(), atol=1e-5)
    np.testing.assert_allclose(steps["value"], values.detach()[:, 0], atol=1e-5)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_states_and_rewards_are_those_under_the_normaliser(tmp_path, algorithm):
    env = vec_env.VecNormalize(lanes("Pendulum-v1", tmp_path / "truth", count=1), clip_obs=0.5)
    options = {"n_steps": 32, "batch_size": 32} if algorithm == "PPO" else {"learning_starts": 60, "buffer_size": 99}
    getattr(sb3, algorithm)("MlpPolicy", env, seed=0, **options).learn(64, SB3Recorder(tmp_path / "runs"))
    env.close()
    assert "step_wait" not in vars(env.venv)
    ours, truth = tj.read(tmp_path / "runs"), tj.read(tmp_path / "truth")
    same = ["episode", "step", "state", "terminated", "truncated", "global_step"]
    assert ours.select(same).equals(truth.select(same))
    assert ours.filter("done")["final_state"].equals(truth.filter("done")["final_state"])
    np.testing.assert_allclose(ours["reward"], truth["reward"], rtol=1e-6)


class Screen(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (8, 6, 3), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.arange(144, dtype=np.uint8).reshape(8, 6, 3), {}

    def step(self, action):
        self.count += 1
        return (
            np.arange(144, dtype=np.uint8).reshape(8, 6, 3) + self.count,
            1,
            self.count == 3,
            False,
            {"n": self.count},
        )


def test_images_keep_the_environments_layout(tmp_path):
    sb3.A2C("MlpPolicy", Screen(), seed=0).learn(10, SB3Recorder(tmp_path, info=["n"]))
    steps = tj.read(tmp_path)
    np.testing.assert_array_equal(
        steps["state"].to_numpy(), Screen().reset()[0] + steps["step"].to_numpy()[:, None, None, None]
    )
    assert steps["n"].to_list() == (steps["step"] + 1).to_list()


def test_learning_on_makes_a_run_whose_first_episodes_are_not_complete(tmp_path):
    model, callback = sb3.A2C("MlpPolicy", lanes("Pendulum-v1"), seed=0), SB3Recorder(tmp_path, name="a2c")
    model.learn(10, callback)
    model.learn(40, callback, reset_num_timesteps=False)
    later = tj.read(tmp_path, run="a2c-2")
    assert later["global_step"].min() == 10 and callback.path.name == "a2c-2"
    assert tj.episodes(later).filter(pl.col("complete"))["length"].to_list() == [12, 12]


def test_a_rollout_buffer_reads_before_and_after_training(tmp_path):
    model = sb3.PPO("MlpPolicy", lanes("CartPole-v1", limit=500), n_steps=64, seed=0)
    model.learn(128, SB3Recorder(tmp_path))
    with pytest.warns(tj.TrajframeWarning, match="has added"):
        steps = tj.as_steps(model.rollout_buffer)
    same = ["episode", "step", "state", "action", "reward", "logprob", "value"]
    assert (
        steps.select(same)
        .sort("value")
        .drop("episode")
        .equals(tj.read(tmp_path).select(same).sort("value").drop("episode"))
    )
