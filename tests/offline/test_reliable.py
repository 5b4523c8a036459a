"""`reliable` both ways, on a task with many states and rare actions, whose values are known exactly."""

import warnings

import numpy as np
import polars as pl
import pytest
from pytest import approx

import trajframe as tj
from tests.offline.tabular import agent, draw

STATES, ACTIONS = 60, 12
METHODS = ["fqe", "is", "wis", "dr"]
_rng = np.random.default_rng(3)
# An episode stays in its state until it ends, with a reward of 1 or 0. Only the worse states have rare actions.
ENDING, IS_BAD = 0.4, np.arange(STATES) % 2 == 0
SUCCESS = np.where(IS_BAD, 0.2, 0.8)[:, None] + _rng.uniform(-0.15, 0.15, (STATES, ACTIONS))
ACTING = np.where(IS_BAD[:, None], _rng.dirichlet(np.ones(ACTIONS), STATES), np.eye(ACTIONS)[0])
BEST, UNIFORM = np.eye(ACTIONS)[SUCCESS.argmax(axis=1)], np.full((STATES, ACTIONS), 1 / ACTIONS)


def true_value(policy):
    return (policy * SUCCESS).sum(axis=1).mean()


def simulate(episodes, seed, policy=ACTING):
    rng = np.random.default_rng(seed)
    lengths = rng.geometric(ENDING, episodes)
    state = np.repeat(rng.integers(STATES, size=episodes), lengths)
    action, done = draw(rng, policy[state]), np.isin(np.arange(1, len(state) + 1), lengths.cumsum())
    reward = done * (rng.random(len(state)) < SUCCESS[state, action]) * 1.0
    columns = {"state": state, "action": action, "reward": reward, "logprob": np.log(policy[state, action])}
    return pl.DataFrame(columns | {"terminated": done, "truncated": False})


def estimates(steps, policy, method=METHODS):
    return tj.estimate(steps, agent(policy), gamma=1, horizon=30, method=method)


def trials(policy, episodes, seeds, method=METHODS):
    with warnings.catch_warnings(action="ignore", category=tj.TrajframeWarning):
        rows = pl.concat(estimates(simulate(episodes, seed), policy, method) for seed in range(seeds))
    return rows.with_columns(holds=pl.lit(true_value(policy)).is_between("low", "high"))


def test_the_acting_policy_is_reliable_though_the_data_lack_its_rare_actions():
    rows = trials(ACTING, 300, 20)
    assert rows["reliable"].all()
    assert rows["holds"].mean() >= 0.9
    fitted = rows.filter(method="fqe")
    assert (fitted["estimate"] - fitted["behavior"]).mean() == approx(0, abs=0.01)


def test_reliable_rows_hold_the_truth_as_the_policy_leaves_the_data():
    policies = [(1 - share) * ACTING + share * BEST for share in (0.002, 0.02, 0.05, 0.3)]
    rows = pl.concat(trials(policy, 3000, 10, ["is", "wis"]) for policy in policies)
    reliable = rows.filter("reliable")
    assert len(reliable) >= len(rows) / 5
    assert reliable["holds"].mean() >= 0.9 > rows["holds"].mean()


def test_a_small_shortfall_of_weight_counts_once_the_interval_is_narrow():
    policy = 0.97 * ACTING + 0.03 * UNIFORM
    assert estimates(simulate(60, 0), policy, "wis")["reliable"].all()
    with pytest.warns(tj.TrajframeWarning, match=r"the weights average 0\.9\d+ and not 1"):
        assert not estimates(simulate(10_000, 0), policy, ["is", "wis"])["reliable"].any()


def test_a_heavy_tail_is_doubted_though_the_effective_sample_is_large():
    # One-step episodes, whose weights are the quantiles of a Pareto distribution with the index 0.75.
    weight = ((np.arange(4000) + 0.5) / 4000) ** -0.75
    logprob = np.log(1 / ACTIONS / (weight / weight.mean()))
    steps = pl.DataFrame({"state": 0, "action": np.arange(4000) % ACTIONS, "reward": 1.0, "logprob": logprob})
    with pytest.warns(tj.TrajframeWarning, match="heavy tail"):
        found = estimates(steps.with_columns(terminated=True), UNIFORM, "wis")
    assert found["ess"][0] > 50 and not found["reliable"][0]


def test_a_policy_that_was_learnt_from_the_same_steps_is_doubted():
    steps = simulate(1000, 0, UNIFORM)
    means = steps.group_by("state", "action").agg(pl.mean("reward")).sort("reward", "action")
    learnt = np.eye(ACTIONS)[means.unique("state", keep="last").sort("state")["action"].to_numpy()]
    with pytest.warns(tj.TrajframeWarning, match="seldom taken and turned out well"):
        assert estimates(steps, learnt, "fqe")["low"][0] > true_value(learnt)
    fresh = estimates(simulate(10_000, 1, UNIFORM), learnt, "fqe").row(0, named=True)
    assert fresh["reliable"] and fresh["low"] < true_value(learnt) < fresh["high"]
