"""What episodes earned, and how well the critic foresaw it."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import altair as alt
import numpy as np
import polars as pl

from trajframe.analysis.inputs import StepsOrSource, has_values, runs_of
from trajframe.analysis.progress import episodes_of, logged
from trajframe.analysis.statistics import explained_variance, iqm
from trajframe.errors import note, phrase, require_whole
from trajframe.estimators.discounts import DEFAULT_GAMMA
from trajframe.estimators.expressions import returns
from trajframe.formats.sources import Run
from trajframe.plot.style import (
    MOST_MARKS,
    ORANGE,
    WRAPPED_LABELS,
    Chart,
    NothingToDraw,
    Panel,
    Series,
    draw,
    env_title,
    finish,
    gather,
    grid,
    panel_title,
    row_height,
    share_of_steps,
    text,
    whole_axis,
)
from trajframe.store.parts import Names
from trajframe.table.boundaries import continues_episode, with_keys
from trajframe.table.flags import FLAGS, ends_episode
from trajframe.table.schema import KEY

_SAMPLE_ROWS = 500_000
_VALUE_BINS = 36
# Of the values that returns take: how many get a tick each, and how many have their counts written beside their bars.
_MOST_TICKS, _MOST_COUNTS = 12, 4
IQM_MEANS = "the interquartile mean: the mean of the middle half, without the lowest and the highest quarter"


class _Earnings(NamedTuple):
    run: Run
    series: str
    values: pl.Series
    left_out: int


def return_distribution(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    bins: int = 40,
    run: Names = None,
    env: Names = None,
    width: int | None = None,
    height: int | None = None,
) -> Chart:
    """A histogram of each run's episode returns, with its IQM, on one axis for each environment.

    Returns that take few values get a bar for each. Runs are coloured `by` a key of `tj.compare`. `width` and `height`
    are in pixels, and an environment's runs share that height.

    >>> steps = tj.collect("CartPole-v1", n_episodes=20)
    >>> tj.plot.return_distribution(steps, bins=10, width=300).save("returns.svg")
    """
    bins = require_whole("bins", bins, most=MOST_MARKS)
    series = Series.of(source, by, run, env)
    found = [_earnings(*pair) for pair in series.named()]
    if not (drawn := [earned for earned in found if len(earned.values)]):
        raise NothingToDraw("no run has stored a complete episode with a finite return.")
    envs = gather(drawn, lambda earned: env_title(earned.run))
    colours = series.colour([earned.series for earned in drawn])
    if all(earned.series == earned.run.info.run for earned in drawn) and all(own[1:] for own in envs.values()):
        colours = colours.legend(None)  # the rows are named already
    size = grid(min(len(envs), 2), width, height)[1]
    panels = [
        _histograms(own, colours, bins, size, height).properties(title=panel_title(title))
        for title, own in envs.items()
    ]
    counted, left_out = sum(len(earned.values) for earned in drawn), sum(earned.left_out for earned in found)
    subtitle = f"{counted:,} complete episodes; {left_out:,} incomplete or not finite left out."
    return finish(
        panels,
        min(len(envs), 2),
        size["width"],
        "Distribution of returns",
        subtitle,
        f"Black line: the IQM, {IQM_MEANS}.",
    )


def _earnings(run: Run, series: str) -> _Earnings:
    earned = pl.col("episode_return")
    column = episodes_of(run).select(pl.when(pl.col("complete") & earned.is_finite()).then(earned))
    return _Earnings(run, series, column.to_series().drop_nulls(), column.to_series().null_count())


def _binned(members: Sequence[_Earnings], bins: int) -> tuple[pl.DataFrame, list[float]]:
    """Every run's counts in the same bins, with a `rank` that keeps each group's runs together.

    If the returns take few values, each has a bin of its own, and those values are returned too.
    """
    members = list(chain(*gather(members, lambda member: member.series).values()))
    ranks = np.repeat(np.arange(len(members)), [len(member.values) for member in members])
    table = pl.DataFrame({"rank": ranks, "earned": pl.concat(member.values for member in members)})
    earned, values = pl.col("earned"), table["earned"].unique().sort().to_numpy()
    span, gap = values[-1] - values[0], np.diff(values).min() if len(values) > 1 else 1.0
    # Values that lie much closer than that would get bars too thin to see.
    if are_few := len(values) <= bins and span <= 4 * bins * gap:
        low, width = earned - gap / 2, gap
    else:
        start, width = values[0], span / bins
        if (values == values.round()).all():
            # Whole numbers need a whole width, or some bins would hold more of them than others.
            start, width = start - 0.5, math.ceil(width + 1 / bins)
        low = start + ((earned - start) / width).floor().clip(0, bins - 1) * width
    names = pl.DataFrame(
        {"run": [text(each.run.info.run) for each in members], "series": [each.series for each in members]}
    )
    runs = table.group_by("rank").agg(iqm=iqm(earned)).sort("rank").hstack(names)
    counts = table.group_by("rank", low=low).len("episodes").join(runs, on="rank").sort("rank", "low")
    low, margin = pl.col("low"), width * (0.25 if are_few and len(values) <= _MOST_COUNTS else 0.04)
    edges = counts.with_columns(high=low + width, left=low + margin, right=low + width - margin)
    return edges, values.tolist() if are_few else []


def _histograms(
    members: Sequence[_Earnings], colours: alt.Color, bins: int, size: dict[str, int], height: int | None
) -> Panel:
    counts = whole_axis() if len(members) == 1 else None
    table, values = _binned(members, bins)
    has_few_ticks = 0 < len(values) <= _MOST_TICKS
    ticks = alt.Axis(values=values, format=",.6~g", labelOverlap="greedy") if has_few_ticks else alt.Axis(tickCount=8)
    bars = (
        alt.Chart()
        .mark_rect()
        .encode(
            x=alt.X(
                "left:Q",
                title="episode return",
                axis=ticks,
                scale=alt.Scale(zero=False, nice=False, padding=6),
            ),
            x2=alt.X2("right:Q"),
            y=alt.Y("episodes:Q", title="episodes", axis=counts, scale=alt.Scale(nice=len(members) == 1)),
            y2=alt.datum(0),
            color=colours,
            tooltip=[
                alt.Tooltip("run:N"),
                alt.Tooltip("episodes:Q"),
                alt.Tooltip("low:Q", format=".4~g"),
                alt.Tooltip("high:Q", format=".4~g"),
            ],
        )
    )
    middle = (
        alt.Chart().mark_rule(color="black", strokeWidth=1.5).encode(x=alt.X("mean(iqm):Q", title="episode return"))
    )
    layers = alt.layer(bars, middle, data=draw(table).data).properties(**size)
    if 0 < len(values) <= _MOST_COUNTS:
        counted = alt.Chart().mark_text(align="left", baseline="bottom", dx=4)
        beside = alt.X("right:Q", title="episode return")
        layers.layer.append(counted.encode(x=beside, y=alt.datum(0), text=alt.Text("episodes:Q", format=",")))
    if len(members) == 1:
        return layers
    header = alt.Header(
        labelAngle=0, labelAlign="left", labelFontSize=11, titleFontWeight="normal", titleFontSize=12, **WRAPPED_LABELS
    )
    if (least := row_height(table["run"].unique().to_list())) > row_height([""]):
        header.labelAnchor, header.labelBaseline = "end", "top"
    order = alt.EncodingSortField("rank", "min")
    rows = alt.Row("run:N", title="episodes, each run on its own scale", header=header, sort=order)
    usual = max(20, min(90, 300 // len(members)), least)
    each = usual if height is None else max(4, (size["height"] + 5) // len(members) - 5)
    low = layers.properties(height=each)
    return cast(Panel, low.facet(row=rows, spacing=5).resolve_scale(y="independent"))


def value_vs_return(
    source: StepsOrSource,
    *,
    gamma: float | None = None,
    run: Names = None,
    env: Names = None,
    width: int | None = None,
    height: int | None = None,
) -> Chart:
    """The critic's value against the discounted return that followed, a panel for each run.

    `gamma` defaults to the run's own. A truncated episode's return bootstraps from its final value, as the critic's
    target does, and unfinished episodes are left out. A run of over half a million steps is sampled by episode.
    `width` and `height` are each panel's, in pixels.

    >>> steps = tj.collect("CartPole-v1", n_episodes=20)
    >>> tj.plot.value_vs_return(steps, gamma=0.9).save("value.svg")
    """
    runs = [found for found in runs_of(source, run=run, env=env) if is_valued(found)]
    panels = [panel for found in runs if (panel := _value_panel(found, discount(found, gamma))) is not None]
    if not panels:
        raise NothingToDraw("no run has values and rewards in an episode that ended. Add them with tj.with_values.")
    columns, size = grid(len(panels), width, height)
    remarks = [
        "Orange: the mean return at each value. For a calibrated critic it follows the dashed diagonal.",
        "EV: explained variance of these returns, over the whole run, early critics included.",
        "Truncated episodes bootstrap from their final value.",
    ]
    if any(_logged_explained_variance(found) is not None for found in runs):
        remarks.append(
            "Logged: the median EV that training reported, batch by batch, of its own targets. Those lean on the "
            "critic itself, the more so the lower λ is, so they can be well explained while returns are not."
        )
    panels = [panel.properties(**size) for panel in panels]
    return finish(panels, columns, size["width"], "Value against realised return", *remarks)


def _logged_explained_variance(run: Run) -> Any:
    return logged(run, pl.Schema({"explained_variance": pl.Float64()})).to_series().median()


def is_valued(run: Run) -> bool:
    return has_values(run.steps, "value") and has_values(run.steps, run.info.reward_column)


def discount(run: Run, gamma: float | None) -> float:
    if gamma is None and run.info.gamma is None and run.info.critic != "untrained":
        remedy = phrase(python="Pass gamma=, or a stored run's folder", shell="In Python, the chart takes gamma=")
        note(f"the run does not say what γ its values belong to, so the chart takes {DEFAULT_GAMMA}. {remedy}.")
    return next(known for known in (gamma, run.info.gamma, DEFAULT_GAMMA) if known is not None)


def with_known_returns(run: Run, steps: pl.DataFrame) -> pl.DataFrame:
    """The rows, in key order, of the episodes that go unbroken to their end with every value and reward."""
    is_known = pl.all_horizontal(pl.col("value", run.info.reward_column).is_not_null())
    rows = with_keys(steps).sort("episode", "step")
    marks = rows.select(
        "episode", known=is_known, starts=~continues_episode(rows.schema), ends=ends_episode(rows.schema)
    )
    is_usable = pl.col("known").all() & (pl.col("starts").sum() == 1) & pl.col("ends").any()
    return rows.filter(marks.select(is_usable.over("episode")).to_series())


def realised_return(run: Run, gamma: float) -> pl.Expr:
    """What the run's `value` estimates."""
    return returns(gamma, reward=run.info.reward_column, bootstrap=True).alias("realised")


def _value_pairs(run: Run, gamma: float) -> tuple[pl.DataFrame, int]:
    """Value and realised return in one of every so many episodes, and that number."""
    needed = {*KEY, *FLAGS, "value", "final_value", run.info.reward_column}
    steps = run.steps.select(name for name in run.steps.collect_schema() if name in needed)
    every = math.ceil(steps.select(pl.len()).collect().item() / _SAMPLE_ROWS)
    if every > 1:
        ended = steps.filter(ends_episode(steps.collect_schema())).select("episode").sort("episode")
        steps = steps.filter(pl.col("episode").is_in(ended.gather_every(every).collect().to_series().implode()))
    pairs = with_known_returns(run, steps.collect()).select(
        pl.col("value").cast(pl.Float64), realised_return(run, gamma)
    )
    return pairs.filter(pl.all_horizontal(pl.all().is_finite())), every


def _value_panel(run: Run, gamma: float) -> Panel | None:
    pairs, every = _value_pairs(run, gamma)
    if not pairs.height:
        return None
    low, high = float(pairs.to_numpy().min()), float(pairs.to_numpy().max())
    width = (high - low) / _VALUE_BINS or 1.0
    edges = ((pl.col("value", "realised") - low) / width).floor().clip(0, _VALUE_BINS - 1) * width + low
    binned = pairs.with_columns(edges.name.suffix("_from"))
    cells = binned.group_by(value="value_from", realised="realised_from").agg(share=pl.len() / pairs.height)
    cells = cells.sort("value", "realised").with_columns((pl.col("value", "realised") + width).name.suffix("_to"))
    means = binned.group_by("value_from").agg(pl.col("value", "realised").mean()).sort("value")

    span = [low, low + width * _VALUE_BINS]
    scale, axis = alt.Scale(domain=span, nice=False, zero=False), alt.Axis(grid=False, tickCount=6)
    x = alt.X("value:Q", title="value", scale=scale, axis=axis)
    y = alt.Y("realised:Q", title=f"return at γ = {gamma:g}", scale=scale, axis=axis)
    explained = pairs.select(explained_variance("value", "realised")).item()
    subtitle = f"EV {explained:z.2f}" + (f", in 1 of every {every:,} episodes" if every > 1 else "")
    subtitle += "; untrained critic" if run.info.critic == "untrained" else ""
    lines = [subtitle]
    if (reported := _logged_explained_variance(run)) is not None:
        lines.append(
            f"logged {reported:z.2f}, of its targets" + ("" if run.info.lam is None else f" at λ = {run.info.lam:g}")
        )
    return alt.layer(
        draw(cells)
        .mark_rect()
        .encode(x=x, x2=alt.X2("value_to:Q"), y=y, y2=alt.Y2("realised_to:Q"), color=share_of_steps("blues")),
        draw(pl.DataFrame({"value": span, "realised": span}))
        .mark_line(color="black", strokeDash=[5, 4], strokeWidth=1)
        .encode(x=x, y=y),
        draw(means).mark_line(color=ORANGE, point=alt.OverlayMarkDef(color=ORANGE, size=14)).encode(x=x, y=y),
        title=panel_title(text(run.info.run), *lines),
    )
