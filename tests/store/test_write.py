import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import episode, random_run
from trajframe.store import write, writer
from trajframe.store.runs import stored_runs
from trajframe.table.schema import COLUMNS


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(write, "FILE_BYTES", 20_000)
    monkeypatch.setattr(writer, "FILE_BYTES", 10_000)
    with pl.Config(streaming_chunk_size=300):
        yield


def test_the_bare_six_are_stored_in_the_full_format(tmp_path):
    columns = {"state": [[0.0, 1], [2, 3], [4, 5]], "action": [0, 1, 0], "reward": [1, 2, 4], "done": [1, 0, 1]}
    bare = pl.DataFrame(columns | {"logprob": -1.0, "value": 0.5, "note": "mine"}, strict=False)
    folder = tj.write(bare, tmp_path, name="bare", info=tj.RunInfo(env="Mine-v0", seed=3))
    stored = tj.read(folder)
    assert (folder, stored.columns) == (tmp_path / "bare", [*COLUMNS, "note"])
    assert stored.schema["state"] == pl.Array(pl.Float64, 2)
    assert stored.select("episode", "step", "terminated", "env").rows()[1:] == [
        (1, 0, False, "Mine-v0"),
        (1, 1, True, "Mine-v0"),
    ]
    assert_frame_equal(stored.select(tj.gae(0.9, 0.9)), bare.select(tj.gae(0.9, 0.9)))
    assert tj.runs(folder).select("seed", "status").row(0) == (3, "finished")


@pytest.mark.parametrize("shuffle", [False, True])
def test_files_hold_whole_episodes_of_one_run(tmp_path, small_files, shuffle):
    lengths = np.random.default_rng(0).integers(1, 40, 60)
    steps = pl.concat([random_run(lengths, run=run, seed=seed) for seed, run in enumerate("ab")])
    steps.sample(fraction=1, shuffle=shuffle, seed=0).write_parquet(tmp_path / "in.parquet", row_group_size=200)
    out = tj.write(pl.scan_parquet(tmp_path / "in.parquet"), tmp_path / "out")
    assert out == tmp_path / "out"
    assert_frame_equal(tj.read(out).select(steps.columns), steps)
    files = list(out.rglob("*.parquet"))
    assert len(files) > 4
    assert all(tj.episodes(pl.read_parquet(file))["complete"].all() for file in files)


def test_an_episode_over_the_memory_budget_continues_in_later_files(tmp_path, small_files, monkeypatch):
    monkeypatch.setattr(write, "MEMORY_BUDGET", 50_000)
    steps = random_run([5, 3000, 5])
    steps.write_parquet(tmp_path / "in.parquet", row_group_size=200)
    (run,) = stored_runs(tj.write(pl.scan_parquet(tmp_path / "in.parquet"), tmp_path / "out"))
    holders = [part for part in run.parts if 1 in pl.read_parquet(part.path)["episode"]]
    assert len(holders) > 1
    assert {part.footer.split_episodes for part in holders} == {(1,)}
    assert_frame_equal(tj.read(run.folder).select(steps.columns), steps)


def test_unknown_endings_stay_unknown_and_final_arrays_become_lists(tmp_path):
    steps = random_run([2]).with_columns(pl.col("final_state").list.to_array(2), terminated=None, truncated=None)
    stored = tj.read(tj.write(steps, tmp_path))
    assert stored["terminated"].to_list() == [None, None]
    assert stored.schema["final_state"] == pl.List(pl.Float32)
    assert stored["final_state"].to_list() == steps["final_state"].to_list()


def test_an_empty_table_is_an_empty_run(tmp_path):
    assert tj.read(tj.write(random_run([2])[:0], tmp_path)).shape == (0, len(COLUMNS))


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (episode([1] * 4)[[0, 1, 3]], {}, "hole: step 2"),
        (episode([1] * 4)[[0, 1, 1, 3]], {}, "step 1 more than once"),
        (episode([1]).with_columns(step=0.5), {}, "whole numbers"),
        (episode([1]).with_columns(reward=pl.lit("one")), {}, "cannot store reward"),
        (pl.DataFrame({"reward": [1]}), {}, "no done"),
        (pl.concat([episode([1]), episode([1], run="../b")]), {}, "cannot name a run"),
    ],
)
def test_a_refused_table_leaves_nothing(tmp_path, steps, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.write(steps, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_never_touched(tmp_path):
    tj.write(episode([1]), tmp_path)
    with pytest.raises(tj.TrajframeError, match="already exists"):
        tj.write(episode([2]), tmp_path)
    assert tj.read(tmp_path)["reward"].to_list() == [1]


@pytest.mark.parametrize("name", ["done", "terminated"])
def test_a_nan_flag_is_null_and_ends_nothing(tmp_path, name):
    steps = pl.DataFrame({"episode": 0, "step": [0, 1, 2], "reward": 1, name: [np.nan, np.nan, 1]})
    stored = tj.read(tj.write(steps, tmp_path))
    assert stored[name].to_list() == [None, None, True]
    assert stored.select(tj.returns(1))["returns"].to_list() == [3, 2, 1]


def test_a_step_after_done_is_stored_with_a_warning(tmp_path):
    with pytest.warns(tj.TrajframeWarning, match="run 'a', episode 0, a row is done although"):
        folder = tj.write(episode([1, 2, 4], done=[False, True, True]), tmp_path)
    assert tj.read(folder)["done"].to_list() == [False, True, True]


def test_the_source_folder_lends_its_provenance_under_a_new_id(tmp_path):
    space = {"type": "Discrete", "n": 2, "start": 0}
    for name, gamma in {"a": 0.9, "b": 0.5}.items():
        tj.write(random_run([2, 3], run=name), tmp_path / "in", info=tj.RunInfo(gamma=gamma, action_space=space))
    steps = tj.read(tmp_path / "in").filter(episode=1)
    one = tj.write(steps.filter(run="a"), tmp_path / "one", name="best", info=tmp_path / "in" / "a")
    both = tj.write(steps.reverse(), tmp_path / "both", info=str(tmp_path / "in"))
    infos = [run.info for folder in (one, both, tmp_path / "in") for run in stored_runs(folder)]
    assert [(info.run, info.gamma) for info in infos[:3]] == [("best", 0.9), ("a", 0.9), ("b", 0.5)]
    assert all(info.action_space == space for info in infos)
    assert len({info.run_id for info in infos}) == 5
    with pytest.raises(tj.TrajframeError, match="none have the name 'c'"):
        tj.write(episode([1], run="c"), tmp_path / "other", info=tmp_path / "in")


@pytest.mark.parametrize("shuffle", [False, True])
def test_runs_merge_under_one_name_with_episodes_of_their_own(tmp_path, small_files, shuffle):
    for run, seed in {"a": 0, "b": 1}.items():
        info = tj.RunInfo(env="Mine-v0", gamma=0.9, seed=seed, tags={"robot": "arm", "day": seed})
        tj.write(random_run(range(1, 41), run=run, seed=seed), tmp_path / run, info=info)
    folders = [tmp_path / "a", tmp_path / "b"]
    steps = tj.read(folders).filter(pl.col("episode") != 7)
    given = pl.concat([steps[:1], steps[1:].sample(fraction=1, shuffle=shuffle, seed=0)])
    (merged,) = stored_runs(tj.write(given.lazy(), tmp_path, name="both", info=folders))
    expected = steps.with_columns(pl.col("episode") + 40 * (pl.col("run") == "b"), run=pl.lit("both"))
    assert_frame_equal(tj.read(merged.folder), expected)
    info = merged.info
    assert (info.env, info.gamma, info.seed, info.tags) == ("Mine-v0", 0.9, None, {"robot": "arm"})
    assert info.history[-1]["source_runs"] == [{"run": "a", "episode_offset": 0}, {"run": "b", "episode_offset": 40}]


def test_merging_values_of_two_discounts_draws_a_warning(tmp_path):
    for run, gamma in {"a": 0.9, "b": 0.5}.items():
        tj.write(random_run([2], run=run), tmp_path / "in", info=tj.RunInfo(gamma=gamma))
    with pytest.warns(tj.TrajframeWarning, match="differ in gamma"):
        merged = tj.write(tj.read(tmp_path / "in"), tmp_path, name="both", info=tmp_path / "in")
    assert tj.runs(merged)["gamma"].item() is None


def test_an_edited_state_loses_its_space_and_another_runs_rows_only_borrow(tmp_path):
    steps = tj.collect("Pendulum-v1", n_episodes=2, out=tmp_path, name="a").collect()
    edited = tj.write(tj.map_state(steps, lambda states: states * 9), tmp_path, name="b", info=tmp_path / "a")
    other = tj.write(tj.collect("Pendulum-v1", n_episodes=1, seed=5), tmp_path, name="c", info=tmp_path / "a")
    infos = [stored_runs(run)[0].info for run in (edited, other)]
    assert [(bool(info.observation_space), bool(info.action_space)) for info in infos] == [(False, True), (True, True)]
    assert tj.check(edited).is_empty()
    assert tj.replay(other, episode=0).method == "states"
