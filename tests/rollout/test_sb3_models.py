"""Real Stable-Baselines3 models as policies, against what their own methods say."""

from functools import partial

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import assert_sound
from tests.toy_envs import Echo, Maze

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::trajframe.TrajframeWarning", "ignore::trajframe.TrajframeNote"),
]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def model(torch):
    """A new model by its algorithm's name, with weights that make it far from uniform."""
    libraries = [pytest.importorskip(name) for name in ("stable_baselines3", "sb3_contrib")]

    def make(name, env, policy="MlpPolicy", **options):
        kind = next(getattr(library, name) for library in libraries if hasattr(library, name))
        made = kind(policy, env, seed=0, device="cpu", **options)
        with torch.no_grad():
            for parameter in made.policy.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        return made

    return make


def own_numbers(torch, model, states, actions, **masks):
    with torch.no_grad():
        inputs = model.policy.obs_to_tensor(states)[0]
        values, logprobs, _ = model.policy.evaluate_actions(inputs, torch.tensor(actions), **masks)
    return pytest.approx(values.numpy().ravel(), abs=1e-4), pytest.approx(logprobs.numpy(), abs=1e-4)


@pytest.mark.parametrize(("name", "env"), [("PPO", "CartPole-v1"), ("A2C", "FrozenLake-v1"), ("TRPO", "Pendulum-v1")])
def test_logprobs_and_values_are_the_models_own(name, env, model, torch):
    made = model(name, env)
    steps = tj.collect(env, made, n_episodes=16, max_episode_steps=12)
    assert_sound(steps)
    values, logprobs = own_numbers(torch, made, steps["state"].to_numpy().copy(), steps["action"].to_numpy())
    assert (steps["value"].to_numpy(), steps["logprob"].to_numpy()) == (values, logprobs)
    assert tj.with_logprobs(steps, made)["target_logprob"].to_numpy() == logprobs
    assert_frame_equal(tj.with_values(steps, made), steps, abs_tol=1e-5)
    assert tj.check(steps, policy=made).is_empty()
    assert tj.check(steps, policy=model(name, env, policy_kwargs={"net_arch": [8]}))["finding"].item() == "other_policy"


def test_the_seed_decides_the_rows_on_any_workers_and_torchs_generator_is_left_alone(model, torch):
    run = partial(tj.collect, "CartPole-v1", model("PPO", "CartPole-v1"), n_steps=500, lanes=4, block_lanes=2, name="a")
    before = torch.get_rng_state()
    alone = run()
    assert torch.equal(before, torch.get_rng_state())
    assert_frame_equal(run(workers=2), alone, check_exact=True)


def test_a_normalised_model_reads_raw_states_and_gives_values_in_the_rewards_units(model, torch):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("Pendulum-v1"))
    env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 0.5, 4, 100.0
    made = model("PPO", env)
    steps = tj.collect("Pendulum-v1", made, n_episodes=2, max_episode_steps=9)
    values, logprobs = own_numbers(torch, made, (steps["state"].to_numpy() - 0.5) / 2, steps["action"].to_numpy())
    assert (steps["value"].to_numpy() / 10, steps["logprob"].to_numpy()) == (values, logprobs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SAC", {"buffer_size": 1}),
        ("PPO", {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
    ],
    ids=["SAC", "PPO"],
)
def test_a_squashed_action_is_stored_in_the_environments_units_with_a_true_density(name, options, model):
    made = model(name, "Pendulum-v1", **options)
    steps = tj.collect("Pendulum-v1", made, n_episodes=8, max_episode_steps=25)
    assert 1 < np.abs(steps["action"].to_numpy()).max() <= 2
    assert tj.check(steps, policy=made).is_empty()
    actions = np.linspace(-2, 2, 4001, dtype=np.float32)[1:-1, None]
    grid = pl.DataFrame({"state": steps["state"].to_numpy()[:1].repeat(len(actions), axis=0), "action": actions})
    assert tj.with_logprobs(grid, made)["target_logprob"].exp().sum() / 1000 == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("TD3", "Pendulum-v1")])
def test_a_model_without_logprobs_still_acts(name, env, model):
    made = model(name, env, buffer_size=1)
    steps = tj.collect(env, made, n_episodes=2, max_episode_steps=9)
    expected = made.predict(steps["state"].to_numpy().copy(), deterministic=True)[0]
    assert steps["action"].to_numpy() == pytest.approx(expected, abs=1e-5)
    assert steps.select(pl.col("logprob", "value").count()).row(0) == (0, 0)
    with pytest.raises(tj.TrajframeError, match=f"the {name} model gives no logprobs"):
        tj.with_logprobs(steps, made)


def test_maskable_ppo_finds_its_masks(model, torch):
    made = model("MaskablePPO", Maze())
    steps = tj.collect(Maze, made, n_episodes=20, max_episode_steps=3)
    states, actions, masks = (steps[name].to_numpy().copy() for name in ("state", "action", "action_mask"))
    expected = own_numbers(torch, made, states, actions, action_masks=masks)
    assert (steps["value"].to_numpy(), steps["logprob"].to_numpy()) == expected
    assert tj.check(steps, policy=made).is_empty()
    assert tj.evaluate(made, Maze)["episodes"] == 20
    with pytest.raises(tj.TrajframeError, match="cannot follow an action mask"):
        tj.collect(Maze, model("PPO", Maze()), action_mask="action_mask")


@pytest.mark.parametrize("vectorize", [True, False])
def test_recurrent_ppo_begins_each_episode_with_a_clear_memory(vectorize, model, torch):
    made = model("RecurrentPPO", "CartPole-v1", "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 8})
    steps = tj.collect("CartPole-v1", made, n_episodes=12, lanes=4, max_episode_steps=14, vectorize=vectorize)
    assert steps.filter("done")["terminated"].n_unique() == 2
    for episode in steps.partition_by("episode"):
        states = torch.tensor(np.vstack([episode["state"].to_numpy(), episode["final_state"][-1]]))
        with torch.no_grad():
            values = made.policy.predict_values(states, (torch.zeros(1, 1, 8),) * 2, torch.zeros(len(states))).ravel()
        expected = [*values[:-1].tolist(), 0 if episode["terminated"][-1] else float(values[-1])]
        assert [*episode["value"], episode["final_value"][-1]] == pytest.approx(expected, abs=1e-5)


def test_images_in_a_dict_are_turned_as_the_model_expects(model, torch):
    space = gym.spaces.Dict(picture=gym.spaces.Box(0, 255, (36, 36, 3), np.uint8), at=gym.spaces.Discrete(3))
    make = partial(Echo, space, gym.spaces.MultiDiscrete([2, 3]))
    made = model("A2C", make(), "MultiInputPolicy")
    steps = tj.collect(make, made, n_episodes=3)
    states = {name: steps["state"].struct[name].to_numpy().copy() for name in space}
    assert steps["logprob"].to_numpy() == own_numbers(torch, made, states, steps["action"].to_numpy())[1]
    assert tj.check(steps, policy=made).is_empty()


def test_evaluate_takes_the_models_likeliest_actions_and_films_it(model, tmp_path):
    made = model("PPO", "CartPole-v1")
    by_hand = tj.Agent(lambda states: made.predict(states, deterministic=True)[0])
    assert tj.evaluate(made, "CartPole-v1", video=tmp_path / "a.gif") == tj.evaluate(by_hand, "CartPole-v1")
    assert (tmp_path / "a.gif").stat().st_size


def test_an_agent_may_answer_with_tensors_that_carry_gradients(torch):
    network = torch.nn.Linear(4, 2)

    def agent(states):
        policy = torch.distributions.Categorical(logits=network(torch.as_tensor(states)))
        action = policy.sample()
        return {"action": action, "logprob": policy.log_prob(action), "entropy": policy.entropy().bfloat16()}

    steps = tj.collect("CartPole-v1", tj.Agent(agent), n_episodes=4)
    logits = network(torch.tensor(steps["state"].to_numpy())).log_softmax(1).detach().numpy()
    assert steps["logprob"].to_numpy() == pytest.approx(logits[np.arange(len(steps)), steps["action"]], abs=1e-5)


@pytest.mark.parametrize("is_dict", [False, True])
def test_a_model_that_stacks_normalised_frames_sees_what_it_saw_in_training(is_dict, model, torch):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    def observed(env, function):
        space = gym.spaces.Box(-9, 9, (env.observation_space.shape[0],))
        return gym.wrappers.TransformObservation(env, function, gym.spaces.Dict(x=space)) if is_dict else env

    def single():
        return gym.wrappers.TimeLimit(SameStart(gym.make("Pendulum-v1")), 5)

    def stacked():
        stack = gym.wrappers.FrameStackObservation(single(), 3, padding_type="zero")
        return observed(gym.wrappers.FlattenObservation(stack), lambda state: {"x": state})

    class SameStart(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=0)

    normalizer = VecNormalize(DummyVecEnv([lambda: observed(single(), lambda state: {"x": state})]), training=False)
    statistics = normalizer.obs_rms["x"] if is_dict else normalizer.obs_rms
    statistics.mean[:], statistics.var[:] = [0.5, -1, 2], 4
    own = VecFrameStack(normalizer, 3)
    made = model("PPO", own, "MultiInputPolicy" if is_dict else "MlpPolicy")
    steps, seen = tj.collect(stacked, made, n_episodes=1), own.reset()
    assert len(steps) == 5
    for action, value, logprob in steps.select("action", "value", "logprob").rows():
        assert ([value], [logprob]) == own_numbers(torch, made, seen, [action])
        seen = own.step(np.clip([action], -2, 2))[0]
