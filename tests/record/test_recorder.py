import copy
import inspect
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import trajframe as tj
from trajframe.formats.sources import open_runs
from trajframe.record import recording
from trajframe.store import writer

MODES = list(AutoresetMode)


class Counter(gym.Env):
    """Counts 0, 1, 2, … in one array that it reuses."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=3, truncates=False):
        self.length, self.truncates, self.count = length, truncates, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {"count": -1}

    def step(self, action):
        self.count += 1
        ended = bool(self.count[0] == self.length)
        info = {"count": int(self.count[0]), "deep": {"half": self.count[0] / 2}} | ({"end": "yes"} if ended else {})
        # Gymnasium's same-step reset would overwrite a final observation that was not a copy.
        state = self.count.copy() if ended else self.count
        return state, float(self.count[0]), ended and not self.truncates, ended and self.truncates, info


class Sampler(gym.Env):
    def __init__(self, space):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.count += 1
        return action, 0, self.count == 3, False, {}


def run_vector(env, mode, steps):
    seen = [copy.deepcopy(env.reset(seed=0))]
    env.action_space.seed(0)
    for _ in range(steps):
        seen.append(copy.deepcopy(env.step(env.action_space.sample())))
        if mode == AutoresetMode.DISABLED and (ended := seen[-1][2] | seen[-1][3]).any():
            seen.append(copy.deepcopy(env.reset(options={"reset_mask": ended})))
    env.close()
    return seen


def step_single(env, steps):
    for _ in range(steps):
        if any(env.step(np.zeros(1, np.float32))[2:4]):
            env.reset()


@pytest.mark.parametrize("mode", MODES)
def test_each_autoreset_mode_gives_whole_episodes_with_their_final_states(tmp_path, mode):
    def make():
        return SyncVectorEnv([Counter, lambda: Counter(2, truncates=True)], autoreset_mode=mode)

    seen = run_vector(tj.Recorder(make(), tmp_path, info=["count", "deep.half", "end"]), mode, 13)
    assert data_equivalence(seen, run_vector(make(), mode, 13), exact=True)
    steps = tj.read(tmp_path)
    assert steps["state"].arr.first().to_list() == steps["step"].to_list()
    assert steps["reward"].to_list() == steps["count"].to_list() == (steps["step"] + 1).to_list()
    assert steps["deep.half"].to_list() == (steps["reward"] / 2).to_list()
    assert steps["end"].is_not_null().to_list() == steps["done"].to_list()
    assert sorted(steps["global_step"]) == list(range(len(steps)))
    assert len(steps) == (19 if mode == AutoresetMode.NEXT_STEP else 26)
    ends = steps.filter(pl.col("final_state").is_not_null())
    assert len(ends) == steps["episode"].n_unique()
    assert ends["final_state"].list.first().to_list() == (ends["step"] + 1).to_list()
    assert set(ends.filter("done").select("step", "terminated", "truncated").rows()) == {
        (2, True, False),
        (1, False, True),
    }


@pytest.mark.parametrize("vectorization", ["vector_entry_point", "async"])
def test_cartpole_vectors_are_recorded_with_their_provenance(tmp_path, vectorization):
    seen = run_vector(
        tj.Recorder(gym.make_vec("CartPole-v1", 2, vectorization), tmp_path), AutoresetMode.NEXT_STEP, 100
    )
    (run,) = open_runs(tmp_path)
    assert (run.info.env, run.info.max_episode_steps, run.info.seed, run.info.env_args) == ("CartPole-v1", 500, 0, {})
    assert run.info.observation_space["shape"] == [4] and run.info.action_space["n"] == 2
    assert len(tj.read(tmp_path)) == sum(step[1].sum() for step in seen[1:])


def test_a_single_environment_is_unchanged_and_stored_as_it_was_seen(tmp_path):
    plain, env = gym.make("Pendulum-v1"), tj.Recorder(gym.make("Pendulum-v1"), tmp_path, group="g", gamma=0.9)
    assert isinstance(env, gym.Wrapper) and isinstance(env, tj.Recorder) and env.spec == plain.spec
    states, rewards = [env.reset(seed=3)[0]], []
    plain.reset(seed=3)
    for action in np.linspace(-2, 2, 200, dtype=np.float32)[:, None]:
        result = env.step(action)
        assert data_equivalence(result, plain.step(action), exact=True)
        states.append(result[0])
        rewards.append(result[1])
    copy.deepcopy(env).reset()
    env.close()
    env.close()
    steps = tj.read(env.path)
    np.testing.assert_array_equal(steps["state"].to_numpy(), states[:-1])
    assert steps["reward"].to_list() == rewards and steps["final_state"][-1].to_list() == states[-1].tolist()
    assert steps["truncated"].arg_true().to_list() == [199] and steps["logprob"].null_count() == 200
    assert tj.runs(tmp_path).select("env", "seed", "group", "gamma", "status").row(0) == (
        "Pendulum-v1",
        3,
        "g",
        0.9,
        "finished",
    )


def test_an_early_reset_and_closing_leave_unfinished_episodes(tmp_path):
    with tj.Recorder(Counter(), tmp_path) as env:
        env.reset()
        step_single(env, 5)
        env.reset()
        env.reset()
        step_single(env, 4)
    steps = tj.read(tmp_path)
    assert tj.episodes(steps).select("length", "ending").rows() == [
        (3, "terminated"),
        (2, "unfinished"),
        (3, "terminated"),
        (1, "unfinished"),
    ]
    assert steps["final_state"].drop_nulls().to_list() == [[3], [2], [3], [1]]


def test_a_partial_reset_cuts_only_its_lanes(tmp_path):
    with tj.Recorder(SyncVectorEnv([Counter] * 2), tmp_path) as env:
        env.reset()
        env.step(np.zeros((2, 1)))
        env.reset(options={"reset_mask": np.array([True, False])})
        env.step(np.zeros((2, 1)))
        env.step(np.zeros((2, 1)))
    assert sorted(tj.episodes(tj.read(tmp_path)).select("length", "complete").rows()) == [
        (1, False),
        (2, False),
        (3, True),
    ]


def test_the_autoreset_wrappers_reset_step_is_not_stored(tmp_path):
    with tj.Recorder(gym.wrappers.Autoreset(Counter()), tmp_path) as env:
        env.reset()
        for _ in range(7):
            env.step(np.zeros(1))
    assert tj.read(tmp_path)["reward"].to_list() == [1, 2, 3, 1, 2, 3]


def test_annotations_land_on_their_steps_and_give_the_loops_advantages(tmp_path):
    with tj.Recorder(Counter(truncates=True), tmp_path) as env:
        env.reset()
        reused = np.zeros(2)
        for index in range(5):
            reused[:] = index
            env.annotate(logprob=-index, value=np.array([10.0]), action=[3.0], iteration=index // 2, pair=reused)
            env.annotate(note="late" if index == 4 else None)
            ended = env.step(np.ones(1))[3]
            env.annotate_last(final_value=20 + env.next_state[0])
            if ended:
                env.reset()
    steps = tj.read(tmp_path)
    assert steps["action"].to_list() == [[3.0]] * 5 and steps["logprob"].to_list() == [0, -1, -2, -3, -4]
    assert steps["pair"].to_list() == [[index, index] for index in range(5)]
    assert steps["note"].to_list() == [None] * 4 + ["late"]
    assert steps["final_value"].to_list() == [None, 22, 23, 21, 22]
    assert steps["final_state"].to_list() == [None, [2], [3], [1], [2]]
    assert steps.select(tj.gae(1, 1)).to_series().to_list() == [15, 14, 16, 12, 14]


@pytest.mark.parametrize("mode", MODES[:2])
def test_vector_annotations_follow_their_lanes(tmp_path, mode):
    with tj.Recorder(SyncVectorEnv([Counter, lambda: Counter(2, True)], autoreset_mode=mode), tmp_path) as env:
        states, _ = env.reset()
        for _ in range(9):
            env.annotate(value=states, lane=[0, 1], tag="all")
            states = env.step(np.zeros((2, 1)))[0]
            env.annotate_last(final_value=env.next_state)
    steps = tj.read(tmp_path)
    assert steps["value"].to_list() == steps["step"].to_list() and steps["tag"].unique().to_list() == ["all"]
    assert set(steps.filter("done").select("lane", "final_value").rows()) == {(0, 0), (1, 2)}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"logprob": np.zeros((2, 3))}, "Sum it"),
        ({"value": "high"}, "must be numbers"),
        ({"reward": 1}, "fills in reward itself"),
        ({"mine": [1, 2, 3]}, "3 rows"),
        ({"action": np.zeros((2, 2))}, "does not fit"),
        ({"iteration": -1}, "whole number"),
    ],
)
def test_a_bad_annotation_is_refused_at_once(tmp_path, columns, message):
    with tj.Recorder(SyncVectorEnv([Counter] * 2), tmp_path) as env, pytest.raises(tj.TrajframeError, match=message):
        env.annotate(**columns)
    assert not list(tmp_path.iterdir())


SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.Box(0, 255, (4, 5, 3), np.uint8),
    spaces.MultiBinary(3),
    spaces.Text(5),
    spaces.Dict(a=spaces.Discrete(4), b=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])),
    spaces.Dict(words=spaces.Text(4), list=spaces.Sequence(spaces.Discrete(5))),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_every_kind_of_space_is_stored(tmp_path, space, mode):
    inner = SyncVectorEnv([lambda: Sampler(space)] * 2, autoreset_mode=mode) if mode else Sampler(space)
    with tj.Recorder(inner, tmp_path) as env:
        env.reset()
        env.action_space.seed(0)
        for _ in range(3):
            env.step(env.action_space.sample())
    steps = tj.read(tmp_path)
    assert len(steps) == (6 if mode else 3)
    assert steps.select(tj.next_state()).to_series().to_list() == steps["action"].to_list()


class Transposing(gym.Env):
    observation_space = action_space = spaces.Box(0, 9, (2, 3))

    def __init__(self, wrong_from):
        self.wrong_from = wrong_from

    def reset(self, *, seed=None, options=None):
        self.count = -1
        return self.step(None)[0], {}

    def step(self, action):
        self.count += 1
        return np.zeros((3, 2) if self.count >= self.wrong_from else (2, 3), np.float32), 0, False, False, {}


@pytest.mark.parametrize(
    ("wrong_from", "action_shape", "name"),
    [(0, (2, 3), "observation"), (2, (2, 3), "observation"), (9, (3, 2), "action")],
)
def test_a_transposed_value_is_refused(tmp_path, wrong_from, action_shape, name):
    refusal = pytest.raises(tj.TrajframeError, match=rf"cannot record an {name}.*\(3, 2\)")
    with refusal, tj.Recorder(Transposing(wrong_from), tmp_path) as env:
        env.reset()
        for _ in range(4):
            env.step(np.zeros(action_shape, np.float32))


def test_the_signatures_show_their_keywords():
    assert list(inspect.signature(tj.Recorder).parameters)[:3] == ["env", "out", "info"]
    assert inspect.signature(tj.Recorder).parameters["gamma"].default is None
    assert inspect.signature(tj.SB3Recorder).parameters["info"].default == ()


def test_wrapping_outside_a_normaliser_warns(tmp_path):
    normalised = [
        lambda: gym.wrappers.NormalizeReward(Counter()),
        lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter])),
        lambda: SyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(Counter())]),
    ]
    for make in normalised:
        with pytest.warns(tj.TrajframeWarning, match="outside Normalize"):
            tj.Recorder(make(), tmp_path).close()


def test_finished_episodes_are_published_while_the_loop_is_busy_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BATCH_SECONDS", 0.02)
    monkeypatch.setattr(writer, "FILE_SECONDS", 0.02)
    with tj.Recorder(Counter(), tmp_path) as env:
        env.reset()
        step_single(env, 6)
        deadline = time.monotonic() + 60
        while not (list(env.path.glob("*.parquet")) and len(tj.read(env.path)) == 6):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_long_recording_loses_no_step_between_batches(tmp_path):
    with tj.Recorder(Counter(7), tmp_path) as env:
        env.reset()
        step_single(env, 10_000)
    steps = tj.read(tmp_path)
    assert steps["global_step"].to_list() == list(range(10_000))
    assert steps["step"].to_list() == [index % 7 for index in range(10_000)]


SCRIPT = """
import multiprocessing, sys, gymnasium, trajframe as tj

def play():
    env = tj.Recorder(gymnasium.make("Pendulum-v1"), "runs", info=["absent"])
    env.reset()
    for _ in range(7):
        env.annotate(tag="text")
        env.step([0.0])

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=play)
    child.start()
    child.join()
    play()
    raise ValueError
"""


@pytest.mark.slow
def test_processes_share_a_folder_and_store_open_episodes_as_they_exit(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.count("Traceback") == 1 and result.stderr.count("no step's info had 'absent'") == 2
    assert sorted(tj.runs(tmp_path / "runs")["status"]) == ["failed", "finished"]
    assert tj.episodes(tj.read(tmp_path / "runs")).select("length", "ending").rows() == [(7, "unfinished")] * 2
