"""What the report says of runs: their comparison, and the explanations around it."""

import sys

import numpy as np
import polars as pl
import pytest
import vl_convert

import trajframe as tj
from tests.analysis.tables import earning, store
from tests.plot.test_files import Page
from trajframe.plot.page import page as html_page
from trajframe.plot.page import remark_html


def drawn(page, field):
    """The rows of the first chart whose data has `field`."""
    tables = (rows for spec in page.specs for rows in spec["datasets"].values() if rows and field in rows[0])
    return pl.DataFrame(next(tables, []))


@pytest.mark.parametrize("source", ["folder", "table", "beside a learner"])
def test_fixed_policies_have_scores_with_intervals_and_no_curves(tmp_path, source):
    for name, lanes in {"a": 8, "b": 8, "one lane": 1}.items():
        tj.collect(
            "CartPole-v1", "random", n_episodes=30, lanes=lanes, seed=len(name), out=tmp_path / "runs", name=name
        )
    given, expected = tmp_path / "runs", tj.compare(tmp_path / "runs", unit="episode")
    if source == "table":
        given = tj.read(given)
    elif source == "beside a learner":
        store(earning(range(5)), given, "learner", env="CartPole-v1")
    page = Page(tj.plot.report(given, tmp_path / "report.html"))
    scores = drawn(page, "mean").select("name", "mean", "low", "high")
    assert scores.rows() == expected.select("group", "mean", "mean_low", "mean_high").rows()
    assert scores["low"].count() == 3
    curves = drawn(page, "mean_return").to_dicts()
    assert {row["series"] for row in curves} == ({"learner"} if source == "beside a learner" else set())


def test_the_page_explains_its_terms_and_why_a_curve_ends_apart_from_the_table(tmp_path):
    page = Page(tj.plot.report(earning(np.arange(41.0)), tmp_path / "report.html"))
    text = " ".join(page.texts[page.texts.index("Runs") :])
    assert "the table gives 20.0, and its curve ends at 40.0" in text
    assert "the mean of the middle half" in text and "with a tie counted as half" in text


def test_code_in_a_remark_is_set_as_code():
    assert remark_html("Run `a <b>`, tj.check or --last 5, or pass by='run'.") == (
        "<p>Run <code>a &lt;b&gt;</code>, <code>tj.check</code> or <code>--last</code> 5, "
        "or pass <code>by=&#x27;run&#x27;</code>.</p>"
    )


def test_the_chart_libraries_are_bundled_once_unless_their_copy_is_damaged_or_cannot_be_kept(tmp_path, monkeypatch):
    bundles = []
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda _: bundles.append(1) or "const π = 3")
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "cache"))
    first = html_page("a", {})
    assert "const π = 3" in first and html_page("a", {}) == first and len(bundles) == 1
    (kept,) = tmp_path.rglob("vega-*")
    kept.write_bytes(kept.read_bytes()[:-3])
    assert html_page("a", {}) == html_page("a", {}) == first and len(bundles) == 2
    monkeypatch.setattr(sys, "pycache_prefix", str(kept))  # a file, so no folder can be made in it
    assert html_page("a", {}) == first and len(bundles) == 3
