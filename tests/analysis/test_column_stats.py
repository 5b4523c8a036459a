import importlib
import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.analysis.tables import CARTPOLE

module = importlib.import_module("trajframe.analysis.column_stats")
FIGURES = ["mean", "std", "min", "max", "q01", "q50", "q99"]


def by_numpy(values):
    values = values.reshape(len(values), -1).astype(np.float64)
    quantiles = np.quantile(values, [0.01, 0.5, 0.99], axis=0)
    return np.stack([values.mean(0), values.std(0), values.min(0), values.max(0), *quantiles], axis=1)


def test_a_folder_and_its_table_give_numpys_figures():
    steps, stats = tj.read(CARTPOLE), tj.column_stats(CARTPOLE)
    assert stats["column"].to_list() == ["state"] * 4 + ["action"]
    assert stats["count"].to_list() == [len(steps)] * 5
    expected = np.concatenate([by_numpy(steps[name].to_numpy()) for name in ("state", "action")])
    np.testing.assert_allclose(stats[FIGURES].to_numpy(), expected, rtol=1e-9, atol=1e-12)
    for table in (steps, steps.lazy()):
        assert_frame_equal(tj.column_stats(table).drop("entry"), stats.drop("entry"))


def test_pieces_lose_no_precision_and_a_large_column_is_sampled_for_quantiles_alone(monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 8000)
    monkeypatch.setattr(module, "QUANTILE_BYTES", 40_000)
    values = 1e9 + np.sort(np.random.default_rng(0).normal(size=(20_000, 2)), axis=0)
    with pytest.warns(tj.TrajframeNote, match="random sample of 2,"):
        stats = tj.column_stats(pl.DataFrame({"state": values}))
    found, expected = stats[FIGURES].to_numpy(), by_numpy(values)
    np.testing.assert_allclose(found[:, :4], expected[:, :4], rtol=0, atol=1e-5)
    np.testing.assert_allclose(found[:, 4:], expected[:, 4:], rtol=0, atol=0.25)


def test_entries_are_named_and_ordered_as_unnest_state_does():
    images = np.random.default_rng(0).integers(256, size=(30, 2, 3), dtype=np.uint8)
    state = pl.DataFrame({"image": images, "task": "lift", "open": images[:, 0, 0] > 99}).to_struct("state")
    stats = tj.column_stats(state.to_frame(), "state", quantiles=[0, 0.025, 0.07, 1])
    entries = tj.unnest_state(state.to_frame()).drop("state_task")
    assert stats.columns[-4:] == ["q00", "q02.5", "q07", "q100"]
    assert stats["entry"].to_list() == entries.columns
    assert stats["mean"].to_list() == pytest.approx(entries.mean().row(0))


def test_missing_values_are_left_out():
    steps = pl.DataFrame({"state": [[1.0, np.nan], None, [3.0, np.inf], [np.nan, np.nan]]})
    with pytest.warns(tj.TrajframeWarning, match="4 values of NaN"):
        stats = tj.column_stats(steps)
    assert stats.select("count", "mean", "max", "q50").rows() == [(2, 2, 3, 2), (0, None, None, None)]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (CARTPOLE, {"columns": ["stat"]}, "needs the column 'stat'"),
        (CARTPOLE, {"columns": ["env"]}, "env holds no numbers"),
        (CARTPOLE, {"quantiles": [50]}, "between 0 and 1"),
        (CARTPOLE.parent, {}, "Choose one environment"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.column_stats(source, **options)


def test_the_command_prints_the_chosen_runs_figures(cli):
    printed = json.loads(cli("describe", CARTPOLE, "--run", "lam0-s1", "--columns", "--json").stdout)
    assert printed == tj.column_stats(CARTPOLE / "lam0-s1").to_dicts()
    assert cli("describe", CARTPOLE, "--columns").stdout.split()[:9] == ["entry", "count", *FIGURES]


def test_a_runs_names_name_the_entries(tmp_path):
    run = tj.write(pl.DataFrame({"state": [[1.0, 2.0]], "done": True}), tmp_path, state_names=["x", "y"])
    assert tj.column_stats(run).select("entry", "mean").rows() == [("x", 1), ("y", 2)]
