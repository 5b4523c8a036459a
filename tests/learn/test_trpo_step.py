import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from trajframe.learn.solvers import conjugate_gradient, line_search


def fresh(env_id, **options):
    env = gym.make(env_id)
    return tj.Policy.new(env.observation_space, env.action_space, **options)


@pytest.fixture(scope="module")
def batch():
    return tj.collect("CartPole-v1", n_steps=3500).with_columns(tj.gae(0.99, 0.95))


@pytest.fixture(scope="module")
def policy():
    return fresh("CartPole-v1")


def probabilities(policy, states):
    return np.exp(
        np.stack([policy.logprob(states, np.full(len(states), action)) for action in (0, 1)], 1).astype(float)
    )


def test_conjugate_gradient_agrees_with_a_direct_solve():
    rng = np.random.default_rng(0)
    root, b = rng.standard_normal((6, 6)), rng.standard_normal(6)
    matrix = root @ root.T + np.eye(6)
    assert conjugate_gradient(matrix.dot, b, iterations=20)[0] == pytest.approx(np.linalg.solve(matrix, b), abs=1e-5)
    x, curvature = conjugate_gradient(matrix.dot, b, iterations=2)
    assert curvature == pytest.approx(x @ matrix @ x)
    assert not conjugate_gradient(np.negative, b, iterations=5)[0].any()


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (lambda f: (f, 0.015 * f), (1, 0, "accepted")),
        (lambda f: (f, 0.1 * f * f), (0.25, 2, "accepted")),
        (lambda f: (np.nan if f == 1 else f, 0), (0.5, 1, "accepted")),
        (lambda f: (-f, 0), (0, 10, "surrogate got worse")),
        (lambda f: (f, 1), (0, 10, "KL too large")),
    ],
)
def test_the_line_search_halves_until_a_step_is_safe(measure, expected):
    search = line_search(measure, max_kl=0.01, tries=10)
    assert (search.fraction, search.backtracks, search.outcome) == expected


@pytest.mark.parametrize("fisher_subsample", [1, 5])
def test_the_report_is_what_the_new_policy_does(policy, batch, fisher_subsample):
    before = policy.parameters
    new, report = tj.trpo_step(policy, batch, max_kl=0.02, fisher_subsample=fisher_subsample)
    p, q = probabilities(policy, batch["state"]), probabilities(new, batch["state"])
    advantage = batch["advantage"].to_numpy()
    ratio = np.exp(new.logprob(batch["state"], batch["action"]) - batch["logprob"].to_numpy())
    assert report.kl == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=1e-3)
    assert report["surrogate_gain"] == pytest.approx(
        np.mean(ratio * (advantage - advantage.mean())) / advantage.std(), rel=1e-3
    )
    assert report.outcome == "accepted"
    assert 0.01 < report.kl <= 0.03
    assert np.array_equal(policy.parameters, before)


def test_the_step_is_the_natural_gradient_of_a_fisher_matrix_built_by_hand(batch):
    small, rows = fresh("CartPole-v1", hidden=(3,), head_gain=0.5), batch.head(300)
    start, actions, advantage = small.parameters, rows["action"].to_numpy(), rows["advantage"].to_numpy()

    def log_p(parameters):
        return small.with_parameters(parameters).distribution(rows["state"].to_numpy().astype(float)).log_p

    scores = (
        np.stack([log_p(start + 1e-6 * unit) - log_p(start - 1e-6 * unit) for unit in np.eye(len(start))], -1) / 2e-6
    )
    fisher = np.einsum("na,nai,naj->ij", np.exp(log_p(start.astype(float))), scores, scores) / 300 + 0.1 * np.eye(
        len(start)
    )
    direction = np.linalg.solve(fisher, (advantage - advantage.mean()) @ scores[np.arange(300), actions])
    rows = rows.with_columns(logprob=small.logprob(rows["state"], actions))
    new, _ = tj.trpo_step(small, rows, cg_iterations=50)
    assert new.parameters - start == pytest.approx(
        direction * np.sqrt(0.02 / (direction @ fisher @ direction)), abs=3e-4
    )


def test_several_tables_or_the_bare_six_give_the_same_step(policy, batch):
    expected = tj.trpo_step(policy, batch)[0].parameters
    for same in (
        [batch[:100].lazy(), batch[100:].to_arrow()],
        batch["state", "action", "reward", "done", "logprob", "value"],
    ):
        assert tj.trpo_step(policy, same)[0].parameters == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("rows", "advantage"), [(500, 0.0), (500, 0.1), (500, -1e300), (1, 3.0)])
def test_a_batch_with_no_signal_leaves_the_policy_and_says_why(policy, batch, rows, advantage):
    new, report = tj.trpo_step(policy, batch.head(rows).with_columns(advantage=advantage))
    assert new is policy
    assert report.outcome == "zero gradient"


def test_an_absurd_trust_region_yields_no_nan():
    steps = tj.collect("Pendulum-v1", n_episodes=1)
    assert np.isfinite(tj.trpo_step(fresh("Pendulum-v1"), steps, max_kl=1e200, cg_damping=0)[0].parameters).all()


def test_another_policys_batch_is_refused_with_the_way_out(policy, batch):
    for other in (tj.trpo_step(policy, batch)[0], fresh("CartPole-v1", seed=1)):
        with pytest.raises(tj.TrajframeError, match=r"not this policy's.*off_policy=True"):
            tj.trpo_step(other, batch)


@pytest.mark.parametrize("drop", [[], ["advantage"]])
def test_off_policy_centres_the_trust_region_on_the_current_policy(policy, batch, drop):
    current, _ = tj.trpo_step(policy, batch)
    assert tj.trpo_step(policy, batch.drop(drop), off_policy=True)[0].parameters == pytest.approx(
        current.parameters, abs=1e-4
    )
    new, report = tj.trpo_step(current, batch.drop(drop), off_policy=True)
    p, q = probabilities(current, batch["state"]), probabilities(new, batch["state"])
    assert report.kl == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=1e-3)
    weight = np.exp(current.logprob(batch["state"], batch["action"]) - batch["logprob"].to_numpy()).clip(max=2)
    assert report.effective_sample_size == pytest.approx(weight.mean() ** 2 / np.mean(weight**2), rel=1e-5)
    assert tj.trpo_step(current, batch, off_policy=True, min_ess=0.999)[1].outcome == "effective sample size too small"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda steps: steps.drop("logprob"), "no logprob"),
        (lambda steps: steps.clear(), "no rows"),
        (lambda steps: steps.with_columns(advantage=np.nan), "advantage has NaN"),
        (lambda steps: steps.with_columns(pl.col("advantage").shift()), "advantage has nulls"),
        (lambda steps: steps.with_columns(pl.col("state") * np.nan), "state or action has NaN"),
    ],
)
def test_a_bad_batch_is_named(policy, batch, spoil, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.trpo_step(policy, spoil(batch))
