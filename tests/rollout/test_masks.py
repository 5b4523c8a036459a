"""Action masks and infos, from the environment to the table and back."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

import trajframe as tj
from tests.toy_envs import Echo, Maze

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning", "ignore::trajframe.TrajframeNote")
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))


def assert_masks_are_the_rooms(steps):
    rooms = steps["state"].struct["room"] if steps["state"].dtype == pl.Struct else steps["state"]
    assert steps["action_mask"].dtype == pl.Array(pl.Boolean, 3)
    assert steps["action_mask"].to_list() == [[action != room for action in range(3)] for room in rooms]


@pytest.mark.parametrize("policy", [None, "random", tj.Agent(lambda states, mask: mask.argmax(axis=1))], ids=type)
@pytest.mark.parametrize("key", ["action_mask", "action_masks", "legal"])
def test_the_mask_that_an_action_was_chosen_under_is_stored(policy, key):
    assert_masks_are_the_rooms(
        tj.collect(lambda: Maze(key == "legal"), policy, n_episodes=20, lanes=3, action_mask=key)
    )


def test_the_random_policy_takes_each_allowed_action_alike():
    steps = tj.collect(Maze, "random", n_steps=3000, action_mask="action_mask")
    shares = steps.group_by("state", "action").len().select(pl.col("len") / pl.sum("len").over("state"))["len"]
    assert shares.to_list() == pytest.approx([0.5] * 6, abs=0.05)


def test_each_entry_of_a_multidiscrete_action_has_its_mask():
    class Masked(Echo):
        def action_masks(self):
            return np.array([0, 1], np.int8), np.array([1, 0, 1], np.int8)

    space = spaces.MultiDiscrete([2, 3], start=[5, 0])
    steps = tj.collect(lambda: Masked(space, space), n_steps=100, action_mask="action_masks")
    assert set(map(tuple, steps["action"].to_list())) == {(6, 0), (6, 2)}


def test_stored_logprobs_follow_from_the_stored_masks(tmp_path):
    policy = tj.Policy.new(Maze().observation_space, Maze.action_space, head_gain=1)
    steps = tj.collect(Maze, policy, n_episodes=20, action_mask="action_mask", out=tmp_path / "in", name="a").collect()
    p = policy.probabilities(steps["state"]) * steps["action_mask"].to_numpy()
    expected = pytest.approx(np.log(p[np.arange(len(p)), steps["action"]] / p.sum(axis=1)), abs=1e-5)
    assert steps["logprob"].to_numpy() == expected
    assert tj.with_logprobs(steps, policy)["target_logprob"].to_numpy() == expected
    assert tj.check(tmp_path / "in", policy=policy).is_empty()
    assert tj.check(steps.drop("action_mask"), policy=policy)["finding"].to_list() == ["other_policy"]
    assert tj.trpo_step(policy, steps.with_columns(advantage="reward"))[1].logprob_drift < 1e-5
    tj.recompute(tmp_path / "in", tmp_path / "out", policy=policy, gamma=0.9, critic=lambda rooms: rooms)
    assert tj.read(tmp_path / "out")["target_logprob"].to_numpy() == expected


def test_an_info_called_action_mask_is_not_taken_for_the_mask_of_its_row():
    policy = tj.Policy.new(gym.make(TAXI).observation_space, spaces.Discrete(6))
    with pytest.warns(tj.TrajframeNote, match="action_mask of the next state"):
        steps = tj.collect(TAXI, policy, n_episodes=1, info=["action_mask"])
    assert tj.check(steps, policy=policy).is_empty()
    with pytest.warns(tj.TrajframeWarning, match="not chosen under"):
        assert tj.check(steps.cast({"action_mask": pl.Array(pl.Boolean, 6)}), policy=policy).is_empty()


def test_a_policy_that_ignores_the_mask_gets_a_warning():
    with pytest.warns(tj.TrajframeWarning, match="took actions that the mask forbids"):
        tj.collect(TAXI, lambda state: 5, n_episodes=1, action_mask="action_mask")


@pytest.mark.parametrize(
    ("env", "key", "message"),
    [
        (Maze, "mask", "no action mask called 'mask'.*'action_mask', 'at'"),
        (Maze, "at", "needs a row of 3 flags"),
        (Maze, True, "takes the masks' key"),
        ("Pendulum-v1", "mask", "needs Discrete or MultiDiscrete"),
    ],
)
def test_a_wrong_key_is_named_and_leaves_no_run(env, key, message, tmp_path):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.collect(env, action_mask=key, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_info_describes_the_next_state_and_state_info_this_one():
    steps = tj.collect(
        Maze, n_episodes=9, action_mask="action_mask", info=["at", "action_mask"], state_info=["at", "began"]
    )
    assert steps["at"].to_list() == steps.select(tj.next_state()).to_series().to_list()
    assert steps["state_at"].to_list() == steps["state"].to_list()
    assert steps["began"].to_list() == [True if step == 0 else None for step in steps["step"]]
    assert (steps["info_action_mask"].arr.sum() == 0).to_list() == steps["done"].to_list()


def test_the_lane_column_says_where_each_episode_ran():
    steps = tj.collect("CartPole-v1", n_episodes=12, lanes=4, block_lanes=2, lane_column=True)
    assert steps.group_by("lane").agg(pl.n_unique("episode")).sort("lane").rows() == [(lane, 3) for lane in range(4)]
    assert steps.n_unique(["episode", "lane"]) == 12


@pytest.mark.parametrize(
    "options", [{"fisher_subsample": 2}, {"algo": "ppo", "epochs": 2}, {"reuse": 1, "data_parallel": True}], ids=str
)
def test_training_keeps_to_the_masks_and_so_does_its_policy(options, tmp_path):
    chosen = {"action_mask": "action_mask", "state_info": ["at"], "info": "at", "lane_column": True}
    sizes = {"n_iterations": 4, "batch_steps": 256, "critic_epochs": 1, "checkpoint_every": 1}
    run = tj.train("Maze-v0", out=tmp_path, **chosen, **sizes, **options)
    tj.train(resume=run, n_iterations=5)
    assert_masks_are_the_rooms(steps := tj.read(run))
    assert steps["state_at"].to_list() == steps["state"].to_list() and steps["lane"].n_unique() == 8
    assert tj.check(run, policy=run).filter(pl.col("severity") != "note").is_empty()
    assert tj.metrics(run)["surrogate_gain"].min() > 0
    assert tj.evaluate(run, stochastic=True)["episodes"] == 20
    assert_masks_are_the_rooms(tj.collect(policy=run, n_episodes=5))


def test_the_commands_take_masks_and_infos(cli, tmp_path):
    flags = ("--env", TAXI, "--action-mask", "action_mask", "--state-info", "prob", "--info", "prob", "--lane-column")
    run = partial(cli, "train", *flags, "--iterations", 2, "--batch-steps", 256, "--checkpoint-every", 1)
    trained = json.loads(run("--out", "runs", "--json").stdout)
    cli(
        "collect",
        *flags,
        "--policy",
        trained["path"],
        "--iteration",
        1,
        "--episodes",
        1,
        "--out",
        "runs",
        "--name",
        "a",
    )
    for name in (trained["run"], "a"):
        assert tj.read(tmp_path / "runs" / name).columns[16:] == ["action_mask", "prob", "state_prob", "lane"]
    assert tj.check(tmp_path / "runs" / "a", policy=tj.Policy.load(tmp_path / "runs", iteration=1)).is_empty()
    assert f"Run: {trained['run']}" in cli("evaluate", "runs", "--episodes", 1, "--action-mask", "action_mask").stdout


@pytest.mark.slow
def test_trpo_with_masks_learns_taxi_and_takes_no_masked_action(tmp_path):
    run = tj.train(TAXI, action_mask="action_mask", out=tmp_path, target_return=1)
    assert tj.evaluate(run, n_episodes=100, stochastic=True)["mean_return"] > 0
    taken = tj.read(run).select("state", "action").unique()
    taxi = gym.make(TAXI).unwrapped
    assert all(taxi.action_mask(state)[action] for state, action in taken.rows())
