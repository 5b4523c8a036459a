"""Real PettingZoo games, against what their loops saw."""

from collections import defaultdict

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.sisl.pursuit import pursuit
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils.conversions import parallel_to_aec, parallel_to_aec_wrapper

import trajframe as tj

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")


class Race(ParallelEnv):
    """Each agent counts its steps, and earns the count. "late" joins after one step, and "wide" sees more."""

    metadata = {"name": "race_v0"}  # noqa: RUF012
    render_mode = None

    def __init__(self, lengths):
        self.lengths, self.possible_agents = lengths, list(lengths)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (3 if agent == "wide" else 1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _states(self, agents):
        return {agent: np.full(self.observation_space(agent).shape, self.count[agent], np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.count = [agent for agent in self.lengths if agent != "late"], defaultdict(int)
        return self._states(self.agents), {agent: {"count": 0} for agent in self.agents}

    def step(self, actions):
        for agent in self.agents:
            self.count[agent] += 1
        present = self.agents + (["late"] if "late" in self.lengths and "late" not in self.count else [])
        states = self._states(present)
        ended = {agent: self.count[agent] == self.lengths[agent] for agent in present}
        self.agents = [agent for agent in present if not ended[agent]]
        rewards = {agent: self.count[agent] or 0.5 for agent in present}
        truncated = {agent: ended[agent] and agent == "slow" for agent in present}
        terminated = {agent: ended[agent] and agent != "slow" for agent in present}
        return states, rewards, terminated, truncated, {agent: {"count": self.count[agent]} for agent in present}


def play_parallel(env, games):
    seen = defaultdict(float)
    for game in range(games):
        env.reset(seed=game)
        while env.agents:
            for agent, reward in env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1].items():
                seen[game, agent] += reward
    env.close()
    return seen


def play_turns(env, games, *, leaves_early=False):
    seen, rng = defaultdict(float), np.random.default_rng(0)
    for game in range(games):
        env.reset(seed=game)
        for agent in env.agent_iter():
            state, reward, terminated, truncated, _ = env.last()
            if leaves_early and terminated:
                seen.update({(game, each): env.rewards[each] for each in env.agents})
                break
            seen[game, agent] += reward
            allowed = state["action_mask"] if isinstance(state, dict) else np.ones(env.action_space(agent).n)
            env.step(None if terminated or truncated else rng.choice(np.flatnonzero(allowed)))
    env.close()
    return seen


def stored_returns(steps):
    episodes = tj.episodes(steps, game=pl.col("game").first(), agent=pl.col("agent").first())
    assert episodes["complete"].all() and not episodes.select("game", "agent").is_duplicated().any()
    return {(game, agent): total for game, agent, total in episodes.select("game", "agent", "episode_return").rows()}


@pytest.mark.parametrize(
    "make", [lambda: rps.parallel_env(max_cycles=7), lambda: pursuit.parallel_env(max_cycles=5, n_pursuers=3)]
)
def test_a_parallel_games_returns_are_those_that_the_loop_saw(make, tmp_path):
    env = tj.Recorder(make(), tmp_path)
    assert isinstance(env, ParallelEnv) and isinstance(env, tj.Recorder)
    assert play_parallel(env, 3) == pytest.approx(stored_returns(tj.read(env.path)))
    assert tj.check(tmp_path).is_empty()


@pytest.mark.parametrize("make", [tictactoe.env, connect_four.env, lambda: rps.env(max_cycles=7)])
def test_a_turn_based_games_returns_are_those_that_the_loop_saw(make, tmp_path):
    env = tj.Recorder(make(), tmp_path)
    assert isinstance(env, AECEnv)
    assert play_turns(env, 6) == stored_returns(tj.read(env.path))
    assert tj.check(tmp_path).is_empty()


def test_a_loop_may_leave_a_game_before_the_last_turns(tmp_path):
    seen = play_turns(tj.Recorder(tictactoe.env(), tmp_path), 4, leaves_early=True)
    assert seen == stored_returns(tj.read(tmp_path)) and set(seen.values()) >= {1, -1}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_recorded_game_passes_pettingzoos_own_tests(tmp_path):
    with tj.Recorder(tictactoe.env(), tmp_path) as turns, tj.Recorder(rps.parallel_env(), tmp_path) as parallel:
        api_test(turns, num_cycles=20)
        parallel_api_test(parallel, num_cycles=20)


@pytest.mark.parametrize("turn_based", [False, True])
def test_each_reward_and_info_belongs_to_its_action_and_agents_leave_early(turn_based, tmp_path):
    race = Race({"quick": 2, "slow": 4})
    env = tj.Recorder(parallel_to_aec(race) if turn_based else race, tmp_path, info=["count"], state_info=["count"])
    (play_turns if turn_based else play_parallel)(env, 2)
    steps = tj.read(tmp_path)
    assert steps["state"].arr.first().to_list() == steps["state_count"].to_list() == steps["step"].to_list()
    assert steps["reward"].to_list() == steps["count"].to_list() == (steps["step"] + 1).to_list()
    ends = steps.filter("done").select("game", "agent", "truncated", pl.col("final_state").list.first())
    assert ends.rows() == [(game, *end) for game in (0, 1) for end in [("quick", False, 2), ("slow", True, 4)]]
    assert steps.select(tj.returns(1)).to_series().to_list() == [3, 2, 10, 9, 7, 4] * 2


def test_an_agent_that_joins_late_keeps_what_it_was_paid_on_arrival(tmp_path):
    seen = play_parallel(tj.Recorder(Race({"slow": 4, "late": 2}), tmp_path), 2)
    assert seen == stored_returns(tj.read(tmp_path)) and seen[1, "late"] == 3.5


def test_agents_with_other_spaces_get_runs_of_their_own(tmp_path):
    env = tj.Recorder(Race({"quick": 2, "wide": 3, "slow": 4}), tmp_path, name="race")
    seen = play_parallel(env, 2)
    assert tj.runs(env.path).select("run", "env", "steps").rows() == [
        ("race-quick", "race_v0", 12),
        ("race-wide", "race_v0", 6),
    ]
    assert tj.read(env.path, run="race-wide")["state"].to_list() == [[0] * 3, [1] * 3, [2] * 3] * 2
    with pytest.warns(tj.TrajframeWarning, match="left out state"):
        assert seen == stored_returns(tj.read(env.path))


def test_an_agent_that_is_paid_without_a_turn_has_a_row_with_no_action(tmp_path):
    class Forfeit(tictactoe.raw_env):
        def step(self, action):
            if action is None:
                return self._was_dead_step(action)
            self.rewards, self.terminations = {"player_1": -1, "player_2": 1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

    seen = play_turns(tj.Recorder(Forfeit(), tmp_path), 2)
    assert seen == stored_returns(tj.read(tmp_path)) and seen[1, "player_2"] == 1
    assert tj.read(tmp_path)["action"].is_null().to_list() == [False, True] * 2


def test_annotations_go_by_agent_and_an_early_reset_leaves_episodes_unfinished(tmp_path):
    with tj.Recorder(Race({"quick": 1, "slow": 2}), tmp_path) as env:
        for length in (2, 1):
            env.reset()
            for _ in range(length):
                env.annotate(value={"quick": 1, "slow": 2}, logprob=-0.5, tag={"slow": "s"})
                env.step({"quick": 0, "slow": 1})
                env.annotate_last(final_value={agent: 10 * state[0] for agent, state in env.next_state.items()})
        env.log(kl=0.1)
    steps = tj.read(tmp_path).sort("game", "agent", "step")
    assert steps.select("agent", "done", "value", "final_value", "tag").rows() == [
        ("quick", True, 1, 0, None),
        ("slow", False, 2, None, "s"),
        ("slow", True, 2, 20, "s"),
        ("quick", True, 1, 0, None),
        ("slow", False, 2, 10, "s"),
    ]
    assert steps["logprob"].to_list() == [-0.5] * 5
    assert tj.metrics(tmp_path).select("global_step", "kl").rows() == [(5, 0.1)]


def test_a_value_given_on_the_turn_after_a_time_limit_is_the_final_value(tmp_path):
    with tj.Recorder(parallel_to_aec(Race({"quick": 1, "slow": 2})), tmp_path) as env:
        env.reset()
        for _ in env.agent_iter():
            state, _, terminated, truncated, _ = env.last()
            env.annotate(value=10 * state[0])
            env.step(None if terminated or truncated else 0)
    assert tj.read(tmp_path).select("value", "final_value").rows() == [(0, 0), (0, None), (10, 20)]


class Scripted(Race):
    """Each tick of `script` gives the rewards, and the agents that are then in the game."""

    def __init__(self, script, *, shows_absent=True):
        super().__init__(dict.fromkeys(["red", "blue", "late"]))
        self.script, self.shows_absent = script, shows_absent

    def step(self, actions):
        before, (rewards, after) = self.agents, self.script[self.count["tick"]]
        self.agents, self.count["tick"] = list(after), self.count["tick"] + 1
        shown = [agent for agent in rewards if self.shows_absent or agent in before + after]
        ended = {agent: agent not in after for agent in shown}
        return self._states(shown), dict(rewards), ended, dict.fromkeys(shown, False), {agent: {} for agent in shown}


class InTurns(parallel_to_aec_wrapper):
    def step(self, action):
        self._actions.setdefault(self.agent_selection)  # PettingZoo expects no second turn after an agent's end
        super().step(action)


BLUE_LEAVES = ({"red": 1, "blue": 1}, ["red"])


@pytest.mark.parametrize("turn_based", [False, True])
@pytest.mark.parametrize("shows_absent", [False, True])
def test_an_agent_that_has_left_is_paid_on_its_last_step(turn_based, shows_absent, tmp_path, monkeypatch):
    # With these, an episode is published as soon as it is handed on.
    monkeypatch.setattr("trajframe.record.recording.BATCH_BYTES", 0)
    monkeypatch.setattr("trajframe.store.writer.FILE_SECONDS", 0)
    alone = [({"red": 1}, ["red"])] * 8
    script = [BLUE_LEAVES, ({"red": 1, "blue": 100}, ["red"]), *alone, ({"red": 10, "blue": 10}, [])]
    game = Scripted(script, shows_absent=shows_absent)
    (play_turns if turn_based else play_parallel)(tj.Recorder(InTurns(game) if turn_based else game, tmp_path), 2)
    steps = tj.read(tmp_path)
    assert stored_returns(steps) == {(0, "blue"): 111, (0, "red"): 20, (1, "blue"): 111, (1, "red"): 20}
    assert steps.filter(agent="blue").select("episode", "step", "terminated").rows() == [(0, 0, True), (2, 0, True)]


@pytest.mark.parametrize("turn_based", [False, True])
def test_an_agent_that_joins_again_begins_an_episode_with_what_it_was_paid_on_arrival(turn_based, tmp_path):
    away, back = ({"red": 1, "blue": 2}, ["red"]), ({"red": 1, "blue": 10}, ["red", "blue"])
    game = Scripted([BLUE_LEAVES, away, back, ({"red": 1, "blue": 20}, [])])
    (play_turns if turn_based else play_parallel)(tj.Recorder(InTurns(game) if turn_based else game, tmp_path), 1)
    assert tj.read(tmp_path).filter(agent="blue").select("step", "reward").rows() == [(0, 3), (0, 30)]


def test_a_parallel_agent_that_is_paid_without_acting_has_a_row_or_else_a_warning(tmp_path):
    script = [({"red": 1, "blue": 2, "late": 3}, [])]
    seen = play_parallel(tj.Recorder(Scripted(script), tmp_path / "shown"), 2)
    steps = tj.read(tmp_path / "shown")
    assert seen == stored_returns(steps) and steps.filter(agent="late")["action"].to_list() == [None, None]
    with pytest.warns(tj.TrajframeWarning, match="paid 'late'"):
        play_parallel(tj.Recorder(Scripted(script, shows_absent=False), tmp_path / "unseen"), 1)


def test_an_agent_that_is_removed_without_a_last_turn_keeps_its_reward(tmp_path):
    class Abrupt(tictactoe.raw_env):
        def step(self, action):
            self.rewards, self.agents = {"player_1": -1, "player_2": 0}, []
            self._accumulate_rewards()

    play_turns(tj.Recorder(Abrupt(), tmp_path), 2)
    assert tj.read(tmp_path)["reward"].to_list() == [-1, -1]
