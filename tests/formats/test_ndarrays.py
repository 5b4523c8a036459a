import io
import zipfile

import h5py
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet, said, shape_of
from trajframe.formats import limits

pytestmark = quiet
STATES = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.fixture(params=[30, limits.CHUNK_BYTES], autouse=True)
def chunks_of_any_size(request, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", request.param)


def read_npz(folder, time_limit=None, **arrays):
    np.savez_compressed(folder / "a.npz", **arrays)
    return tj.read(folder / "a.npz", time_limit=time_limit)


def read_hdf5(folder, arrays, **options):
    with h5py.File(folder / "a.hdf5", "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return tj.read(folder / "a.hdf5", **options)


def test_stable_baselines(tmp_path):
    arrays = {
        "obs": np.asfortranarray(STATES),
        "actions": np.ones((6, 1), int),
        "rewards": np.arange(6, dtype=">f8"),
        "episode_starts": np.arange(6) % 4 == 0,
    }
    steps = read_npz(tmp_path, 4, **arrays, episode_returns=[6, 9])
    assert shape_of(steps) == [(4, "truncated"), (2, "terminated")] and steps["action"].dtype == pl.Int64
    assert steps["state"].to_list() == STATES.tolist() and steps["state"].dtype == pl.Array(pl.Float32, 2)
    with pytest.warns(tj.TrajframeWarning, match="do not add up"):
        read_npz(tmp_path, **arrays, episode_returns=[6, 90])


@pytest.mark.parametrize("rewards", [{}, {"rews": np.ones((2, 3))}])
def test_baselines_gail(tmp_path, rewards):
    steps = read_npz(
        tmp_path, 3, obs=STATES.reshape(2, 3, 2), acs=np.zeros((2, 3, 1), np.float32), ep_rets=[3, 3], **rewards
    )
    assert (
        shape_of(steps.with_columns(reward=0)) == [(3, "truncated")] * 2 and steps["state"].to_list() == STATES.tolist()
    )
    assert steps["reward"].to_list() == [1 if rewards else None] * 6 and steps["action"].dtype == pl.Array(
        pl.Float32, 1
    )


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_imitation_with_its_pickled_infos(tmp_path):
    arrays = {"obs": STATES, "acts": [0, 1, 1, 0], "rews": [1.0, 2, 3, 4], "indices": [3], "terminal": [True, False]}
    steps, notes = said(lambda: read_npz(tmp_path, 3, **arrays, infos=np.array([Trap()] * 4)))
    assert shape_of(steps) == [(3, "truncated"), (1, "unfinished")] and "skipped infos" in notes[0]
    assert steps["state"].to_list() == STATES[[0, 1, 2, 4]].tolist()
    assert steps["final_state"].to_list() == [None, None, [6, 7], [10, 11]]


def test_pickled_states_are_refused(tmp_path):
    with pytest.raises(tj.TrajframeError, match="obs is pickled"):
        read_npz(tmp_path, obs=np.array([Trap()]), rewards=[1], done=[1])


def test_arrays_of_unequal_length_are_refused(tmp_path):
    with pytest.raises(tj.TrajframeError, match=r"actions has shape \(5,\), but there are 6 steps"):
        read_npz(tmp_path, actions=np.zeros(5), rewards=np.zeros(6), done=np.zeros(6))


def test_a_header_that_overstates_its_array_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("rewards.npy", header.getvalue())
    with pytest.raises(tj.TrajframeError, match="damaged"):
        tj.read(tmp_path / "a.npz")


def test_d4rl(tmp_path):
    arrays = {
        "observations": STATES,
        "next_observations": STATES + 2,
        "actions": np.zeros((6, 3), np.float32),
        "rewards": np.ones((6, 1), np.float32),
        "terminals": np.array([0, 1, 0, 0, 0, 0], np.float32)[:, None],
        "infos/action_log_probs": -np.arange(6.0),
        "infos/qpos": STATES,
        "infos/label": list("abcdef"),
        "metadata/algorithm": "SAC",
        "metadata/policy/bias": np.zeros(6),
    }
    steps = read_hdf5(tmp_path, arrays | {"timeouts": np.arange(6) == 4})
    assert shape_of(steps) == [(2, "terminated"), (3, "truncated"), (1, "unfinished")]
    assert steps["final_state"].to_list() == [None, [4, 5], None, None, [10, 11], [12, 13]]
    assert steps["logprob"].to_list() == [0, -1, -2, -3, -4, -5] and steps.columns[16:] == ["infos/label", "infos/qpos"]
    assert read_hdf5(tmp_path, arrays, time_limit=3).equals(steps)


def test_hdf5_groups_are_parts_of_the_state(tmp_path):
    steps = read_hdf5(tmp_path, {"obs/arm": STATES, "obs/goal": np.arange(6), "reward": np.ones(6)}, time_limit=6)
    assert steps["state"][1] == {"arm": [2, 3], "goal": 1}


def test_hdf5_that_points_elsewhere_or_claims_too_much_is_refused(tmp_path):
    with pytest.raises(tj.TrajframeError, match="another file"):
        read_hdf5(tmp_path, {"rewards": h5py.ExternalLink("other.hdf5", "/x")})
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("rewards", (10**11,), "f4", chunks=(1000,))
    with pytest.raises(tj.TrajframeError, match="times its own size"):
        tj.read(tmp_path / "b.h5")


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_a_whole_scalar_action_is_int64_whatever_it_was_saved_as(tmp_path, dtype):
    steps = read_npz(tmp_path, actions=np.array([0, 1], dtype), rewards=[1, 1], done=[0, 1])
    assert steps["action"].dtype == pl.Int64
