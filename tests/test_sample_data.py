"""data/ is the fixture of format 1: files written once, which every later version must read in the same way."""

import json
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from pytest import approx

import trajframe as tj

DATA = Path(__file__).parents[1] / "data"
# Steps, episodes and the sum of rewards. Regenerating the files in place would change these.
CONTENTS = {
    "cartpole/lam0-s0": (20_503, 385, 20_503.0),
    "cartpole/lam0-s1": (20_507, 317, 20_507.0),
    "cartpole/lam0-s2": (20_507, 281, 20_507.0),
    "cartpole/lam95-s0": (20_517, 167, 20_517.0),
    "cartpole/lam95-s1": (20_514, 178, 20_514.0),
    "cartpole/lam95-s2": (20_509, 175, 20_509.0),
    "pendulum/rollout": (4_000, 20, -3_402.362),
    "pendulum/trained": (4_200, 21, -10_857.4118),
}
CARTPOLE_SCHEMA = {
    "run": pl.String,
    "episode": pl.Int64,
    "step": pl.Int32,
    "state": pl.Array(pl.Float32, 4),
    "action": pl.Int64,
    "reward": pl.Float64,
    "done": pl.Boolean,
    "logprob": pl.Float32,
    "value": pl.Float32,
    "terminated": pl.Boolean,
    "truncated": pl.Boolean,
    "final_state": pl.List(pl.Float32),
    "final_value": pl.Float32,
    "iteration": pl.Int32,
    "global_step": pl.Int64,
    "env": pl.String,
}


def test_the_files_are_small_are_format_1_and_name_no_machines_folder():
    assert sum(path.stat().st_size for path in DATA.rglob("*") if path.is_file()) < 5_000_000
    for path in DATA.rglob("*.parquet"):
        footer = pq.read_metadata(path).metadata[b"trajframe"].decode()
        assert json.loads(footer)["format"] == 1
        assert '"/' not in footer


@pytest.mark.parametrize("run", CONTENTS)
def test_each_run_reads_as_it_was_written(run):
    steps, (length, episodes, total) = tj.read(DATA / run), CONTENTS[run]
    assert (steps.height, tj.episodes(steps).height, steps["reward"].sum()) == (length, episodes, approx(total))
    assert steps.equals(pl.read_parquet(DATA / run / "*.parquet"))


def test_columns_provenance_and_metrics():
    assert list(tj.scan(DATA / "cartpole").collect_schema().items()) == list(CARTPOLE_SCHEMA.items())
    described = tj.runs(DATA).filter(run="lam95-s1").select("env", "seed", "group", "algo", "gamma", "lam", "status")
    assert described.row(0) == ("CartPole-v1", 1, "lam 0.95", "trpo", 0.99, 0.95, "finished")
    assert tj.metrics(DATA).height == 6 * 20 + 50
    assert tj.check(DATA).is_empty()


def test_the_checkpoints_still_give_the_stored_logprobs_and_values():
    run = DATA / "cartpole" / "lam95-s0"
    assert "compared in 4 of 20 iterations" in tj.check(run, policy=run)["message"].item()
    rollout, trained = tj.read(DATA / "pendulum" / "rollout"), DATA / "pendulum" / "trained"
    assert tj.check(rollout, policy=trained).is_empty()
    assert tj.Critic.load(trained)(rollout["state"]) == approx(rollout["value"].to_numpy(), abs=1e-3)
