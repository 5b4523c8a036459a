import json
import re
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest
import vl_convert

import trajframe as tj
from tests.analysis.tables import counting, store
from tests.plot.charts import svg_texts

HOSTILE = ["</script><b>&amp;", "a.b['c'] \"d\" \\", "constructor", "<!--<script>"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.specs, self.texts, self._kind = [], [], [], None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._kind = dict(attributes).get("type")

    def handle_endtag(self, tag):
        self._kind = None

    def handle_data(self, data):
        if self._kind == "application/json":
            self.specs.append(json.loads(data))
        elif self._kind is None:
            self.texts.append(data)


def test_the_report_loads_nothing_and_users_text_stays_text(tmp_path):
    def run(name):
        state = pl.struct(pl.col("step").alias(name), other="action")
        return counting([3, 4], run=name).with_columns(env=pl.lit(name), value=1.0, state=state)

    for number, name in enumerate(HOSTILE):
        with pytest.warns(tj.TrajframeNote, match="γ"):
            page = Page(tj.plot.report(run(name), tmp_path / f"{number}.html"))
        assert [tag for tag, _ in page.tags].count("script") == 5 + 2
        assert not any(tag == "b" or "src" in given or given.get("href", "#")[0] != "#" for tag, given in page.tags)
        assert name in page.texts
        assert any("Not drawn: no run has training metrics" in text for text in page.texts)
        assert any("Note: the run does not say what γ" in text for text in page.texts)
        for spec in page.specs:
            assert any(name in text for text in svg_texts(vl_convert.vegalite_to_svg(spec)))


def test_a_control_character_in_a_label_still_makes_an_svg(tmp_path):
    store(counting([3, 4]), tmp_path, "a", group="bell\a")
    assert "bell\ufffd" in svg_texts(tj.plot.save(tmp_path, tmp_path / "new" / "a.svg").read_text(encoding="utf-8"))


def test_a_report_of_a_broken_run_is_still_drawn(tmp_path):
    steps = counting([4, 4, 4]).with_columns(value=1.0, state=np.full((12, 2), np.nan))
    broken = steps.with_columns(reward=pl.when(action=9).then(np.inf).otherwise(1))
    with pytest.warns(UserWarning) as caught:
        page = Page(tj.plot.report(broken.filter(pl.col("action") != 1), tmp_path / "a.html"))
    assert len(page.specs) == 4
    assert any("not finite" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.jpg", {}, ".png or .svg"),
        ("a/a.png", {}, "nothing is written into one"),
        ("a.png", {"chart": "pie"}, "Choose from: learning-curve"),
        ("a.png", {"chart": "diagnostics"}, "no run has training metrics"),
        ("a.html", {"by": "colour"}, "'colour'"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(tmp_path, out, options, message):
    store(counting([3]), tmp_path, "a")
    with pytest.raises(tj.TrajframeError, match=re.escape(message)):
        tj.plot.save(tmp_path, tmp_path / out, **options)
    assert not (tmp_path / out).exists()


@pytest.mark.parametrize("chart", ["learning-curve", "diagnostics", "returns", "value", "visitation", "episode"])
def test_every_chart_takes_a_size_and_makes_a_pdf(tmp_path, chart):
    metrics = [{"global_step": 1, "kl": 0.1}]
    store(counting([3, 4]).with_columns(value=1.0), tmp_path, "a", gamma=0.9, metrics=metrics)

    def size(**options):
        pdf = tj.plot.save(tmp_path / "a", tmp_path / "a.pdf", chart=chart, heading=False, **options).read_bytes()
        return np.array(re.search(rb"/MediaBox\s*\[0 0 ([\d.]+) ([\d.]+)\]", pdf).groups(), float)

    assert size(width=400, height=350) - size(width=200, height=250) == pytest.approx([200, 100], abs=12)
