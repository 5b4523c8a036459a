import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from trajframe.record.sb3 import SB3Recorder

pytestmark = pytest.mark.slow
sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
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


class Masked(gym.Wrapper):
    """Forbids action 0 on every third step."""

    def action_masks(self):
        return np.array([self.get_wrapper_attr("_elapsed_steps") % 3 > 0, True])


@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [(name, env_id) for name in ("PPO", "A2C", "TRPO", "RecurrentPPO") for env_id in ("CartPole-v1", "Pendulum-v1")]
    + [("MaskablePPO", "CartPole-v1")],
)
def test_the_stored_rows_give_sb3s_own_advantages(tmp_path, algorithm, env_id):
    env = vec_env.DummyVecEnv([lambda: Masked(gym.make(env_id, max_episode_steps=12))] * 2)
    options = {"A2C": {}, "TRPO": {"batch_size": 80}}.get(algorithm, {"batch_size": 80, "n_epochs": 2})
    kind = getattr(sb3, algorithm, None) or getattr(contrib, algorithm)
    model = kind("MlpLstmPolicy" if algorithm == "RecurrentPPO" else "MlpPolicy", env, n_steps=40, seed=0, **options)
    theirs = Advantages()
    model.learn(240, [SB3Recorder(tmp_path), theirs])
    steps = tj.read(tmp_path).with_columns(tj.gae(model.gamma, model.gae_lambda)).sort("global_step")
    assert steps["truncated"].any() and steps["iteration"].to_list() == [0] * 80 + [1] * 80 + [2] * 80
    np.testing.assert_allclose(steps["advantage"], np.concatenate(theirs.seen).reshape(-1), rtol=0, atol=1e-4)
    assert tj.runs(tmp_path).select("env", "algo", "gamma", "seed").row(0) == (env_id, algorithm.lower(), 0.99, 0)
    if algorithm == "MaskablePPO":
        assert steps["action_mask"].arr.first().to_list() == (steps["step"] % 3 > 0).to_list()


def test_a_squashed_action_is_stored_as_the_environment_got_it(tmp_path):
    env, options = lanes("Pendulum-v1", tmp_path / "truth", count=1), {"squash_output": True}
    model = sb3.PPO("MlpPolicy", env, n_steps=64, learning_rate=0, use_sde=True, policy_kwargs=options, seed=0)
    model.learn(64, SB3Recorder(tmp_path / "runs"))
    env.close()
    steps = tj.read(tmp_path / "runs")
    assert steps["action"].equals(tj.read(tmp_path / "truth")["action"])
    unit_logprobs = model.policy.evaluate_actions(steps["state"].to_torch(), steps["action"].to_torch() / 2)[1]
    np.testing.assert_allclose(steps["logprob"], unit_logprobs.detach() - np.log(2), atol=1e-3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("algorithm", ["A2C", "DQN"])
def test_an_evaluation_on_the_training_environment_joins_no_episodes(tmp_path, order, algorithm):
    env = vec_env.VecMonitor(vec_env.DummyVecEnv([lambda: Screen(3), lambda: Screen(4)]))
    model = getattr(sb3, algorithm)("MlpPolicy", env, seed=0)
    evaluation = sb3.common.callbacks.EvalCallback(model.get_env(), eval_freq=7, n_eval_episodes=2, verbose=0)
    with pytest.warns(tj.TrajframeWarning, match="EvalCallback"):
        model.learn(40, [SB3Recorder(tmp_path, info=["n"], state_info=["n"], lane_column=True), evaluation][::order])
    steps = tj.read(tmp_path)
    assert sorted(steps["global_step"]) == list(range(40))
    assert steps["state"].to_numpy()[:, 0, 0, 0].tolist() == steps["state_n"].to_list() == (steps["n"] - 1).to_list()
    assert steps.select((pl.col("n").diff() == 1).all().over("episode").all()).item()
    episodes = tj.episodes(steps, lane=pl.col("lane").first())
    assert set(episodes.filter("complete").select("lane", "length").rows()) == {(0, 3), (1, 4)}


@pytest.mark.parametrize("algorithm", ["A2C", "DQN"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_only_a_loaded_model_goes_on_with_a_new_episode(tmp_path, algorithm, is_loaded):
    model = getattr(sb3, algorithm)("MlpPolicy", Screen(3), seed=0).learn(20)
    if is_loaded:
        model.save(tmp_path / "model")
        model = type(model).load(tmp_path / "model", Screen(3))
    model.learn(8, SB3Recorder(tmp_path / "runs"), reset_num_timesteps=False)
    assert tj.episodes(tj.read(tmp_path / "runs"))["complete"][0] == is_loaded


def test_a_vecenv_that_passes_indices_on_to_methods_is_recorded(tmp_path):
    inner = lanes("Pendulum-v1")

    class LikeIsaacLabs(vec_env.VecEnv):
        reset, step_async, step_wait = inner.reset, inner.step_async, inner.step_wait
        close = set_attr = env_is_wrapped = None

        def get_attr(self, name, indices=None):
            return [getattr(inner, name)] * 2

        def env_method(self, name, *arguments, indices=None, **keywords):
            return getattr(inner, name)(*arguments, indices=indices, **keywords)

    model = sb3.A2C("MlpPolicy", LikeIsaacLabs(2, inner.observation_space, inner.action_space))
    model.learn(30, SB3Recorder(tmp_path))
    assert tj.episodes(tj.read(tmp_path))["length"].to_list() == [12, 12, 3, 3]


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

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.arange(144, dtype=np.uint8).reshape(8, 6, 3), {"n": 0}

    def step(self, action):
        self.count += 1
        return (
            np.arange(144, dtype=np.uint8).reshape(8, 6, 3) + self.count,
            1,
            self.count == self.length,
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


def test_ars_is_refused_before_it_learns_and_the_advice_records_it(tmp_path):
    model = contrib.ARS("LinearPolicy", lanes("CartPole-v1", tmp_path / "inside", count=1), n_delta=2, seed=0)
    with pytest.raises(tj.TrajframeError, match=r"cannot record this ARS.*tj\.Recorder"):
        model.learn(20, SB3Recorder(tmp_path / "runs"))
    assert model.num_timesteps == 0 and not (tmp_path / "runs").exists()
    model.learn(20).env.close()
    assert len(tj.read(tmp_path / "inside")) == model.num_timesteps


@pytest.mark.parametrize("unseen", [{4}, set(range(4, 100))], ids=["one step", "all later steps"])
def test_an_algorithm_that_skips_the_callback_fails_the_run_and_keeps_the_steps_before(tmp_path, unseen):
    class Skipping(sb3.common.callbacks.CallbackList):
        def _on_step(self):
            return self.n_calls in unseen or super()._on_step()

    with pytest.raises(tj.TrajframeError, match="does not show the callback every step"):
        sb3.A2C("MlpPolicy", lanes("CartPole-v1"), seed=0).learn(20, Skipping([SB3Recorder(tmp_path)]))
    assert tj.runs(tmp_path).select("steps", "status").row(0) == (6, "failed")
