"""What the charts share: their look, their panels, and how users' text gets into them.

That text goes into data values and titles only, never into a field's name or an expression.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import altair as alt
import polars as pl

from trajframe.analysis.progress import label_keys, labels
from trajframe.errors import TrajframeError
from trajframe.formats.sources import Run

Chart: TypeAlias = alt.ConcatChart
Panel: TypeAlias = alt.Chart | alt.LayerChart | alt.FacetChart
Member = TypeVar("Member")

# Of bins or points. No screen shows so many.
MOST_MARKS = 1_000_000

BLUE, ORANGE, GREY = "#4c78a8", "#f58518", "#6b7280"
# Vega's tableau20, with its strong colours first.
_COLOURS = (
    *(BLUE, ORANGE, "#54a24b", "#e45756", "#b279a2", "#439894", "#b79a20", "#9e765f", "#d67195", "#79706e"),
    *("#9ecae9", "#ffbf79", "#88d27a", "#ff9d98", "#d6a5c9", "#83bcb6", "#f2cf5b", "#d8b5a5", "#fcbfd2", "#bab0ac"),
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
_INHERITED = re.compile(r"constructor|to(Locale)?String|valueOf|hasOwnProperty|isPrototypeOf|propertyIs\w+|__\w+__")


class NothingToDraw(TrajframeError):
    """The runs lack what this chart shows. A report says so and goes on."""


def text(label: object) -> str:
    """Without the characters that SVG cannot hold, and never a name that Vega would find on a JavaScript object."""
    printable = _UNPRINTABLE.sub("\ufffd", str(label))
    return f"{printable}\N{NO-BREAK SPACE}" if _INHERITED.fullmatch(printable) else printable


def env_title(run: Run) -> str:
    return text(run.info.env or "unknown environment")


def series_names(runs: Sequence[Run], by: str | Sequence[str]) -> list[str]:
    """What the legend calls each run."""
    columns = [labels(runs, key) for key in label_keys(by)]
    return [text(", ".join(map(str, parts))) for parts in zip(*columns, strict=True)]


def gather(items: Sequence[Member], key: Callable[[Member], str]) -> dict[str, list[Member]]:
    found: dict[str, list[Member]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def draw(table: pl.DataFrame) -> alt.Chart:
    """A chart that holds its data as strict JSON, whatever data transformer is active."""
    floats = pl.col(pl.Float32, pl.Float64)
    rows = table.with_columns(pl.when(floats.is_finite()).then(floats.cast(pl.Float64)).name.keep()).to_dicts()
    return alt.Chart({"values": rows})


def colour(names: Sequence[str], by: str | Sequence[str]) -> alt.Color:
    """Of the field `series`: the same colour for a name in every panel."""
    domain = list(dict.fromkeys(names))
    legend = alt.Legend(symbolOpacity=1, symbolStrokeWidth=3, symbolLimit=40, labelLimit=260)
    scale = alt.Scale(domain=domain, range=list(_COLOURS))
    return alt.Color("series:N", title=text(", ".join(label_keys(by))), scale=scale, legend=legend)


def share_of_steps(scheme: Literal["blues", "viridis"]) -> alt.Color:
    """Of the field `share`."""
    legend = alt.Legend(labelExpr="format(datum.value, '.1~p')")
    return alt.Color(
        "share:Q",
        title=["share of steps", "(log scale)"],
        scale=alt.Scale(type="log", scheme=scheme, nice=True),
        legend=legend,
    )


def whole_axis(**options: Any) -> alt.Axis:
    """Labels only whole numbers, which Vega's tickMinStep does not ensure on a short axis."""
    return alt.Axis(labelExpr="datum.value % 1 ? '' : format(datum.value, ',')", tickMinStep=1, **options)


def clock(end: float) -> alt.X:
    axis = alt.Axis(tickCount=6, labelExpr="format(datum.value, '~s')")
    return alt.X("global_step:Q", title="environment steps", axis=axis, scale=alt.Scale(domain=[0, end], nice=False))


def grid(count: int) -> tuple[int, dict[str, int]]:
    """How many columns `count` panels take, and the size of each."""
    if count == 1:
        return 1, {"width": 620, "height": 320}
    if count in (2, 4):
        return 2, {"width": 380, "height": 240}
    return (3, {"width": 270, "height": 190}) if count <= 12 else (4, {"width": 200, "height": 150})


def finish(panels: Sequence[Panel], columns: int, title: str, subtitle: str | list[str]) -> Chart:
    heading = alt.Title(title, subtitle=subtitle, anchor="start", fontSize=16, subtitleColor=GREY, offset=14)
    chart: Chart = (
        alt.ConcatChart(concat=list(panels), columns=columns, title=heading, spacing=22, background="white")
        .configure_view(stroke=None)
        .configure_axis(labelFontSize=11, titleFontSize=12, titleFontWeight="normal", gridColor="#eceef1")
        .configure_legend(labelFontSize=12, titleFontSize=12)
        .configure_title(fontSize=13, subtitleFontSize=12, subtitleColor=GREY)
    )
    return chart
