"""Loops whose critics learn from scaled rewards, and what they log."""

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.record.test_recorder import Counter, step_single
from tests.running import ROOT

pytestmark = pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")


def record(out, *, keeps_scaled=True, **options):
    """The values are exactly the returns of a 64th of the rewards, so their advantages are 0."""
    rewards = np.arange(1, 32)
    values = [sum(0.9**k * reward for k, reward in enumerate(rewards[step:])) / 64 for step in range(31)]
    with tj.Recorder(Counter(31), out, gamma=0.9, **options) as recorder:
        env = gym.wrappers.TransformReward(recorder, lambda reward: reward / 64)
        for _ in range(20):
            env.reset()
            for value in values:
                recorder.annotate(value=value)
                reward = env.step(np.zeros(1))[1]
                recorder.annotate_last(scaled_reward=reward if keeps_scaled else None)
    return recorder.path


def test_advantages_use_the_reward_that_the_values_belong_to(tmp_path):
    run = record(tmp_path / "runs", reward_column="scaled_reward")
    assert tj.check(run).is_empty()
    with pytest.warns(tj.TrajframeNote, match="belong to the column 'scaled_reward'"):
        assert tj.read(tj.recompute(run, tmp_path / "right"))["advantage"].abs().max() < 1e-5
    with pytest.warns(tj.TrajframeWarning, match="64 times smaller"):
        tj.recompute(run, tmp_path / "wrong", reward="reward")
    assert tj.read(tj.recompute(run, tmp_path / "plain", estimator="returns"))["returns"][30] == 31


def test_without_reward_column_the_wrong_call_is_warned_of_and_the_right_one_is_not(tmp_path):
    run = record(tmp_path / "runs")
    with pytest.warns(tj.TrajframeWarning, match="near those of scaled_reward"):
        tj.recompute(run, tmp_path / "wrong")
    assert tj.read(tj.recompute(run, tmp_path / "right", reward="scaled_reward"))["advantage"].abs().max() < 1e-5


def test_check_notices_the_scale_in_a_folder_and_in_a_table(tmp_path):
    run = record(tmp_path, keeps_scaled=False)
    for source in (run, tj.read(run)):
        assert tj.check(source).select("severity", "finding").rows() == [("warning", "value_scale")]
    assert "64 times smaller" in tj.check(run)["message"][0]
    assert tj.check(tj.read(run).with_columns(pl.col("value") * 64)).is_empty()
    assert tj.check(tj.read(run).with_columns(value=0.01)).is_empty()  # merely untrained


def test_a_reward_column_that_no_step_has_is_warned_of(tmp_path):
    with pytest.warns(tj.TrajframeWarning, match=r"annotate_last\(scaled_reward="):
        record(tmp_path, keeps_scaled=False, reward_column="scaled_reward")


def test_logged_numbers_are_the_runs_metrics(tmp_path):
    with tj.Recorder(Counter(), tmp_path, name="counted") as env:
        env.reset()
        for update in range(2):
            step_single(env, 4)
            env.log(kl=np.float32(update))
            env.log(entropy=np.array([1.5]))
        with pytest.raises(tj.TrajframeError, match="one number"):
            env.log(kl=[1, 2])
    with tj.Recorder(Counter(), tmp_path, name="given") as env:
        env.reset()
        env.annotate(iteration=7)
        step_single(env, 3)
        env.log(kl=float("nan"))
    assert tj.metrics(tmp_path).rows() == [
        ("counted", 0, 4, 0, 1.5),
        ("counted", 1, 8, 1, 1.5),
        ("given", 7, 3, None, None),
    ]


@pytest.mark.slow
def test_the_pytorch_example_gives_its_own_advantages_back(tmp_path):
    pytest.importorskip("torch")
    from examples import pytorch_ppo

    assert len((ROOT / "examples" / "pytorch_ppo.py").read_text(encoding="utf-8").splitlines()) < 150
    run, own = pytorch_ppo.train(tmp_path / "runs", iterations=3, lanes=2, ticks=150)
    steps = tj.read(tj.recompute(run, tmp_path / "again")).sort("global_step")
    np.testing.assert_allclose(steps["advantage"], own, atol=1e-4)
    assert steps["truncated"].any() and steps["reward"].min() < -5
    assert tj.metrics(run).select("iteration", pl.col("kl", "entropy").is_finite()).rows() == [
        (n, True, True) for n in range(3)
    ]
