import errno
import os
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import random_run
from trajframe.store.files import RunExists, atomic_file
from trajframe.store.writer import RunWriter, new_runs

STEPS = random_run([3, 2])
INFOS = [tj.RunInfo(run="a"), tj.RunInfo(run="b")]


def fill(writers, status="finished"):
    for writer in writers:
        writer.add(STEPS.to_arrow())
        writer.close(status)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_new_runs_appear_together_and_clear_what_a_kill_left(tmp_path):
    killed = new_runs(tmp_path, INFOS)
    fill(killed.__enter__())
    assert len(names(tmp_path)) == 2
    assert not list(tmp_path.rglob("*.parquet"))
    with new_runs(tmp_path, INFOS) as writers:
        fill(writers)
    assert names(tmp_path) == ["a", "b"]
    assert tj.runs(tmp_path).select("steps", "status").rows() == [(5, "finished")] * 2


def test_a_name_taken_meanwhile_undoes_the_other_runs(tmp_path):
    with pytest.raises(RunExists) as caught, new_runs(tmp_path, INFOS) as writers:
        fill(writers)
        fill([RunWriter.create(tmp_path, tj.RunInfo(), name="b")], "failed")
    assert caught.value.path == tmp_path / "b"
    assert names(tmp_path) == ["b"]
    assert tj.runs(tmp_path)["status"].item() == "failed"


def test_a_block_goes_on_after_its_own_files(tmp_path):
    for block in (1, 2, 1):
        fill([RunWriter(tmp_path, INFOS[0], first_part=7, block=block)])
    assert names(tmp_path) == [f"part-000007-{end}.parquet" for end in ("0001-000000", "0001-000001", "0002-000000")]


@pytest.mark.parametrize("status", ["finished", "failed", "interrupted", None])
def test_copies_keep_the_status_of_a_run(tmp_path, status):
    fill([RunWriter.create(tmp_path / "runs", tj.RunInfo(gamma=0.9))], status)
    for copy in (tj.convert, tj.recompute):
        assert tj.runs(copy(tmp_path / "runs", tmp_path / copy.__name__))["status"].item() == (status or "unfinished")


def failing(code, after=lambda *_: None):
    def call(*arguments):
        after(*arguments)
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize(
    ("name", "quirk"),
    [("fsync", failing(errno.EINVAL)), ("link", failing(errno.EEXIST, os.link)), ("link", failing(errno.EPERM))],
)
def test_a_mount_with_a_quirk_is_written_to_and_nothing_is_replaced(tmp_path, monkeypatch, name, quirk):
    monkeypatch.setattr(os, name, quirk)
    run = tj.write(STEPS, tmp_path)
    with pytest.raises(tj.TrajframeError, match="cannot write"), atomic_file(run / "part-000000.parquet") as other:
        other.write_text("something else")
    assert names(run) == ["part-000000.parquet"]
    assert_frame_equal(tj.read(run).select("episode", "reward"), STEPS.select("episode", "reward"))


def test_a_disk_that_fails_to_sync_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(tj.TrajframeError, match="cannot write"):
        tj.write(STEPS, tmp_path)
    assert not names(tmp_path)


def test_a_tilde_is_a_home_only_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert tj.write(STEPS, "~/runs") == tmp_path / "home" / "runs" / "a"
    with pytest.raises(tj.TrajframeError, match="nothing is at '~runs'"):
        tj.read("~runs")
    assert tj.write(STEPS, "~runs") == Path("~runs/a")
    assert_frame_equal(tj.read("~runs"), tj.read("~/runs"))


@pytest.mark.parametrize("name", ["loop", "loop/runs", "x" * 300, "nul\0"], ids=["loop", "beyond", "long", "nul"])
def test_an_impossible_path_is_the_users_mistake(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(tj.TrajframeError):
        tj.read(tmp_path / name)
    with pytest.raises(tj.TrajframeError):
        tj.write(STEPS, tmp_path / name)


@pytest.mark.parametrize(
    ("verb", "message"),
    [
        (lambda: tj.train("CartPole-v1", out="s3://bucket/runs"), "training needs a path on this machine"),
        (lambda: tj.train(resume="gs://bucket/runs/a"), "needs a path on this machine"),
        (lambda: tj.collect("CartPole-v1", n_episodes=1, out="https://127.0.0.1/runs"), "cannot write to https"),
        (lambda: tj.write(random_run([2]), "hf://datasets/lab/rollouts"), "cannot write to hf"),
        (lambda: tj.convert(random_run([2]), "az://box/a-v0", to="minari"), "Minari dataset needs a path"),
        (lambda: tj.write(random_run([2]), "ftp://127.0.0.1/runs"), "ftp:// is not supported"),
        (lambda: tj.read("s3://key:word@bucket/runs"), "^an address cannot hold credentials"),
    ],
)
def test_what_cannot_work_remotely_is_refused_before_any_request(verb, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("trajframe.store.remote.service")
    with pytest.raises(tj.TrajframeError, match=message):
        verb()
    assert not list(tmp_path.iterdir())
