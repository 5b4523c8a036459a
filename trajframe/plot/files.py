"""Charts as files: one as PNG, SVG or PDF, or all of them as an HTML report."""

from collections.abc import Sequence

import altair as alt
import vl_convert

from trajframe.analysis.inputs import MOST_STEPS, Opened, StepsOrSource, opened, runs_of
from trajframe.errors import TrajframeError, require_whole
from trajframe.formats.names import ColumnNames
from trajframe.plot.page import chart_html, page
from trajframe.plot.reports import HEADINGS, Report, draw_chart
from trajframe.store.files import AnyPath, StrPath, file_to_write, replace_file
from trajframe.store.parts import Names, located
from trajframe.store.remote import StorageOptions

_PAGES, _IMAGES = (".html", ".htm"), (".png", ".svg", ".pdf")


def save(
    source: StepsOrSource,
    out: StrPath,
    *,
    chart: str | None = None,
    by: str | Sequence[str] = "group",
    run: Names = None,
    env: Names = None,
    episode: int | None = None,
    metrics: Names = None,
    last: int = 100,
    width: int | None = None,
    height: int | None = None,
    heading: bool = True,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> AnyPath:
    """Write one `chart` as .png, .svg, .pdf or .html, or without `chart` the report as .html. Return the file's path.

    An existing file is replaced.

    chart: learning-curve (the default for an image), diagnostics, returns, value, visitation or episode.
    heading: whether one chart has its title and remarks. A figure with a caption of its own needs neither.

    The other arguments are those of `report`.

    >>> steps = tj.collect("CartPole-v1", n_episodes=20)
    >>> tj.plot.save(steps, "returns.pdf", chart="returns", width=240, height=120, heading=False).name
    'returns.pdf'
    """
    source, out = located(source, storage_options), located(out, storage_options)
    path, source = file_to_write(out, "a chart", (*_IMAGES, *_PAGES)), opened(source, columns, time_limit, layout)
    kind, size = path.suffix.lower(), {"width": width, "height": height}
    if chart is None and kind in _PAGES:
        # A table has had its options applied already.
        reading = {"columns": columns, "time_limit": time_limit, "layout": layout} if isinstance(source, Opened) else {}
        whole = source if isinstance(source, Opened) else Opened([], runs_of(source))
        last = require_whole("last", last, most=MOST_STEPS)
        html = Report(source, whole, by, run, env, episode, metrics, last, size, reading).html()
        return replace_file(path, html.encode(errors="replace"))
    name = chart or ("episode" if episode is not None else "learning-curve" if metrics is None else "diagnostics")
    if name not in HEADINGS:
        raise TrajframeError(f"there is no chart called {name!r}. Choose from: {', '.join(HEADINGS)}.")
    drawn = draw_chart(name, source, by, episode, metrics, run=run, env=env, **size)
    if not heading:
        drawn.title = alt.Undefined
    spec = drawn.to_dict()
    if kind == ".png":
        return replace_file(path, vl_convert.vegalite_to_png(spec, scale=2))
    if kind == ".pdf":
        return replace_file(path, vl_convert.vegalite_to_pdf(spec))
    text = (
        vl_convert.vegalite_to_svg(spec) if kind == ".svg" else page(HEADINGS[name], {HEADINGS[name]: chart_html(spec)})
    )
    return replace_file(path, text.encode(errors="replace"))


def report(
    source: StepsOrSource,
    out: StrPath,
    *,
    by: str | Sequence[str] = "group",
    run: Names = None,
    env: Names = None,
    episode: int | None = None,
    metrics: Names = None,
    last: int = 100,
    width: int | None = None,
    height: int | None = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> AnyPath:
    """Write one HTML file that opens offline, and return its path. An existing file is replaced.

    It has the tables of `describe`, `compare` and `check`, a browser of episodes, and every chart that has data.

    source: a table, or folders and files.
    by, last: what runs are grouped by, and how many of a run's last episodes make its score, as in `tj.compare`.
    episode: the one to chart. By default it is the first run's latest complete episode.
    metrics: which the diagnostics chart draws.
    width, height: of a chart's panels, in pixels.
    run, env, columns, time_limit, layout: as for `tj.scan`.

    >>> steps = tj.collect("CartPole-v1", n_episodes=5, out="runs")
    >>> tj.plot.report("runs", "report.html").name
    'report.html'
    """
    source, out = located(source, storage_options), located(out, storage_options)
    return save(
        source,
        file_to_write(out, "a report", _PAGES),
        by=by,
        run=run,
        env=env,
        episode=episode,
        metrics=metrics,
        last=last,
        width=width,
        height=height,
        columns=columns,
        time_limit=time_limit,
        layout=layout,
    )
