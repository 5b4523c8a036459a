from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators import reference
from tests.estimators.reference import each_row, episode, random_run, tables, unit

is_silent = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")


def family(gamma, lam=0.8, **mask):
    both = tj.vtrace(gamma, lam=lam, target_logprob=pl.col("logprob") / 2, **mask).struct
    return [
        tj.gae(gamma, lam, **mask),
        tj.lambda_returns(gamma, lam, **mask),
        tj.td_error(gamma, **mask),
        tj.nstep_returns(2, gamma, **mask),
        both.field("value_target"),
        both.field("advantage").alias("vtrace"),
        tj.returns(gamma, bootstrap=True, **mask),
        tj.geometric_cumsum("reward", gamma, **mask),
    ]


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeWarning", "ignore::trajframe.TrajframeNote")
@given(tables(), st.one_of(unit, st.just("discount")), unit, st.integers(0, 2**32))
def test_every_estimator_passes_over_masked_rows(steps, gamma, lam, seed):
    chosen = np.random.default_rng(seed).random(steps.height) < 0.6
    steps = steps.with_columns(
        pl.col("final_value").fill_null(0.5), chosen=chosen, target_logprob=pl.col("logprob") / 2
    )

    def expected(estimate, cuts=True):
        return each_row(
            steps, lambda rows: estimate(reference.chosen_only([rows[0] | {"chosen": True}, *rows[1:]])), cuts=cuts
        )

    advantage = expected(partial(reference.gae, gamma=gamma, lam=lam))
    columns = [
        advantage,
        advantage + steps["value"].to_numpy(),
        expected(lambda rows: reference.gae(rows[:1], gamma, 1)),
        expected(lambda rows: reference.returns(rows[:2], gamma, bootstrap=True)),
        expected(partial(reference.vtrace, gamma=gamma, lam=lam, rho_max=1, c_max=1)),
        expected(partial(reference.returns, gamma=gamma, bootstrap=True), cuts=False),
        expected(partial(reference.returns, gamma=gamma), cuts=False),
    ]
    found = steps.select(family(gamma, lam, mask="chosen"))
    assert_allclose(found.filter(chosen).to_numpy(), np.column_stack(columns)[chosen], atol=1e-9)
    assert set(found.filter(~chosen).null_count().row(0)) == {np.count_nonzero(~chosen)}


@pytest.mark.parametrize("gamma", [0.9, [0.5, 0.9]])
@is_silent
def test_a_mask_of_every_row_changes_nothing_and_one_of_none_gives_nulls(gamma):
    steps = random_run([3, 1, 5], batch=4)
    plain = steps.select(family(gamma))
    assert_frame_equal(steps.select(family(gamma, mask=pl.lit(1))), plain)
    assert_frame_equal(steps.with_columns(reward=0).select(family(gamma, mask=pl.lit(False))), plain.clear(9))
    assert_frame_equal(steps.clear().select(family(gamma, mask="done")), plain.clear())


@is_silent
def test_a_masked_row_needs_no_numbers_and_its_reward_goes_to_the_choice_before():
    steps = episode([None, 0, None, 0, 8], [None, 1, np.nan, 2, None], chosen=[0, 1, 0, 1, 0])
    assert steps.select(tj.lambda_returns(0.5, 1, mask="chosen")).to_series().to_list() == [None, 4, None, 8, None]


def test_a_reward_before_any_choice_is_told_of():
    steps = pl.concat(episode([reward, 1], number=n, chosen=[False, n < 2]) for n, reward in enumerate([0, 5, 0]))
    with pytest.warns(tj.TrajframeWarning, match="in 2 episodes, a masked row has a reward before any chosen row"):
        assert steps.select(tj.returns(1, mask="chosen")).to_series().drop_nulls().to_list() == [1, 1]


@is_silent
def test_a_reward_just_after_a_batch_cut_is_counted_by_the_final_value():
    steps = episode([0, 5, 1], chosen=[1, 0, 1], iteration=[0, 1, 1]).with_columns(final_value=pl.Series([7, None, 0]))
    assert steps.select(tj.gae(1, 1, mask="chosen")).to_series().to_list() == [7, None, 1]


def test_without_a_final_value_the_last_chosen_rows_value_stands_in():
    steps = episode([1, 0], [4, None], ending="truncated", chosen=[1, 0])
    with pytest.warns(tj.TrajframeWarning, match="stands in"):
        assert steps.select(tj.lambda_returns(0.5, 1, mask="chosen")).to_series().to_list() == [3, None]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "no column 'chosen'"),
        ({"chosen": [True, None]}, "chosen is null on 1"),
        ({"chosen": [0.5, 1.0]}, "true and false"),
        ({"chosen": ["user", "assistant"]}, "true and false"),
        ({"chosen": [[True], [True]]}, "true and false"),
        ({"chosen": [True, True], "reward": [1, None]}, "reward is null on 1"),
    ],
)
def test_a_bad_mask_is_refused(columns, message):
    with pytest.raises(tj.TrajframeError, match=message):
        episode(**{"reward": [1, 1]} | columns).select(tj.gae(1, 1, mask="chosen"))
