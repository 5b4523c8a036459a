import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.stats import bootstrap, mannwhitneyu, trim_mean

import trajframe as tj
from tests.analysis.tables import earning, store

RNG = np.random.default_rng(0)
OLD, NEW = RNG.normal(10, 2, 9).round(), RNG.normal(12, 2, 7).round()


def runs(scores, group, env="A", episodes=1):
    return pl.concat(
        earning([score] * episodes, run=f"{env}-{group}-{seed}", group=group, env=env)
        for seed, score in enumerate(scores)
    )


def improvement(x, y):
    return mannwhitneyu(x, y).statistic / (len(x) * len(y))


def test_estimates_and_intervals_agree_with_scipy():
    table = tj.compare(pl.concat([runs(OLD, "old"), runs(NEW, "new")]), baseline="old")
    new, old = table.iter_rows(named=True)
    assert (new["group"], new["runs"], new["baseline"], old["p_improvement"]) == ("new", 7, "old", None)
    assert (new["iqm"], old["iqm"]) == approx((trim_mean(NEW, 0.25), trim_mean(OLD, 0.25)))
    assert new["p_improvement"] == approx(improvement(NEW, OLD))

    def interval(samples, statistic):
        return bootstrap(samples, statistic, method="percentile", rng=1).confidence_interval

    def wins(x, y, axis):
        return ((x[..., None] > y[..., None, :]) + (x[..., None] == y[..., None, :]) / 2).mean((-1, -2))

    assert (new["iqm_low"], new["iqm_high"]) == approx(
        interval([NEW], lambda x, axis: trim_mean(x, 0.25, axis)), abs=0.21
    )
    assert (new["p_low"], new["p_high"]) == approx(interval([NEW, OLD], wins), abs=0.02)


def test_more_episodes_of_the_same_runs_do_not_narrow_the_interval():
    assert_frame_equal(tj.compare(runs(OLD, "old")), tj.compare(runs(OLD, "old", episodes=50)))


def test_the_bootstrap_keeps_each_environments_share():
    steps = pl.concat([runs([0, 0, 0], "g", "A"), runs([1000, 1000, 1000], "g", "B")])
    with pytest.warns(tj.TrajframeWarning, match="raw returns of several environments"):
        assert tj.compare(steps).select("envs", "iqm_low", "iqm_high").row(0) == (2, 500, 500)
    assert tj.compare(steps, normalize={"A": (-1, 1), "B": (0, 1000)})["iqm"].item() == 0.75


def test_improvement_is_judged_within_each_environment():
    steps = pl.concat(
        [runs(OLD, "a", "A"), runs(NEW, "b", "A"), runs([-90, -80], "a", "B"), runs([-99, -85], "b", "B")]
    )
    chances = [improvement(NEW, OLD), 0.25]
    assert tj.compare(steps, normalize="range")["p_improvement"][1] == approx(np.mean(chances))
    apart = tj.compare(steps, by=["env", "group"])
    assert apart["p_improvement"].to_list() == [None, approx(chances[0]), None, 0.25]
    with pytest.warns(tj.TrajframeWarning, match="not all run the same environments"):
        tj.compare(steps.filter(pl.col("run").str.starts_with("B-b").not_()))


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
def test_a_score_is_of_the_last_episodes_up_to_a_step():
    steps = pl.concat([earning(range(300), run="long"), earning(range(10), run="short")])
    assert tj.compare(steps)["iqm"].to_list() == [249.5, 4.5]
    assert tj.compare(steps)["iqm_low"].to_list() == [None, None]
    with pytest.warns(tj.TrajframeWarning, match="short stopped before step 200"):
        assert tj.compare(steps, at_step=200, last=2)["iqm"].to_list() == [198.5, 8.5]


@pytest.mark.filterwarnings("ignore:an interval needs several runs")
def test_metrics_stand_in_for_episodes_that_were_not_stored(tmp_path):
    metrics = [{"iteration": i, "global_step": 100 * (i + 1), "episodes": 60, "mean_return": i} for i in range(3)]
    store(earning([-5]), tmp_path, "thinned", metrics=metrics, env="CartPole-v1", settings={"max_kl": 0.01})
    tj.collect("CartPole-v1", "random", n_episodes=150, out=tmp_path, name="collected", tags={"max_kl": 0.0})
    scores = tj.compare(tmp_path, by="max_kl").select("max_kl", "iqm").rows()
    assert scores == [(0, approx(tj.describe(tmp_path)["mean_return"][0])), (0.01, approx(0.6 * 2 + 0.4 * 1))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "colour"}, "'colour' to group by"),
        ({"baseline": "older"}, "no group is called 'older'"),
        ({"normalize": {"B": (0, 1)}}, "needs an entry 'A'"),
        ({"at_step": -1}, "at_step"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.compare(runs(OLD, "old"), **options)


def test_a_nan_return_is_refused():
    with pytest.raises(tj.TrajframeError, match="A-g-1 are not finite"):
        tj.compare(runs([1, np.nan], "g"))
