import polars as pl
import pytest
from hypothesis import given
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import episode, random_run, tables
from trajframe.table.boundaries import with_keys


@given(tables())
def test_each_column_matches_a_loop_over_the_episodes(steps):
    expected = []
    for (run, number), own in sorted(steps.sort("step").partition_by("run", "episode", as_dict=True).items()):
        first, last = own.row(0, named=True), own.row(-1, named=True)
        ending = "terminated" if last["terminated"] else "truncated" if last["truncated"] else "unfinished"
        facts = (ending, last["done"] and first["step"] == 0, last["iteration"], None, first["iteration"])
        expected.append((run, number, len(own), pytest.approx(sum(own["reward"])), *facts, own["reward"].to_list()))
    assert tj.episodes(steps, rewards=pl.col("reward")).rows() == expected


def test_the_bare_columns_are_enough():
    table = tj.episodes(pl.DataFrame({"reward": [1, 2, 4, 8, 16], "done": [1, 1, 0, 1, 0]}))
    assert table.select("length", "episode_return", "ending", "complete").rows() == [
        (1, 1, "terminated", True),
        (1, 2, "terminated", True),
        (2, 12, "terminated", True),
        (1, 16, "unfinished", False),
    ]


def test_episodes_that_began_in_an_earlier_iteration_or_have_holes_are_not_complete():
    steps = random_run([6, 3, 3], batch=4)
    assert tj.episodes(steps.filter(iteration=1))["complete"].to_list() == [False, False]
    assert tj.episodes(steps.filter(pl.int_range(12) != 2))["complete"].to_list() == [False, True, True]


def test_a_null_reward_makes_the_return_unknown():
    assert tj.episodes(episode([1, None]))["episode_return"].to_list() == [None]


def test_lazy_in_lazy_out_reading_only_what_is_needed(tmp_path):
    steps = random_run([5, 2, 7])
    steps.sample(fraction=1, shuffle=True, seed=0).write_parquet(tmp_path / "steps.parquet")
    aggregations = {"last": pl.col("value").last(), "discounted": tj.returns(0.9).first()}
    lazy = tj.episodes(pl.scan_parquet(tmp_path / "steps.parquet"), **aggregations)
    assert "PROJECT 10/14 COLUMNS" in lazy.explain()
    assert_frame_equal(lazy.collect(), tj.episodes(steps, **aggregations))
    assert tj.episodes(steps[:0]).schema == tj.episodes(steps).schema


def test_mistakes_are_explained():
    with pytest.raises(tj.TrajframeError, match=r"tj\.scan"):
        tj.episodes("runs")
    with pytest.raises(tj.TrajframeError, match="aggregation"):
        tj.episodes(episode([1]), top=max)


@pytest.mark.parametrize(
    ("columns", "episodes", "steps"),
    [
        ({"done": [1, 1, 0, 1]}, [0, 1, 2, 2], [0, 0, 0, 1]),
        ({"step": [3, 3, 4, 0]}, [0, 1, 1, 2], [3, 3, 4, 0]),
        ({"episode": [7, 2, 7, 2]}, [7, 2, 7, 2], [0, 0, 1, 1]),
        ({"run": ["a", "b", "a", "b"], "truncated": [True, False, False, False]}, [0, 0, 1, 0], [0, 0, 0, 1]),
    ],
)
def test_missing_keys_are_worked_out(columns, episodes, steps):
    keyed = with_keys(pl.LazyFrame(columns)).collect()
    assert (keyed["episode"].to_list(), keyed["step"].to_list()) == (episodes, steps)
    assert keyed.select("run", "done", "terminated", "truncated").null_count().row(0) == (0, 0, 0, 0)


@pytest.mark.parametrize("steps", [[0, 1, 1, 3], [0, 1, 1, 4, 4, 5], [0, None, 2], [0, 0.5, 2]])
def test_a_repeat_or_a_null_does_not_make_up_for_a_hole(steps):
    table = pl.DataFrame({"episode": 0, "step": steps, "reward": 1}, strict=False)
    table = table.with_columns(done=pl.col("step") == pl.max("step"))
    assert tj.episodes(table)["complete"].to_list() == [False]
    with pytest.warns(tj.TrajframeWarning, match="1 episode with a hole.*episode 0"):
        assert tj.describe(table).select("incomplete", "mean_return").row(0) == (1, None)


def test_two_logs_that_share_episode_numbers_are_not_taken_for_long_episodes():
    log = pl.DataFrame({"episode": [0, 0, 1, 1], "reward": 1.0, "done": [False, True] * 2})
    assert tj.episodes(pl.concat([log, log]))["complete"].to_list() == [False, False]
    with pytest.warns(tj.TrajframeWarning, match="2 episodes"):
        tj.describe(pl.concat([log, log]))
