import math

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import trim_mean

import trajframe as tj


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=40))
def test_iqm_is_scipys_trimmed_mean(values):
    assert pl.DataFrame({"x": values}).select(tj.iqm("x")).item() == approx(trim_mean(values, 0.25), abs=1e-6)


def test_iqm_works_by_group_and_over_and_keeps_its_name():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"g": rng.integers(5, size=103), "x": rng.integers(1000, size=103)})
    expected = {g: approx(trim_mean(rows["x"], 0.25)) for (g,), rows in table.group_by("g")}
    assert dict(table.lazy().group_by("g").agg(tj.iqm("x")).collect().select("g", "x").rows()) == expected
    assert dict(table.with_columns(tj.iqm(pl.col("x")).over("g")).rows()) == expected


def test_iqm_skips_nulls_and_never_trims_a_nan_away():
    def iqm(*values):
        return pl.DataFrame({"x": pl.Series(values, dtype=pl.Float64)}).select(tj.iqm("x")).item()

    assert iqm(None, 0, 1, None, 2, 100) == 1.5
    assert iqm() is None
    assert math.isnan(iqm(1, 2, 3, math.nan))


def test_explained_variance_follows_its_definition_on_the_rows_that_have_both():
    prediction, target = np.random.default_rng(0).normal(size=(2, 50))
    table = pl.DataFrame({"p": [*prediction, None, 7.0], "t": [*target, 1e6, None]})
    result = table.select(tj.explained_variance("p", "t"))
    assert result["explained_variance"].item() == approx(1 - np.var(target - prediction) / np.var(target))


def test_a_constant_target_has_no_variance_to_explain():
    table = pl.DataFrame({"g": [0, 0, 0, 1, 1], "p": [1.0, 2, 3, 6, 7], "t": [0.1, 0.1, 0.1, 1, 2]})
    constant, shifted = table.group_by("g").agg(tj.explained_variance("p", "t")).sort("g")["explained_variance"]
    assert math.isnan(constant)
    assert shifted == 1
