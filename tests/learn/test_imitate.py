from functools import partial

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

import trajframe as tj
from tests.toy_envs import Match


def balance(state):
    return int(state @ [0.1, 0.5, 10, 2] > 0)


@pytest.fixture(scope="module")
def demonstrations():
    return tj.collect("CartPole-v1", balance, n_episodes=8)


@pytest.mark.slow
def test_cloning_balances_from_a_file_with_no_rewards(demonstrations, tmp_path):
    demonstrations.select("episode", "step", "action", "state").write_ndjson(tmp_path / "expert.jsonl")
    with pytest.warns(tj.TrajframeNote):
        run = tj.imitate(tmp_path / "expert.jsonl", "CartPole-v1", n_episodes=5, out=tmp_path / "runs")
    assert tj.runs(run)["settings"][0]["demonstration_steps"] == 2500
    assert tj.evaluate(run)["mean_return"] >= 475


@pytest.mark.slow
@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-1, 2, (1,))], ids=str)
def test_gail_follows_the_expert_against_the_environments_reward(tmp_path, space):
    make = partial(Match, space)

    def contrary(state):
        return np.full(space.shape, 1 - state["cue"], space.dtype)

    expert = tj.collect(make, contrary, n_episodes=300, max_episode_steps=5)
    run = tj.imitate(
        expert, make, method="gail", n_steps=10_000, batch_steps=200, max_episode_steps=5, workers=1, out=tmp_path
    )
    assert tj.evaluate(run, make)["mean_return"] == pytest.approx(-1, abs=0.15)


@pytest.mark.slow
def test_gail_stores_the_environments_reward_and_never_learns_from_it(demonstrations, tmp_path):
    def imitate(reward, **options):
        def make():
            return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: reward)

        run = tj.imitate(
            demonstrations,
            make,
            method="gail",
            bc_iterations=1,
            epochs=1,
            n_iterations=2,
            batch_steps=256,
            data_parallel=True,
            out=tmp_path,
            **options,
        )
        return tj.train(make, resume=run, n_iterations=3)

    praised, punished = imitate(1.0), imitate(-7.0, workers=2)
    assert tj.Policy.load(praised).digest() == tj.Policy.load(punished).digest()
    steps = tj.read(punished)
    assert steps["reward"].unique().to_list() == [-7]
    assert steps["imitation_reward"].min() > 0
    assert tj.metrics(punished)["cloning_loss"].is_not_null().to_list() == [True, False, False]


@pytest.mark.parametrize(
    ("env", "spoil", "message"),
    [
        ("Acrobot-v1", lambda steps: steps, "do not fit Acrobot-v1: state has shape"),
        ("CartPole-v1", lambda steps: steps.with_columns(action=2), "do not fit CartPole-v1: the action 2 is outside"),
        ("CartPole-v1", lambda steps: steps.with_columns(action=0.5), "the action 0.5 is outside"),
        ("CartPole-v1", lambda steps: steps.drop("state"), "have no state"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused(demonstrations, tmp_path, env, spoil, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.imitate(spoil(demonstrations), env, out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rename", "columns"),
    [
        (lambda steps: steps.rename({"state": "seen", "action": "move"}), {"state": "seen", "action": "move"}),
        (lambda steps: steps.with_columns(move="action", action=1 - pl.col("action")).lazy(), {"action": "move"}),
        (lambda steps: steps.rename({"state": "obs"}), None),
    ],
)
@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
def test_a_table_is_read_under_the_column_names_given(demonstrations, tmp_path, rename, columns):
    clone = partial(tj.imitate, env="CartPole-v1", n_episodes=2, n_iterations=1, epochs=1, batch_steps=64, out=tmp_path)
    renamed = clone(rename(demonstrations), columns=columns)
    assert tj.Policy.load(renamed).digest() == tj.Policy.load(clone(demonstrations)).digest()


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
def test_bare_pairs_are_one_episode_unless_a_time_limit_cuts_them(demonstrations, tmp_path):
    pairs, columns = demonstrations.select(seen="state", move="action"), {"state": "seen", "action": "move"}
    pairs.write_ndjson(file := tmp_path / "pairs.jsonl")

    def steps_used(source, **options):
        options |= {"n_episodes": 1, "n_iterations": 1, "epochs": 1, "batch_steps": 64, "out": tmp_path / "runs"}
        run = tj.imitate(source, "CartPole-v1", columns=columns, **options)
        return tj.runs(run)["settings"][0]["demonstration_steps"]

    assert steps_used(pairs) == pairs.height
    assert steps_used(pairs, time_limit=500) == steps_used(file, time_limit=500) == 500
