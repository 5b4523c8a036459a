import json
from functools import partial

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

import trajframe as tj
from tests.formats.samples import EXPECTED, quiet, said, shape_of
from trajframe.table.spaces import as_batch, concatenate, take

minari = pytest.importorskip("minari")
pytestmark = [quiet, pytest.mark.filterwarnings("ignore::UserWarning:minari")]

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3)),
    "discrete": spaces.Discrete(3, start=-1),
    "dict": spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Dict(c=spaces.Box(-np.inf, np.inf, (1,), np.float64))),
    "tuple": spaces.Tuple([spaces.Discrete(4), spaces.MultiDiscrete([2, 3])]),
    "image": spaces.Box(0, 255, (32, 34, 3), np.uint8),
}


class Sampler(gym.Env):
    def __init__(self, space):
        self.observation_space, self.action_space = space, SPACES["box"] if space is SPACES["image"] else space
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.count, self.episodes = 0, self.episodes + 1
        return self.observation_space.sample(), {"count": 0}

    def step(self, action):
        self.count += 1
        ended = self.count > self.episodes
        return (
            self.observation_space.sample(),
            self.count / 3,
            ended and self.episodes == 1,
            ended and self.episodes > 1,
            {"count": self.count},
        )


def play(env):
    env.observation_space.seed(0)
    env.action_space.seed(0)
    for _ in range(2):
        env.reset()
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


def assert_same(steps, dataset):
    assert dataset.total_steps == len(steps) and dataset.total_episodes == steps["episode"].n_unique()
    for ours, theirs in zip(steps.partition_by("episode"), dataset.iterate_episodes(), strict=True):
        states = [
            as_batch(dataset.observation_space, column, "") for column in (ours["state"], ours["final_state"][-1:])
        ]
        assert data_equivalence(concatenate(states), take(theirs.observations, slice(None)), exact=True)
        assert data_equivalence(as_batch(dataset.action_space, ours["action"], ""), theirs.actions, exact=True)
        for name, array in {
            "reward": theirs.rewards,
            "terminated": theirs.terminations,
            "truncated": theirs.truncations,
        }.items():
            assert ours[name].to_list() == array.tolist()


@pytest.fixture(autouse=True)
def datasets_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("kind", SPACES)
def test_we_read_what_minari_wrote(tmp_path, storage, kind):
    env = minari.DataCollector(Sampler(SPACES[kind]), data_format=storage, record_infos=True)
    play(env)
    dataset = env.create_dataset("theirs-v0")
    env.close()
    steps = tj.read(tmp_path / "theirs-v0")
    assert_same(steps, dataset)
    assert steps["count"].to_list() == [1, 2, 1, 2, 3] and steps["run"][0] == "theirs-v0"


@pytest.mark.parametrize("kind", SPACES)
def test_minari_loads_what_we_export(tmp_path, kind):
    with tj.Recorder(Sampler(SPACES[kind]), tmp_path / "runs") as env:
        play(env)
    tj.convert(env.path, tmp_path / "ours-v0", to="minari")
    dataset = minari.load_dataset("ours-v0")
    assert dataset.observation_space == SPACES[kind]
    assert_same(tj.read(env.path), dataset)


def test_the_environment_travels_both_ways_but_is_never_imported(tmp_path):
    tj.collect("Pendulum-v1", n_episodes=1, env_args={"g": 3.0}, out=tmp_path / "runs")
    folder = tj.convert(tmp_path / "runs", tmp_path / "pendulum-v0", to="minari")
    assert minari.load_dataset("pendulum-v0").recover_environment().unwrapped.g == 3
    file = folder / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["observation_space"], metadata["action_space"]
    file.write_text(json.dumps(metadata).replace("gymnasium.envs.classic_control.pendulum", "absent_module"))
    same = ["env", "state", "action", "logprob", "value", "final_value", "final_state", "global_step"]
    assert tj.read(folder).select(same).equals(tj.read(tmp_path / "runs").select(same))


def test_an_arrow_episode_longer_than_a_batch_is_whole(tmp_path):
    length = 140_000
    flags = np.arange(length) == length - 1
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.arange(length + 1),
        actions=np.zeros(length, int),
        rewards=np.ones(length),
        terminations=flags,
        truncations=flags & False,
    )
    space = spaces.Discrete(length + 1)
    minari.create_dataset_from_buffers(
        "long-v0", [episode], observation_space=space, action_space=space, data_format="arrow"
    )
    with pytest.warns(tj.TrajframeWarning, match="5 pieces, and does not keep their order"):
        steps = tj.read(tmp_path / "long-v0")
    assert steps["state"].sort().to_list() == list(range(length))
    assert shape_of(steps) == [(length, "terminated")] and steps["final_state"][-1] == length


def test_what_minari_cannot_hold_is_said(tmp_path):
    tj.write(EXPECTED, tmp_path / "runs")
    with pytest.warns(tj.TrajframeWarning) as caught:
        tj.convert(tmp_path / "runs", tmp_path / "plain-v0", to="minari")
    assert "left out note" in str(caught.pop(tj.TrajframeWarning).message)
    assert "2 have none" in str(caught.pop(tj.TrajframeWarning).message)
    assert minari.load_dataset("plain-v0").action_space == spaces.Discrete(2)
    with pytest.raises(tj.TrajframeError, match="plain-v0"):
        tj.convert(tmp_path / "runs", tmp_path / "plain", to="minari")


def exported(folder, env, name="ours-v0", **options):
    tj.collect(env, n_episodes=3, out=folder / "runs", **options)
    _, notes = said(lambda: tj.convert(folder / "runs", folder / name, to="minari"))
    return minari.load_dataset(name), " ".join(notes)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformReward(env, lambda reward: reward / 2),
        lambda env: wrappers.TransformObservation(env, np.negative, env.observation_space),
        lambda env: wrappers.FrameStackObservation(env, 2),
        lambda env: wrappers.RescaleAction(env, -1, 1),
    ],
    ids=["reward", "state", "stack", "action"],
)
def test_an_environment_that_had_wrappers_is_not_named(tmp_path, wrap):
    dataset, notes = exported(tmp_path, lambda: wrap(gym.make("Pendulum-v1", max_episode_steps=9)))
    assert dataset.env_spec is None and "names no environment" in notes and dataset.total_steps == 27


class Walk(gym.Env):
    observation_space, action_space = spaces.Box(0, 9, ()), spaces.Discrete(2)

    def __init__(self, goal=2.0):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.random()
        return np.array(self.place, np.float32), {}

    def step(self, action):
        self.place += action
        return np.array(self.place, np.float32), 1.0, self.place > self.goal, False, {}


@pytest.mark.parametrize("is_importable", [True, False])
def test_a_class_as_entry_point_and_an_infinite_argument(tmp_path, monkeypatch, is_importable):
    entry_point = Walk if is_importable else type("Local", (Walk,), {})
    monkeypatch.setitem(gym.registry, "mine/Walk-v0", EnvSpec("mine/Walk-v0", entry_point, max_episode_steps=5))
    dataset, notes = exported(tmp_path, "mine/Walk-v0", env_args={"goal": np.inf})
    if is_importable:
        env = dataset.recover_environment()
        assert (env.spec.id, env.unwrapped.goal, env.spec.max_episode_steps) == ("mine/Walk-v0", np.inf, 5)
    else:
        assert dataset.env_spec is None and "no other process can import" in notes


def test_the_id_has_its_namespace(tmp_path):
    dataset, _ = exported(tmp_path, "CartPole-v1", "lab/cart/random-v0")
    assert dataset.id == "lab/cart/random-v0" and dataset.env_spec.id == "CartPole-v1"
    assert [*minari.list_local_datasets()] == [dataset.id] and "lab/cart" in minari.namespace.list_local_namespaces()


def test_an_episode_without_its_last_observation_has_no_final_state(tmp_path):
    dataset, _ = exported(tmp_path, "Pendulum-v1", max_episode_steps=4)
    with h5py.File(tmp_path / "ours-v0/data/main_data.hdf5", "a") as file:
        file["episode_1/observations"] = file["episode_1"].pop("observations")[:-1]
    steps = tj.read(tmp_path / "ours-v0")
    assert len(steps) == dataset.total_steps and steps["final_state"].is_not_null().arg_true().to_list() == [3, 11]


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_no_crash(tmp_path, cli):
    resource = pytest.importorskip("resource")
    tj.collect("CartPole-v1", n_steps=20_000, out=tmp_path / "runs")
    small = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (12_000_000,) * 2)
    result = cli("convert", "runs", "--out", "x-v0", "--to", "minari", status=2, preexec_fn=small)
    assert "Free some space" in result.stderr and [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_exported_actions_lie_in_their_space_and_come_back_as_sampled(tmp_path):
    sampled = tj.collect("Pendulum-v1", n_episodes=1, out=tmp_path / "runs").collect()["action"].to_numpy()
    folder = tj.convert(tmp_path / "runs", tmp_path / "pendulum-v0", to="minari")
    assert np.abs(sampled).max() > 2
    np.testing.assert_array_equal(minari.load_dataset("pendulum-v0")[0].actions, sampled.clip(-2, 2))
    np.testing.assert_array_equal(tj.read(folder)["action"].to_numpy(), sampled)
