"""[T, N] chunks that are already saved, in a list or a folder."""

from collections import namedtuple
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.formats.samples import quiet, said, shape_of

pytestmark = [quiet, pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")]


def rollout(seed, ticks=60, lanes=5, ends=0.04):
    """Each lane walks on from a random start, which it goes back to after an end."""
    rng = np.random.default_rng(seed)
    done, obs = rng.random((ticks, lanes)) < ends, np.zeros((ticks + 1, lanes, 2))
    obs[0] = rng.random((lanes, 2))
    for tick in range(ticks):
        obs[tick + 1] = np.where(done[tick, :, None], 0, obs[tick]) + rng.random((lanes, 2))
    reward, value = 1 + rng.random((2, ticks, lanes))
    return {"obs": obs[:-1], "reward": reward, "value": value, "terminated": done, "truncated": done & False}


def cut(buffer, *edges):
    return [{name: array[a:b] for name, array in buffer.items()} for a, b in pairwise([0, *edges, None])]


def saved(folder, chunks):
    folder.mkdir()
    for number, chunk in enumerate(chunks, 8):
        np.savez(folder / f"chunk-{number}.npz", **chunk)
    return folder


def total(steps):
    return sorted(tj.episodes(steps)["length"])


@pytest.mark.parametrize("seed", range(8))
def test_random_chunks_give_the_table_of_the_whole_buffer(tmp_path, seed):
    rng = np.random.default_rng(seed)
    whole = rollout(seed, 30, lanes=1 + seed % 4, ends=0.2)
    chunks = cut(whole, *np.sort(rng.choice(np.arange(1, 30), 5, replace=False)))
    expected = tj.as_steps(whole, layout="time_major")
    assert_frame_equal(tj.read(saved(tmp_path / "run", chunks), layout="continued"), expected)
    expected = tj.as_steps(whole, layout="time_major", autoreset="next_step")
    assert_frame_equal(tj.as_steps(chunks, layout="continued", autoreset="next_step"), expected)


@pytest.mark.parametrize("form", ["last_value", "next_value", "longer"])
def test_chunks_with_their_own_bootstraps_give_the_loops_advantages(tmp_path, form):
    chunks = cut(rollout(0), 20, 45)
    for number, chunk in enumerate(chunks):
        values = np.vstack([chunk["value"], np.full(5, 10.0 + number)])
        goes_on, chunk["own"] = ~chunk["terminated"], np.zeros_like(values)
        for t in reversed(range(len(goes_on))):
            chunk["own"][t] = (
                chunk["reward"][t] + 0.9 * goes_on[t] * (values[t + 1] + 0.8 * chunk["own"][t + 1]) - values[t]
            )
        chunk["own"] = chunk["own"][:-1]
        chunk |= {"last_value": {form: values[-1]}, "next_value": {form: values[1:]}, "longer": {"value": values}}[form]
    steps = tj.read(saved(tmp_path / "run", chunks)).with_columns(tj.gae(0.9, 0.8))
    np.testing.assert_allclose(steps["advantage"], steps["own"], atol=1e-4)
    assert total(steps) == total(tj.as_steps(rollout(0))) and steps["iteration"].max() == 2


def test_states_tell_consecutive_chunks_from_separate_runs(tmp_path):
    Transition = namedtuple("Transition", rollout(0))
    steps, notes = said(lambda: tj.as_steps(Transition(**chunk) for chunk in cut(rollout(0), 20, 40)))
    assert_frame_equal(steps, tj.as_steps(rollout(0)))
    assert len(notes) == 1 and "layout='separate'" in notes[0]
    seeds = [rollout(seed) for seed in range(3)]
    assert total(tj.read(saved(tmp_path / "seeds", seeds))) == sorted(
        n for run in seeds for n in total(tj.as_steps(run))
    )


def test_a_chunk_that_does_not_follow_is_named():
    with pytest.warns(tj.TrajframeWarning, match="chunk 2 does not follow"):
        steps = tj.as_steps([*cut(rollout(0), 30), *cut(rollout(1), 30)])
    assert total(steps) == sorted(total(tj.as_steps(rollout(0))) + total(tj.as_steps(rollout(1))))


@pytest.mark.parametrize("in_files", [False, True])
def test_where_nothing_tells_the_warning_names_both_choices(tmp_path, in_files):
    chunks = cut({"reward": np.ones((10, 2)), "done": np.arange(20).reshape(10, 2) >= 18}, 4)
    read, source = (tj.read, saved(tmp_path / "run", chunks)) if in_files else (tj.as_steps, chunks)
    with pytest.warns(tj.TrajframeWarning, match="layout='continued'.*layout='separate'"):
        assert total(read(source)) == [10, 10]
    assert total(read(source, layout="continued")) == [10, 10]
    assert total(read(source, layout="separate")) == [4, 4, 6, 6]


def test_start_flags_end_the_episodes_of_the_chunk_before():
    starts = np.zeros((6, 2), bool)
    starts[0], starts[3, 0] = True, True
    steps = tj.as_steps(cut({"rewards": np.ones((6, 2)), "episode_starts": starts}, 3))
    assert shape_of(steps) == [(3, "terminated"), (3, "unfinished"), (6, "unfinished")]


def test_chunks_that_differ_cannot_be_continued():
    with pytest.raises(tj.TrajframeError, match="chunk 1 cannot go on from chunk 0"):
        tj.as_steps([rollout(0), rollout(1, lanes=3)], layout="continued")


def test_episodes_with_a_batch_axis_of_one_stay_episodes():
    episode = {"obs": np.zeros((3, 1, 2)), "reward": np.ones((3, 1)), "done": np.zeros((3, 1))}
    with pytest.warns(tj.TrajframeWarning, match="layout='episodes'.*layout='continued'"):
        assert total(tj.as_steps([episode, episode])) == [3, 3]
    assert total(tj.as_steps([episode, episode], layout="episodes")) == [3, 3]
    assert total(tj.as_steps([episode, episode], layout="continued")) == [6]


def test_convert_and_check_take_chunks_as_read_does(tmp_path):
    chunks, expected = cut(rollout(0), 20, 40), total(tj.as_steps(rollout(0)))
    folder = saved(tmp_path / "ppo", chunks)
    tj.convert(folder, tmp_path / "from_files")
    tj.convert(chunks, tmp_path / "from_list")
    assert total(tj.read(tmp_path / "from_files", run="ppo")) == total(tj.read(tmp_path / "from_list")) == expected
    assert "error" not in tj.check(folder)["severity"]


@pytest.mark.parametrize(("first", "expected"), [(0, [3, 4, 0, 1, 2]), (1, [3, 4, 0, 1, 2]), (None, [0, 1, 0, 1, 2])])
def test_a_buffers_own_counter_tells_where_its_episodes_began(first, expected):
    step = np.arange(3, 8) if first is None else np.array([3, 4, 0, 1, 2]) + first
    buffer = {"reward": np.ones(5), "done": np.array([0, 1, 0, 0, 1]), "step": step}
    steps = tj.as_steps({name: np.c_[array, array] for name, array in buffer.items()})
    assert steps.filter(pl.col("episode") % 2 == 0)["step"].to_list() == expected


def test_masks_with_a_row_more_tell_of_the_step_before_them():
    masks = np.ones((6, 2, 1))
    masks[2] = 0
    buffer = {"obs": np.ones((6, 2, 4)), "rewards": np.ones((5, 2, 1))}
    assert shape_of(tj.as_steps(buffer | {"masks": masks})) == [(2, "terminated")] * 2 + [(3, "unfinished")] * 2
    with pytest.raises(tj.TrajframeError, match="Leave out its first row"):
        tj.as_steps(buffer | {"done": 1 - masks})


def test_a_buffer_that_has_wrapped_is_read_from_its_pointer():
    reward = np.array([[4.0, 4], [5, 5], [2, 2], [3, 3]])
    steps = tj.as_steps({"reward": reward, "done": reward == 3, "pos": 2, "full": True})
    assert steps.filter(pl.col("episode") % 2 == 0).select("step", "reward").rows() == [(1, 2), (2, 3), (0, 4), (1, 5)]


@pytest.mark.slow
def test_the_buffer_of_recurrent_ppo_after_training():
    contrib = pytest.importorskip("sb3_contrib")
    from stable_baselines3.common.env_util import make_vec_env

    model = contrib.RecurrentPPO(
        "MlpLstmPolicy", make_vec_env("CartPole-v1", 2, seed=0), n_steps=64, n_epochs=1, seed=0
    )
    buffer = model.learn(128).rollout_buffer
    with pytest.warns(tj.TrajframeWarning, match="time-out"):
        steps = tj.as_steps(buffer)
    firsts = buffer.observations[buffer.episode_starts.reshape(-1) == 1]
    assert sorted(steps.filter(step=0)["state"].to_list()) == sorted(firsts.tolist())
