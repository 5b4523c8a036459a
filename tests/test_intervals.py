import numpy as np
import pytest
from pytest import approx
from scipy import stats

from trajframe.intervals import (
    difference_interval,
    improvement_interval,
    iqm_interval,
    mean_interval,
    rate_interval,
    t_quantile,
)


def held(intervals, truth):
    return np.mean([low <= truth <= high for low, high, _ in intervals])


def two_modes(quantile):
    is_high = quantile >= 0.5
    return is_high + 0.1 * stats.norm.ppf(2 * quantile - is_high)


@pytest.mark.parametrize(
    ("quantiles", "size", "most"),
    [(stats.norm.ppf, 3, 0.985), (stats.lognorm(1).ppf, 10, 0.99), (stats.expon.ppf, 10, 0.99), (two_modes, 10, 1)],
    ids=["normal", "lognormal", "exponential", "two modes"],
)
def test_intervals_of_few_runs_hold(quantiles, size, most):
    population = quantiles((np.arange(100_000) + 0.5) / 100_000)
    samples = quantiles(np.random.default_rng(0).random((1200, size)))
    pairs = list(zip(samples[:300], samples[300:], strict=False))
    assert 0.9 <= held([mean_interval([x], 0.95) for x in samples], population.mean()) <= most
    assert 0.9 <= held([iqm_interval([x], 0.95) for x in samples[:600]], stats.trim_mean(population, 0.25)) <= most
    assert held([improvement_interval([x], [y], 0.95) for x, y in pairs], 0.5) >= 0.9
    assert held([difference_interval([x + 1], [y], 0.95) for x, y in pairs], 1) >= 0.9


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6, 10, 20, 48, 200])
def test_a_rate_is_held_whatever_it_is(size):
    rates = np.linspace(0, 1, 2001)[:, None]
    chances = stats.binom.pmf(np.arange(size + 1), size, rates)
    outcomes = [1.0 * (np.arange(size) < count) for count in range(size + 1)]
    for interval, truth in [(mean_interval, rates), (iqm_interval, np.clip(2 * rates - 0.5, 0, 1))]:
        low, high = np.array([interval([each], 0.95)[:2] for each in outcomes]).T
        coverage = (chances * ((low <= truth) & (truth <= high))).sum(1)
        assert coverage.min() >= 0.9
        assert size < 10 or interval is iqm_interval or coverage.mean() <= 0.97


@pytest.mark.parametrize("count", [0, 3, 10, 17, 20])
def test_a_rates_interval_is_wilsons(count):
    wilson = stats.binomtest(count, 20).proportion_ci(method="wilson")
    assert rate_interval(1.0 * (np.arange(20) < count), 0.95) == approx(tuple(wilson))


def test_scores_without_skew_get_students_interval_and_others_reach_towards_their_tail():
    even, skewed = (each.ppf(np.linspace(0.01, 0.99, 50)) for each in (stats.norm, stats.expon))
    assert mean_interval([even], 0.9)[:2] == approx(tuple(stats.ttest_1samp(even, 0).confidence_interval(0.9)), 0.01)
    student, (low, high, _) = stats.ttest_1samp(skewed, 0).confidence_interval(), mean_interval([skewed], 0.95)
    assert low == approx(student.low, 0.01) and high > student.high + 0.05
    assert mean_interval([7 - 2 * skewed], 0.95)[:2] == approx((7 - 2 * high, 7 - 2 * low))
    assert t_quantile(0.975, 2.5) == approx(stats.t.ppf(0.975, 2.5), 1e-4)


def test_differences_between_environments_do_not_widen_an_interval():
    scores = np.random.default_rng(0).normal(size=(3, 8))
    near, far = (mean_interval(scores + gap * np.array([[-1], [0], [1]]), 0.95) for gap in (0, 100))
    assert near[:2] == approx(far[:2])


def test_improvement_holds_when_one_group_is_far_more_spread_out():
    samples = np.random.default_rng(0).normal(size=(400, 2, 3))
    assert held([improvement_interval([x], [y / 100], 0.95) for x, y in samples], 0.5) >= 0.9


@pytest.mark.parametrize("interval", [mean_interval, iqm_interval])
def test_an_interval_is_withheld_with_the_reason(interval):
    assert "all equal" in interval([np.full(5, 500.0)], 0.95).reason
    assert interval([np.arange(5.0), np.array([2.0])], 0.95)[:2] == (None, None)
