"""Charts as files: one as PNG or SVG, or all of them as an HTML report."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import vl_convert

from trajframe.analysis.inputs import StepsOrSource, opened
from trajframe.analysis.summary import describe
from trajframe.errors import TrajframeError, TrajframeNote, TrajframeWarning
from trajframe.formats.names import ColumnNames
from trajframe.plot import timeline
from trajframe.plot.curves import learning_curve
from trajframe.plot.distributions import return_distribution, value_vs_return
from trajframe.plot.metrics import diagnostics
from trajframe.plot.page import chart_html, heading_html, page, remark_html, table_html
from trajframe.plot.states import visitation
from trajframe.plot.style import Chart, NothingToDraw
from trajframe.store.files import StrPath, file_to_write, replace_file
from trajframe.store.parts import Names

_HEADINGS = {
    "learning-curve": "Learning curves",
    "diagnostics": "Training diagnostics",
    "returns": "Distribution of returns",
    "value": "Value against realised return",
    "visitation": "State visitation",
    "episode": "One episode",
}
_PAGES, _IMAGES = (".html", ".htm"), (".png", ".svg")


def _drawers(
    source: StepsOrSource, by: str | Sequence[str], run: Names, env: Names, episode: int | None
) -> dict[str, Callable[[], Chart]]:
    return {
        "learning-curve": partial(learning_curve, source, by=by, run=run, env=env),
        "diagnostics": partial(diagnostics, source, by=by, run=run, env=env),
        "returns": partial(return_distribution, source, by=by, run=run, env=env),
        "value": partial(value_vs_return, source, run=run, env=env),
        "visitation": partial(visitation, source, by=by, run=run, env=env),
        "episode": partial(timeline.episode, source, run, episode, env=env),
    }


def save(
    source: StepsOrSource,
    out: StrPath,
    *,
    chart: str | None = None,
    by: str | Sequence[str] = "group",
    run: Names = None,
    env: Names = None,
    episode: int | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
) -> Path:
    """Write one `chart` as .png, .svg or .html, or without `chart` the report as .html. An existing file is replaced.

    The charts are learning-curve (the default for an image), diagnostics, returns, value, visitation and episode.
    """
    path, source = file_to_write(out, "a chart", (*_IMAGES, *_PAGES)), opened(source, columns, time_limit, layout)
    if chart is None and path.suffix.lower() in _PAGES:
        return report(source, path, by=by, run=run, env=env, episode=episode)
    name = chart or ("learning-curve" if episode is None else "episode")
    if name not in _HEADINGS:
        raise TrajframeError(f"there is no chart called {name!r}. Choose from: {', '.join(_HEADINGS)}.")
    spec = _drawers(source, by, run, env, episode)[name]().to_dict()
    if path.suffix.lower() == ".png":
        return replace_file(path, vl_convert.vegalite_to_png(spec, scale=2))
    if path.suffix.lower() == ".svg":
        return replace_file(path, vl_convert.vegalite_to_svg(spec).encode())
    return replace_file(path, page(_HEADINGS[name], {_HEADINGS[name]: chart_html(spec)}).encode(errors="replace"))


def report(
    source: StepsOrSource,
    out: StrPath,
    *,
    by: str | Sequence[str] = "group",
    run: Names = None,
    env: Names = None,
    episode: int | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
) -> Path:
    """Write one HTML file that opens offline: the table of `describe`, and every chart that the runs have data for."""
    path, source = file_to_write(out, "a chart", _PAGES), opened(source, columns, time_limit, layout)
    runs = describe(source, run=run, env=env)
    remark = remark_html("Lengths and returns are of complete episodes.")
    sections = {"Runs": heading_html("Runs") + table_html(runs) + remark}
    for name, drawer in _drawers(source, by, run, env, episode).items():
        sections[_HEADINGS[name]] = _section(_HEADINGS[name], drawer)
    title = runs["run"][0] if runs.height == 1 else f"{runs.height:,} runs"
    return replace_file(path, page(f"trajframe report: {title}", sections).encode(errors="replace"))


def _section(heading: str, drawer: Callable[[], Chart]) -> str:
    """A chart with its warnings beneath it, since the page's reader may never see the terminal."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrajframeNote)
        warnings.simplefilter("always", TrajframeWarning)
        try:
            content = chart_html(drawer().to_dict())
        except NothingToDraw as reason:
            content = heading_html(heading) + remark_html(f"Not drawn: {reason}")
    for warning in caught:
        warnings.warn(warning.message, stacklevel=3)
    ours = (str(warning.message) for warning in caught if warning.category in (TrajframeNote, TrajframeWarning))
    return content + "".join(remark_html(f"Note: {message}") for message in dict.fromkeys(ours))
