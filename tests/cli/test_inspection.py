"""`describe`, `check` and `plot`."""

import json

import numpy as np
import polars as pl

import trajframe as tj
from tests.analysis.tables import counting, store


def test_describe_fits_80_columns_and_cuts_no_name(cli, tmp_path):
    names = ["InvertedDoublePendulum-v5-s10-3f9a2c", "[bold]b"]
    store(counting([2, 4], rewards=[-123456.5, 1e-4]), tmp_path / "runs", names[0], env="A\x1b[2J-v0")
    store(counting([7], endings=["unfinished"]), tmp_path / "runs", names[1])
    text = cli("describe", "runs").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert [text.count(name) for name in names] == [2, 2]
    assert "-246,913" in text and "1 incomplete left out" in text and "\x1b" not in text
    chosen = json.loads(cli("describe", "runs", "--run", names[0], "--json").stdout)
    assert chosen == tj.describe(tmp_path / "runs", run=names[0]).to_dicts()


def test_check_exits_1_on_errors_only(cli, tmp_path):
    store(counting([50] * 3), tmp_path / "runs", "doubtful")
    assert cli("check", "runs").stdout.endswith("no errors, 1 warning\n")
    store(
        counting([2, 3]).with_columns(reward=pl.when(episode=1).then(np.nan).otherwise(1)), tmp_path / "runs", "broken"
    )
    text = cli("check", "runs", status=1).stdout
    assert text.startswith("error [not_finite]: reward is NaN or infinite\n")
    assert "3 times, first in run broken, episode 1, step 0" in text
    findings = json.loads(cli("check", "runs/doubtful", "--time-limit", 50, "--json", status=1).stdout)
    assert [(found["severity"], found["finding"]) for found in findings] == [("error", "time_limit_as_termination")]
    assert "nothing is at" in cli("check", "elsewhere", status=2).stderr


def test_plot_writes_a_png(cli, tmp_path):
    store(counting([2, 3]), tmp_path / "runs", "a")
    assert json.loads(cli("plot", "runs", "--out", "a.png", "--episode", 0, "--json").stdout) == {"out": "a.png"}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
