import warnings
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import random_run
from trajframe.jobs.recompute import pieces
from trajframe.store import reading, write, writer
from trajframe.store.runs import stored_runs

pytestmark = pytest.mark.filterwarnings("ignore:.*biased")
PLANE, KEY = spaces.Box(-9, 9, (2,)), ["run", "episode", "step"]
INFO = tj.RunInfo(env="Mine-v0", seed=4, gamma=0.9, lam=0.8, critic="trained", tags={"a": "b"})


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """One run of several files, with batch cuts and a column of the user's own."""
    steps = random_run(np.random.default_rng(0).integers(1, 40, 40), batch=50).with_columns(bonus=pl.col("reward") * 2)
    with monkeypatch.context() as patch:
        patch.setattr(write, "FILE_BYTES", 15_000)
        patch.setattr(writer, "FILE_BYTES", 1)
        return tj.write(steps, tmp_path / "runs", info=INFO).parent


def plain(gamma=0.9, lam=0.8, **columns):
    reward = columns.get("reward", "reward")
    return [tj.gae(gamma, lam, **columns), tj.returns(gamma, reward=reward), tj.lambda_returns(gamma, lam, **columns)]


def same(found, expected):
    assert_frame_equal(found.sort(KEY), expected.sort(KEY), rel_tol=1e-6, abs_tol=1e-6)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_adds_three_columns_and_keeps_everything_else(runs, tmp_path):
    before, seen = contents(runs), []
    with warnings.catch_warnings(action="error"):
        out = tj.recompute(runs, tmp_path / "out", progress=lambda *state: seen.append(state))
    assert_frame_equal(pl.read_parquet(out), tj.read(runs).with_columns(plain()))
    (source,), (result,) = stored_runs(runs), stored_runs(out)
    assert replace(result.info, history=[]) == source.info
    assert result.info.history[0].items() >= {"command": "advantages", "gamma": 0.9, "lam": 0.8}.items()
    assert (result.status, len(result.parts)) == ("finished", len(source.parts))
    assert len(seen) == len(source.parts) > 3
    assert seen[-1][1] == seen[-1][2] == len(tj.read(runs))
    assert contents(runs) == before


def test_the_other_estimators(runs, tmp_path):
    steps, policy = tj.read(runs), tj.Policy.new(PLANE, spaces.Discrete(2), head_gain=1)
    vtrace = tj.with_logprobs(steps, policy).select(tj.vtrace(0.9, lam=0.8, rho_max=2)).unnest("vtrace")
    nstep = tj.nstep_returns(3, 0.9)
    for index, (options, expected) in enumerate(
        [
            ({"estimator": "nstep", "n": 3}, steps.select(nstep, advantage=nstep - pl.col("value"))),
            ({"estimator": "td"}, steps.select(tj.td_error(0.9), tj.gae(0.9, 0))),
            ({"policy": policy.save(tmp_path / "policy.npz"), "rho_max": 2}, vtrace),
            ({"estimator": "returns", "gamma": 1}, steps.select(tj.returns(1))),
            ({"gamma": [0.9, 0.5], "reward": "bonus"}, steps.select(plain([0.9, 0.5], reward="bonus"))),
        ]
    ):
        found = tj.read(tj.recompute(runs, tmp_path / str(index), **options))
        assert_frame_equal(found.select(expected.columns), expected)


@pytest.mark.parametrize("gamma", [0.9, [0.9, 0.5]])
def test_normalising_is_over_the_whole_run(runs, tmp_path, gamma):
    found, raw = (
        tj.read(tj.recompute(runs, tmp_path / "out", gamma=gamma, normalize=True)),
        tj.read(runs).select(plain(gamma)),
    )
    advantage = raw["advantage"].to_numpy()
    assert_allclose(found["advantage"].to_numpy(), (advantage - advantage.mean(axis=0)) / advantage.std(axis=0))
    assert_frame_equal(found.select("lambda_returns"), raw.select("lambda_returns"))


def test_a_fitted_critic_is_saved_and_each_discount_uses_its_head(runs, tmp_path):
    out = tj.recompute(runs, tmp_path / "out", critic="fit", gamma=[0.9, 0.5])
    valued = tj.with_values(tj.read(runs), tj.Critic.load(out / "a"))
    heads = {"value": "value_heads", "final_value": "final_value_heads"}
    expected = valued.with_columns(
        column.arr.to_list().list.reverse().list.to_array(2) for column in plain([0.5, 0.9], **heads)
    )
    same(tj.read(out), expected)
    assert stored_runs(out)[0].info.critic == "fitted"
    with warnings.catch_warnings(action="error"):
        again = tj.read(tj.recompute(out, tmp_path / "again", gamma=0.5))
    assert_allclose(again["advantage"], expected["advantage"].arr.last(), atol=1e-6)


@pytest.mark.parametrize("cutter", ["polars", "pyarrow", "shuffled", "one large file"])
@pytest.mark.parametrize("options", [{"gamma": 0.5}, {"gamma": 1, "critic": tj.Critic.new(PLANE)}], ids=["near", "far"])
def test_episodes_that_span_files_get_the_right_numbers(tmp_path, monkeypatch, cutter, options):
    whole = tj.write(random_run([5, 700, 30, 1, 90], batch=300), tmp_path / "whole", info=INFO)
    steps, source = tj.read(whole), tmp_path / "source"
    source.mkdir()
    monkeypatch.setattr(reading, "RANGE_BYTES", 20_000 if cutter == "one large file" else 2**30)
    size = len(steps) if cutter == "one large file" else 150
    for index, part in enumerate(steps.sample(fraction=1, shuffle=cutter == "shuffled", seed=0).iter_slices(size)):
        if cutter == "pyarrow":  # copies the footer, which then denies that any episode is split
            pq.write_table(
                pq.read_table(whole / "part-000000.parquet").slice(size * index, size), source / f"{index}.parquet"
            )
        else:
            part.write_parquet(source / f"{index}.parquet")
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*biased")
        out = tj.recompute(source, tmp_path / "out", lam=1, **options)
    valued = tj.with_values(steps, options["critic"]) if "critic" in options else steps
    same(tj.read(out), valued.with_columns(plain(options["gamma"], 1)))
    assert sum(1 in part.footer.split_episodes for part in stored_runs(out)[0].parts) > 3


def test_a_missing_file_inside_an_episode_is_a_hole(tmp_path):
    for start in (0, 600):
        random_run([900]).slice(start, 300).write_parquet(tmp_path / f"{start}.parquet")
    with pytest.raises(tj.TrajframeError, match="step 300 is missing"):
        tj.recompute(tmp_path / "*.parquet", tmp_path / "out", gamma=0.1)


@pytest.mark.parametrize("options", [{}, {"normalize": True}])
def test_the_same_call_finishes_an_interrupted_job(runs, tmp_path, monkeypatch, options):
    copy_part = pieces.copy_part

    def fail_at_the_third(source, path, *others):
        if path.name == "part-000002.parquet":
            path.with_name(".left.tmp").write_text("half a file")
            raise KeyboardInterrupt
        copy_part(source, path, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pieces, "copy_part", fail_at_the_third)
        tj.recompute(runs, tmp_path / "out", **options)
    assert tj.runs(tmp_path / "out")["status"].to_list() == ["unfinished"]
    with pytest.raises(tj.TrajframeError, match=r"computed with lam 0\.8, not lam 0\.5"):
        tj.recompute(runs, tmp_path / "out", lam=0.5, **options)
    summaries = []
    tj.recompute(runs, tmp_path / "out", report=summaries.append, **options)
    assert summaries[0]["files_kept"] >= 2
    assert contents(tmp_path / "out") == contents(tj.recompute(runs, tmp_path / "at once", **options))


def test_another_source_or_another_run_in_the_output_is_refused(runs, tmp_path):
    other = tj.write(random_run([3]), tmp_path / "other", info=replace(INFO, run_id="other")).parent
    tj.recompute(runs, tmp_path / "out")
    with pytest.raises(tj.TrajframeError, match="another run of that name"):
        tj.recompute(other, tmp_path / "out")
    with pytest.raises(tj.TrajframeError, match="did not make it"):
        tj.recompute(runs, other)


def test_no_output_resolves_into_the_input(runs, tmp_path):
    (tmp_path / "link").symlink_to(runs)
    before = sorted(runs.rglob("*"))
    for source, out in [
        (runs, runs),
        (runs, runs / "new"),
        (runs, tmp_path / "link" / "new"),
        (runs, tmp_path / "other" / ".." / "runs"),
        (runs / "a", runs),
        (runs / "a" / "part-000000.parquet", runs),
        (runs / "a" / "part-000000.parquet", runs / "a"),
        (runs / "**" / "*.parquet", runs / "new"),
        (runs / "*", runs / "new"),
    ]:
        with pytest.raises(tj.TrajframeError, match=r"inside the input|is a run"):
            tj.recompute(source, out)
    assert sorted(runs.rglob("*")) == before


@pytest.mark.parametrize(
    ("critic", "options", "message"),
    [
        ("untrained", {}, "is untrained"),
        ("trained", {"gamma": 0.5}, "γ 0.9, not 0.5"),
        ("trained", {"reward": "value"}, "not 'value'"),
    ],
)
def test_an_unsuited_critic_is_warned_of(tmp_path, critic, options, message):
    source = tj.write(random_run([3]), tmp_path / "runs", info=replace(INFO, critic=critic))
    with pytest.warns(tj.TrajframeWarning, match=f"{message}.*critic='fit'"):
        tj.recompute(source, tmp_path / "out", **options)


def test_missing_final_values_are_counted_once_for_the_run(runs, tmp_path):
    for file in (runs / "a").iterdir():
        pl.read_parquet(file).drop("final_value").write_parquet(file)
    steps = tj.read(runs)
    with pytest.warns(tj.TrajframeWarning, match=f"^a: {steps['truncated'].sum()} episodes") as caught:
        found = tj.read(tj.recompute(runs, tmp_path / "out", gamma=0.99))
        assert len(caught) == 1
        assert_allclose(found["advantage"], steps.select(tj.gae(0.99, 0.95)).to_series())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'b' has no value. Add critic='fit'"),
        ({"reward": "typo"}, "has no typo"),
        ({"estimator": "vtrace"}, "with policy="),
        ({"reward": "state"}, "state does not hold one number"),
        ({"estimator": "magic"}, "Choose from"),
        ({"estimator": "gae", "policy": "somewhere"}, "is for V-trace"),
        ({"policy": len}, "with_logprobs"),
    ],
)
def test_mistakes_are_caught_before_anything_is_written(runs, tmp_path, options, message):
    tj.write(random_run([3], run="b").drop("value"), runs)
    with pytest.raises(tj.TrajframeError, match=message):
        tj.recompute(runs, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_damaged_file_is_named(runs, tmp_path):
    file = runs / "a" / "part-000001.parquet"
    data = bytearray(file.read_bytes())
    data[1500:1504] = b"oops"
    file.write_bytes(data)
    with pytest.raises(tj.TrajframeError, match=r"part-000001\.parquet: it is damaged"):
        tj.recompute(runs, tmp_path / "out")


@pytest.mark.parametrize("options", [{}, {"gamma": [0.5, 0.9], "critic": tj.Critic.new(PLANE), "normalize": True}])
def test_a_run_may_close_with_an_empty_file(runs, tmp_path, options):
    last = stored_runs(runs)[0].parts[-1]
    writer.write_part(runs / "a" / "part-000999.parquet", pq.read_table(last.path)[:0], last.footer)
    out = tj.recompute(runs, tmp_path / "out", **options)
    assert len(pl.read_parquet(out)) == len(tj.read(runs))


def test_a_trainers_value_heads_serve_their_own_discounts(tmp_path):
    run = tj.train("CartPole-v1", algo="ppo", gamma_heads=2, n_steps=1000, out=tmp_path / "runs")
    gammas = stored_runs(run)[0].info.settings["gammas"]
    with warnings.catch_warnings(action="error"):
        found = tj.read(tj.recompute(run, tmp_path / "out", gamma=gammas, lam=0.8))
    same(found, tj.read(run).with_columns(plain(gammas, value="value_heads", final_value="final_value_heads")))


def test_another_tools_file(tmp_path):
    (tmp_path / "log.csv").write_text("state,action,reward,done,value\n0,0,1,0,0\n1,0,1,1,0\n")
    for _ in range(2):
        out = tj.recompute(tmp_path / "log.csv", tmp_path / "out", gamma=0.5, lam=1, normalize=True)
    assert tj.read(out).select("advantage", "returns").rows() == [(1, 1.5), (-1, 1)]


@pytest.mark.slow
def test_worker_processes_write_the_same_files(runs, tmp_path):
    options = {"critic": tj.Critic.new(PLANE), "normalize": True}
    alone, shared = (tj.recompute(runs, tmp_path / str(workers), workers=workers, **options) for workers in (1, 2))
    assert contents(alone) == contents(shared)


@pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")
@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_source_that_changed_but_kept_its_size_is_refused(tmp_path, name):
    def job(reward):
        steps = pl.DataFrame(
            {"run": "a", "episode": 0, "step": 0, "state": 0, "action": 0, "reward": reward, "done": 1}
        )
        steps.write_csv(source) if source.suffix == ".csv" else steps.write_parquet(source, compression="uncompressed")
        sizes.add(source.stat().st_size)
        tj.recompute(source, tmp_path / "out", estimator="returns", gamma=1)

    source, sizes = tmp_path / name, set()
    job(1.0)
    job(1.0)
    with pytest.raises(tj.TrajframeError, match="has changed since"):
        job(2.0)
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("first", "second", "added"),
    [
        ({}, {"estimator": "returns"}, {"returns"}),
        ({"estimator": "nstep"}, {"estimator": "td"}, {"advantage", "returns", "td_error"}),
        ({"policy": tj.Policy.new(PLANE, spaces.Discrete(2))}, {}, {"advantage", "returns", "lambda_returns"}),
        ({"critic": "fit", "gamma": [0.9, 0.8]}, {"critic": tj.Critic.new(PLANE), "estimator": "returns"}, {"returns"}),
    ],
)
def test_no_column_of_other_settings_is_left(tmp_path, first, second, added):
    source = tj.write(random_run([4, 3]), tmp_path / "runs", info=INFO)
    again = tj.read(tj.recompute(tj.recompute(source, tmp_path / "1", **first), tmp_path / "2", gamma=0.5, **second))
    assert set(again.columns) == {*tj.read(source).columns, *added}
    assert_frame_equal(
        again, tj.read(tj.recompute(source, tmp_path / "3", gamma=0.5, **second)), check_column_order=False
    )


def test_what_is_assumed_or_left_out_is_announced(tmp_path):
    source = tj.write(random_run([3]).with_columns(tj.td_error(0.5)), tmp_path / "runs")
    with pytest.warns(tj.TrajframeNote) as caught:
        assert "td_error" not in tj.read(tj.recompute(source, tmp_path / "out"))
    left_out, assumed = (str(each.message) for each in caught)
    assert "left td_error out" in left_out
    assert "0.99 is used. Choose another with gamma=" in assumed
