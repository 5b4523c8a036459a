"""What the charts share: their look, their panels, and how users' text gets into them.

That text goes into data values, titles and JSON literals only, never into a field's name or an expression's code.
"""

import json
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, cycle
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import altair as alt
import polars as pl

from trajframe.analysis.inputs import StepsOrSource, runs_of
from trajframe.analysis.progress import label_keys, labels
from trajframe.errors import TrajframeError, option, require_whole
from trajframe.formats.sources import Run, select_runs
from trajframe.store.parts import Names

Chart: TypeAlias = alt.ConcatChart
Panel: TypeAlias = alt.Chart | alt.LayerChart | alt.FacetChart
Member = TypeVar("Member")

# Of bins or points. No screen shows so many.
MOST_MARKS = 1_000_000
_LEAST_PIXELS, _MOST_PIXELS = 20, 5000

BLUE, ORANGE, GREY = "#4c78a8", "#f58518", "#6b7280"
# Vega's tableau20, with its strong colours first.
_COLOURS = (
    *(BLUE, ORANGE, "#54a24b", "#e45756", "#b279a2", "#439894", "#b79a20", "#9e765f", "#d67195", "#79706e"),
    *("#9ecae9", "#ffbf79", "#88d27a", "#ff9d98", "#d6a5c9", "#83bcb6", "#f2cf5b", "#d8b5a5", "#fcbfd2", "#bab0ac"),
)
_LOOK: dict[str, Any] = {
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#eceef1"},
    "legend": {"labelFontSize": 12, "titleFontSize": 12, "rowPadding": 4},
    "title": {"fontSize": 13, "subtitleFontSize": 12, "subtitleColor": GREY},
}
# A panel names as many lines as there are strong colours. More lines get more panels, up to `_MOST_NAMES` of them.
_NAMES_IN_A_PANEL, _MOST_NAMES = 10, 120
# One line of a long name, which ends at a separator if it can. Long names often differ only at their ends, so none is
# cut short. Python and JavaScript read this pattern alike.
_LINE = "(?=.{29})(.{12,27}[-_ /,]|.{28})"
_LINES = rf"split(replace(datum.value, regexp('{_LINE}', 'gu'), '$1\n'), '\n')"
WRAPPED_LABELS: dict[str, Any] = {"labelExpr": _LINES, "labelLimit": 400}
# Vega centres only a label's first line on its row.
ROW_LABELS: dict[str, Any] = WRAPPED_LABELS | {"labelOffset": {"expr": f"6.5 - 6.5 * length({_LINES})"}}
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
_INHERITED = re.compile(r"constructor|to(Locale)?String|valueOf|hasOwnProperty|isPrototypeOf|propertyIs\w+|__\w+__")


class NothingToDraw(TrajframeError):
    """The runs lack what this chart shows. A report says so and goes on."""


def text(label: object) -> str:
    """Without the characters that SVG cannot hold, and never a name that Vega would find on a JavaScript object."""
    printable = _UNPRINTABLE.sub("\ufffd", str(label))
    return f"{printable}\N{NO-BREAK SPACE}" if _INHERITED.fullmatch(printable) else printable


def wrapped(name: str) -> list[str]:
    """The lines of a name that has been through `text`, as `WRAPPED_LABELS` breaks them."""
    return re.sub(_LINE, "\\1\n", name).split("\n")


def panel_title(name: str, *remarks: str) -> alt.Title:
    return alt.Title(wrapped(name), subtitle=list(remarks))


def row_height(names: Sequence[str]) -> int:
    """The pixels that the longest of `names` needs as a wrapped label."""
    return 16 * max(len(wrapped(name)) for name in names) - 3


def named_ticks(names: Mapping[int, str]) -> dict[str, Any]:
    """The options of an axis that shows a Discrete value's choices by name."""
    labels = json.dumps([wrapped(text(name)) for name in names.values()])
    return {"values": list(names), "labelExpr": f"{labels}[indexof({list(names)}, datum.value)]"}


def env_title(run: Run) -> str:
    return text(run.info.env or "unknown environment")


class Series(NamedTuple):
    """The chosen `runs` with what the legend calls each, and a colour for every name in the whole source.

    So a run keeps its colour whichever others a chart shows.
    """

    runs: list[Run]
    names: list[str]
    colours: dict[str, str]
    title: str

    @classmethod
    def of(cls, source: StepsOrSource, by: str | Sequence[str], run: Names, env: Names) -> "Series":
        everyone, keys = runs_of(source), label_keys(by)
        parts = zip(*(labels(everyone, key) for key in keys), strict=True)
        names = {each: text(", ".join(map(str, own))) for each, own in zip(everyone, parts, strict=True)}
        colours = dict(zip(dict.fromkeys(names.values()), cycle(_COLOURS[:_NAMES_IN_A_PANEL])))
        chosen = select_runs(everyone, run=run, env=env)
        return cls(chosen, [names[each] for each in chosen], colours, text(", ".join(keys)))

    def named(self) -> list[tuple[Run, str]]:
        return list(zip(self.runs, self.names, strict=True))

    def colour(self, drawn: Sequence[str], **legend: Any) -> alt.Color:
        """Of the field `series`. Where colours repeat, a legend could not tell the names apart, and there is none."""
        colours: dict[str, str] = {}
        for name in dict.fromkeys(drawn):
            free = (each for each in (self.colours[name], *_COLOURS) if each not in colours.values())
            colours[name] = next(free) if len(colours) < len(_COLOURS) else self.colours[name]
        key = alt.Legend(symbolOpacity=1, symbolStrokeWidth=3, **WRAPPED_LABELS, **legend)
        scale = alt.Scale(domain=list(colours), range=list(colours.values()))
        return alt.Color(
            "series:N", title=self.title, scale=scale, legend=key if len(colours) <= len(_COLOURS) else None
        )

    def sheets(self, drawn: Sequence[tuple[Run, str]]) -> list["Sheet"]:
        """The runs that share a panel: those of one environment, a few groups at a time if there are many."""
        names = [name for _, name in drawn]
        envs = gather(drawn, lambda pair: env_title(pair[0]))
        if not _NAMES_IN_A_PANEL < len(set(names)) <= _MOST_NAMES:
            colours = self.colour(names)
            return [Sheet(title, [run for run, _ in own], colours) for title, own in envs.items()]
        sheets = []
        for title, own in envs.items():
            groups = list(gather(own, lambda pair: pair[1]).values())
            count = -(-len(groups) // _NAMES_IN_A_PANEL)
            for place in range(count):
                pairs = list(chain(*groups[len(groups) * place // count : len(groups) * (place + 1) // count]))
                colours = self.colour([name for _, name in pairs], orient="bottom", columns=1)
                part = f", {place + 1} of {count}" if count > 1 else ""
                sheets.append(Sheet(title + part, [run for run, _ in pairs], colours))
        return sheets


class Sheet(NamedTuple):
    """Runs that are drawn in one panel."""

    title: str
    runs: list[Run]
    colours: alt.Color


def with_legends(chart: Chart, sheets: Sequence[Sheet]) -> Chart:
    """`chart` with a legend in each panel, unless all of `sheets` have the same."""
    if sheets[0].colours["legend"] is None:
        chart.title.subtitle.append(f"There are too many groups to name. Choose with {option('run')}.")
    if any(sheet.colours is not sheets[0].colours for sheet in sheets):
        chart.resolve = alt.Resolve(scale=alt.ScaleResolveMap(color="independent"))
    return chart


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


def sized(usual: tuple[int, int], width: int | None, height: int | None) -> dict[str, int]:
    """A panel's size: what the user asked for, and otherwise the `usual`."""
    asked = {"width": width, "height": height}
    return {
        name: default if given is None else require_whole(name, given, least=_LEAST_PIXELS, most=_MOST_PIXELS)
        for (name, given), default in zip(asked.items(), usual, strict=True)
    }


def grid(count: int, width: int | None = None, height: int | None = None) -> tuple[int, dict[str, int]]:
    """How many columns `count` panels take, and the size of each."""
    if count in (1, 2, 4):
        return min(count, 2), sized((620, 320) if count == 1 else (380, 240), width, height)
    return (3, sized((270, 190), width, height)) if count <= 12 else (4, sized((200, 150), width, height))


def finish(panels: Sequence[Panel], columns: int, width: int, title: str, *remarks: str) -> Chart:
    """The `remarks` are wrapped, so that they do not widen a narrow figure."""
    letters = min(columns, len(panels)) * (width + 60) // 6
    lines = [line for remark in remarks for line in textwrap.wrap(remark, letters, break_on_hyphens=False)]
    heading = alt.Title(title, subtitle=lines, anchor="start", fontSize=16, subtitleColor=GREY, offset=14)
    return alt.ConcatChart(
        concat=list(panels), columns=columns, title=heading, spacing=22, background="white", config=alt.Config(**_LOOK)
    )
