"""The numbers in a state, named for an axis, and the chart of where the agent has been."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import altair as alt
import numpy as np
import polars as pl

from trajframe.analysis.inputs import StepsOrSource
from trajframe.analysis.reshape import Entry, count_entries, entries, with_arrays
from trajframe.errors import TrajframeError, require_whole
from trajframe.formats.sources import Run
from trajframe.plot.style import (
    BLUE,
    MOST_MARKS,
    Chart,
    NothingToDraw,
    Panel,
    Series,
    draw,
    env_title,
    finish,
    gather,
    grid,
    share_of_steps,
    text,
)
from trajframe.store.parts import Names

_AXES = ("x", "y")
_STATE_NAMES = {
    "Acrobot": ("cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "θ₁ velocity", "θ₂ velocity"),
    "Blackjack": ("player's sum", "dealer's card", "usable ace"),
    "CartPole": ("cart position", "cart velocity", "pole angle", "pole angular velocity"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
    "Pendulum": ("cos θ", "sin θ", "angular velocity"),
}
# The entries that tell most, where they are not the first two.
_TELLING_PAIRS = {"CartPole": (0, 2), "Pendulum": (0, 2), "Acrobot": (0, 2)}
_MOST_ENTRIES = 512
_FEW_ENTRIES = 64
_MOST_LABELS = 20
_SAMPLE_ROWS = 50_000


class _Bins(NamedTuple):
    """Equal bins along one axis. If they `are_values`, each holds one value, at its centre."""

    title: str
    start: float
    width: float
    number: int
    are_values: bool = False

    def place(self, value: pl.Expr) -> pl.Expr:
        return ((value - self.start) / self.width).floor().clip(0, self.number - 1).cast(pl.Int32)

    def encoding(self) -> dict[str, Any]:
        domain = [self.start, self.start + self.width * self.number]
        axis = alt.Axis(grid=False, tickCount=5, tickMinStep=1 if self.width == 1 else alt.Undefined)
        if self.are_values and self.number <= _MOST_LABELS:
            centres = [self.start + (place + 0.5) * self.width for place in range(self.number)]
            axis = alt.Axis(grid=False, values=[round(each, 6) for each in centres], format=".4~g", labelOverlap=True)
        return {"title": self.title, "scale": alt.Scale(domain=domain, nice=False, zero=False), "axis": axis}


def visitation(
    source: StepsOrSource,
    x: int | str | None = None,
    y: int | str | None = None,
    *,
    by: str | Sequence[str] = "group",
    bins: int = 40,
    run: Names = None,
    env: Names = None,
    width: int | None = None,
    height: int | None = None,
) -> Chart:
    """The share of steps spent in each cell of two entries of the state: a panel for each environment and group.

    `x` and `y` are places in the state, or names of entries or of columns. With only one, the chart is a histogram.
    An axis has `bins` cells, or one for each value if the values are few and evenly spaced, as whole numbers are.
    `width` and `height` are each panel's, in pixels.

    >>> steps = tj.collect("CartPole-v1", n_episodes=20)
    >>> tj.plot.visitation(steps, "cart position", "pole angle", bins=20).save("visits.svg")
    """
    bins = require_whole("bins", bins, most=MOST_MARKS)
    cells = []
    named = Series.of(source, by, run, env).named()
    for title, members in gather(named, lambda member: env_title(member[0])).items():
        # Runs of an unknown environment need not have the same states.
        for alike in gather(
            members, lambda member: str(count_entries(member[0].steps.collect_schema().get("state")))
        ).values():
            cells += [(title, *group) for group in _count_visits(alike, [x, y], bins)]
    if not cells:
        raise NothingToDraw(
            "no run has stored numeric states. To draw other columns, give tj.plot.visitation their names as x and y."
        )
    columns, size = grid(len(cells), width, height)
    panels = [
        _panel(counts, axes).properties(title=alt.Title(title, subtitle=series, limit=size["width"]), **size)
        for title, series, axes, counts in cells
    ]
    return finish(panels, columns, size["width"], "State visitation", "The share of the stored steps.")


def _family(run: Run) -> str:
    return str(run.info.env).rpartition("-v")[0]


def numeric_entries(run: Run, steps: pl.LazyFrame, column: str) -> list[Entry]:
    """Each as Float64. Of an image, at most _MOST_ENTRIES evenly spaced ones."""
    if column not in steps.collect_schema():
        return []
    dtype = with_arrays(steps.select(column).head(1000), column).collect_schema()[column]
    values = pl.col(column) if dtype == steps.collect_schema()[column] else pl.col(column).cast(dtype, strict=False)
    found = [entry for entry in entries(values, dtype, column, most=_MOST_ENTRIES) if _is_number(entry.dtype)]
    names = _STATE_NAMES.get(_family(run), ()) if column == "state" else ()
    if len(names) != len(found):
        names = tuple(text(entry.name) for entry in found)
    return [Entry(name, entry.value.cast(pl.Float64), entry.dtype) for name, entry in zip(names, found, strict=True)]


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype == pl.Boolean


def _choose(run: Run, wanted: Sequence[int | str | None]) -> list[Entry]:
    found = numeric_entries(run, run.steps, "state")
    if any(choice is not None for choice in wanted):
        return [_named(run, found, choice) for choice in wanted if choice is not None]
    if len(found) <= 2:
        return found
    if _family(run) in _TELLING_PAIRS:
        return [found[place] for place in _TELLING_PAIRS[_family(run)]]
    sample = run.steps.head(1000).select(entry.value.n_unique().alias(str(i)) for i, entry in enumerate(found))
    variety = sample.collect().row(0)
    # The entries of a long state, such as pixels or memory, have no order of importance.
    rank = (lambda i: -variety[i]) if len(found) > _FEW_ENTRIES else (lambda i: variety[i] <= 1)
    return [found[place] for place in sorted(range(len(found)), key=rank)[:2]]


def _named(run: Run, found: Sequence[Entry], choice: int | str) -> Entry:
    columns = [
        Entry(name, pl.col(name).cast(pl.Float64), kind)
        for name, kind in run.steps.collect_schema().items()
        if kind.is_numeric()
    ]
    known: dict[int | str, Entry] = {f"state_{place}": entry for place, entry in enumerate(found)}
    known |= dict(enumerate(found)) | {entry.name: entry for entry in [*found, *columns]}
    if choice not in known:
        names = ", ".join(islice((entry.name for entry in [*found[:8], *columns]), 20))
        raise TrajframeError(f"{run.info.run} has no state entry or numeric column {choice!r}. There are: {names}.")
    return known[choice]


def _count_visits(
    members: Sequence[tuple[Run, str]], wanted: Sequence[int | str | None], bins: int
) -> list[tuple[str, list[_Bins], pl.DataFrame]]:
    """For each group of one environment's runs, the steps in each cell of a grid that they share."""
    chosen: list[Entry] = []
    points: list[tuple[pl.LazyFrame, str]] = []
    for run, series in members:
        own = _choose(run, wanted)
        if own and not chosen:
            chosen, wanted = own, [entry.name for entry in own]
        if own:
            values = run.steps.select(entry.value.alias(axis) for axis, entry in zip(_AXES, own, strict=False))
            points.append((values.filter(pl.all_horizontal(pl.all().is_finite())), series))
    if not points:
        return []
    everything = pl.concat(values for values, _ in points)
    measures = (pl.all().min().name.suffix("_min"), pl.all().max().name.suffix("_max"))
    extent = everything.select(*measures, (pl.all() % 1 == 0).all().name.suffix("_whole")).collect()
    if extent["x_min"].has_nulls():
        return []
    # A histogram has room for more bars than a heat map has for cells.
    most = bins if len(chosen) == 2 else 15 * bins
    axes = []
    for name, entry in zip(_AXES, chosen, strict=False):
        low, high, is_whole = (extent[f"{name}_{measure}"][0] for measure in ("min", "max", "whole"))
        spacing = 1 if is_whole or low == high else _spacing(everything.select(name), low, high, most)
        axes.append(_bins(entry.name, low, high, spacing, bins if spacing is None else most))
    places = [axis.place(pl.col(name)) for name, axis in zip(_AXES, axes, strict=False)]
    counts = {
        series: pl.concat(values for values, _ in group).group_by(places).len("steps").sort(pl.all()).collect()
        for series, group in gather(points, lambda point: point[1]).items()
    }
    return [(series, axes, table) for series, table in counts.items() if table.height]


def _spacing(column: pl.LazyFrame, low: float, high: float, most: int) -> float | None:
    """The gap between the points of a lattice that holds every value, if one of at most `most` points does."""
    seen = np.unique(np.append(column.head(_SAMPLE_ROWS).collect().to_numpy(), [low, high]))
    if not 2 < len(seen) <= most or (gaps := round((high - low) / np.diff(seen).min())) >= most:
        return None
    places = (pl.first() - low) * (gaps / (high - low))
    return (
        (high - low) / gaps if column.select(((places - places.round()).abs() < 1e-3).all()).collect().item() else None
    )


def _bins(title: str, low: float, high: float, spacing: float | None, most: int) -> _Bins:
    if spacing is None:
        return _Bins(title, low, (high - low) / most, most)
    # A bin must span a whole number of the lattice's points, or some would hold more of them than others.
    points = round((high - low) / spacing) + 1
    each = -(-points // most)
    return _Bins(title, low - spacing / 2, each * spacing, -(-points // each), are_values=each == 1)


def _panel(counts: pl.DataFrame, axes: Sequence[_Bins]) -> Panel:
    edges = [
        (axis.start + (pl.col(name) + side) * axis.width).alias(name + suffix)
        for name, axis in zip(_AXES, axes, strict=False)
        for side, suffix in enumerate(["", "2"])
    ]
    table = counts.select(*edges, "steps", share=pl.col("steps") / pl.col("steps").cast(pl.Int64).sum())
    base = draw(table).encode(
        x=alt.X("x:Q", **axes[0].encoding()), x2="x2:Q", tooltip=[alt.Tooltip("steps:Q", format=",")]
    )
    if len(axes) == 1:
        share = alt.Y("share:Q", title="share of steps", axis=alt.Axis(format="~%"))
        return cast(Panel, base.mark_rect(color=BLUE).encode(y=share, y2=alt.datum(0)))
    # Cells overlap a little, or anti-aliasing would leave hairlines between them.
    cells = base.mark_rect(x2Offset=0.5, y2Offset=-0.5)
    return cast(Panel, cells.encode(y=alt.Y("y:Q", **axes[1].encoding()), y2="y2:Q", color=share_of_steps("viridis")))
