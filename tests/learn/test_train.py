import inspect
import pydoc
from dataclasses import fields
from functools import partial

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import assert_sound
from tests.toy_envs import Counter, Match
from trajframe.learn import learner, settings
from trajframe.learn.algorithms import reuse
from trajframe.rollout import driver as driver


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_defaults_solve_cartpole(tmp_path, seed):
    run = tj.train("CartPole-v1", n_steps=200_000, target_return=475, seed=seed, out=tmp_path)
    steps = tj.read(run)
    assert steps.height <= 200_000
    assert steps.filter("done").sort("global_step")["step"].tail(100).mean() + 1 >= 475


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"algo": "ppo"}, {"algo": "ppo", "gamma_heads": 4}, {"algo": "tnpg"}, {"reuse": 2}], ids=str
)
@pytest.mark.parametrize("seed", range(3))
def test_each_learner_solves_cartpole(tmp_path, options, seed):
    run = tj.train("CartPole-v1", n_steps=200_000, target_return=475, seed=seed, out=tmp_path, store_every=0, **options)
    assert tj.metrics(run)["recent_return"][-1] >= 475


@pytest.mark.slow
@pytest.mark.parametrize(
    "space", [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 2, (2,))], ids=str
)
def test_it_learns_each_kind_of_action_from_nested_states(tmp_path, space):
    make = partial(Match, space)
    run = tj.train(make, n_steps=6000, batch_steps=200, max_kl=0.05, max_episode_steps=5, out=tmp_path, workers=1)
    assert tj.evaluate(run, make)["mean_return"] > -0.1


def shard_rows(shard):
    """The trainer's rows. They have no episode numbers yet, so their key is the lane and the place in it."""
    columns = {"lane": shard.steps.lane, "step": shard.steps.step, "logprob": shard.logprob}
    rows = pl.DataFrame(columns | {"advantage": shard.advantage[:, -1]})
    return rows.with_columns(place_in_lane=pl.int_range(pl.len()).over("lane"))


@pytest.mark.parametrize(
    ("env", "options"),
    [("CartPole-v1", {}), ("Pendulum-v1", {"critic_time": True}), ("CartPole-v1", {"algo": "ppo", "gamma_heads": 3})],
    ids=str,
)
def test_a_stored_batch_reproduces_what_the_trainer_used(tmp_path, monkeypatch, env, options):
    used, survey = [], learner.bind_and_sum
    monkeypatch.setattr(
        learner,
        "bind_and_sum",
        lambda shard, policy: used.append(shard_rows(shard)) or survey(shard, policy),
    )
    run = tj.train(
        env,
        n_steps=2000,
        batch_steps=500,
        max_episode_steps=25,
        checkpoint_every=1,
        out=tmp_path,
        gamma=0.9,
        lam=0.8,
        lane_column=True,
        **options,
    )
    steps, metrics = tj.read(run).with_columns(tj.gae(0.9, 0.8)), tj.metrics(run)
    assert_sound(steps)
    assert sorted(steps["global_step"]) == list(range(metrics["global_step"][-1]))
    assert len(used) == metrics.height == 4
    for iteration, trainers in enumerate(used):
        place = pl.col("global_step").rank("ordinal").over("lane").cast(pl.Int64) - 1
        batch = steps.filter(iteration=iteration).with_columns(place_in_lane=place)
        batch = batch.join(trainers, on=["lane", "place_in_lane"], how="full", suffix="_used", validate="1:1")
        for name in ("step", "logprob"):
            assert batch[name].to_list() == batch[f"{name}_used"].to_list()
        assert batch["advantage"].to_list() == pytest.approx(batch["advantage_used"].to_list(), abs=1e-12)
        policy, critic = tj.Policy.load(run, iteration=iteration), tj.Critic.load(run, iteration=iteration)
        assert policy.logprob(batch["state"], batch["action"]) == pytest.approx(batch["logprob"].to_numpy(), abs=1e-5)
        assert critic(batch["state"], batch["step"]) == pytest.approx(batch["value"].to_numpy(), abs=1e-4)
        ended = tj.episodes(steps).filter("complete", iteration=iteration)["episode_return"]
        assert metrics["episodes", "mean_return"].row(iteration) == pytest.approx((len(ended), ended.mean()))
        explained = 1 - batch["advantage"].var() / (batch["advantage"] + batch["value"]).var()
        assert metrics["explained_variance"][iteration] == pytest.approx(explained, abs=1e-6)


def test_trpo_step_on_a_stored_batch_gives_the_next_checkpoint(tmp_path):
    run = tj.train("CartPole-v1", n_iterations=4, tuned=False, checkpoint_every=1, out=tmp_path)
    batch = tj.read(run).filter(iteration=2)
    replayed, report = tj.trpo_step(tj.Policy.load(run, iteration=2), batch)
    expected = tj.Policy.load(run, iteration=3).logprob(batch["state"], batch["action"])
    assert replayed.logprob(batch["state"], batch["action"]) == pytest.approx(expected, abs=5e-3)
    assert report.kl == pytest.approx(tj.metrics(run)["kl"][2], rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"reuse": 1}, {"algo": "ppo", "data_parallel": True}], ids=str)
def test_the_same_seed_gives_the_same_table_and_weights(tmp_path, monkeypatch, options):
    train = partial(tj.train, "Pendulum-v1", n_steps=1200, batch_steps=400, out=tmp_path, **options)
    first = train()
    monkeypatch.setattr(driver, "ROUND_SECONDS", 0)
    second = train(gamma_heads=1)
    assert_frame_equal(tj.read(first).drop("run"), tj.read(second).drop("run"), check_exact=True)
    assert tj.Policy.load(first).digest() == tj.Policy.load(second).digest() != tj.Policy.load(train(seed=1)).digest()


def test_under_a_time_limit_each_head_approaches_the_endless_value(tmp_path):
    options = {"gamma": 0.9, "gamma_heads": 2, "max_episode_steps": 8, "batch_steps": 256}

    def endless():  # the states cycle, so the critic has been fitted on those that it bootstraps from
        return TransformObservation(Counter(length=-1), lambda state: state % 3, None)

    run = tj.train(endless, n_iterations=40, out=tmp_path, workers=1, **options)
    last = tj.read(run).filter(iteration=39)
    assert last["value_heads"].to_numpy().mean(axis=0) == pytest.approx([1 / 0.1**0.5, 10], rel=0.03)
    assert last["value"].equals(last["value_heads"].arr.last())
    assert last["final_value"].equals(last["final_value_heads"].list.last())


def test_reused_batches_get_the_vtrace_of_the_stored_table(tmp_path, monkeypatch):
    seen, revalue = [], reuse.revalue
    monkeypatch.setattr(
        reuse,
        "revalue",
        lambda shard, *rest: revalue(shard, *rest) or seen.append((shard.target, shard.advantage, shard.weight)),
    )
    run = tj.train(
        "CartPole-v1", n_iterations=2, batch_steps=300, tuned=False, reuse=1, checkpoint_every=1, out=tmp_path
    )
    old = tj.with_values(tj.read(run).filter(iteration=0), tj.Critic.load(run, iteration=1))
    old = tj.with_logprobs(old, tj.Policy.load(run, iteration=1))
    expected = old.select(tj.vtrace(0.99, target_logprob="target_logprob", lam=0.95)).unnest("vtrace")
    [(target, advantage, weight)] = seen
    assert np.sort(target[:, 0]) == pytest.approx(np.sort(expected["value_target"]), abs=1e-3)
    assert np.sort(advantage[:, 0] * weight.clip(max=1)) == pytest.approx(np.sort(expected["advantage"]), abs=1e-3)


@pytest.mark.parametrize("every", [0, 3])
def test_store_every_keeps_a_share_of_the_episodes_and_the_whole_clock(tmp_path, every):
    train = partial(tj.train, "CartPole-v1", n_iterations=2, out=tmp_path)
    whole, thinned = train(), train(store_every=every)
    kept = pl.col("episode") % every == 0 if every else pl.lit(False)
    assert_frame_equal(tj.read(thinned).drop("run"), tj.read(whole).filter(kept).drop("run"))
    assert tj.Policy.load(thinned).digest() == tj.Policy.load(whole).digest()


def test_flags_override_tuned_settings_and_the_run_records_the_result(tmp_path):
    tuned = settings.choose_settings({}, "Pendulum-v1")
    assert tuned.gamma != settings.Settings.gamma
    run = tj.train("Pendulum-v1", n_steps=100, hidden="8,4", activation="relu", lam=0.5, out=tmp_path)
    row = tj.runs(run).row(0, named=True)
    assert (row["gamma"], row["lam"], row["settings"]["hidden"]) == (tuned.gamma, 0.5, [8, 4])
    assert tj.Policy.load(run).network.sizes == (3, 8, 4, 1)


def test_the_critic_may_have_layers_of_its_own(tmp_path):
    run = tj.train("Pendulum-v1", n_steps=100, hidden="8", critic_hidden="16,4", out=tmp_path)
    assert (tj.Policy.load(run).network.sizes, tj.Critic.load(run).network.sizes) == ((3, 8, 1), (3, 16, 4, 1))


def test_every_tuned_entry_is_valid():
    for algo, table in settings._tuned().items():
        for task in (name for name, entry in table.items() if isinstance(entry, dict)):
            assert settings.choose_settings({"algo": algo}, task) != settings.choose_settings({"algo": algo}, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.5}, "gamma must be"),
        ({"lam": float("nan")}, "lam must be"),
        ({"maxkl": 1}, "Did you mean 'max_kl'"),
        ({"worker": 1}, "Did you mean 'workers'"),
        ({"gamma_heads": 2, "gamma": 1}, "gamma_heads= needs a gamma"),
        ({"hidden": "64,x"}, "hidden"),
        ({"hidden": (10**6, 10**6)}, "too large"),
        ({"critic_hidden": (10**5, 10**5)}, "too large"),
        ({"hidden": 10**7}, "too large"),
        ({"batch_steps": 10**12, "n_iterations": 1}, "batch_steps must be"),
        ({"gamma_heads": 10**9}, "gamma_heads must be"),
        ({"critic_epochs": 10**12}, "critic_epochs must be"),
        ({"initial_std": 1e300}, "initial_std must be"),
        ({"algo": "sac"}, "algo must be"),
        ({"algo": "gail"}, "imitate"),
        ({"algo": "ppo", "reuse": 1}, "reuse= works with"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_run(tmp_path, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.train("CartPole-v1", out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_batch_or_a_reuse_longer_than_the_run_costs_nothing(tmp_path):
    run = tj.train("CartPole-v1", n_steps=64, batch_steps=10**12, reuse=10**12, out=tmp_path)
    assert tj.metrics(run)["global_step", "reused_batches"].rows() == [(64, 0)]


@pytest.mark.parametrize("verb", ["train", "imitate"])
def test_help_shows_each_setting_with_its_default_and_meaning(verb):
    function = getattr(tj, verb)
    parameters, page = inspect.signature(function).parameters, pydoc.plain(pydoc.render_doc(function))
    assert {"env_args", "workers", "progress"} <= set(parameters)
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())
    for setting in fields(settings.Settings)[verb == "imitate" :]:  # its first, algo, is imitate's method
        assert parameters[setting.name].default == setting.default
        assert setting.metadata["help"] in page


def test_none_leaves_a_setting_to_its_tuned_value(tmp_path):
    nothing = {setting.name: None for setting in fields(settings.Settings)}
    run = tj.train("Pendulum-v1", out=tmp_path, **nothing | {"n_steps": 64})
    assert tj.runs(run)["gamma"].item() == 0.95


@pytest.mark.parametrize("algo", ["ppo", "trpo"])
def test_fitting_the_critic_on_another_thread_changes_no_row(tmp_path, monkeypatch, algo):
    def rows(threads):
        monkeypatch.setattr("trajframe.workers.threads.usable_threads", lambda: threads)
        return tj.read(tj.train("CartPole-v1", algo=algo, n_iterations=4, out=tmp_path / str(threads), name="a"))

    assert_frame_equal(rows(1), rows(2), check_exact=True)
