"""Somebody else's policy or critic: an Agent, or a plain function."""

from functools import partial

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import assert_sound
from tests.toy_envs import Counter, Echo, Maze
from trajframe.rollout import driver
from trajframe.store.runs import stored_runs

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning", "ignore:.*no time limit")


def right(states):
    return 1 / (1 + np.exp(-20 * states[:, 2]))


def logprob(states, actions):
    return np.log(np.where(actions, right(states), 1 - right(states)))


def lean(states, rng):
    action = rng.random(len(states)) < right(states)
    own = {"mood": np.where(action, "right", "left"), "pair": states[:, :2], "version": 2**60 + 1}
    return {"action": action, "logprob": logprob(states, action), "value": states[:, :1], **own}


class Clock:
    """Its memory counts the states that each lane has seen, and its value tells that count and the state."""

    seen = None

    def __call__(self, states, first):
        self.seen = np.where(first, 0, 0 if self.seen is None else self.seen + 1)
        return {"action": np.zeros(len(states), int), "value": 10 * self.seen + states[:, 0], "seen": self.seen}


@pytest.mark.parametrize("vectorize", [True, False])
def test_an_agents_answers_are_stored_with_the_states_that_it_was_given(vectorize, tmp_path):
    options = {"n_episodes": 12, "max_episode_steps": 25, "vectorize": vectorize, "out": tmp_path}
    steps = tj.collect("CartPole-v1", tj.Agent(lean, gamma=0.9), **options).collect()
    assert_sound(steps)
    states, actions = steps["state"].to_numpy(), steps["action"].to_numpy()
    assert steps["logprob"].to_numpy() == pytest.approx(logprob(states, actions), abs=1e-6)
    assert np.array_equal(steps["value"], states[:, 0]) and np.array_equal(steps["pair"].to_numpy(), states[:, :2])
    assert steps["mood"].to_list() == [["left", "right"][action] for action in actions]
    assert steps["version"].unique().to_list() == [2**60 + 1]
    ends = steps.filter("done")
    assert ends["terminated"].n_unique() == 2
    assert ends["final_value"].to_list() == [
        0 if ended else x[0] for ended, x in ends["terminated", "final_state"].rows()
    ]
    assert steps["final_value"].count() == 12
    info = stored_runs(tmp_path)[0].info
    assert (info.critic, info.gamma) == ("external", 0.9)


def test_an_agent_without_values_stores_none(tmp_path):
    steps = tj.collect("CartPole-v1", tj.Agent(lambda states: states[:, 2] > 0), n_episodes=2, out=tmp_path).collect()
    assert steps.select(pl.col("logprob", "value", "final_value").count()).row(0) == (0, 0, 0)
    assert stored_runs(tmp_path)[0].info.critic is None


@pytest.mark.parametrize("agent", [lambda: lean, Clock])
def test_the_rows_do_not_depend_on_the_rounds(agent, monkeypatch):
    options = {"n_steps": 400, "lanes": 4, "block_lanes": 2, "max_episode_steps": 9, "vectorize": False, "name": "a"}
    first = tj.collect("CartPole-v1", tj.Agent(agent()), **options)
    monkeypatch.setattr(driver, "ROUND_SECONDS", 0)
    assert_frame_equal(tj.collect("CartPole-v1", tj.Agent(agent()), **options), first, check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [lambda: lean, Clock])
def test_the_rows_do_not_depend_on_the_workers(agent):
    run = partial(tj.collect, "CartPole-v1", n_steps=3000, lanes=6, block_lanes=2, max_episode_steps=9, name="a")
    assert_frame_equal(run(tj.Agent(agent()), workers=2), run(tj.Agent(agent()), workers=1), check_exact=True)


def counters(lanes, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([partial(Counter, 2 + 2 * lane) for lane in range(lanes)], autoreset_mode=mode)


@pytest.mark.parametrize("options", [{}, {"block_lanes": 2}, {"stepper": counters}], ids=["one", "several", "stepper"])
def test_a_memory_sees_each_episode_in_order_and_values_its_final_state(options):
    lengths = iter([9, 2, 9, 3, 9])
    steps = tj.collect(
        lambda: Counter(next(lengths)), tj.Agent(Clock()), n_episodes=12, lanes=4, max_episode_steps=5, **options
    )
    assert steps["seen"].to_list() == steps["step"].to_list()
    assert steps["value"].to_list() == (11 * steps["step"]).to_list()
    assert set(steps.filter("done")["terminated", "final_value"].rows()) == {(True, 0), (False, 55)}


def test_a_memory_that_cannot_be_shown_a_final_state_says_so():
    stepper = partial(counters, mode=AutoresetMode.SAME_STEP)
    with pytest.warns(tj.TrajframeWarning, match="final_value is null"):
        steps = tj.collect(Counter, tj.Agent(Clock()), n_episodes=4, lanes=2, max_episode_steps=3, stepper=stepper)
    assert steps["seen"].to_list() == steps["step"].to_list()
    assert set(steps.filter("done")["terminated", "final_value"].rows()) == {(True, 0), (False, None)}


def remembers_in_its_module(states, first):
    return np.zeros(len(states), int)


def test_blocks_may_not_share_a_memory():
    with pytest.raises(tj.TrajframeError, match="would share the memory"):
        tj.collect(Counter, tj.Agent(remembers_in_its_module), n_episodes=4, lanes=4, block_lanes=2)


def test_copies_of_an_agents_own_generator_get_a_warning():
    own = np.random.default_rng(0)
    agent = tj.Agent(lambda states, first: own.integers(2, size=len(states)))
    tj.collect(Counter, agent, n_episodes=4)
    with pytest.warns(tj.TrajframeWarning, match="draws the same numbers"):
        tj.collect(Counter, agent, n_episodes=4, block_lanes=2)


def test_an_agent_gets_the_info_that_came_with_its_states():
    def agent(states, info):
        return {
            "action": info["action_mask"].argmax(axis=1),
            "at": info["at"],
            "began": info.get("_began", False),
        }

    steps = tj.collect(Maze, tj.Agent(agent), n_episodes=9, lanes=3)
    assert steps["at"].to_list() == steps["state"].to_list()
    assert steps["began"].to_list() == (steps["step"] == 0).to_list()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict(arm=spaces.Box(0, 1, (2,)), action=spaces.Discrete(3, start=1)),
        spaces.Tuple([spaces.MultiBinary(2), spaces.Text(3)]),
        spaces.Text(3),
    ],
    ids=str,
)
def test_an_agent_may_act_in_any_space(space):
    batched = gym.vector.utils.batch_space(space, 2)
    batched.seed(0)
    steps = tj.collect(lambda: Echo(space, space), tj.Agent(lambda _: batched.sample()), n_episodes=2, block_lanes=2)
    assert steps["done"].sum() == 2 and steps["action"].null_count() == 0


def test_an_agent_may_overwrite_what_it_is_given_and_what_it_gave():
    answer = np.zeros((1, 1), np.float32)

    def careless(states):
        answer[:], states[:] = states, -1
        return {"action": [0], "value": answer, "own": answer[:, 0]}

    steps = tj.collect(Counter, tj.Agent(careless), n_episodes=1)
    assert steps["state", "value", "own"].rows() == [([0], 0, 0), ([1], 1, 1), ([2], 2, 2)]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (0, r"does not fit Discrete\(2\): its shape is \(\)"),
        ([0, 2], "outside the space"),
        ([0.5, 0], "cannot be held"),
        ({"actions": [0, 0]}, "dict of 'actions', with no 'action'"),
        ({"action": [0, 0], "logprob": np.zeros((2, 3))}, "Sum it over"),
        ({"action": [0, 0], "value": [1]}, "a number for each of 2 states"),
        ({"action": [0, 0], "reward": [1, 1]}, "cannot give a column called 'reward'"),
        ({"action": [0, 0], "lane": [1, 1]}, "name of another column"),
        ({"action": [0, 0], "own": [1, 2, 3]}, "a row for each of 2 states"),
    ],
    ids=str,
)
def test_an_unfit_answer_is_refused(answer, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.collect("CartPole-v1", tj.Agent(lambda _: answer), n_episodes=2, lane_column=True)


def test_a_misspelt_keyword_is_refused_at_once():
    with pytest.raises(tj.TrajframeError, match=r"any of first, .* but not 'firsts'"):
        tj.Agent(lambda states, firsts, scale=1, **more: states)


def test_a_column_that_comes_and_goes_is_refused():
    agent = tj.Agent(lambda states: {"action": [0], "value": [1] if states[0, 0] else None})
    with pytest.raises(tj.TrajframeError, match="'value' came and went"):
        tj.collect(Counter, agent, n_episodes=1)


def test_check_and_with_logprobs_score_an_agent_that_can():
    agent = tj.Agent(lean, logprob=logprob)
    steps = tj.collect("CartPole-v1", agent, n_episodes=4)
    assert tj.with_logprobs(steps, agent)["target_logprob"].to_list() == steps["logprob"].to_list()
    assert tj.check(steps, policy=agent).is_empty() and tj.check(steps, policy=logprob).is_empty()
    other = tj.Agent(lean, logprob=lambda states, actions: logprob(-states, actions))
    assert tj.check(steps, policy=other)["finding"].to_list() == ["other_policy"]
    for unable in (tj.Agent(lean), lambda state: 0):
        assert tj.check(steps, policy=unable)["severity", "finding"].rows() == [("note", "policy_unchecked")]
        with pytest.raises(tj.TrajframeError, match="gives no logprobs"):
            tj.with_logprobs(steps.lazy(), unable)


def test_a_critic_may_be_a_function_everywhere(tmp_path):
    def critic(states):
        return 10 * states[:, 0] + 1

    options = {"n_episodes": 4, "max_episode_steps": 2, "name": "a"}
    valued = tj.collect(Counter, "random", critic=critic, **options)["value", "final_value"]
    assert valued.rows() == [(1, None), (11, 21)] * 4
    bare = tj.collect(Counter, "random", out=tmp_path / "bare", **options)
    agent = tj.Agent(lambda states: {"action": np.zeros(len(states), int), "value": critic(states)})
    for given in (critic, agent):
        assert_frame_equal(tj.with_values(bare.collect(), given)[valued.columns], valued)
    again = partial(tj.recompute, tmp_path / "bare", tmp_path / "out", gamma=1, lam=1)
    assert tj.read(again(critic=critic))["advantage"].to_list() == [22, 11] * 4
    with pytest.raises(tj.TrajframeError, match="was computed with critic"):
        again(critic=lambda states: -critic(states))


def test_one_critic_reads_a_tuple_of_states_in_a_rollout_and_from_a_table():
    steps = tj.collect("Blackjack-v1", "random", n_episodes=4, critic=lambda states: states[0])
    assert steps["value"].to_list() == steps["state"].struct[0].to_list()
    assert_frame_equal(tj.with_values(steps, lambda states: states[0]), steps)


def test_evaluate_tells_an_agent_whether_to_sample_and_films_it(tmp_path):
    told = set()

    def agent(states, first, deterministic):
        told.add((len(states), deterministic))
        return states[:, 2] + states[:, 3] > 0

    run = partial(tj.evaluate, tj.Agent(agent), "CartPole-v1", n_episodes=3, max_episode_steps=12)
    assert run(video=tmp_path / "a.mp4")["returns"] == [12] * 3
    assert len(iio.imread(tmp_path / "a.mp4", index=None)) == 13
    assert told == {(3, True)}
    run(stochastic=True)
    assert (3, False) in told


class Controller:
    """It takes the pole's speed from the last angle that it saw."""

    def __init__(self):
        self.resets, self.angle = 0, None

    def reset(self):
        self.resets, self.angle = self.resets + 1, None

    def __call__(self, state):
        speed, self.angle = 0 if self.angle is None else (state[2] - self.angle) / 0.02, state[2]
        return int(state[2] + speed > 0)


@pytest.mark.filterwarnings("error")
def test_a_plain_function_sees_one_episode_at_a_time():
    controller, options = Controller(), {"n_episodes": 6, "max_episode_steps": 150}
    assert tj.episodes(tj.collect("CartPole-v1", controller, **options))["episode_return"].to_list() == [150] * 6
    assert tj.evaluate(controller, "CartPole-v1", **options)["min_return"] == 150
    assert controller.resets == 12


def test_a_plain_function_stays_in_this_process_and_lanes_or_workers_get_a_note():
    def run(**options):
        rng = np.random.default_rng(0)
        return tj.collect(lambda: Counter(30), lambda _: rng.integers(2), n_episodes=32, name="a", **options)

    alone = run()
    assert alone.group_by("episode").agg("action")["action"].n_unique() == 32
    for options in ({"lanes": 4}, {"workers": 2}):
        with pytest.warns(tj.TrajframeNote) as notes:
            steps = run(**options)
        assert any("must hold no state" in str(each.message) for each in notes)
    assert_frame_equal(steps, alone)
