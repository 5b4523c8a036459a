import json

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.running import ROOT

SEEDS = [7, 0, 2**40, *range(100, 110)]
RUN = ROOT / "data" / "cartpole" / "lam95-s0"


def starts(steps):
    firsts = steps.lazy().filter(step=0).select("reset_seed", "state").collect()
    assert firsts["reset_seed"].is_unique().all()
    return dict(firsts.rows())


def gymnasiums_starts(name, seeds):
    env = gym.make(name)
    return {seed: np.asarray(env.reset(seed=seed)[0]).tolist() for seed in seeds}


@pytest.mark.parametrize("lanes", [{}, {"lanes": 1}, {"lanes": 5, "block_lanes": 2}, {"lanes": 20}])
def test_each_seed_begins_one_episode_as_gymnasium_does(lanes):
    steps = tj.collect("CartPole-v1", reset_seeds=np.array(SEEDS), **lanes)
    assert starts(steps) == gymnasiums_starts("CartPole-v1", SEEDS)
    assert steps["done"].sum() == steps.n_unique(["episode", "reset_seed"]) == len(SEEDS)
    assert steps.schema["reset_seed"] == pl.Int64


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_the_stored_episodes_replay(name, tmp_path):
    tj.collect(name, "random", reset_seeds=range(5), lanes=2, max_episode_steps=20, out=tmp_path)
    assert all(tj.replay(tmp_path, episode=episode).parts_at is None for episode in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("shared_disk", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_dead_workers_seeds_are_taken_up_again(shared_disk, tmp_path):
    mishap = {"at": {8: "die"}, "once": str(tmp_path / "died")}
    options = {"lanes": 4, "workers": 2, "shared_disk": shared_disk, "out": tmp_path / "runs"}
    with pytest.warns(tj.TrajframeWarning, match="died"):
        steps = tj.collect("tests.toy_envs:Counter-v0", "random", reset_seeds=range(18), env_args=mishap, **options)
    assert sorted(steps.filter("done").collect()["reset_seed"]) == list(range(18))


def test_evaluate_gives_the_returns_in_the_order_of_the_seeds():
    def return_from(seed):
        env, total, is_done = gym.make("CartPole-v1"), 0, False
        state, _ = env.reset(seed=seed)
        while not is_done:
            state, reward, is_done, _, _ = env.step(int(state[2] > 0))
            total += reward
        return total

    seeds = list(range(45, 0, -1))
    result = tj.evaluate(tj.Agent(lambda states: states[:, 2] > 0), "CartPole-v1", reset_seeds=seeds)
    assert (result["reset_seeds"], result["returns"]) == (seeds, list(map(return_from, seeds)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_episodes": 20}, "Leave out n_episodes"),
        ({"stepper": lambda lanes: gym.make_vec("CartPole-v1", lanes)}, "a stepper resets its own lanes"),
        ({"reset_seeds": 48}, "a range or a list"),
        ({"reset_seeds": "0-47"}, "a range or a list"),
        ({"reset_seeds": []}, "between 1 and"),
        ({"reset_seeds": [3, -1]}, "whole number"),
        ({"reset_seeds": [1, 2, 1]}, "1 more than once"),
    ],
)
def test_clashes_and_bad_seeds_are_refused(options, message):
    for verb in (tj.collect, tj.evaluate):
        with pytest.raises(tj.TrajframeError, match=message):
            verb(env="CartPole-v1", policy="random", **{"reset_seeds": range(3)} | options)


def test_the_commands_take_ranges_and_lists(cli, tmp_path):
    collect = ("collect", "--env", "CartPole-v1", "--out", tmp_path, "--reset-seeds")
    cli(*collect, "0-2, 9")
    assert starts(tj.scan(tmp_path)) == gymnasiums_starts("CartPole-v1", [0, 1, 2, 9])
    assert json.loads(cli("evaluate", RUN, "--reset-seeds", "5,3", "--json").stdout)["reset_seeds"] == [5, 3]
    assert "rising ranges" in cli(*collect, "5-2", status=2).stderr
    assert "Leave out --steps" in cli(*collect, "0-2", "--steps", "9", status=2).stderr
