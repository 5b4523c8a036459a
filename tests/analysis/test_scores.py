import json

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import trajframe as tj
from tests.analysis.tables import counting, earning, store

pytestmark = pytest.mark.filterwarnings("error", "ignore:an interval needs several runs")
TRIES = counting([2, 3, 4]).with_columns(
    success=pl.Series([0, 1, 0, 0, 0, 0, 0, 1, 1]) > 0, cost=pl.Series([1, 0, 2, 2, 0, 0, 0, 0, 4])
)


@pytest.mark.parametrize(
    ("score", "mean"),
    [
        ("length", 3),
        ("reward", 3),
        ("success", 2 / 3),
        (pl.col("success"), 2 / 3),
        (pl.col("success").any(), 2 / 3),
        (pl.col("length") > 3, 1 / 3),
        (pl.len(), 3),
        (pl.first("cost"), 1),
        ("sum(cost)", 3),
        ("mean(success)", 1 / 3),
    ],
)
def test_a_score_is_a_column_or_an_aggregation(score, mean):
    assert tj.compare(TRIES.reverse(), score=score)["mean"].item() == approx(mean)


def test_a_column_that_could_be_read_in_several_ways_says_how_it_was():
    with pytest.warns(tj.TrajframeWarning, match=r"its last value in each.*score='max\(cost\)'"):
        assert tj.compare(TRIES, score="cost")["mean"].item() == approx(4 / 3)


def test_episodes_without_a_score_are_counted():
    with pytest.warns(tj.TrajframeWarning, match="without a score: a has 1 of those, beside 2"):
        tj.compare(TRIES.with_columns(success=pl.when("success").then(True)), score="sum(success)")


def test_metrics_do_not_stand_in_for_another_score(tmp_path):
    store(TRIES, tmp_path, "thinned", metrics=[{"iteration": 0, "global_step": 99, "episodes": 60, "mean_return": 7}])
    with pytest.warns(tj.TrajframeWarning, match="only some episodes of thinned were stored"):
        assert tj.compare(tmp_path, score="length")["mean"].item() == 3


def test_a_rate_gets_a_rates_interval():
    row = tj.compare(earning([1] * 20), unit="episode").row(0, named=True)
    assert (row["mean_low"], row["mean_high"]) == approx((0.839, 1), abs=0.001)
    seeds = pl.concat(earning([1] * wins + [0], run=str(wins), group="g") for wins in (1, 6, 7))
    assert tj.compare(seeds).select("mean_low", "mean_high").row(0) == (0, 1)


def test_equal_scores_get_a_note_and_no_interval():
    steps = pl.concat(earning([500] * 2, run=name, group="g") for name in "abc")
    with pytest.warns(tj.TrajframeNote, match="withheld for g, since the scores are all equal"):
        assert tj.compare(steps)["mean_low"].item() is None
    with pytest.warns(tj.TrajframeNote, match="withheld where the scores are all equal"):
        assert tj.learning_curves(steps, band="ci")["low"].count() == 0


def test_evaluate_gives_the_interval_of_compare_or_the_reason():
    result = tj.evaluate("random", "CartPole-v1", n_episodes=6)
    interval = tj.compare(earning(result["returns"]), unit="episode").select("mean_low", "mean_high").row(0)
    assert (result["mean_low"], result["mean_high"]) == approx(interval)
    result = tj.evaluate("random", "CartPole-v1", n_episodes=6, max_episode_steps=3)
    assert result["mean_low"] is None and "all equal" in result["why_no_interval"]


def test_a_curves_band_is_the_interval_of_compare():
    steps = pl.concat(earning([score] * 2, run=str(score), group="g") for score in (3, 4, 9))
    interval = tj.compare(steps).select("mean_low", "mean_high").row(0)
    assert tj.learning_curves(steps, band="ci").select("low", "high").row(0) == approx(interval)
    assert tj.learning_curves(steps, band="percentile").select("low", "high").row(0) == approx((3, 9))


def started(returns, seeds, run, **columns):
    return earning(returns, run=run, **columns).with_columns(reset_seed=np.array(seeds))


def test_pairs_are_matched_by_their_key_and_all_count(cli, tmp_path):
    start, gain = np.random.default_rng(0).normal(0, 100, 150), np.linspace(0, 2, 150)
    steps = pl.concat([started(start, range(150), "a"), started((start + gain)[::-1], range(149, -1, -1), "b")])
    table = tj.compare(steps, pair_by="reset_seed")
    found = table.select("pairs", "difference", "difference_low", "difference_high").rows()
    assert found == [(None,) * 4, approx((150, 1, *stats.ttest_rel(start + gain, start).confidence_interval()), 1e-3)]
    steps.write_parquet(tmp_path / "steps.parquet")
    assert json.loads(cli("compare", "steps.parquet", "--pair-by", "reset_seed", "--json").stdout) == table.to_dicts()
    shown = cli("compare", "steps.parquet", "--pair-by", "reset_seed", "--score", "sum(reward)", "--std").stdout
    assert "mean ± std" in shown and "1.00 [0.906, 1.09]" in shown


def test_missing_and_repeated_pairs_are_named():
    old = started([10, 20, 30], [0, 1, 2], "a")
    with pytest.warns(tj.TrajframeWarning, match="share 2 pairs.*leaves out 2 .* missing: reset_seed 7, 2"):
        table = tj.compare(pl.concat([old, started([11, 23, 99], [0, 1, 7], "b")]), pair_by="reset_seed")
    assert table["difference"][1] == 2
    with pytest.warns(tj.TrajframeWarning, match="reset_seed 2 is repeated"):
        table = tj.compare(pl.concat([old, started([11, 22, 30, 36], [0, 1, 2, 2], "b")]), pair_by="reset_seed")
    assert table.select("pairs", "difference").row(1) == (3, 2)


def test_runs_pair_by_a_key_of_runs_within_each_environment():
    steps = pl.concat(
        earning([level + 9 * seed + gain * seed] * 2, run=f"{env}{gain}{seed}", group=str(gain), seed=seed, env=env)
        for env, level in [("A", 0), ("B", 50)]
        for gain in (0, 2)
        for seed in range(3)
    )
    table = tj.compare(steps, pair_by="seed", normalize=dict.fromkeys("AB", (0, 2)))
    assert table.select("pairs", "difference").row(1) == (6, 1) and "episodes" not in table.columns


@pytest.mark.parametrize("dropped", [[], ["global_step"]])
def test_incomplete_episodes_are_counted_unless_the_run_merely_stopped(dropped):
    steps = counting([2, 5] * 5).drop(dropped)
    with pytest.warns(tj.TrajframeWarning, match="incomplete episodes: a has 5 of those, beside 5 that count"):
        tj.compare(steps.filter(pl.col("step") < 3))
    tj.compare(steps.head(-1))


def test_stretches_that_are_scored_as_episodes_get_a_warning():
    steps = counting([6, 6, 3], endings=["truncated", "truncated", "terminated"])
    with pytest.warns(tj.TrajframeWarning, match="Each stretch is scored as a whole episode"):
        tj.compare(tj.trim(steps, pl.col("step") != 1))
    tj.compare(steps.filter(pl.col("episode") != 1))


def test_a_score_that_is_where_the_run_ended_gets_no_warning():
    tj.compare(earning([*np.linspace(0, 100, 70), *[100] * 25, *[63] * 5]))


def test_runs_that_continue_one_model_are_one_seed(tmp_path):
    def part(score, start):
        return earning([score] * 2).with_columns(pl.col("global_step") + start)

    for seed in (0, 1):
        for call in range(3):
            store(part(10 * seed + call, 2 * call), tmp_path, f"{seed}-{9 - call}", group="g", algo="dqn", seed=seed)
    with pytest.warns(tj.TrajframeNote, match="one model is one seed"):
        assert tj.compare(tmp_path, last=4).select("runs", "mean").row(0) == (2, 6.5)
        curve = tj.learning_curves(tmp_path, points=3)
    assert curve.select("mean_return", "runs").rows() == [(5, 2), (6, 2), (7, 2)]
    assert tj.compare(tmp_path, by="run").height == 6
    with pytest.warns(tj.TrajframeWarning, match="may be the same seed"):
        tj.compare(tj.read(tmp_path).with_columns(group=pl.lit("g")))


@pytest.mark.slow
@pytest.mark.parametrize("restarts_clock", [False, True])
def test_the_learn_calls_of_an_sb3_model_are_one_seed(tmp_path, restarts_clock):
    from stable_baselines3 import DQN

    models = [DQN("MlpPolicy", "CartPole-v1", learning_starts=10**9) for _ in range(2)]
    for model in models * 3:
        model.learn(200, callback=tj.SB3Recorder(tmp_path, group="dqn"), reset_num_timesteps=restarts_clock)
    with pytest.warns(UserWarning, match="one model is one seed|incomplete episodes"):
        row = tj.compare(tmp_path, unit="episode").row(0, named=True)
    assert (row["runs"], row["episodes"]) == (2, tj.episodes(tj.read(tmp_path))["complete"].sum())
