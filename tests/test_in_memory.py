"""Whether a table in memory is read as it stands or imported does not depend on the verb or its other options."""

import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj

pytestmark = pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")


def two_episodes(**columns):
    """Of three steps and of two, each with a reward of 1 and a value of 10."""
    return pl.DataFrame({"reward": 1.0, "value": 10.0, "state": 0.0, "action": [0, 1, 0, 1, 0], **columns})


def recomputed(table, out, **options):
    return tj.read(tj.recompute(table, out, gamma=1, lam=1, **options))


def estimated(table, **options):
    def coin(states, actions):
        return np.full(len(states), math.log(0.5))

    table = table.with_columns(logprob=math.log(0.5))
    return tj.estimate(table, coin, gamma=1, method="is", **options)["estimate"].item()


@pytest.mark.parametrize("options", [{}, {"time_limit": 500}])
@pytest.mark.parametrize("kind", [pl.DataFrame.lazy, pl.DataFrame.to_arrow, lambda t: t.rename({"state": "obs"})])
def test_episodes_without_flags_are_unfinished(kind, options, tmp_path):
    table = two_episodes(episode=["a", "a", "a", "b", "b"])
    with pytest.warns(tj.TrajframeWarning, match="stands in"):
        assert recomputed(kind(table), tmp_path, **options)["advantage"].to_list() == [3, 2, 1, 2, 1]
    assert tj.describe(table, **options)["unfinished"].item() == 2


@pytest.mark.filterwarnings("ignore:.*not reliable")
@pytest.mark.parametrize("options", [{}, {"time_limit": 500}, {"time_limit": 3}, {"reward": "r"}])
def test_steps_that_count_from_one_give_an_estimate(options):
    table = two_episodes(step=[1, 2, 3, 1, 2], done=[0, 0, 1, 0, 1])
    assert estimated(table.rename({"reward": options.get("reward", "reward")}), **options) == pytest.approx(2.5)


@pytest.mark.filterwarnings("ignore:.*not reliable")
@pytest.mark.parametrize("options", [{}, {"time_limit": 500}, {"time_limit": 3}])
@pytest.mark.parametrize("keys", [{"episode": [0, 0, 0, 1, 1]}, {"step": [0, 1, 2, 0, 1]}, {"step": [1, 2, 3, 1, 2]}])
def test_episodes_without_flags_give_an_estimate(keys, options):
    with pytest.warns(tj.TrajframeNote, match="(?i)no flag"):
        assert estimated(two_episodes(**keys), **options) == pytest.approx(2.5)


@pytest.mark.parametrize("options", [{}, {"time_limit": 500}])
def test_a_collected_table_without_its_first_steps_gives_no_estimate(options):
    with pytest.raises(tj.TrajframeError, match="step 0"):
        estimated(tj.collect("CartPole-v1", n_episodes=2).filter(pl.col("step") > 0), **options)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"done": [0, 0, 1, 0, 1]}, {"time_limit": 3}),
        ({"terminated": [0, 0, 0, 0, 1]}, {"time_limit": 3}),
        ({"terminated": [0, 0, 0, 0, 1], "episode": [0, 0, 0, 1, 1]}, {"time_limit": 3}),
        ({"done": [0, 0, 1, 0, 1], "timeouts": [0, 0, 1, 0, 0]}, {}),
        ({"done": [0, 0, 1, 0, 1], "late": [0, 0, 1, 0, 0]}, {"columns": {"truncated": "late"}}),
        ({"done": ["no", "no", "yes", "no", "yes"]}, {"time_limit": 3}),
    ],
)
def test_a_time_out_is_found_however_it_is_told(columns, options, tmp_path):
    table = two_episodes(**columns, final_value=20.0)
    assert recomputed(table, tmp_path, **options)["advantage"].to_list() == [13, 12, 11, -8, -9]
    assert tj.describe(table, **options)["terminated", "truncated"].row(0) == (1, 1)


def test_a_column_that_only_sounds_like_a_counter_refuses_nothing():
    table = two_episodes(done=[0, 0, 1, 0, 1], timestep=[0, 4, 8, 0, 4])
    with pytest.warns(tj.TrajframeWarning, match="importing failed"):
        assert tj.describe(table)["mean_return"].item() == 2.5


def test_recompute_reads_flags_as_the_estimators_do(tmp_path):
    assert recomputed(two_episodes(done=[0, 0, 2, 0, 2]), tmp_path / "a")["returns"].to_list() == [3, 2, 1, 2, 1]
    with pytest.raises(tj.TrajframeError, match="done is null"):
        recomputed(two_episodes(done=[0, None, 0, 0, 1]), tmp_path / "b")


def test_an_end_without_flags_is_never_guessed_in_silence():
    table = two_episodes(episode=[0, 0, 0, 1, 1], done=[0, 0, None, 0, 1])
    with pytest.warns(tj.TrajframeWarning, match="done is null at the end of 1 episode"):
        tj.fit_critic(table, gamma=0.5, updates=1)


@pytest.mark.parametrize(
    "state",
    [
        np.arange(5),
        np.arange(20, dtype=np.uint8).reshape(5, 2, 2),
        np.arange(20.0).reshape(5, 2, 2),
        pl.DataFrame({"cell": np.arange(5), "place": np.ones((5, 2))}).to_struct(),
    ],
)
def test_the_nulls_of_to_numpy_are_read_back(state):
    table = two_episodes(state=state, truncated=[0, 0, 1, 0, 0], terminated=0, iteration=[0, None, 1, 1, 1])
    table = table.with_columns(word=pl.Series(["a", None, "b", "c", "d"]), won=pl.Series([None, True] * 2 + [False]))
    steps = tj.as_steps(table.with_columns(final_state=pl.when(truncated=1).then("state")))
    steps = steps.with_columns(final_value=pl.when("truncated").then("value")).drop("logprob")
    assert steps["final_state"].null_count() == 4
    assert_frame_equal(tj.as_steps(tj.to_numpy(steps)).drop("logprob"), steps)


def test_a_mask_is_kept_in_lists_of_episodes_and_in_buffers():
    score = np.ma.array([7, 8], mask=[True, False])
    episode = {"rewards": [1, 1], "terminated": True, "score": score}
    assert tj.as_steps([episode, episode])["score"].to_list() == [None, 8, None, 8]
    buffer = {"rewards": np.ones((2, 2)), "terminated": np.ones((2, 2)), "score": np.ma.stack([score, score])}
    assert tj.as_steps(buffer)["score"].to_list() == [None, 8, None, 8]


def test_a_final_value_or_state_of_nan_is_a_missing_one(tmp_path):
    table = two_episodes(truncated=[0, 0, 1, 0, 1], final_value=[math.nan] * 4 + [20], final_state=math.nan)
    with pytest.warns(tj.TrajframeWarning, match="1 episode ends without"):
        assert table.select(tj.gae(1, 1))["advantage"].to_list() == [3, 2, 1, 12, 11]
    with pytest.warns(tj.TrajframeWarning, match="1 episode ends without"):
        assert recomputed(tj.write(table, tmp_path / "a"), tmp_path / "b")["advantage"].to_list() == [3, 2, 1, 12, 11]
    assert tj.with_values(table, lambda states: states)["final_value"].null_count() == 5
    assert table.select(tj.next_state())["next_state"].to_list() == [0, 0, None, 0, None]
