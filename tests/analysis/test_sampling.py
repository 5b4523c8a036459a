import re
import warnings
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.analysis.tables import counting, store
from tests.running import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:windows left out")
TWO_RUNS = pl.concat([counting([3, 1, 4], run="b"), counting([2, 5], run="a", endings=["truncated", "unfinished"])])
SHUFFLED = TWO_RUNS.sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.parametrize("steps", [TWO_RUNS, SHUFFLED, SHUFFLED.lazy()])
def test_by_episode_maps_each_key_to_its_rows_in_step_order(steps):
    episodes = tj.by_episode(steps)
    assert list(episodes) == [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("b", 2)]
    assert len(episodes) == 5
    for (run, episode), rows in episodes.items():
        assert type(rows) is type(steps)
        assert_frame_equal(rows.lazy().collect(), TWO_RUNS.filter(run=run, episode=episode))
    assert not any(key in episodes for key in [("a", 2), ("a", -1), ("c", 0), ("a", "0"), ("a", 0.5), 0, None])
    with pytest.raises(TypeError):
        episodes["a", 0] = TWO_RUNS


def test_a_bare_tables_episodes_come_from_done_and_go_by_number():
    episodes = tj.by_episode(pl.DataFrame({"reward": [0, 1, 2, 3], "done": [1, 1, 0, 1]}))
    assert [episodes[np.int64(number)]["reward"].to_list() for number in range(3)] == [[0], [1], [2, 3]]
    assert len(tj.by_episode(TWO_RUNS.clear())) == 0


def test_sample_episodes_keeps_whole_episodes_whatever_the_row_order():
    sample = tj.sample_episodes(TWO_RUNS, 3, seed=1)
    keys = sample.select("run", "episode").unique()
    assert keys.height == 3
    assert_frame_equal(sample, TWO_RUNS.join(keys, ["run", "episode"], how="semi", maintain_order="left"))
    assert_frame_equal(tj.sample_episodes(SHUFFLED.lazy(), 3, seed=1).collect(), sample, check_row_order=False)


def test_sample_episodes_does_not_favour_long_ones():
    steps = counting([1, 50])
    drawn = Counter(tj.sample_episodes(steps, 1, seed=seed).height for seed in range(100))
    assert 30 < drawn[1] < 70


def test_sample_episodes_can_keep_to_complete_ones():
    assert tj.sample_episodes(TWO_RUNS, 4, seed=0, complete=True).height == 10
    with pytest.raises(tj.TrajframeError, match="5 complete episodes from a table that has 4"):
        tj.sample_episodes(TWO_RUNS, 5, seed=0, complete=True)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 3))
def test_windows_are_those_of_each_episode_alone(lengths, length, stride):
    steps = counting(lengths)
    episodes = [rows["action"].to_list() for rows in steps.partition_by("episode")]
    expected = [rows[t : t + length] for rows in episodes for t in range(0, len(rows) - length + 1, stride)]
    found = tj.windows(steps.reverse().lazy(), length, stride=stride).collect()
    assert found["action"].to_list() == expected
    assert found["step"].to_list() == [steps["step"][window[0]] for window in expected]
    assert tj.to_numpy(found)["state"].shape == (len(expected), length, 2)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_padded_windows_are_each_episodes_slices_filled_with_zeros(lengths, length, stride, is_left):
    steps = counting(lengths).with_columns(pl.col("action") + 1)
    slices = [
        rows[max(t + 1 - length, 0) : t + 1] if is_left else rows[t : t + length]
        for rows in steps.partition_by("episode")
        for t in (range(len(rows))[::-stride][::-1] if is_left else range(0, len(rows), stride))
    ]
    widths = [(length - len(rows), 0) if is_left else (0, length - len(rows)) for rows in slices]
    found = tj.to_numpy(tj.windows(steps.reverse().lazy(), length, stride=stride, pad="left" if is_left else True))
    assert found["action"].tolist() == [
        np.pad(rows["action"], width).tolist() for rows, width in zip(slices, widths, strict=True)
    ]
    assert (found["mask"] == (found["action"] > 0)).all()
    assert found["step"].tolist() == [rows["step"][0] for rows in slices]
    assert (found["state"][..., 0] == np.maximum(found["action"] - 1, 0)).all()


@pytest.mark.parametrize("pad", [True, "left"])
def test_padding_suits_each_type_and_leaves_real_nulls_alone(pad):
    steps = pl.DataFrame({"done": [True], "text": ["a"], "pair": [[1, 2]], "gap": pl.Series([None], dtype=pl.Float32)})
    image = pl.Series(np.full((1, 2, 1), 7, np.uint8))
    steps = steps.with_columns(state=pl.DataFrame({"image": image, "goal": [3]}).to_struct(), nothing=None)
    found = tj.windows(steps, 2, pad=pad).drop("run", "episode", "step")
    real, padding = found.explode(pl.all()).sort("mask", descending=True).drop("mask").iter_slices(1)
    assert_frame_equal(real, steps)
    assert padding.row(0) == (False, None, None, 0, {"image": [[0], [0]], "goal": 0}, None)
    assert tj.windows(steps.clear(), 2, pad=pad).schema["mask"] == pl.Array(pl.Boolean, 2)


@pytest.mark.parametrize("steps", [TWO_RUNS, SHUFFLED.lazy()])
def test_unpadded_windows_say_once_how_many_episodes_they_left_out(steps):
    with pytest.warns(tj.TrajframeNote, match="left out 3 of 5 episodes.*pad=True") as notes:
        tj.windows(steps, 4).lazy().select("action").collect()
    assert len(notes) == 1
    with warnings.catch_warnings(action="error"):
        tj.windows(steps, 1).lazy().collect()
        assert tj.windows(steps, 4, pad=True).lazy().collect().height == TWO_RUNS.height


@pytest.mark.slow
def test_the_manuals_recipe_gives_returns_to_go_in_a_data_loader(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/editing.md").read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(ROOT)
    names = {}
    exec(recipe, names)
    batches = list(torch.utils.data.DataLoader(names["sequences"], batch_size=256, shuffle=True))
    states, actions, returns, times, mask = (
        np.concatenate([batch[name] for batch in batches])
        for name in ["state", "action", "returns", "step", "state_mask"]
    )
    steps = tj.read("data/cartpole/lam95-s0").join(
        tj.episodes(tj.read("data/cartpole/lam95-s0")).filter("complete").select("episode", "length"), on="episode"
    )
    assert (states.shape, states.dtype, returns.dtype) == ((steps.height, 20, 4), np.float32, np.float32)
    # CartPole pays 1 a step, so the return to go is the number of steps that are left.
    expected = steps.select("step", pl.col("length") - pl.col("step"), "action", pl.col("state").arr.get(0)).rows()
    assert sorted(zip(times[:, -1], returns[:, -1], actions[:, -1], states[:, -1, 0], strict=True)) == sorted(expected)
    assert (mask.sum(axis=1) == np.minimum(times[:, -1] + 1, 20)).all()
    assert not states[~mask].any()


def test_windows_cross_neither_a_hole_nor_a_run():
    holed = counting([5]).filter(pl.col("step") != 2)
    sequel = counting([6], run="b").filter(step=5)
    assert tj.windows(pl.concat([holed, sequel]), 2)["action"].to_list() == [[0, 1], [3, 4]]


def test_every_column_of_a_real_run_rides_along_in_windows():
    steps = tj.collect("Blackjack-v1", "random", n_episodes=20, max_episode_steps=30).with_columns(
        extra=None, pair=pl.concat_list("step", 1)
    )
    found = tj.windows(steps, 2)
    assert found.columns == steps.columns
    assert found.height == steps.height - 20
    assert found["pair"][0].to_list() == [[0, 1], [1, 1]]
    assert tj.windows(steps.lazy(), 2).filter(step=0).select(pl.len()).collect().item() == (found["step"] == 0).sum()
    assert tj.windows(steps, 100).schema["state"] == pl.Array(steps.schema["state"], 100)


def actions(batches):
    return [batch["action"].to_list() for batch in batches]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_minibatches_give_every_row_once_in_an_order_set_by_the_seed(is_lazy):
    steps = counting([103]).lazy() if is_lazy else counting([103])
    with warnings.catch_warnings(action="error"):
        batches = actions(tj.minibatches(steps, 10, seed=0))
    assert list(map(len, batches)) == [10] * 10 + [3]
    assert sorted(np.concatenate(batches)) == list(range(103))
    assert batches == actions(tj.minibatches(steps, 10, seed=0)) != actions(tj.minibatches(steps, 10, seed=1))
    assert actions(tj.minibatches(steps, 10, seed=0, drop_last=True)) == batches[:-1]


def test_minibatches_say_how_far_they_shuffle_and_do_not_depend_on_chunks():
    steps = counting([1003])
    in_chunks = pl.concat([rows.lazy() for rows in steps.iter_slices(37)])
    with pytest.warns(tj.TrajframeNote, match="shuffles 100 rows at a time"):
        whole, cut = (actions(tj.minibatches(t, 8, seed=0, buffer_rows=100)) for t in (steps.lazy(), in_chunks))
    assert whole == cut
    assert list(map(len, whole)) == [8] * 125 + [3]
    assert sorted(np.concatenate(whole)) == list(range(1003))
    assert 8 < max(whole[0]) < 100


def test_minibatches_of_a_source_visit_its_files_in_random_order(tmp_path):
    for name in "abcdef":
        store(counting([50]).with_columns(**{name: 1}), tmp_path, name)
    with pytest.warns(tj.TrajframeNote):
        passes = [pl.concat(tj.minibatches(tmp_path, 10, seed=seed, buffer_rows=20)) for seed in range(4)]
    assert_frame_equal(passes[0].sort("run", "step"), tj.read(tmp_path))
    assert len({rows["run"][0] for rows in passes}) > 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: tj.windows(TWO_RUNS, 0),
        lambda: tj.windows("runs/", 2),
        lambda: tj.windows(TWO_RUNS, 2, pad="middle"),
        lambda: tj.windows(TWO_RUNS.with_columns(mask=True), 2, pad=True),
        lambda: tj.minibatches(TWO_RUNS, 2.5, seed=0),
        lambda: tj.minibatches(TWO_RUNS.lazy(), 8, seed=0, buffer_rows=4),
        lambda: tj.sample_episodes(TWO_RUNS, -1, seed=0),
    ],
)
def test_bad_arguments_are_refused_at_once(call):
    with pytest.raises(tj.TrajframeError):
        call()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_windows_that_cannot_fit_in_memory_are_refused_before_any_is_made(is_lazy):
    steps = pl.DataFrame({"state": np.zeros((100, 1000), np.uint8), "episode": 0})
    with pytest.raises(tj.TrajframeError, match=r"need at least [\d,.]+ GB.*tj\.Sampler"):
        tj.windows(steps.lazy() if is_lazy else steps, 10**9, pad=True).lazy().collect()


def test_lazy_windows_need_room_only_for_the_columns_that_are_kept(monkeypatch):
    monkeypatch.setattr("trajframe.analysis.sampling._memory_bytes", lambda: 1000)
    steps = pl.LazyFrame({"state": np.zeros((3, 1000), np.uint8), "reward": [1, 2, 3], "episode": 0})
    assert tj.windows(steps, 2).select("reward").collect()["reward"].to_list() == [[1, 2], [2, 3]]
    with pytest.raises(tj.TrajframeError, match="Sampler"):
        tj.windows(steps, 2).collect()
