import warnings

import polars as pl
import pytest

import trajframe as tj
from tests.estimators.reference import episode, random_run

NOTE, WARNING = tj.TrajframeNote, tj.TrajframeWarning


def told(query):
    with warnings.catch_warnings(record=True, action="always") as caught:
        query()
    return [(warning.category, str(warning.message)) for warning in caught]


def assert_told_once(query, category, *phrases):
    ((kind, message),) = told(query)
    assert kind is category
    assert all(phrase in message for phrase in phrases), message


@pytest.mark.parametrize("sums", [tj.returns(1), tj.geometric_cumsum("reward", 1)])
def test_sums_that_are_cut_off_say_so_at_each_use(sums):
    steps = pl.concat(random_run([3, 6], run=run, batch=5) for run in "ab")
    assert not told(lambda: steps.select(sums))
    assert_told_once(lambda: steps.filter(iteration=0).select(sums), NOTE, "2 episodes are cut off", "bootstrap=True")
    early = steps.lazy().filter(pl.col("step") < 2, run="a", episode=0)
    assert_told_once(early.select(sums).collect, WARNING, "1 episode is cut off")


def test_episodes_with_and_without_a_final_value_are_counted_apart():
    finals = [3, None, None]
    steps = pl.concat(episode([1, 1], ending="unfinished", number=n, final_value=x) for n, x in enumerate(finals))
    (note, warning) = told(lambda: steps.reverse().select(tj.returns(1)))
    assert (note[0], note[1][:9], warning[0], warning[1][:10]) == (NOTE, "1 episode", WARNING, "2 episodes")


def test_ended_or_bootstrapped_episodes_and_tables_without_flags_get_no_message():
    assert not told(lambda: episode([1, 1], ending="truncated").select(tj.returns(1)))
    assert not told(lambda: episode([1], ending="unfinished", final_value=2).select(tj.returns(1, bootstrap=True)))
    assert not told(lambda: pl.DataFrame({"episode": [0, 1], "reward": 1}).select(tj.returns(1)))


@pytest.mark.parametrize("estimator", [tj.returns(1), tj.gae(1, 1), tj.vtrace(1, target_logprob="logprob")])
def test_groups_are_told_of_once_and_each_episode_counts_once(estimator):
    steps = random_run([1, 4, 7, 9])
    assert_told_once(lambda: steps.group_by("step").agg(estimator), WARNING, "3 episodes")
    assert_told_once(steps.lazy().select(estimator.over("step")).collect, WARNING, "3 episodes")


@pytest.mark.parametrize("estimator", [tj.gae(0.9, 0.9), tj.td_error(0.9), tj.nstep_returns(2, 0.9)])
def test_batch_cuts_without_their_iteration_get_a_warning(estimator):
    steps = random_run([2, 9, 3, 1], batch=4)
    assert not told(lambda: steps.select(estimator))
    for without in (steps.drop("iteration"), steps.with_columns(iteration=None)):
        assert_told_once(without.lazy().select(estimator).collect, WARNING, "inside 2 episodes", "iteration")
    assert not told(lambda: steps.drop("iteration").with_columns(final_value=0.0).select(estimator))
    assert not told(lambda: random_run([2, 9]).drop("iteration").select(estimator))
