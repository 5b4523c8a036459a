import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import trajframe as tj
from trajframe.offline import critic_fit as offline_critic


def walks(count, length, *, ending):
    """Episodes of reward 1 whose state is the step."""
    step = np.tile(np.arange(length), count)
    last = step == length - 1
    return pl.DataFrame({"state": step, "reward": 1.0, "done": last, "truncated": last & (ending == "truncated")})


def test_it_learns_a_head_for_each_discount():
    critic = tj.fit_critic(walks(30, 10, ending="terminated"), gamma=[0.5, 0.9], updates=500)
    left = np.arange(10, 0, -1)[:, None]
    assert_allclose(critic.heads(np.arange(10)), (1 - np.array([0.5, 0.9]) ** left) / [0.5, 0.1], atol=0.03)


def test_a_time_limit_is_not_taken_for_an_ending():
    rng = np.random.default_rng(0)
    steps = walks(200, 5, ending="truncated").with_columns(
        state=pl.Series(rng.normal(size=(1000, 2))),
        final_state=pl.when("done").then(pl.Series(rng.normal(size=(1000, 2)))),
    )
    assert_allclose(tj.fit_critic(steps, gamma=0.99, updates=500)(steps["state"]), 100, atol=1)


def test_values_pass_back_through_truncations():
    """Each episode is one step along a chain of four states, so only bootstrapping can tell what follows."""
    state = np.tile(np.arange(4), 50)
    steps = pl.DataFrame(
        {"state": state, "final_state": state + 1, "gain": state == 3, "done": True, "terminated": state == 3}
    )
    critic = tj.fit_critic(steps, gamma=0.9, reward="gain", updates=1000)
    assert_allclose(critic(np.arange(4)), [0.729, 0.81, 0.9, 1], atol=0.02)


@pytest.mark.slow
def test_it_explains_held_out_cartpole_returns_as_well_as_the_trainers_critic(tmp_path):
    run = tj.train("CartPole-v1", n_steps=30_000, out=tmp_path)
    steps, is_held_out = tj.read(run), pl.col("episode") % 5 == 0
    critics = tj.fit_critic(steps.filter(~is_held_out), gamma=0.99), tj.Critic.load(run)
    for bootstrap in (False, True):
        held_out = steps.filter(is_held_out).with_columns(tj.returns(0.99, bootstrap=bootstrap))
        errors = [(tj.with_values(held_out, critic)["value"] - held_out["returns"]).var() for critic in critics]
        assert (errors[0] - errors[1]) / held_out["returns"].var() < 0.05


def test_a_large_table_is_sampled_and_the_seed_decides_all(monkeypatch):
    monkeypatch.setattr(offline_critic, "MOST_ROWS", 2000)
    steps = walks(1000, 10, ending="terminated").lazy()
    first, again = (tj.fit_critic(steps, gamma=1, updates=300) for _ in range(2))
    assert 1000 < first.normalizer.count < 3000
    assert_allclose(first(np.arange(10)), np.arange(10, 0, -1), atol=0.1)
    assert np.array_equal(first.network.parameters, again.network.parameters)


def test_nan_is_left_out_and_what_cannot_be_fitted_is_refused():
    steps = walks(20, 2, ending="terminated")
    with pytest.warns(tj.TrajframeWarning, match="left out 1 steps"):
        critic = tj.fit_critic(steps.with_columns(steps["reward"].clone().scatter(0, np.nan)), gamma=1, updates=300)
    assert_allclose(critic(np.arange(2)), [2, 1], atol=0.05)
    for table in (steps[:0], steps.drop("state"), steps.cast({"state": pl.String})):
        with pytest.raises(tj.TrajframeError, match="state"):
            tj.fit_critic(table, gamma=1)
