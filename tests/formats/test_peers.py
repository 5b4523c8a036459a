"""Layouts on what the tools' own code writes. In state s, the action is s + 0.5 and pays s + 1.

TorchRL is in the `test-slow` extra. The others bring simulators that are not needed here, so they are skipped unless
installed with `pip install --no-deps dreamerv3 ogbench robomimic`.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import h5py
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet, said, shape_of

pytestmark = [pytest.mark.slow, quiet, pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")]


@pytest.fixture
def without_init(monkeypatch):
    """Make a package's modules importable without running its __init__, which loads simulators or JAX."""

    def prepare(name):
        if (spec := importlib.util.find_spec(name)) is None:
            pytest.skip(f"{name} is not installed")
        package = ModuleType(name)
        package.__path__ = list(spec.submodule_search_locations)
        monkeypatch.setitem(sys.modules, name, package)
        return Path(package.__path__[0])

    return prepare


def assert_paired(steps, state):
    assert steps.select(((pl.col("action") == state + 0.5) & (pl.col("reward") == state + 1)).all()).item()


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("written", [30, 70, 100])
def test_torchrl_replay_buffers(tmp_path, lanes, written):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50 * lanes, ndim=1 if lanes == 1 else 2))
    for start in range(0, written, 10):
        state = (torch.arange(start, start + 10.0) + 800 * torch.arange(lanes)[:, None]).squeeze(0)
        ends = state[..., None] % 8 == 7
        after = {"observation": state + 1, "reward": state[..., None] + 1, "done": ends, "terminated": ends}
        buffer.extend(TensorDict({"observation": state, "action": state + 0.5, "next": after}, state.shape))
    buffer.dumps(tmp_path)
    steps, notes = said(lambda: tj.read(tmp_path))
    assert_paired(steps, pl.col("state"))
    held = range(max(0, written - 50), written)
    assert sorted(steps["state"]) == [800 * lane + time for lane in range(lanes) for time in held]
    complete = tj.episodes(steps).filter("complete")
    assert complete["length"].to_list() == [8] * lanes * sum(time % 8 == 0 and time + 7 in held for time in held)
    assert len(notes) == 1


def test_dreamer_v3_replay(tmp_path, monkeypatch, without_init):
    monkeypatch.syspath_prepend(without_init("dreamerv3"))
    import embodied

    class Walk(embodied.Env):
        flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), embodied.Space(bool))
        obs_space = {"vector": embodied.Space(np.float32), "reward": embodied.Space(np.float32)} | flags
        act_space = {"action": embodied.Space(np.float32), "reset": embodied.Space(bool)}  # noqa: RUF012

        def step(self, action):
            self.time = time = 0 if action["reset"] else self.time + 1
            marks = {"is_first": time == 0, "is_last": time == 25, "is_terminal": False}
            return {"vector": np.float32(time), "reward": np.float32(time)} | marks

    replay = embodied.replay.Uniform(4, directory=tmp_path, chunks=16)
    driver = embodied.Driver(embodied.BatchEnv([Walk(), Walk()], parallel=False))
    driver.on_step(replay.add)
    for _ in range(2):  # a checkpoint saves the open chunks, which are saved again once they have grown
        driver(lambda obs, state: ({"action": obs["vector"] + 0.5}, state), episodes=4)
        replay.save(wait=True)
    steps, notes = said(lambda: tj.read(tmp_path))
    assert_paired(steps, pl.col("state"))
    assert shape_of(steps) == [(25, "truncated")] * 8 and len(notes) == 1


@pytest.mark.parametrize("kind", ["file", "plain", "compact", "singletask", "compact singletask", "oraclerep"])
def test_ogbench_loader(tmp_path, without_init, kind):
    without_init("ogbench")
    utils, state = importlib.import_module("ogbench.utils"), np.arange(33.0)[:, None] % 11 * [1, 1]
    np.savez(
        file := tmp_path / "maze.npz", observations=state, actions=state + 0.5, terminals=state[:, 0] == 10, qpos=state
    )
    loaded = utils.load_dataset(file, compact_dataset="compact" in kind, add_info=True)
    maze = SimpleNamespace(_reward_task_id=1, cur_goal_xy=np.array([4, 4]), _goal_tol=2)
    if "singletask" in kind:
        utils.relabel_dataset("maze", SimpleNamespace(unwrapped=maze, reset=tuple), loaded)
    if kind == "oraclerep":
        utils.add_oracle_reps("maze", None, loaded)
    steps = tj.read(file) if kind == "file" else tj.as_steps(loaded)
    assert shape_of(steps.with_columns(reward=0)) == [(10, "truncated")] * 3
    assert (steps["action"].to_numpy() == steps["state"].to_numpy() + 0.5).all()
    assert steps["final_state"].drop_nulls().to_list() == [[10, 10]] * 3


@pytest.mark.parametrize("done_mode", [0, 1, 2])
def test_robomimic_states_to_observations(tmp_path, monkeypatch, without_init, done_mode):
    without_init("robomimic")
    for name in ("file_utils", "env_utils"):  # these make the simulator
        monkeypatch.setitem(sys.modules, f"robomimic.utils.{name}", MagicMock())
    script = importlib.import_module("robomimic.scripts.dataset_states_to_obs")

    class Walk:
        def reset_to(self, state):
            self.place = state["states"]
            return {"place": self.place, "twice": 2 * self.place}

        def step(self, action):
            return self.reset_to({"states": self.place + 1}), None, None, None

        def get_reward(self):
            return self.place[0]

        def is_success(self):
            return {"task": self.place[0] > 4}

        reset = serialize = dict

    monkeypatch.setattr(script, "EnvBase", Walk)
    script.EnvUtils.create_env_for_data_processing.return_value = Walk()
    script.EnvUtils.is_robosuite_env.return_value = False
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        for number, length in ((0, 7), (2, 3), (10, 6)):
            file[f"data/demo_{number}/states"] = states = np.arange(length * 1.0)[:, None]
            file[f"data/demo_{number}/actions"] = states[:, 0] + 0.5
        file["mask/train"], file["mask/valid"] = np.array([b"demo_0", b"demo_2"]), np.array([b"demo_10"])
    unset = "n camera_names camera_height camera_width shaped copy_rewards copy_dones compress exclude_next_obs"
    given = {"dataset": tmp_path / "demo.hdf5", "output_name": "obs.hdf5", "done_mode": done_mode}
    script.dataset_states_to_obs(SimpleNamespace(**dict.fromkeys(unset.split()), **given))
    steps = tj.read(tmp_path / "obs.hdf5")
    assert_paired(steps, pl.col("state").struct["place"].arr.first())
    assert shape_of(steps) == [(7, "terminated"), (3, "terminated" if done_mode else "truncated"), (6, "terminated")]
    assert steps.filter("mask/valid")["episode"].unique().to_list() == [10]
