"""Vector environments that keep to conventions of their own."""

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import trajframe as tj
from tests.record.test_recorder import MODES, Counter, run_vector

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")


class Undeclared(VectorEnv):
    """Two counters of three steps that reset in the same step, with ManiSkill's keys."""

    num_envs = 2
    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    action_space = spaces.MultiDiscrete([2, 2])

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros((2, 1), np.float32)
        return self.count, {}

    def step(self, actions):
        self.count = final = self.count + 1
        ended = final[:, 0] == 3
        info = {"final_observation": final, "_final_observation": ended} if ended.any() else {}
        return self.reset()[0] if ended.any() else final, final[:, 0], np.zeros(2, bool), ended, info


def test_an_undeclared_autoreset_mode_is_warned_of_and_can_be_given(tmp_path):
    with pytest.warns(tj.TrajframeWarning, match="declares no autoreset mode.*autoreset="):
        run_vector(tj.Recorder(Undeclared(), tmp_path), None, 6)
    run_vector(tj.Recorder(Undeclared(), tmp_path, autoreset="same_step"), None, 6)
    steps = tj.read(tmp_path)
    assert steps["reward"].to_list() == [1, 2, 3] * 8 and steps["final_state"].drop_nulls().to_list() == [[3]] * 8


def test_a_single_environment_may_reset_in_the_same_step(tmp_path):
    class Restarting(gym.Wrapper):
        def step(self, action):
            state, reward, terminated, truncated, info = super().step(action)
            if terminated:
                first, first_info = self.env.reset()
                state, info = first, first_info | {"final_observation": state, "final_info": info}
            return state, reward, terminated, truncated, info

    with tj.Recorder(
        Restarting(Counter()), tmp_path, autoreset="same_step", info=["count"], state_info=["count"]
    ) as env:
        env.reset()
        for _ in range(6):
            env.step(np.zeros(1))
    steps = tj.read(tmp_path)
    assert steps.select("count", "state_count").rows() == [(1, -1), (2, 1), (3, 2)] * 2
    assert steps["final_state"].drop_nulls().to_list() == [[3]] * 2


class Batched(gym.Env):
    """Three counters, of 2, 3 and 4 steps, in the manner of Isaac Lab: one reused buffer, and no final observation."""

    num_envs, device = 3, "cpu"
    observation_space = spaces.Dict(policy=spaces.Box(0, 9, (3, 1)), phase=spaces.MultiDiscrete([9] * 3))
    action_space = spaces.Box(-1, 1, (3, 2))

    def __init__(self, tensor=np.asarray, lengths=(2, 3, 4)):
        self.tensor, self.lengths, self.count = tensor, lengths, np.zeros((3, 1), np.float32)

    def observe(self):
        return {"policy": self.tensor(self.count), "phase": self.tensor(self.count[:, 0].astype(int))}

    def reset(self, *, seed=None, options=None):
        self.count[(options or {}).get("env_idx", ...)] = 0
        return self.observe(), {}

    def step(self, actions):
        self.count += 1
        reward, ended = self.count[:, 0].copy(), self.count[:, 0] == self.lengths
        self.count[ended] = 0
        return self.observe(), *map(self.tensor, (reward, np.zeros(3, bool), ended)), {"log": {"mean": reward.mean()}}


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("declares", [False, True])
def test_a_batched_environment_with_no_final_observation_is_recorded(tmp_path, library, declares):
    tensor = pytest.importorskip(library).asarray
    inner = Batched(tensor)
    if declares:
        inner.single_observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)), phase=spaces.Discrete(9))
        inner.single_action_space = spaces.Box(-1, 1, (2,))
    wrapped = gym.wrappers.OrderEnforcing(inner) if declares else inner
    with pytest.warns(tj.TrajframeNote) as notes, tj.Recorder(wrapped, tmp_path, lane_column=True) as env:
        assert isinstance(env, gym.Env) and env.num_envs == 3 and (declares or env.device == "cpu")
        env.reset(seed=0)
        for _ in range(5):
            ended = np.asarray(env.step(tensor(np.zeros((3, 2), np.float32)))[3])
            assert np.array_equal(np.isnan(env.next_state["policy"][:, 0]), ended)
    steps = tj.read(tmp_path)
    assert len(notes) == 1 and steps.schema["action"] == pl.Array(pl.Float32, 2)
    assert steps["state"].to_list() == [{"phase": step, "policy": [step]} for step in steps["step"]]
    last_rows = steps.group_by("episode", maintain_order=True).last()
    assert last_rows.select("lane", "step", "truncated", pl.col("final_state").struct.field("phase")).rows() == [
        *[(0, 1, True, None), (1, 2, True, None), (0, 1, True, None), (2, 3, True, None)],
        *[(0, 0, False, 1), (1, 1, False, 2), (2, 0, False, 1)],
    ]
    assert steps["final_state"].null_count() == len(steps) - 3


def test_a_batched_environment_may_reset_some_lanes(tmp_path):
    with tj.Recorder(Batched(lengths=9), tmp_path, lane_column=True) as env:
        env.reset()
        env.step(np.zeros((3, 2)))
        env.reset(options={"env_idx": [1]})
        env.step(np.zeros((3, 2)))
    assert sorted(tj.read(tmp_path).filter(step=1)["lane"]) == [0, 2]


def test_a_single_environment_that_merely_has_num_envs_is_single(tmp_path):
    (counter := Counter()).num_envs = 4
    with tj.Recorder(counter, tmp_path) as env:
        env.reset()
        env.step(np.zeros(1))
    assert len(tj.read(tmp_path)) == 1


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_reset_in_the_same_step_with_no_final_observation_leaves_it_null(tmp_path, is_vector):
    class Restarting(Counter):
        def step(self, action):
            state, reward, terminated, truncated, info = super().step(action)
            return self.reset()[0] if terminated else state, reward, terminated, truncated, info

    class Forgetful(Undeclared):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    env = tj.Recorder(Forgetful() if is_vector else Restarting(), tmp_path, autoreset="same_step")
    with pytest.warns(tj.TrajframeNote, match="final_state is null"), env:
        env.reset()
        for _ in range(6):
            env.step(np.zeros(2, int) if is_vector else np.zeros(1))
        assert np.isnan(env.next_state).all()
    steps = tj.read(tmp_path)
    assert steps["step"].to_list() == [0, 1, 2] * (4 if is_vector else 2) and steps["final_state"].is_null().all()


def test_an_ignored_reset_mask_cuts_every_lane(tmp_path):
    with tj.Recorder(gym.make_vec("CartPole-v1", 2, "vector_entry_point"), tmp_path) as env:
        env.reset(seed=0)
        env.step(np.zeros(2, int))
        with pytest.warns(tj.TrajframeWarning, match="ignored reset_mask"):
            env.reset(options={"reset_mask": np.array([True, False])})
        env.step(np.zeros(2, int))
    assert tj.episodes(tj.read(tmp_path))["length"].to_list() == [1] * 4


@pytest.mark.parametrize("mode", MODES)
def test_state_infos_and_lanes_follow_their_rows(mode, tmp_path):
    lanes = SyncVectorEnv([Counter, lambda: Counter(2)], autoreset_mode=mode)
    run_vector(tj.Recorder(lanes, tmp_path, state_info=["count"], lane_column=True), mode, 12)
    steps = tj.read(tmp_path)
    assert steps["count"].to_list() == steps["step"].replace(0, -1).to_list() and steps["count"].dtype == pl.Int64
    assert set(steps.filter("done").select("lane", "step").rows()) == {(0, 2), (1, 1)}


def test_a_vector_wrappers_keys_are_kept_when_the_reset_is_in_the_same_step(tmp_path):
    lanes = RecordEpisodeStatistics(SyncVectorEnv([Counter] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    run_vector(tj.Recorder(lanes, tmp_path, info=["episode.l", "count"]), AutoresetMode.SAME_STEP, 3)
    assert tj.read(tmp_path).select("count", "episode.l").rows() == [(1, None), (2, None), (3, 3)] * 2


def test_episodes_that_are_lives_are_warned_of(tmp_path):
    gym.register_envs(pytest.importorskip("ale_py"))
    with pytest.warns(tj.TrajframeWarning, match="lives and not games"):
        tj.Recorder(gym.make_vec("ALE/Breakout-v5", 1, reward_clipping=False, episodic_life=True), tmp_path).close()
    with pytest.warns(tj.TrajframeWarning, match="outside EpisodicLifeEnv"):
        tj.Recorder(type("EpisodicLifeEnv", (gym.Wrapper,), {})(Counter()), tmp_path).close()


def test_ataris_own_vector_environment_is_known_to_clip(tmp_path):
    gym.register_envs(pytest.importorskip("ale_py"))
    with pytest.warns(tj.TrajframeWarning, match="clips rewards"):
        run_vector(tj.Recorder(gym.make_vec("ALE/Pong-v5", 1), tmp_path), None, 3)
    assert tj.read(tmp_path)["step"].to_list() == [0, 1, 2]


@pytest.mark.slow
def test_envpool_is_recorded(tmp_path):
    lanes = pytest.importorskip("envpool").make_gymnasium("Pendulum-v1", num_envs=2)
    with tj.Recorder(lanes, tmp_path) as env:
        env.reset()
        total = sum(env.step(np.zeros((2, 1), np.float32))[1].sum() for _ in range(401))
    episodes = tj.episodes(tj.read(tmp_path))
    assert episodes.select("length", "ending").rows() == [(200, "truncated")] * 4
    assert episodes["episode_return"].sum() == pytest.approx(total) and tj.check(tmp_path).is_empty()


def test_a_graphs_nodes_may_be_of_any_space(tmp_path):
    nodes = spaces.Dict(kind=spaces.Discrete(3), name=spaces.Text(3), place=spaces.Box(0, 1, (2,)))
    try:
        graph = spaces.Graph(nodes, spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)]), seed=0)
    except (AssertionError, TypeError):
        pytest.skip("this Gymnasium's graphs take only Box and Discrete nodes")
    state = graph.sample(num_nodes=3, num_edges=2)

    class Still(gym.Env):
        observation_space, action_space = graph, spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return state, {}

        def step(self, action):
            return state, 0, True, False, {}

    with tj.Recorder(Still(), tmp_path) as env:
        env.reset()
        env.step(0)
    for stored in (
        tj.read(tmp_path)["state"][0],
        tj.collect(Still, "random", n_episodes=1, max_episode_steps=2)["state"][0],
    ):
        assert [node["name"] for node in stored["nodes"]] == list(state.nodes["name"])
        assert [node["place"] for node in stored["nodes"]] == state.nodes["place"].tolist()
        assert [edge["1"] for edge in stored["edges"]] == state.edges[1].tolist()


def test_a_reused_array_keeps_its_final_state_through_a_reset_in_the_same_step(tmp_path):
    class Reusing(Counter):
        def step(self, action):
            rest = super().step(action)[1:]
            return self.count, *rest

    run_vector(tj.Recorder(SyncVectorEnv([Reusing], autoreset_mode=AutoresetMode.SAME_STEP), tmp_path), None, 6)
    assert tj.read(tmp_path)["final_state"].drop_nulls().to_list() == [[3], [3]]
