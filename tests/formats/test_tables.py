from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.formats.samples import CORE, EXPECTED, quiet, shape_of

pytestmark = quiet
THEIRS = EXPECTED.select(obs="state", action="action", r="reward", done="done")
ARRAYS = {column.name: column.to_numpy() for column in THEIRS}
EPISODES = [{name: array[rows] for name, array in ARRAYS.items()} for rows in (slice(3), slice(3, 5))]
Transition = namedtuple("Transition", THEIRS.columns)

TABLES = {
    "polars": THEIRS,
    "lazy": THEIRS.lazy(),
    "lists": THEIRS.with_columns(pl.col("obs").arr.to_list()),
    "arrow": THEIRS.to_arrow(),
    "pandas": pd.DataFrame(ARRAYS | {"obs": list(ARRAYS["obs"])}, index=[5, 4, 3, 2, 1]),
    "pandas text": pd.DataFrame(ARRAYS | {"obs": [str(row) for row in ARRAYS["obs"]]}),
    "pandas index": pd.DataFrame(ARRAYS | {"obs": list(ARRAYS["obs"]), "ep": [0, 0, 0, 1, 1]}).set_index("ep"),
    "arrays": ARRAYS,
    "columns of shape (T, 1)": ARRAYS | {name: ARRAYS[name][:, None] for name in ("action", "r", "done")},
    "python lists": THEIRS.to_dict(as_series=False),
    "episodes": EPISODES,
    "episodes without flags": [{name: episode[name] for name in ("obs", "action", "r")} for episode in EPISODES],
    "episodes with one flag": [episode | {"done": True} for episode in EPISODES],
    "episode tables": [THEIRS[:3].drop("done"), THEIRS[3:].drop("done")],
    "steps": THEIRS.to_dicts(),
    "episodes of named tuples": [[Transition(*row) for row in part.rows()] for part in (THEIRS[:3], THEIRS[3:])],
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table(kind):
    assert_frame_equal(tj.as_steps(TABLES[kind]).select(CORE), EXPECTED.select(CORE))


def test_a_steps_table_comes_back_as_it_is():
    steps = tj.collect("Pendulum-v1", n_episodes=2).with_columns(label=pl.lit("12"))
    for table in (steps, steps.filter(pl.col("step") > 0)):
        assert_frame_equal(tj.as_steps(table), table)


def test_episodes_with_a_final_observation_and_parts():
    episode = {
        "observations": {"a": np.arange(3), "b": (np.eye(3), np.arange(3))},
        "rewards": [1, 2],
        "truncations": [0, 1],
        "id": 4,
    }
    steps = tj.as_steps([episode, episode])
    assert shape_of(steps) == [(2, "truncated")] * 2
    assert steps["final_state"][1] == {"a": 2, "b": {"0": [0, 0, 1], "1": 2}}


@pytest.mark.parametrize(
    ("table", "message"), [("a.csv", "tj.read"), ([1, 2], "holds int"), ([], "no rows"), ({"x": [1]}, "rewards")]
)
def test_what_is_no_table_is_refused(table, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.as_steps(table)


def buffer(seed=0, steps=30, lanes=4):
    random = np.random.default_rng(seed)
    floats = {name: random.normal(size=(steps, lanes)).astype(np.float32) for name in ("rewards", "values", "logprobs")}
    return floats | {
        "obs": random.normal(size=(steps, lanes, 3)),
        "actions": random.integers(2, size=(steps, lanes)).astype(np.float32),
        "dones": (random.random((steps, lanes)) < 0.2).astype(np.float32),
        "row": np.arange(steps * lanes).reshape(steps, lanes),
        "next_done": np.arange(lanes) % 2,
        "next_value": random.normal(size=(1, lanes)).astype(np.float32),
        "next_obs": random.normal(size=(lanes, 3)),
    }


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_cleanrl_buffer_gives_the_advantages_of_its_backward_loop(lanes):
    held = buffer(lanes=lanes)
    expected, carried = np.zeros((30, lanes)), 0
    following, goes_on = held["next_value"][0], 1 - held["next_done"]
    for t in reversed(range(30)):
        carried = held["rewards"][t] + 0.9 * goes_on * (following + 0.8 * carried) - held["values"][t]
        expected[t], following, goes_on = carried, held["values"][t], 1 - held["dones"][t]
    steps = tj.as_steps(held, columns={"start": "dones"})
    np.testing.assert_allclose(
        steps.with_columns(tj.gae(0.9, 0.8)).sort("row")["advantage"], expected.reshape(-1), atol=1e-5
    )
    assert steps["action"].dtype == pl.Int64
    first_rows = steps.filter(pl.col("row") < lanes).sort("row")
    assert (first_rows["step"] == 0).to_list() == held["dones"][0].astype(bool).tolist()
    assert steps.filter(pl.col("row") == 29 * lanes)["final_state"].to_list() == [held["next_obs"][0].tolist()]


def test_dones_in_a_buffer_is_not_guessed():
    with pytest.raises(tj.TrajframeError, match="first row, as in CleanRL, or its last"):
        tj.as_steps(buffer())
    steps = tj.as_steps(buffer(), columns={"done": "dones"}).sort("row")
    assert steps["done"].to_list() == buffer()["dones"].reshape(-1).astype(bool).tolist()


def test_next_step_resets_are_noticed_and_can_be_removed():
    count = np.stack([np.arange(7) % 3, np.arange(7) % 4], axis=1)
    held = {"obs": count[..., None], "value": count + 10.0, "reward": count != [2, 3], "truncated": count == [1, 2]}
    with pytest.warns(tj.TrajframeWarning, match="next_step"):
        tj.as_steps(held)
    steps = tj.as_steps(held, autoreset="next_step")
    assert steps["reward"].min() == 1 and steps["state"].arr.first().to_list() == steps["step"].to_list()
    finals = steps.filter("truncated").select("final_state", "final_value")
    assert finals.rows() == [([2], 12), ([3], 13), ([2], 12), (None, None)]


def test_a_saved_buffer_with_one_more_state_and_an_unflagged_first_row(tmp_path):
    starts = [[0, 0], [0, 0], [1, 1]]
    np.savez(tmp_path / "a.npz", obs=np.arange(8).reshape(4, 2), rewards=np.ones((3, 2)), episode_starts=starts)
    steps = tj.read(tmp_path / "a.npz", time_limit=2)
    assert shape_of(steps) == [(2, "truncated")] * 2 + [(1, "unfinished")] * 2
    assert steps["final_state"].drop_nulls().to_list() == [6, 7]


def test_a_steps_info_tells_a_time_out_and_odd_objects_become_text():
    steps = tj.as_steps([{"r": 1, "done": True, "info": {"TimeLimit.truncated": True, "z": 1j}}])
    assert steps.select("truncated", "info/z").row(0) == (True, "1j")


def test_a_buffer_of_mismatched_shapes_is_refused():
    with pytest.raises(tj.TrajframeError, match=r"values has shape \(30,\)"):
        tj.as_steps(buffer() | {"values": np.zeros(30)}, columns={"start": "dones"})
