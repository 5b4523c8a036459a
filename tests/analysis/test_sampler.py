import multiprocessing
import os
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

import trajframe as tj
from tests.analysis.tables import counting
from tests.ragged_tables import ragged_table, ragged_tables, slow_stretches
from tests.running import ROOT
from trajframe.analysis.feeding import building, loading

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning", "error::trajframe.TrajframeNote")
TRANSITIONS = ["state", "action", "reward", "terminated", "next_state"]
OFFSETS = st.integers(-3, 3) | st.lists(st.integers(-3, 3), min_size=1, max_size=3)


def slow_rows(steps, columns, pad):
    """What a sampler should offer, row by row."""
    for stretch in slow_stretches(steps):
        final = stretch[-1]["final_state"]
        states = [row["state"] for row in stretch] + ([] if final is None else [final])
        for now in range(len(stretch)):
            found, is_whole = {}, True
            for name, offsets in columns.items():
                values, origin = (states, now + 1) if name == "next_state" else ([row[name] for row in stretch], now)
                wanted = [origin + offset for offset in np.atleast_1d(offsets)]
                mask = [0 <= place < len(values) for place in wanted]
                window = np.array([values[min(max(place, 0), len(values) - 1)] for place in wanted])
                if pad == "zero":
                    window[np.logical_not(mask)] = 0
                is_list, is_whole = isinstance(offsets, list), is_whole and all(mask)
                found[name] = window if is_list else window[0]
                if offsets != 0:
                    found[f"{name}_mask"] = mask if is_list else mask[0]
            if (pad or is_whole) and ("next_state" not in columns or now + 1 < len(states)):
                yield found


@given(
    ragged_tables(),
    st.dictionaries(st.sampled_from(["state", "next_state", "action", "done"]), OFFSETS, min_size=1),
    st.sampled_from(["edge", "zero", None]),
    st.sampled_from([5, 100]),
)
def test_the_sampler_agrees_with_a_slow_loop(steps, columns, pad, chunk_rows):
    expected = list(slow_rows(steps, columns, pad))
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "rows_within", lambda *_: chunk_rows)
        patch.setattr("trajframe.analysis.feeding.sampler._MOST_LISTED_ROWS", chunk_rows)
        if not expected:
            with pytest.raises(tj.TrajframeError, match="no row has"):
                tj.Sampler(steps, columns, pad=pad)
            return
        sampler = tj.Sampler(steps, columns, pad=pad)
    assert_equal(list(sampler), expected)
    assert_equal(sampler[:], {name: [row[name] for row in expected] for name in expected[0]})


@pytest.mark.parametrize(("pad", "padding"), [("edge", "reset"), ("zero", "zero")])
def test_stacks_are_those_of_gymnasiums_wrapper(pad, padding):
    bare = gym.make("CartPole-v1")
    env, rows, stacks = gym.wrappers.FrameStackObservation(bare, 4, padding_type=padding), [], []
    for seed in range(2):
        stack, done = env.reset(seed=seed)[0], False
        while not done:
            following, _, done, *_ = env.step(0)
            rows.append((stack[-1].tolist(), following[-1].tolist() if done else None, done))
            stacks.append((stack, stack := following))
    steps = pl.DataFrame(rows, ["state", "final_state", "done"], orient="row")
    batch = tj.Sampler(steps, {"state": range(-3, 1), "next_state": range(-3, 1)}, pad=pad)[:]
    assert_array_equal(np.stack([batch["state"], batch["next_state"]], 1), stacks)


def test_a_folder_a_query_a_table_and_a_cache_give_the_same_batches(tmp_path):
    runs, names = tmp_path / "runs", [*TRANSITIONS, "run"]
    for seed, name in enumerate("ba"):
        tj.collect("CartPole-v1", n_episodes=3, out=runs, name=name, seed=seed)
    steps = tj.read(runs)
    expected = tj.to_numpy(steps.with_columns(tj.next_state()).sort("run", "episode", "step").select(names))
    for source in (runs, tj.scan(runs), steps, steps.reverse(), steps.to_arrow()):
        for cache in (None, runs / "cache"):
            sampler = tj.Sampler(source, names, cache=cache)
            for name, values in sampler[:].items():
                assert_array_equal(values, expected[name], strict=True)
            assert_equal(sampler.sample(9), tj.Sampler(steps, names).sample(9))


def test_images_stay_uint8_and_dicts_stay_dicts(tmp_path):
    frames = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    state = pl.DataFrame({"camera": frames[:3], "arm": [{"angle": 0.5 * t} for t in range(3)]}).to_struct()
    final = {"camera": frames[3].ravel().tolist(), "arm": {"angle": 1.5}}
    steps = pl.DataFrame({"state": state, "final_state": [None, None, final], "done": [0, 0, 1]})
    row = tj.Sampler(steps, {"next_state": [0, 1]}, pad="zero", cache=tmp_path)[-1]["next_state"]
    assert_array_equal(row["camera"], np.stack([frames[3], 0 * frames[3]]), strict=True)
    assert row["arm"]["angle"].tolist() == [1.5, 0]
    assert type(row["camera"]) is np.ndarray and row["camera"].flags.writeable


def test_another_tools_names_are_understood_and_a_stored_next_state_is_used():
    log = pl.DataFrame({"obs": [1.0, 2], "next_obs": [2.0, 3], "action": 0, "reward": 1, "done": [0, 1]})
    with warnings.catch_warnings(action="ignore", category=tj.TrajframeNote):
        assert tj.Sampler(log, ["state", "next_state"])[:]["next_state"].tolist() == [2, 3]
    steps = counting([2]).with_columns(next_state=pl.col("action") + 7)
    assert tj.Sampler(steps, ["next_state"])[:]["next_state"].tolist() == [7, 8]


def test_rows_without_a_next_state_are_left_out_loudly():
    with pytest.warns(tj.TrajframeNote, match="leaves out 1 row"):
        assert len(tj.Sampler(counting([3], endings=["unfinished"]), TRANSITIONS)) == 2
    with pytest.warns(tj.TrajframeWarning, match="never sees the end of 2 episodes"):
        assert len(tj.Sampler(counting([3, 2]), TRANSITIONS)) == 3
    advised = tj.Sampler(counting([3, 2]), {"state": [0, 1]})[:]
    assert advised["state_mask"][:, 1].tolist() == [True, True, False, True, False]


def test_draws_are_seeded_and_in_proportion_to_the_weights_of_the_rows_on_offer():
    steps = counting([3, 3]).with_columns(weight=pl.Series([0, 1, 99, 3, 0, 99])).reverse()
    for weights, shares in ((None, [0.25, 0.25, 0, 0.25, 0.25]), ("weight", [0, 0.25, 0, 0.75])):
        first, again, other = (
            tj.Sampler(steps, {"action": [0, 1]}, pad=None, weights=weights, seed=seed).sample(20_000)["action"][:, 0]
            for seed in (0, 0, 1)
        )
        assert np.bincount(first) / 20_000 == pytest.approx(shares, rel=0.05)
        assert (first == again).all() and (first != other).any()


STEPS = counting([2, 1])


@pytest.mark.parametrize(
    ("steps", "columns", "options", "message"),
    [
        (STEPS, ["gain"], {}, "needs the column 'gain'"),
        (STEPS, [], {}, "list of names"),
        (STEPS, {"state": []}, {}, "no offsets"),
        (STEPS, {"state": 0.5}, {}, "offset of state must be a whole number"),
        (STEPS, ["state"], {"pad": False}, "pad must be"),
        (STEPS.clear(), ["state"], {}, "no rows"),
        (pl.concat([STEPS, STEPS[1]]), ["state"], {}, "episode 0 has step 1 more than once"),
        (STEPS.with_columns(step=pl.Series([0, None, 0])), ["state"], {}, "step has nulls"),
        (STEPS.with_columns(reward=pl.Series([1.0, None, 0])), ["reward"], {}, "reward has nulls"),
        (STEPS.with_columns(state=pl.Series([[1.0], [None], [0.0]])), ["state"], {}, "state has nulls"),
        (STEPS.with_columns(action_mask=True), {"action": [0, 1], "action_mask": 0}, {}, "would replace"),
        (STEPS.with_columns(w=pl.Series([1, -1, 1])), ["state"], {"weights": "w"}, "at least 0"),
        (STEPS.with_columns(w=np.nan), ["state"], {"weights": "w"}, "at least 0"),
        (STEPS.with_columns(w=0), ["state"], {"weights": "w"}, "add up to 0"),
        (STEPS, ["action"], {"weights": "state"}, "one number"),
    ],
)
def test_bad_input_is_refused_by_name(steps, columns, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.Sampler(steps, columns, **options)


@pytest.mark.parametrize(("rows", "error"), [(3, IndexError), ([0, -4], IndexError), ([True], TypeError)])
def test_only_rows_that_exist_can_be_chosen(rows, error):
    with pytest.raises(error):
        tj.Sampler(STEPS, ["state"])[rows]


def builds(cache):
    return sorted(path for path in cache.iterdir() if path.is_dir())


def test_a_cache_is_used_again_until_the_data_changes(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    steps = ragged_table(0)
    tj.Sampler(steps, ["state"], cache=tmp_path)
    tj.Sampler(steps.reverse().lazy(), {"state": range(3)}, pad="zero", cache=tmp_path)
    assert len(builds(tmp_path)) == 1
    swapped = steps.with_columns(pl.col("state").arr.reverse())
    assert_equal(tj.Sampler(swapped, ["state"], cache=tmp_path)[:], tj.Sampler(swapped, ["state"])[:])
    assert len(builds(tmp_path)) == 2 and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_cache_follows_files_that_change_with_their_name_and_time_kept(tmp_path):
    file, cache = tmp_path / "steps.parquet", tmp_path / "cache"
    runs = {reward: tj.write(STEPS.with_columns(reward=reward), tmp_path / str(reward), name="a") for reward in (1, 2)}
    for reward in (1, 2, 2):
        file.write_bytes(next(runs[reward].glob("*.parquet")).read_bytes())
        os.utime(file, (0, 0))
        assert tj.Sampler(file, ["reward"], cache=cache)[0] == {"reward": reward}
    assert len(builds(cache)) == 2


def test_a_cache_that_is_cut_short_is_built_again_and_a_failed_build_leaves_nothing(tmp_path):
    with pytest.raises(tj.TrajframeError):
        tj.Sampler(pl.concat([STEPS, STEPS]), ["action"], cache=tmp_path)
    assert not list(tmp_path.iterdir())
    pickled = pickle.dumps(tj.Sampler(STEPS, ["action"], cache=tmp_path))
    os.truncate(builds(tmp_path)[0] / "0", 8)
    with pytest.raises(tj.TrajframeError, match="missing or damaged"):
        pickle.loads(pickled)
    assert tj.Sampler(STEPS, ["action"], cache=tmp_path)[:]["action"].tolist() == [0, 1, 2]


def test_a_build_that_another_overtakes_gives_way(tmp_path, monkeypatch):
    write, others = loading.write_arrays, []

    def overtaken(*arguments):
        monkeypatch.undo()
        others.append(tj.Sampler(STEPS.reverse(), ["action"], cache=tmp_path))
        return write(*arguments)

    monkeypatch.setattr(loading, "write_arrays", overtaken)
    assert_equal(tj.Sampler(STEPS, ["action"], cache=tmp_path)[:], others[0][:])
    assert len(builds(tmp_path)) == 1


def test_building_keeps_none_of_the_rows_that_it_has_read(tmp_path, monkeypatch):
    steps = counting([50] * 8).with_columns(state=pl.Series(np.zeros((400, 2500), np.float32)))
    run, held, before = tj.write(steps, tmp_path, name="a-name-too-long-to-inline"), [], pa.total_allocated_bytes()
    monkeypatch.setattr(loading, "rows_within", lambda *_: 50)
    write_index = building._write_index
    monkeypatch.setattr(
        building, "_write_index", lambda *given: held.append(pa.total_allocated_bytes()) or write_index(*given)
    )
    tj.Sampler(run, ["state"], cache=tmp_path)
    assert held[0] - before < steps.estimated_size() / 2


def test_a_cached_sampler_pickles_small_and_works_without_polars(tmp_path):
    sampler = tj.Sampler(counting([5] * 2000), {"action": [0, 1]}, weights="reward", cache=tmp_path)
    assert len(pickled := pickle.dumps(sampler)) < 3000
    program = (
        "import pickle, sys; sampler = pickle.load(sys.stdin.buffer); sampler.sample(1)\n"
        "print(sampler[7]['action'], {'polars', 'pyarrow', 'numba', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], input=pickled, cwd=ROOT) == b"[7 8] set()\n"


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    received, sent = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sent.send(work()))
    process.start()
    try:
        assert received.poll(60), "the forked process hangs"
        return received.recv()
    finally:
        process.kill()
        process.join()


needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")


@needs_fork
def test_forked_workers_draw_batches_of_their_own():
    sampler = tj.Sampler(counting([1000]), ["action"])
    draws = [in_a_fork(lambda: sampler.sample(8)) for _ in range(2)] + [sampler.sample(8)]
    assert len({tuple(batch["action"]) for batch in draws}) == 3


@needs_fork
def test_to_numpy_works_in_a_forked_worker():
    steps = ragged_table(0).with_columns(
        kind=pl.col("run").cast(pl.Categorical),
        nested=pl.when("done").then(pl.struct("state", "final_state", "run")),
        day=pl.when("done").then(pl.col("action").cast(pl.Date)),
    )
    rows = pl.concat([steps, steps], rechunk=False)[3:]
    assert in_a_fork(lambda: repr(tj.to_numpy(rows))) == repr(tj.to_numpy(rows))


@pytest.mark.slow
@pytest.mark.parametrize("start", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_dataloader_gives_every_row_once(start, tmp_path):
    from torch.utils.data import DataLoader

    sampler = tj.Sampler(counting([20, 30]), {"action": 0, "run": 0, "state": range(-1, 1)}, cache=tmp_path)
    batches = list(DataLoader(sampler, 16, shuffle=True, num_workers=2, multiprocessing_context=start, timeout=120))
    assert sorted(action for batch in batches for action in batch["action"].tolist()) == list(range(50))
    assert batches[0]["state"].shape == (16, 2, 2)
    assert all((batch["state"][:, 1, 0] == batch["action"]).all() for batch in batches)


@pytest.mark.slow
@needs_fork
def test_a_dataloaders_workers_draw_anew_in_each_epoch_and_follow_torchs_seed():
    import torch

    sampler = tj.Sampler(counting([1000]), ["action"])
    loader = torch.utils.data.DataLoader(
        [8, 8], None, collate_fn=sampler.sample, num_workers=2, multiprocessing_context="fork"
    )

    def two_epochs():
        torch.manual_seed(0)
        return [tuple(batch["action"]) for _ in range(2) for batch in loader]

    assert len(set(draws := two_epochs())) == 4 and draws == two_epochs()


@pytest.mark.slow
def test_the_offline_example_learns_a_policy_that_beats_its_data():
    from examples import pytorch_offline

    policy = pytorch_offline.train(pytorch_offline.DATA, updates=300)
    stored = tj.episodes(tj.read(pytorch_offline.DATA))["episode_return"].mean()
    assert tj.evaluate(policy, "CartPole-v1", n_episodes=3)["mean_return"] > 2 * stored
