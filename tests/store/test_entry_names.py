"""`state_names` and `action_names`, from each way of storing a run to `unnest_state`."""

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from trajframe.analysis.reshape import choice_labels, entry_labels
from trajframe.store.runs import stored_runs

NAMES = {"state_names": ["x", "v", "angle", "spin"], "action_names": ["left", "done"]}
STEPS = pl.DataFrame({"state": [[0.0, 1.0], [2.0, 3.0]], "action": [0, 1], "cost": [0, 0], "done": [False, True]})


def info_of(folder):
    (run,) = stored_runs(folder)
    return run.info


def names_of(folder):
    return {key: getattr(info_of(folder), key) for key in NAMES}


def test_collected_names_are_kept_by_later_verbs_and_name_the_columns(tmp_path):
    steps = tj.collect("CartPole-v1", "random", n_episodes=2, out=tmp_path / "a", **NAMES).collect()
    tj.convert(tmp_path / "a", tmp_path / "b")
    tj.recompute(tmp_path / "b", tmp_path / "c", gamma=0.9, workers=1, critic="fit")
    run = tj.write(steps, tmp_path / "d", info=tmp_path / "c")
    assert names_of(run) == NAMES
    for flat in (tj.unnest_state(run), tj.unnest_state(steps, run)):
        assert flat["angle"].to_list() == steps["state"].arr.get(2).to_list()
    assert choice_labels(info_of(run), "action", pl.Int64) == {0: "left", 1: "done"}
    assert tj.unnest_state(run, column="action").equals(steps)


def test_a_resumed_run_keeps_its_names(tmp_path):
    run = tj.train("CartPole-v1", n_iterations=1, batch_steps=64, tuned=False, out=tmp_path, **NAMES)
    tj.train(resume=run, n_iterations=2, state_names=tuple(NAMES["state_names"]))
    assert names_of(run) == NAMES
    with pytest.raises(tj.TrajframeError, match="keeps its state_names"):
        tj.train(resume=run, n_iterations=3, state_names=list("abcd"))


def test_a_recorder_checks_names_before_it_claims_a_run(tmp_path):
    with pytest.raises(tj.TrajframeError, match="one for each choice"):
        tj.Recorder(gym.make("CartPole-v1"), tmp_path, action_names=list("abc"))
    assert not list(tmp_path.iterdir())
    with tj.Recorder(gym.make("CartPole-v1"), tmp_path, **NAMES) as env:
        env.reset(seed=0)
        env.step(0)
    assert names_of(env.path) == NAMES


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x"], "1 name, and state has 2 entries"),
        ("x,y", "1 name, and state has 2 entries"),
        (["x", "x"], "'x' twice"),
        (["x", "reward"], "'reward', which is a column"),
        (["x", "cost"], "'cost', which is a column"),
        (["x", ""], "none of them empty"),
        ({"x", "y"}, "must be a list"),
        ([0, 1], "must be a list"),
        ({"goal": ["x", "y"]}, "no Dict"),
    ],
)
def test_names_that_do_not_fit_are_refused(tmp_path, names, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.write(STEPS, tmp_path, state_names=names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ({"goal": np.array(["x", "y"])}, ["state_grid_0_0", "state_grid_0_1", "x", "y"]),
        (list("abcd"), list("abcd")),
    ],
)
def test_a_dict_state_is_named_in_order_or_by_key(tmp_path, names, columns):
    state = pl.DataFrame({"grid": np.array([[[0, 1]]]), "goal": np.array([[2, 3]])}).to_struct()
    run = tj.write(pl.DataFrame({"state": state, "done": [True]}), tmp_path, state_names=names)
    assert tj.unnest_state(run).select(columns).row(0) == (0, 1, 2, 3)


def test_inherited_names_go_when_the_state_changes(tmp_path):
    run = tj.write(STEPS, tmp_path / "a", state_names=["x", "y"])
    with pytest.warns(tj.TrajframeNote, match="no longer fit"):
        narrow = tj.write(STEPS.with_columns(pl.col("state").list.head(1)), tmp_path / "b", info=run)
    assert info_of(narrow).state_names is None
    assert info_of(tj.write(tj.unnest_state(run), tmp_path / "c", info=run)).state_names is None


def test_runs_that_name_their_entries_differently_are_not_unnested_together(tmp_path):
    tj.write(STEPS, tmp_path, name="a", state_names=["x", "y"])
    tj.write(STEPS, tmp_path, name="b", state_names=["y", "x"])
    with pytest.raises(tj.TrajframeError, match="different names"):
        tj.unnest_state(tmp_path)


def test_stored_names_come_before_a_known_tasks():
    def labels(**names):
        return entry_labels(
            tj.RunInfo(env="MountainCar-v0", **names), "state", pl.Array(pl.Float32, 2), known_tasks=True
        )

    assert labels() == {"state_0": "position", "state_1": "velocity"}
    assert labels(state_names=["x", "v"]) == {"state_0": "x", "state_1": "v"}
