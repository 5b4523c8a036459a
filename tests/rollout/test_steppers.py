"""Any vector environment as the way to step lanes."""

from functools import partial

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import assert_sound
from tests.toy_envs import Counter, Maze
from trajframe.rollout import driver

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning", "ignore::trajframe.TrajframeNote")
every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


def synchronous(make, mode=AutoresetMode.NEXT_STEP):
    return lambda lanes: SyncVectorEnv([make] * lanes, autoreset_mode=mode, copy=False)


@every_mode
@pytest.mark.parametrize("policy", [None, "random", lambda state: 1], ids=type)
def test_every_episode_of_a_counter_has_three_rows_and_its_final_state(mode, policy):
    steps = tj.collect(None, policy, stepper=synchronous(Counter, mode), n_episodes=7, lanes=3)
    assert_sound(steps)
    assert steps["state"].to_list() == [[0], [1], [2]] * 7
    assert steps["final_state"].to_list() == [None, None, [3]] * 7
    assert steps["env"].unique().to_list() == ["Counter"]


@every_mode
@pytest.mark.parametrize("in_state", [False, True])
def test_masks_and_infos_stay_with_their_states(mode, in_state):
    stepper, key = synchronous(partial(Maze, in_state), mode), "legal" if in_state else "action_mask"
    steps = tj.collect(
        stepper=stepper, n_episodes=20, lanes=3, action_mask=key, info=["at"], state_info=["at", "began"]
    )
    rooms, following = steps["state"], steps.select(tj.next_state()).to_series()
    rooms, following = (each.struct["room"] if in_state else each for each in (rooms, following))
    assert (steps["state_at"].to_list(), steps["at"].to_list()) == (rooms.to_list(), following.to_list())
    assert steps["action_mask"].to_list() == [[action != room for action in range(3)] for room in rooms]
    assert steps["began"].is_not_null().to_list() == (steps["step"] == 0).to_list()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=str)
def test_a_vector_wrappers_key_goes_with_the_last_step(mode):
    def stepper(lanes):
        return gym.wrappers.vector.RecordEpisodeStatistics(synchronous(Counter, mode)(lanes))

    steps = tj.collect(stepper=stepper, n_episodes=2, info=["episode.r", "pid"])
    assert steps["episode.r"].to_list() == [None, None, 3] * 2 and steps["pid"].null_count() == 0


@every_mode
@pytest.mark.parametrize("lengths", [(2, 7, 4), (2, -1, -1)], ids=str)
def test_a_time_limit_holds_though_the_stepper_does_not_keep_it(mode, lengths):
    def stepper(lanes):
        return SyncVectorEnv([partial(Counter, length) for length in lengths[:lanes]], autoreset_mode=mode)

    steps = tj.collect(stepper=stepper, n_episodes=9, lanes=3, max_episode_steps=4, lane_column=True)
    assert_sound(steps)
    assert steps["state"].arr.first().to_list() == steps["step"].to_list()
    ends = steps.filter("done").sort("lane").select(pl.col("final_state").list.first(), "terminated", "truncated")
    assert ends.rows() == [(2, True, False)] * 3 + [(4, False, True)] * 3 + [(4, lengths[2] == 4, True)] * 3


def test_gymnasiums_cartpole_which_cannot_reset_one_lane(tmp_path):
    stepper = partial(gym.make_vec, "CartPole-v1")
    steps = tj.collect("CartPole-v1", stepper=stepper, n_episodes=30, lanes=4, max_episode_steps=15, out=tmp_path)
    assert tj.episodes(steps.collect())["length"].max() == 15
    assert all(tj.replay(tmp_path, episode=episode).parts_at is None for episode in range(0, 30, 3))
    with pytest.raises(tj.TrajframeError, match="ignores reset_mask"):
        tj.collect("CartPole-v1", stepper=stepper, autoreset="disabled", n_episodes=30, lanes=4)


class Undeclared(gym.vector.VectorEnv):
    """It resets in the same step under the old key, as ManiSkill's does, and does not say so."""

    def __init__(self, lanes, make=lambda: gym.wrappers.TransformObservation(Counter(), np.copy, None)):
        self.inner, self.num_envs = synchronous(make, AutoresetMode.SAME_STEP)(lanes), lanes
        self.single_observation_space, self.single_action_space = Counter.observation_space, Counter.action_space
        self.reset, self.metadata = self.inner.reset, {}

    def step(self, actions):
        *outcome, info = self.inner.step(actions)
        return *outcome, {key.replace("final_obs", "final_observation"): value for key, value in info.items()}


def test_an_undeclared_mode_is_learnt_with_a_warning_that_names_the_keyword():
    with pytest.warns(tj.TrajframeWarning, match="autoreset=") as warnings:
        steps = tj.collect(stepper=Undeclared, n_episodes=4, lanes=2, name="a")
    assert [each.category for each in warnings].count(tj.TrajframeWarning) == 1
    assert steps["final_state"].to_list() == [None, None, [3]] * 4
    assert_frame_equal(tj.collect(stepper=Undeclared, n_episodes=4, lanes=2, name="a", autoreset="same_step"), steps)


def test_final_states_that_a_reset_has_overwritten_get_a_warning():
    with pytest.warns(tj.TrajframeWarning, match="reuses its array"):
        tj.collect(stepper=partial(Undeclared, make=Counter), autoreset="same_step", n_episodes=4, lanes=2)


@every_mode
def test_the_seed_decides_the_rows_and_they_can_be_replayed(mode, tmp_path, monkeypatch):
    stepper = synchronous(partial(gym.make, "FrozenLake-v1"), mode)
    run = partial(tj.collect, stepper=stepper, n_episodes=12, lanes=4, block_lanes=2, name="a")
    first = run(out=tmp_path).collect()
    assert all(tj.replay(tmp_path, episode=episode).parts_at is None for episode in (0, 5, 11))
    assert not first.equals(run(seed=1))
    monkeypatch.setattr(driver, "ROUND_SECONDS", 0)
    assert_frame_equal(run(), first)


@pytest.mark.slow
def test_ale_pys_vector_environment_warns_that_it_clips_rewards():
    gym.register_envs(pytest.importorskip("ale_py"))
    with pytest.warns(tj.TrajframeWarning, match="clips rewards"):
        steps = tj.collect(
            "ALE/Pong-v5",
            "random",
            stepper=partial(gym.make_vec, "ALE/Pong-v5"),
            n_episodes=2,
            lanes=1,
            max_episode_steps=3,
            state_info=["lives"],
        )
    assert steps["step", "truncated", "lives"].rows() == [(0, False, 0), (1, False, 0), (2, True, 0)] * 2


def test_training_with_a_stepper_needs_it_again(tmp_path):
    stepper = synchronous(partial(gym.make, "CartPole-v1"), AutoresetMode.SAME_STEP)
    run = tj.train(stepper=stepper, n_iterations=1, batch_steps=128, out=tmp_path)
    for forgetful in (partial(tj.train, resume=run, n_iterations=2), partial(tj.evaluate, run)):
        with pytest.raises(tj.TrajframeError, match="stepper="):
            forgetful()
    tj.train(resume=run, n_iterations=2, stepper=stepper)
    assert tj.read(run)["iteration"].max() == 1
    assert tj.evaluate(run, stepper=stepper)["env"] == tj.evaluate(run, "CartPole-v1")["env"] == "CartPole-v1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stepper": "sync"}, "must be 'envpool' or"),
        ({"stepper": lambda lanes: Counter()}, "must return a Gymnasium VectorEnv"),
        ({"stepper": lambda lanes: synchronous(Counter)(3)}, "asked for 2 lanes, and made 3"),
        ({"stepper": lambda lanes: 1 / 0}, "the stepper raised ZeroDivisionError"),
        ({"stepper": synchronous(Counter), "env_args": {"length": 2}}, "cannot reach"),
        ({"stepper": synchronous(Counter), "autoreset": "never"}, "must be one of"),
        ({"stepper": "envpool", "env": Counter}, "to be an id"),
        ({"autoreset": "same_step"}, "Give stepper= too"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(tmp_path, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.collect(**{"env": "CartPole-v1", "out": tmp_path} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
class TestEnvpool:
    @pytest.fixture(autouse=True)
    def envpool(self):
        return pytest.importorskip("envpool")

    def test_its_steps_are_gymnasiums_and_read_with_them(self, cli, tmp_path):
        options = ("collect", "--env", "Pendulum-v1", "--episodes", 8, "--max-episode-steps", 30, "--out", "runs")
        cli(*options, "--stepper", "envpool", "--name", "pool")
        cli(*options, "--name", "plain")
        steps = tj.read(tmp_path / "runs")
        assert_sound(steps)
        assert steps.height == 2 * 8 * 30 and steps.filter(step=0)["state"].n_unique() == 16
        assert tj.replay(tmp_path / "runs", run="pool", episode=7).max_state_error < 1e-4

    def test_the_seed_decides_its_rows(self):
        run = partial(tj.collect, "Hopper-v5", stepper="envpool", n_episodes=20, name="a")
        assert_frame_equal(run(), run(workers=2), check_exact=True)
        assert not np.isin(run(seed=1).filter(step=0)["state"].to_numpy(), run()["state"].to_numpy()).any()

    def test_a_run_is_resumed_with_it_and_evaluated_with_it_if_need_be(self, cli, tmp_path):
        options = ("--stepper", "envpool", "--iterations", 1, "--batch-steps", 256, "--out", "runs")
        cli("train", "--env", "CartPole-v1", *options, "--name", "both")
        cli("train", "--resume", "runs/both", "--iterations", 2)
        cli("train", "--env", "Catch-v0", *options, "--name", "own")
        assert [tj.evaluate(tmp_path / "runs" / name)["env"] for name in ("both", "own")] == ["CartPole-v1", "Catch-v0"]

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    @pytest.mark.parametrize("name", ["Blackjack-v1", "Ant-v3"])
    def test_it_stands_in_where_gymnasiums_task_of_that_id_does_not_serve(self, name, tmp_path):
        run = tj.train(name, stepper="envpool", n_iterations=1, batch_steps=256, out=tmp_path)
        with pytest.warns(tj.TrajframeNote, match="so envpool makes it"):
            assert tj.evaluate(run, n_episodes=2) == tj.evaluate(run, n_episodes=2, stepper="envpool")
            assert tj.collect(name, run, n_episodes=2)["done"].sum() == 2

    def test_episodes_that_are_lives_are_warned_of(self):
        with pytest.warns(tj.TrajframeWarning, match="lives and not games.*episodic_life=False"):
            tj.collect("Breakout-v5", stepper="envpool", env_args={"episodic_life": True}, n_episodes=1)

    def test_one_that_a_function_makes_needs_the_seed(self, envpool):
        with pytest.warns(tj.TrajframeNote, match="every block of lanes starts alike"):
            tj.collect(stepper=lambda lanes: envpool.make_gymnasium("CartPole-v1", num_envs=lanes), n_episodes=2)

    def test_an_unknown_id_gets_a_guess(self):
        with pytest.raises(tj.TrajframeError, match="Did you mean 'Pong-v5'"):
            tj.collect("ALE/Pong-v5", stepper="envpool")
