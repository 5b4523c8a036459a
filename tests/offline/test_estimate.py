import json
import math
import warnings

import gymnasium
import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import trajframe as tj
from tests.offline.tabular import BEHAVIORS, GAMMA, LIMIT, TARGET, agent, simulate, true_value
from tests.running import ROOT
from trajframe.intervals import t_quantile
from trajframe.offline import transitions

pytestmark = pytest.mark.filterwarnings("error")
METHODS = ["fqe", "is", "wis", "dr"]
RUN = ROOT / "data" / "cartpole" / "lam95-s0"


def estimates(steps, policy=TARGET, **options):
    return tj.estimate(steps, agent(policy), **{"gamma": GAMMA, "method": METHODS} | options)


def test_every_method_converges_to_the_true_value():
    few, many = estimates(simulate(400, 0)), estimates(simulate(40_000, 0))
    assert many["estimate"].to_list() == approx([true_value(TARGET)] * 4, rel=0.02)
    assert ((many["high"] - many["low"]) < (few["high"] - few["low"]) / 6).all()
    assert many["behavior"][0] == approx(np.mean([true_value(each) for each in BEHAVIORS]), rel=0.02)
    assert abs(many["behavior"][0] - true_value(TARGET)) > 1
    assert many["reliable"].all()
    assert many.columns == ["policy", "method", "estimate", "low", "high", "ess", "behavior", "reliable"]


@pytest.mark.slow
def test_the_intervals_cover_the_true_value():
    with warnings.catch_warnings(action="ignore", category=tj.TrajframeWarning):
        table = pl.concat(estimates(simulate(500, seed)) for seed in range(200))
    assert table["reliable"].mean() > 0.95
    coverage = table.group_by("method").agg(pl.lit(true_value(TARGET)).is_between("low", "high").mean().alias("share"))
    assert coverage["share"].is_between(0.9, 0.99).all(), coverage


def test_importance_sampling_follows_its_formulas():
    steps = simulate(300, 1)
    weight, reward = np.ones((300, LIMIT)), np.zeros((300, LIMIT))
    for row in steps.iter_rows(named=True):
        weight[row["episode"], row["step"] :] *= TARGET[row["state"], row["action"]] / math.exp(row["logprob"])
        reward[row["episode"], row["step"]] = row["reward"] * GAMMA ** row["step"]
    plain = (weight * reward).sum(axis=1)

    def weighted(rows):
        return (weight[rows] / weight[rows].sum(axis=0) * reward[rows]).sum()

    found = estimates(steps, method=["is", "wis"], confidence=0.9)
    ess = weight[:, -1].sum() ** 2 / (weight[:, -1] ** 2).sum()
    assert found["estimate"].to_list() == approx([plain.mean(), weighted(slice(None))])
    assert found["ess"].to_list() == approx([ess, ess])
    errors = (found["high"] - found["estimate"]) / stats.t.ppf(0.95, ess - 1)
    jackknife = np.std([weighted(np.arange(300) != each) for each in range(300)]) * math.sqrt(299)
    assert errors.to_list() == [approx(stats.sem(plain), rel=1e-4), approx(jackknife, rel=0.1)]


def test_the_acting_policy_gets_its_own_return():
    found = estimates(simulate(50, 2, BEHAVIORS[1:]), BEHAVIORS[1], method=["is", "wis"])
    assert found["estimate"].to_list() == approx(found["behavior"].to_list(), rel=1e-5)
    assert found["ess"].to_list() == approx([50, 50])


@pytest.mark.parametrize(("gamma", "horizon"), [(1, LIMIT), (0, LIMIT), (0.9, 2)])
def test_other_discounts_and_horizons(gamma, horizon):
    found = estimates(simulate(20_000, 3), gamma=gamma, horizon=horizon)
    assert found["estimate"].to_list() == approx([true_value(TARGET, horizon, gamma)] * 4, rel=0.03)


def test_only_a_fitted_q_sees_past_the_time_limit():
    with pytest.warns(tj.TrajframeWarning, match="is, wis, dr is not reliable: some episodes were truncated before"):
        found = estimates(simulate(20_000, 3), horizon=math.inf)
    assert found["estimate"][0] == approx(true_value(TARGET, 500), rel=0.02)
    assert found["reliable"].to_list() == [True, False, False, False]


def test_missing_final_states_do_not_make_termination_look_likelier():
    found = estimates(simulate(40_000, 4).drop("final_state", "logprob"), method="fqe")
    assert found["estimate"][0] == approx(true_value(TARGET), rel=0.01)
    assert found["ess"][0] is None


def test_a_policy_that_gives_only_actions_is_sampled():
    steps, sampler = simulate(10_000, 5), tj.Agent(agent(TARGET).function)
    assert tj.estimate(steps, sampler, gamma=GAMMA)["estimate"][0] == approx(true_value(TARGET), rel=0.03)
    with pytest.raises(tj.TrajframeError, match="wis needs the logprobs of policy 0"):
        tj.estimate(steps, sampler, gamma=GAMMA, method="wis")


def test_a_deterministic_policy_takes_its_likeliest_action():
    policy = tj.Policy.new(gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2), head_gain=1)
    likeliest = np.eye(2)[policy.act(np.arange(4), deterministic=True)]
    found = tj.estimate(simulate(40_000, 6), policy, gamma=GAMMA, method=METHODS, deterministic=True, confidence=0.999)
    assert found.select(pl.lit(true_value(likeliest)).is_between("low", "high").all()).item()


def test_masks_limit_the_policy_too():
    allowed = np.array([[1, 1], [1, 0], [1, 1], [0, 1]], bool)
    within = allowed / allowed.sum(axis=1, keepdims=True)
    steps = simulate(10_000, 7, within[None])
    steps = steps.with_columns(action_mask=allowed[steps["state"]])
    uniform = tj.Policy.new(gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2), head_gain=0)
    found = tj.estimate(steps, uniform, gamma=GAMMA, method=METHODS)
    assert found["estimate"].to_list() == approx([true_value(within)] * 4, rel=0.03)


def test_an_action_that_the_data_never_took_is_not_reliable():
    narrow = np.array([[[0.5, 0.5], [0.0, 1.0], [0.5, 0.5], [0.5, 0.5]]])
    with pytest.warns(tj.TrajframeWarning, match="acts where the data never did") as caught:
        found = estimates(simulate(3000, 8, narrow))
    assert not found["reliable"].any() and len(caught) == 2


def test_an_action_beyond_all_the_stored_ones_is_not_reliable():
    steps = simulate(200, 8, np.array([[[1.0, 0.0]] * 4]))
    with pytest.warns(tj.TrajframeWarning, match="never did|collapsed"):
        assert not estimates(steps)["reliable"].any()


def test_plain_functions_serve_as_policies():
    steps, always = simulate(300, 0), np.array([[0.0, 1.0]] * 4)
    assert tj.estimate(steps, agent(TARGET).logprob, gamma=GAMMA, method=METHODS).equals(estimates(steps))
    assert (
        tj.estimate(steps, lambda _: 1, gamma=GAMMA)["estimate"][0]
        == estimates(steps, always, method="fqe")["estimate"][0]
    )


def test_a_table_that_cannot_tell_its_time_limit_says_so_where_it_matters():
    steps = pl.DataFrame({"state": 0, "action": [0, 1] * 50, "reward": 1.0, "done": [False, True] * 50})
    with pytest.warns(tj.TrajframeNote, match="would outlast the stored ones"):
        assert tj.estimate(steps, lambda _: 0, gamma=0.9)["estimate"][0] == approx(10)
    assert tj.estimate(steps, lambda _: 0, gamma=1, horizon=7)["estimate"][0] == approx(7)
    assert tj.estimate(steps, lambda _: 1, gamma=0.9)["estimate"][0] == approx(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
def test_a_stable_baselines3_model_is_estimated_from_another_policys_steps():
    model = pytest.importorskip("stable_baselines3").PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    own = tj.collect("CartPole-v1", model, n_episodes=1000)
    truth = (own["reward"] * 0.99 ** own["step"]).sum() / 1000
    found = tj.estimate(tj.collect("CartPole-v1", n_steps=20_000), model, gamma=0.99, method=METHODS, updates=500)
    assert found["estimate"].to_list() == approx([truth] * 4, rel=0.07)


def drift(episodes, length, *, mean=0.0, std=0.5, seed=0):
    """x′ = 0.8·x + the clipped action, and the reward is x. Actions are normal, whatever the state."""
    rng = np.random.default_rng(seed)
    action, state = rng.normal(mean, std, (episodes, length)), np.zeros((episodes, length + 1))
    state[:, 0] = rng.normal(1, 1, episodes)
    for step in range(length):
        state[:, step + 1] = 0.8 * state[:, step] + action[:, step].clip(-1, 1)
    columns = {"state": state[:, :-1], "action": action, "final_state": state[:, 1:]}
    return pl.DataFrame({name: values.reshape(-1, 1) for name, values in columns.items()}).with_columns(
        reward=state[:, :-1].ravel(),
        logprob=stats.norm.logpdf(action, mean, std).ravel(),
        truncated=pl.int_range(pl.len()) % length == length - 1,
    )


def pushing(mean):
    policy = tj.Policy.new(gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Box(-1, 1, (1,)), head_gain=0)
    policy.network.layers[-1][1][:] = mean
    return policy


def test_box_actions_are_clipped_as_the_environment_clips_them():
    push = np.random.default_rng(0).normal(0.3, 0.5, 10**6).clip(-1, 1).mean()
    truth = sum(0.9**t * (0.8**t + push * (1 - 0.8**t) / 0.2) for t in range(4))
    found = tj.estimate(drift(3000, 4), pushing(0.3), gamma=0.9, method=METHODS, updates=200)
    assert found["estimate"].to_list() == [approx(truth, rel=rel) for rel in (0.03, 0.1, 0.1, 0.03)]
    assert found["reliable"].all()


def test_over_long_episodes_the_weights_collapse_and_a_fitted_q_does_not():
    with pytest.warns(tj.TrajframeWarning, match="by is, wis is not reliable: the weights have collapsed"):
        found = tj.estimate(drift(10, 2000), pushing(0.3), gamma=0.999, method=METHODS[:3], updates=200)
    assert found["reliable"].to_list() == [True, False, False]
    assert found["ess"][0] < 2 and (found["high"] > found["low"]).all()
    assert found["estimate"][0] == approx(5 * 0.283 * (1 - 0.999**2000) / 0.001, rel=0.05)


def test_box_actions_far_from_the_data_are_not_reliable():
    with pytest.warns(tj.TrajframeWarning, match="acts where the data never did"):
        found = tj.estimate(drift(100, 20, mean=-0.5, std=0.1), pushing(0.8), gamma=0.9, updates=40)
    assert not found["reliable"][0]


def test_a_fit_that_would_blow_up_still_gives_a_number():
    doubling = pl.DataFrame({"state": np.linspace(0.1, 1, 200)[:, None], "action": 0, "truncated": True})
    steps = doubling.with_columns(final_state=pl.col("state") * 2, reward=pl.col("state").arr.first())
    with pytest.warns(tj.TrajframeWarning, match="the fit diverged"):
        found = tj.estimate(steps, lambda _: 0, gamma=0.99, horizon=500, updates=20)
    assert 0 < found["estimate"][0] < 100


@pytest.mark.slow
def test_an_endless_task_is_summed_to_its_time_limit_or_for_ever():
    steps = drift(20, 10).with_columns(reward=1)
    for horizon, total in [(None, (1 - 0.9**10) / 0.1), (math.inf, 10)]:
        assert tj.estimate(steps, pushing(0), gamma=0.9, horizon=horizon, updates=20)["estimate"][0] == approx(total)
    with pytest.warns(tj.TrajframeWarning, match="does not settle"):
        tj.estimate(steps.head(10), pushing(0), gamma=1, horizon=math.inf, updates=20)


def test_a_folder_and_its_shuffled_table_agree():
    policy, options = RUN / "_train" / "checkpoint-000010.npz", {"gamma": 0.99, "updates": 40}
    table = tj.read(RUN).sample(fraction=1, shuffle=True, seed=0)
    assert tj.estimate(RUN, policy, **options).equals(tj.estimate(table.lazy(), policy, **options))


def test_too_many_steps_are_sampled_by_episode(monkeypatch):
    monkeypatch.setattr(transitions, "MOST_ROWS", 20_000)
    with pytest.warns(tj.TrajframeNote, match="random sample of episodes"):
        found = estimates(simulate(20_000, 9))
    assert found["estimate"].to_list() == approx([true_value(TARGET)] * 4, rel=0.06)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (pl.col("reward"), {"method": "vtrace"}, "one or more of fqe, is, wis, dr"),
        (pl.col("reward"), {"gamma": 1.5}, "gamma must be"),
        (pl.col("reward"), {"confidence": 1}, "below 1"),
        (pl.col("reward"), {"horizon": 0}, "horizon must be"),
        (pl.col("reward"), {"reward": "gain"}, "needs the column 'gain'"),
        (pl.when(pl.col("step") < 3).then("reward"), {}, "reward is null, NaN or infinite"),
        (pl.when(pl.col("step") < 3).then("logprob"), {}, "is needs the acting policy's logprob"),
        (pl.col("step") * 2, {}, "a hole"),
    ],
)
def test_bad_input_is_refused(change, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        estimates(simulate(30, 0).with_columns(change), **options)


def test_steps_of_another_task_are_refused():
    with pytest.raises(tj.TrajframeError, match="several environments"):
        tj.estimate(ROOT / "data", RUN)
    with pytest.raises(tj.TrajframeError, match="random policy needs the action space"):
        tj.estimate(drift(2, 2), "random", gamma=0.9)
    with pytest.raises(tj.TrajframeError, match="was made for"):
        tj.estimate(ROOT / "data" / "pendulum", RUN)


@pytest.mark.parametrize("freedom", [1, 1.5, 2, 9, 200, 9000, 10**6])
def test_the_t_quantile(freedom):
    assert [t_quantile(p, freedom) for p in (0.6, 0.975, 0.995)] == approx(
        stats.t.ppf([0.6, 0.975, 0.995], freedom), 1e-3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("always")
def test_the_command_ranks_the_checkpoints_of_a_run(cli):
    rows = json.loads(cli("estimate", RUN, "--policy", RUN, "--checkpoints", "--updates", "600", "--json").stdout)
    assert [row["policy"].rpartition("checkpoint")[2][-6:] for row in rows] == [
        "00.npz",
        "05.npz",
        "10.npz",
        "15.npz",
        ".npz",
    ]
    assert rows[0]["estimate"] == approx(19, abs=4)
    assert rows[0]["estimate"] < rows[1]["estimate"] < rows[-1]["estimate"]
    result = cli("estimate", RUN, "--policy", RUN, "--method", "wis")
    assert "discounted by 0.99, over at most 500 steps" in result.stdout
    assert "warning: the estimate of" in result.stderr
