"""A new algorithm or estimator is one module, and one line in its package's `known.py`."""

import subprocess
import sys

import polars as pl
import pytest

import trajframe as tj
from tests.running import run_in_this_process
from trajframe.jobs import recompute
from trajframe.jobs.recompute.known import ESTIMATORS
from trajframe.learn import algorithms
from trajframe.learn.known import ALGORITHMS, AlgorithmEntry

ALGORITHM = """
from trajframe.learn.algorithms.base import Algorithm, PolicyUpdate
from trajframe.learn.surrogate import StepReport

class Halving(Algorithm):
    def step(self, policy, critic, iteration):
        return PolicyUpdate(policy.with_parameters(policy.parameters / 2), StepReport("halved"))
"""
ESTIMATOR = """
import polars as pl
from trajframe.jobs.recompute.estimators import Estimator

class Surplus(Estimator):
    columns = ("returns", "surplus")
    parameters = ("n",)

    def estimates(self, reward, value, final_value):
        return [(self.n * pl.col(reward) - value).alias("surplus")]
"""
HELP = """
import sys
from trajframe.jobs.recompute.known import ESTIMATORS
from trajframe.learn.known import ALGORITHMS, AlgorithmEntry
ESTIMATORS["surplus"] = "toy:Surplus"
ALGORITHMS["halving"] = AlgorithmEntry("toy:Halving")
ALGORITHMS["mimic"] = AlgorithmEntry("toy:Mimic", imitates=True)
from trajframe.cli.app import app
for command in ("train", "imitate", "advantages"):
    app([command, "--help"], standalone_mode=False)
assert not {"numpy", "polars", "pyarrow", "numba", "gymnasium"} & set(sys.modules)
"""


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    def add(package, source):
        (tmp_path / "code").mkdir()
        (tmp_path / "code" / "toy.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / "code")])

    return add


def test_a_new_algorithm_trains_and_resumes(tmp_path, monkeypatch, add_module):
    add_module(algorithms, ALGORITHM)
    monkeypatch.setitem(ALGORITHMS, "halving", AlgorithmEntry("toy:Halving"))
    run = tj.train("CartPole-v1", algo="halving", n_iterations=1, batch_steps=64, workers=1, out=tmp_path / "runs")
    tj.train(resume=run, n_iterations=2, workers=1)
    assert tj.metrics(run)["outcome"].to_list() == ["halved", "halved"]
    assert tj.runs(run)["algo"].item() == "halving"
    with pytest.raises(tj.TrajframeError, match="works with trpo and tnpg, not halving"):
        tj.train("CartPole-v1", algo="halving", reuse=1, out=tmp_path / "runs")


@pytest.mark.parametrize("code", ["sac:SAC", "trpo:SAC"])
def test_a_name_without_code_does_not_train(tmp_path, monkeypatch, code):
    monkeypatch.setitem(ALGORITHMS, "sac", AlgorithmEntry(code))
    with pytest.raises((ImportError, AttributeError), match=r"(?i)sac"):
        tj.train("CartPole-v1", algo="sac", n_iterations=1, workers=1, out=tmp_path)
    assert not list(tmp_path.rglob("*.parquet"))


def test_a_new_estimator_is_computed_and_recorded_and_another_drops_its_column(tmp_path, monkeypatch, add_module):
    add_module(recompute, ESTIMATOR)
    monkeypatch.setitem(ESTIMATORS, "surplus", "toy:Surplus")
    steps = pl.DataFrame({"reward": [1.0, 2.0], "value": [0.5, 0.25], "terminated": [False, True]})
    runs, first = tj.write(steps, tmp_path / "runs"), tmp_path / "first"
    flags = ["--estimator", "surplus", "--n", "3", "--gamma", "0.5", "--workers", "1"]
    done = run_in_this_process(["advantages", str(runs), "--out", str(first), *flags])
    assert "(surplus, gamma 0.5, n 3)" in done.stdout, done.stderr
    assert tj.read(first).select("surplus", "returns").rows() == [(2.5, 2), (5.75, 2)]
    assert "surplus" not in tj.read(tj.recompute(first, tmp_path / "second", estimator="returns", gamma=1, workers=1))


def test_the_help_lists_new_names_and_loads_none_of_their_code():
    printed = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True, check=True).stdout
    assert all(name in printed for name in ("halving", "mimic", "surplus"))
