"""The chart of returns over a run's clock."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import altair as alt
import numpy as np
import polars as pl

from trajframe.analysis.continuations import joined
from trajframe.analysis.curves import BANDS, across_runs, require_curve_options, run_curves
from trajframe.analysis.inputs import StepsOrSource
from trajframe.formats.sources import Run
from trajframe.plot.style import (
    Chart,
    NothingToDraw,
    Panel,
    Series,
    clock,
    draw,
    env_title,
    finish,
    gather,
    grid,
    panel_title,
    text,
    with_legends,
)
from trajframe.store.parts import Names

_LABELS = pl.Schema({"series": pl.String(), "runs": pl.Int64()})


class _Curve(NamedTuple):
    run: Run
    series: str
    points: pl.DataFrame


def learning_curve(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    band: Literal["range", "ci", "percentile"] = "range",
    points: int = 60,
    run: Names = None,
    env: Names = None,
    width: int | None = None,
    height: int | None = None,
) -> Chart:
    """Episode return over `global_step`: a panel for each environment, and a line for each group's mean.

    A run's episodes are averaged in `points` stretches of its clock; training metrics stand in where some were not
    stored. The mean and its band cover the steps that every run of the group has; beyond those, each run goes on alone.
    `tj.learning_curves` gives the numbers, and explains `by` and `band`. `width` and `height` are each panel's, in
    pixels.

    >>> steps = tj.collect("CartPole-v1", n_episodes=20, lanes=1)
    >>> tj.plot.learning_curve(steps, points=5, width=240, height=160).save("curve.pdf")
    """
    points, series = require_curve_options(band, points), Series.of(source, by, run, env)
    names = {model: series.names[place] for place, model in joined(series.runs, series.names).items()}
    curves = run_curves(list(names), points)
    if not (drawn := {each: _Curve(each, names[each], curve) for each, curve in curves.items()}):
        raise NothingToDraw("no run has a complete episode with a finite return, so there is no learning curve.")
    sheets = series.sheets([(each, curve.series) for each, curve in drawn.items()])
    columns, size = grid(len(sheets), width, height)
    panels, is_withheld = [], False
    for own in gather(sheets, lambda sheet: env_title(sheet.runs[0])).values():
        found = [_group_means([drawn[each] for each in sheet.runs], band, points) for sheet in own]
        # The panels of one environment have the same axes, so that their lines can be compared.
        extent = pl.concat(curves[each] for sheet in own for each in sheet.runs)
        span = np.concatenate([extent["mean_return"], *(means[end] for means, _ in found for end in ("low", "high"))])
        domain = [np.nanmin(span), np.nanmax(span)] if own[1:] else alt.Undefined
        y = alt.Y("mean_return:Q", title="episode return", scale=alt.Scale(zero=False, domain=domain, nice=True))
        x = clock(max(extent["global_step"]))
        for sheet, (means, tails) in zip(own, found, strict=True):
            is_withheld |= means["low"].has_nulls()
            panel = _returns_panel(means, tails, x, y, sheet.colours)
            panels.append(panel.properties(title=panel_title(sheet.title), **size))
    has_bands = len({(curve.series, each.info.env) for each, curve in drawn.items()}) < len(drawn)
    subtitle = f"Line: mean over a group's runs. Band: {BANDS[band]}." if has_bands else "A line for each run."
    if is_withheld:
        subtitle += " A band is withheld for a single run, and where a group's runs are all equal."
    title = "Learning curves" if len(drawn) > 1 else "Learning curve"
    return with_legends(finish(panels, columns, size["width"], title, subtitle), sheets)


def _group_means(curves: Sequence[_Curve], band: str, points: int) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Each group's mean and band, and the `_tails` of the runs that share a group."""
    means, tails = [], []
    for series, members in gather(curves, lambda curve: curve.series).items():
        shared = across_runs([member.points for member in members], band, points)
        means.append(
            shared.hstack(
                pl.DataFrame({"series": [series] * len(shared), "runs": [len(members)] * len(shared)}, _LABELS)
            )
        )
        tails += [_tails(member, shared) for member in members if len(members) > 1]
    return pl.concat(means), tails


def _returns_panel(table: pl.DataFrame, tails: list[pl.DataFrame], x: alt.X, y: alt.Y, colours: alt.Color) -> Panel:
    numbers = [alt.Tooltip("global_step:Q", format=",.0f"), alt.Tooltip("mean_return:Q", format=".5~g")]
    base = draw(table).encode(x=x, color=colours)
    width = 2 if table["series"].n_unique() < 20 else 1
    layers = [
        base.mark_line(strokeWidth=width).encode(
            y=y, tooltip=[alt.Tooltip("series:N"), alt.Tooltip("runs:Q"), *numbers]
        )
    ]
    if tails:
        layers.insert(
            0, base.mark_area(opacity=0.2).encode(y=alt.Y("low:Q", title="episode return"), y2=alt.Y2("high:Q"))
        )
    if (lone := table.filter(pl.col("series").is_unique())).height:
        layers.append(draw(lone).mark_circle(size=50, opacity=1).encode(x=x, y=y, color=colours))
    if tails:
        thin = draw(pl.concat(tails)).mark_line(strokeWidth=1, opacity=0.55)
        layers.append(
            thin.encode(
                x=x,
                y=y,
                color=colours,
                detail=[alt.Detail("run:N"), alt.Detail("side:N")],
                tooltip=[alt.Tooltip("run:N"), *numbers],
            )
        )
    return alt.layer(*layers)


def _tails(curve: _Curve, shared: pl.DataFrame) -> pl.DataFrame:
    """A run's curve before and after its group's mean, joined to the ends of that."""
    step, value = (curve.points[name].to_numpy() for name in ("global_step", "mean_return"))
    sides = [step]
    if shared.height:
        start, stop = shared["global_step"][0], shared["global_step"][-1]
        sides = [np.append(step[step < start], start), np.append(stop, step[step > stop])]
    at = np.concatenate(sides)
    labels = {"series": [curve.series] * len(at), "run": [text(curve.run.info.run)] * len(at)}
    side = np.repeat(range(len(sides)), list(map(len, sides)))
    return pl.DataFrame({"global_step": at, "mean_return": np.interp(at, step, value), "side": side, **labels})
