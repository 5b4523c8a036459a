"""Charts over a run's clock: returns, and what training logged."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import altair as alt
import numpy as np
import polars as pl

from trajframe.analysis.inputs import StepsOrSource, name_of_check, runs_of
from trajframe.analysis.progress import logged, progress
from trajframe.errors import TrajframeError, phrase, require_whole, warn
from trajframe.formats.sources import Run
from trajframe.plot.style import (
    GREY,
    MOST_MARKS,
    Chart,
    NothingToDraw,
    Panel,
    clock,
    colour,
    draw,
    env_title,
    finish,
    gather,
    grid,
    series_names,
    text,
)
from trajframe.store.parts import Names

_BANDS = {"range": "lowest to highest run", "ci": "95% bootstrap interval of the mean"}
_DIAGNOSTICS = {
    "kl": "KL from the old policy",
    "entropy": "entropy",
    "explained_variance": "explained variance",
    "backtracks": "backtracks",
}
_DIAGNOSTIC_POINTS = 150
_MOST_SHARED_POINTS = 2000


class _Curve(NamedTuple):
    run: Run
    series: str
    points: pl.DataFrame


def learning_curve(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    band: Literal["range", "ci"] = "range",
    points: int = 60,
    run: Names = None,
    env: Names = None,
) -> Chart:
    """Episode return over `global_step`: a panel for each environment, and a line for each group's mean.

    A run's episodes are averaged in `points` stretches of its clock; training metrics stand in where some were not
    stored. The mean and its band cover the steps that every run of the group has; beyond those, each run goes on alone.
    """
    if str(band) not in _BANDS:
        raise TrajframeError(f'band is "range" or "ci", not {band!r}.')
    points = require_whole("points", points, least=2, most=MOST_MARKS)
    runs = runs_of(source, run=run, env=env)
    curves = [_Curve(r, name, _returns(r, points)) for r, name in zip(runs, series_names(runs, by), strict=True)]
    if not (drawn := [curve for curve in curves if curve.points.height]):
        raise NothingToDraw("no run has a complete episode with a finite return, so there is no learning curve.")
    if len(drawn) < len(curves):
        left_out = ", ".join(str(curve.run.info.run) for curve in curves if not curve.points.height)
        warn(f"the learning curve leaves out {left_out}: no episode is complete, with a finite return.")
    envs = gather(drawn, lambda curve: env_title(curve.run))
    columns, size = grid(len(envs))
    colours = colour([curve.series for curve in drawn], by)
    panels = [_returns_panel(own, colours, band, points).properties(title=name, **size) for name, own in envs.items()]
    has_bands = len({(curve.series, curve.run.info.env) for curve in drawn}) < len(drawn)
    subtitle = f"Line: mean over a group's runs. Band: {_BANDS[band]}." if has_bands else "A line for each run."
    return finish(panels, columns, "Learning curves" if len(drawn) > 1 else "Learning curve", subtitle)


def _stretch(points: int) -> pl.Expr:
    """Which of `points` equal stretches of the clock a row lies in."""
    step = pl.col("global_step")
    return ((step - step.min()) * points // (step.max() - step.min() + 1)).alias("stretch")


def _returns(run: Run, points: int) -> pl.DataFrame:
    episodes = progress(run).select("weight", global_step="clock", mean_return="episode_return")
    finite = episodes.filter(pl.col("mean_return").is_finite())
    if 0 < finite.height < episodes.height:
        warn(f"the learning curve leaves out returns of {run.info.run} that are not finite. See {name_of_check()}.")
    weight = pl.col("weight")
    means = (pl.col("global_step", "mean_return").cast(pl.Float64) * weight).sum() / weight.sum()
    return finite.group_by(_stretch(points)).agg(means).sort("stretch").drop("stretch")


def _returns_panel(curves: Sequence[_Curve], colours: alt.Color, band: str, points: int) -> Panel:
    means, tails = [], []
    for series, members in gather(curves, lambda curve: curve.series).items():
        shared = _across_runs([member.points for member in members], band, points)
        means.append(shared.with_columns(series=pl.lit(series), runs=len(members)))
        tails += [_tails(member, shared) for member in members if len(members) > 1]
    end = max(curve.points["global_step"][-1] for curve in curves)
    x, y = clock(end), alt.Y("mean_return:Q", title="episode return", scale=alt.Scale(zero=False))
    numbers = [alt.Tooltip("global_step:Q", format=",.0f"), alt.Tooltip("mean_return:Q", format=".5~g")]
    table = pl.concat(means)
    base = draw(table).encode(x=x, color=colours)
    layers = [
        base.mark_area(opacity=0.2).encode(y=alt.Y("low:Q", title="episode return"), y2="high:Q"),
        base.mark_line(strokeWidth=2).encode(y=y, tooltip=["series:N", "runs:Q", *numbers]),
    ]
    if (lone := table.filter(pl.col("series").is_unique())).height:
        layers.append(draw(lone).mark_circle(size=50, opacity=1).encode(x=x, y=y, color=colours))
    if tails:
        thin = draw(pl.concat(tails)).mark_line(strokeWidth=1, opacity=0.55)
        layers.append(thin.encode(x=x, y=y, color=colours, detail=["run:N", "side:N"], tooltip=["run:N", *numbers]))
    return alt.layer(*layers)


def _across_runs(curves: Sequence[pl.DataFrame], band: str, points: int) -> pl.DataFrame:
    """Mean, low and high where every curve is known. A mean over only those that went on would flatter or slander."""
    start = max(curve["global_step"][0] for curve in curves)
    stop = min(curve["global_step"][-1] for curve in curves)
    steps = np.unique(np.linspace(start, stop, min(points, _MOST_SHARED_POINTS) if start <= stop else 0))
    if len(curves) == 1:
        steps = curves[0]["global_step"].to_numpy()
    values = np.array([np.interp(steps, curve["global_step"], curve["mean_return"]) for curve in curves])
    low, high = values.min(0), values.max(0)
    if band == "ci" and len(steps):
        shares = np.random.default_rng(0).multinomial(len(curves), [1 / len(curves)] * len(curves), 2000) / len(curves)
        low, high = np.quantile(shares @ values, [0.025, 0.975], axis=0)
    return pl.DataFrame({"global_step": steps, "mean_return": values.mean(0), "low": low, "high": high})


def _tails(curve: _Curve, shared: pl.DataFrame) -> pl.DataFrame:
    """A run's curve before and after its group's mean, joined to the ends of that."""
    own, step = curve.points, pl.col("global_step")
    sides = [own]
    if shared.height:
        ends = shared["global_step"].to_numpy()[[0, -1]]
        joints = pl.DataFrame([ends, np.interp(ends, own["global_step"], own["mean_return"])], own.schema, orient="col")
        sides = [pl.concat([own.filter(step < ends[0]), joints[0]]), pl.concat([joints[1], own.filter(step > ends[1])])]
    table = pl.concat(rows.with_columns(side=side) for side, rows in enumerate(sides))
    return table.with_columns(series=pl.lit(curve.series), run=pl.lit(text(curve.run.info.run)))


def diagnostics(
    source: StepsOrSource, *, by: str | Sequence[str] = "group", run: Names = None, env: Names = None
) -> Chart:
    """What training logged, a line for each run: KL against its limit, entropy, explained variance and backtracks."""
    runs = runs_of(source, run=run, env=env)
    curves = [_Curve(r, name, _diagnosed(r)) for r, name in zip(runs, series_names(runs, by), strict=True)]
    if not (curves := [curve for curve in curves if curve.points.height]):
        trainer = phrase(python="tj.train", shell="`trajframe train`")
        raise NothingToDraw(f"no run has training metrics. Give the folder that {trainer} wrote.")
    shown = [name for name in _DIAGNOSTICS if any(curve.points[name].count() for curve in curves)]
    if not shown:
        raise NothingToDraw(f"no run logged any of {', '.join(_DIAGNOSTICS)}. See tj.metrics for what was logged.")
    envs = gather(curves, lambda curve: env_title(curve.run))
    columns, size = grid(4) if len(envs) == 1 else (len(shown), grid(16)[1])
    colours = colour([curve.series for curve in curves], by)
    panels = [
        _diagnostic_panel(own, name, colours).properties(title=title, **size)
        for title, own in envs.items()
        for name in shown
    ]
    subtitle = [
        "A line for each run. Dashed: the KL limit; the line search accepts up to 1.5 times that.",
        "Where iterations share a point, it has their greatest KL and backtracks. Explained variance is cut at −1.",
    ]
    if any(curve.run.info.settings.get("anneal") for curve in curves):
        subtitle.append("In an annealed run the limit starts there, and shrinks.")
    return finish(panels, columns, "Training diagnostics", subtitle)


def _diagnosed(run: Run) -> pl.DataFrame:
    table = logged(run, pl.Schema({"global_step": pl.Int64(), **dict.fromkeys(_DIAGNOSTICS, pl.Float64())}))
    stretches = table.drop_nulls("global_step").group_by(_stretch(_DIAGNOSTIC_POINTS))
    summary = stretches.agg(
        pl.col("global_step", "kl", "backtracks").max(), pl.col("entropy", "explained_variance").mean()
    )
    return summary.sort("stretch").with_columns(pl.col("explained_variance").clip(-1))


def _diagnostic_panel(curves: Sequence[_Curve], name: str, colours: alt.Color) -> Panel:
    table = pl.concat(
        curve.points.select("global_step", name, series=pl.lit(curve.series), run=pl.lit(text(curve.run.info.run)))
        for curve in curves
    )
    scale, axis = alt.Scale(zero=name != "entropy"), alt.Axis(tickCount=5)
    if name == "backtracks":
        most = int(max(table[name].drop_nulls().to_list(), default=0))
        scale, axis = alt.Scale(domain=[0, max(most, 1)]), alt.Axis(format="d", tickCount=min(max(most, 1), 5))
    y = alt.Y(f"{name}:Q", title=_DIAGNOSTICS[name], scale=scale, axis=axis)
    base = draw(table).encode(x=clock(max(table["global_step"])), y=y, color=colours, detail="run:N")
    opacity = 0.9 if len(curves) < 6 else 0.5
    has_points = name == "backtracks" or table["run"].is_unique().any()
    marks = (
        base.mark_circle(size=16, opacity=opacity) if has_points else base.mark_line(strokeWidth=1.2, opacity=opacity)
    )
    layers = [marks.encode(tooltip=["run:N", "global_step:Q", alt.Tooltip(f"{name}:Q", format=".4~g")])]
    limits = {limit for curve in curves if isinstance(limit := curve.run.info.settings.get("max_kl"), int | float)}
    if name == "kl" and limits:
        rules = draw(pl.DataFrame({"kl": sorted(map(float, limits))}))
        layers.append(rules.mark_rule(color=GREY, strokeDash=[5, 4], strokeWidth=1.5).encode(y=y))
    return alt.layer(*layers)
