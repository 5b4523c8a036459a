import errno
import json
import os
import shutil

import duckdb
import polars as pl
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import assert_sound
from tests.toy_envs import Counter
from trajframe.store import writer
from trajframe.store.metrics_log import append_metrics, mend_metrics, metrics_path, read_metrics


def store(out, env="CartPole-v1", **options):
    return tj.collect(env, out=out, **{"n_episodes": 4} | options).collect()


def test_the_columns_are_format_1(tmp_path):
    assert list(store(tmp_path).schema.items()) == [
        ("run", pl.String),
        ("episode", pl.Int64),
        ("step", pl.Int32),
        ("state", pl.Array(pl.Float32, 4)),
        ("action", pl.Int64),
        ("reward", pl.Float64),
        ("done", pl.Boolean),
        ("logprob", pl.Float32),
        ("value", pl.Float32),
        ("terminated", pl.Boolean),
        ("truncated", pl.Boolean),
        ("final_state", pl.List(pl.Float32)),
        ("final_value", pl.Float32),
        ("iteration", pl.Int32),
        ("global_step", pl.Int64),
        ("env", pl.String),
    ]


def test_other_tools_read_a_folder_of_runs(tmp_path):
    store(tmp_path, name="a")
    store(tmp_path, name="b", policy="random")
    assert_frame_equal(pl.read_parquet(f"{tmp_path}/"), tj.read(tmp_path))
    tj.train("CartPole-v1", n_steps=100, out=tmp_path, name="c")
    steps, pattern = tj.read(tmp_path), f"{tmp_path}/**/*.parquet"
    assert_frame_equal(pl.read_parquet(pattern), steps)
    assert_frame_equal(pl.DataFrame(pyarrow.dataset.dataset(tmp_path).to_table()), steps)
    assert duckdb.read_parquet(pattern).aggregate("sum(step), count(*)").fetchall() == [
        (steps["step"].sum(), steps.height)
    ]


def test_runs_lists_provenance(tmp_path):
    steps = store(tmp_path, name="it's [a] run*", seed=3, group="g", tags={"lr": "0.1"})
    row = tj.runs(tmp_path).row(0, named=True)
    assert (row["run"], row["env"], row["seed"], row["group"]) == ("it's [a] run*", "CartPole-v1", 3, "g")
    assert (row["steps"], row["status"], row["tags"]) == (steps.height, "finished", {"lr": "0.1"})
    assert row["settings"]["n_episodes"] == 4


def test_runs_that_disagree_on_a_type_lose_that_column_with_a_warning(tmp_path):
    store(tmp_path, name="pole")
    pendulum = store(tmp_path, "Pendulum-v1", name="swing", n_episodes=1)
    with pytest.warns(tj.TrajframeWarning, match="state, action.*pole.*swing.*env= or run="):
        assert "state" not in tj.read(tmp_path).columns
    assert_frame_equal(tj.read(tmp_path, env="Pendulum-v1"), pendulum)
    with pytest.raises(tj.TrajframeError, match="pole, swing"):
        tj.scan(tmp_path, run="typo")


def test_two_runs_of_one_name_are_never_merged(tmp_path):
    store(tmp_path / "x", name="same")
    with pytest.raises(tj.TrajframeError, match="already exists"):
        store(tmp_path / "x", name="same")
    with pytest.raises(tj.TrajframeError, match="is a run"):
        store(tmp_path / "x" / "same")
    shutil.copytree(tmp_path / "x", tmp_path / "y")
    with pytest.raises(tj.TrajframeError, match="two runs are named 'same'"):
        tj.scan(tmp_path)


@pytest.mark.parametrize("name", ["../up", "a/b", "_skipped", ".hidden", "k=v", ""])
def test_a_name_that_readers_would_mistake_is_refused(tmp_path, name):
    with pytest.raises(tj.TrajframeError, match="cannot name a run"):
        store(tmp_path / "runs", name=name)
    assert not list(tmp_path.iterdir())


def test_a_file_that_polars_rewrote_still_reads(tmp_path):
    steps = pl.concat([store(tmp_path / "runs", name="a"), store(tmp_path / "runs", name="b")])
    steps.write_parquet(tmp_path / "both.parquet")
    assert_frame_equal(tj.read(tmp_path / "both.parquet"), steps)
    assert_frame_equal(tj.read(tmp_path / "both.parquet", run="b"), steps.filter(run="b"))


def test_a_newer_format_is_refused_by_name(tmp_path):
    table = store(tmp_path / "runs").to_arrow().replace_schema_metadata({"trajframe": json.dumps({"format": 2})})
    pq.write_table(table, tmp_path / "new.parquet")
    with pytest.raises(tj.TrajframeError, match=r"new\.parquet is in format 2"):
        tj.scan(tmp_path / "new.parquet")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50], lambda data: b"", lambda data: data[:4] + bytes(900) + data[904:]]
)
def test_a_damaged_file_is_named(tmp_path, damage):
    store(tmp_path, name="a")
    path = tmp_path / "a" / "part-000000.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tj.TrajframeError, match=r"part-000000\.parquet"):
        tj.read(tmp_path)


def test_each_file_holds_whole_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_SECONDS", 0)
    store(tmp_path, n_episodes=300, lanes=3)
    parts = [part for part in map(pl.read_parquet, tmp_path.glob("*/*.parquet")) if part.height]
    assert len(parts) > 1
    for part in parts:
        assert_sound(part)
        assert part["done"].sum() == part["episode"].n_unique()


def test_a_full_disk_is_an_error_that_leaves_earlier_files_whole(tmp_path, monkeypatch):
    sync = os.fsync

    def fill_up(descriptor):
        if list(tmp_path.glob("*/*.parquet")):
            raise OSError(errno.ENOSPC, "full")
        sync(descriptor)

    monkeypatch.setattr(writer, "FILE_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(tj.TrajframeError, match=r"No space left.*Free some space"):
        store(tmp_path, Counter, n_episodes=3000, max_episode_steps=9)
    assert [path.name for path in tmp_path.glob("*/*")] == ["part-000000.parquet"]
    assert_sound(tj.read(tmp_path))
    assert tj.runs(tmp_path)["status"].item() == "unfinished"


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tj.TrajframeError, match=r"cannot write.*Not a directory"):
        store(tmp_path / "file" / "runs")


@pytest.mark.parametrize(("tail", "kept"), [('{"iteration": 1, "k', [0]), ('{"iteration": 1}', [0, 1]), ("", [0])])
def test_only_a_torn_last_line_of_metrics_is_ignored(tmp_path, tail, kept):
    metrics_path(tmp_path).parent.mkdir()
    metrics_path(tmp_path).write_text('{"iteration": 0}\n' + tail)
    assert tj.metrics(tmp_path)["iteration"].to_list() == kept
    mend_metrics(tmp_path)
    append_metrics(tmp_path, {"iteration": 2, "kl": float("nan")})
    assert read_metrics(tmp_path) == [*({"iteration": each} for each in kept), {"iteration": 2, "kl": None}]
    metrics_path(tmp_path).write_text("oops\n" + metrics_path(tmp_path).read_text())
    with pytest.raises(tj.TrajframeError, match="line 1"):
        tj.metrics(tmp_path)


@pytest.mark.parametrize(("seed", "shown"), [(None, None), (3, 3), (2**64, str(2**64))])
def test_runs_lists_any_seed(tmp_path, seed, shown):
    seeds = tj.runs(tj.write(pl.DataFrame({"done": [True]}), tmp_path, info=tj.RunInfo(seed=seed)))["seed"]
    assert (seeds.item(), seeds.dtype) == (shown, pl.String if isinstance(shown, str) else pl.Int64)
