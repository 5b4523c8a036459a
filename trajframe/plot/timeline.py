"""One episode, step by step."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from trajframe.analysis.inputs import StepsOrSource, runs_of
from trajframe.analysis.reshape import Entry
from trajframe.errors import TrajframeError
from trajframe.formats.sources import Run
from trajframe.plot.distributions import discount, realised_return, with_known_returns
from trajframe.plot.states import numeric_entries
from trajframe.plot.style import BLUE, ORANGE, Chart, NothingToDraw, draw, finish, sized, text, whole_axis
from trajframe.store.parts import Names
from trajframe.table.episodes import episodes

_WIDTH = 640
_LINE_POINTS = 1000
_MOST_LINES = 6
_HEATMAP_ROWS, _HEATMAP_POINTS = 32, 160


def episode(
    source: StepsOrSource,
    run: Names = None,
    episode: int | None = None,
    *,
    gamma: float | None = None,
    env: Names = None,
    width: int | None = None,
    height: int | None = None,
) -> Chart:
    """One episode's states, actions, rewards and values over time.

    The default is the latest complete episode of the first run that has any. Beside the value is the return that
    followed, at `gamma` or the run's own. Long episodes are averaged over stretches of steps. `width` and `height`
    are in pixels, and the panels share that height.

    >>> steps = tj.collect("CartPole-v1", n_episodes=3)
    >>> tj.plot.episode(steps, episode=0, gamma=0.9).save("episode.svg")
    """
    chosen, facts = _find(runs_of(source, run=run, env=env), episode)
    rows = chosen.steps.filter(episode=facts["episode"]).sort("step").collect()
    first, last = rows["step"][0], rows["step"][-1]
    x = alt.X(
        "step:Q", title="step", axis=whole_axis(), scale=alt.Scale(domain=[first, max(last, first + 1)], nice=False)
    )
    panels = [
        *_entry_panels(rows, numeric_entries(chosen, rows.lazy(), "state"), "state", x),
        *_entry_panels(rows, numeric_entries(chosen, rows.lazy(), "action"), "action", x),
        *_entry_panels(rows, numeric_entries(chosen, rows.lazy(), "reward"), "reward", x),
    ]
    if "value" in rows.columns and rows["value"].count():
        panels.append(_values(chosen, rows, gamma, x))
    if not panels:
        raise NothingToDraw("the episode has no numeric state, action, reward or value.")
    usual = sum(panel.height for panel in panels)
    size = sized((_WIDTH, usual), width, height)
    for panel in panels:
        panel.width, panel.height = size["width"], max(round(panel.height * size["height"] / usual), 1)
    for panel in panels[:-1]:
        panel.encoding.x = x.axis(title=None, labels=False, tickMinStep=1)
    earned = "unknown" if facts["episode_return"] is None else f"{facts['episode_return']:,.6g}"
    subtitle = f"Steps {first:,} to {last:,}, return {earned}, {facts['ending']}."
    if rows.height > _LINE_POINTS:
        subtitle += f" Each point is the mean of {-(-rows.height // _LINE_POINTS):,} steps."
    chart = finish(panels, 1, size["width"], text(f"Episode {facts['episode']} of {chosen.info.run}"), subtitle)
    chart.spacing = 10
    chart.resolve = alt.Resolve(scale=alt.ScaleResolveMap(color="independent"))
    return chart


def _find(runs: Sequence[Run], number: int | None) -> tuple[Run, dict[str, Any]]:
    for run in runs:
        steps = run.steps if number is None else run.steps.filter(pl.col("episode").cast(pl.String) == str(number))
        latest = episodes(steps).top_k(1, by=["complete", "global_step", "episode"]).collect()
        if latest.height:
            return run, latest.row(0, named=True)
    if number is None:
        raise NothingToDraw("no run has stored an episode.")
    where = runs[0].info.run if len(runs) == 1 else f"any of the {len(runs)} runs"
    raise TrajframeError(f"there is no episode {number!r} in {where}. tj.episodes lists those that were stored.")


def _thinned(rows: pl.DataFrame, columns: dict[str, pl.Expr], points: int) -> pl.DataFrame:
    stretch = pl.int_range(pl.len()) // -(-rows.height // points)
    table = rows.select("step", *(column.alias(name) for name, column in columns.items()))
    means = table.group_by(stretch.alias("stretch"), maintain_order=True).agg(
        pl.col("step").first(), pl.exclude("step").mean()
    )
    return means.drop("stretch")


def _entry_panels(rows: pl.DataFrame, entries: Sequence[Entry], column: str, x: alt.X) -> list[alt.Chart]:
    if len(entries) <= _MOST_LINES:
        return [_line(rows, entry, x) for entry in entries]
    return [_heatmap(rows, entries, column, x)]


def _tall(panel: alt.Chart, height: int) -> alt.Chart:
    panel.height = height
    return panel


def _y(title: str, **axis: Any) -> alt.Y:
    """With a level title, which a low panel has room for."""
    level = alt.Axis(
        titleAngle=0, titleAlign="right", titleBaseline="middle", titleX=-52, titleLimit=150, tickCount=3, **axis
    )
    return alt.Y("y:Q", title=title, axis=level, scale=alt.Scale(zero=False))


def _line(rows: pl.DataFrame, entry: Entry, x: alt.X) -> alt.Chart:
    table = _thinned(rows, {"y": entry.value}, _LINE_POINTS)
    is_whole = rows.height <= _LINE_POINTS and bool((table["y"] % 1 == 0).all())
    line = draw(table).mark_line(
        color=BLUE, strokeWidth=1.3, interpolate="step-after" if is_whole else "linear", point=rows.height <= 30
    )
    extremes = table.select(low=pl.col("y").min(), high=pl.col("y").max()).drop_nulls().to_numpy().ravel().tolist()
    y = _y(entry.name, format="d", values=extremes) if is_whole else _y(entry.name, format=".5~g")
    return _tall(line.encode(x=x, y=y, tooltip=["step:Q", "y:Q"]), 58)


def _heatmap(rows: pl.DataFrame, entries: Sequence[Entry], column: str, x: alt.X) -> alt.Chart:
    """The entries that move most, each in standard deviations from its own mean."""
    table = _thinned(rows, {str(place): entry.value for place, entry in enumerate(entries)}, _HEATMAP_POINTS)
    spread = table.drop("step").std().fill_nan(0).fill_null(0).row(0)
    places = sorted(sorted(range(len(entries)), key=lambda place: -spread[place])[:_HEATMAP_ROWS])
    until = pl.col("step").shift(-1).fill_null(rows["step"][-1] + 1)
    cells = pl.concat(
        table.select(
            "step",
            until=until,
            entry=pl.lit(entries[place].name),
            z=((pl.col(str(place)) - pl.col(str(place)).mean()) / (spread[place] or 1)).round(2),
        )
        for place in places
    )
    title = column if len(places) == len(entries) else f"{column}: the entries that move most"
    shade = alt.Color(
        "z:Q",
        title=[f"{column}, in standard", "deviations"],
        scale=alt.Scale(scheme="blueorange", domain=[-2.5, 2.5], clamp=True),
        legend=alt.Legend(gradientLength=60),
    )
    y = alt.Y("entry:N", title=title, sort=None, axis=alt.Axis(labelFontSize=10))
    return _tall(draw(cells).mark_rect(clip=True).encode(x=x, x2="until:Q", y=y, color=shade), 12 * len(places))


def _values(run: Run, rows: pl.DataFrame, gamma: float | None, x: alt.X) -> alt.Chart:
    columns = {"value": pl.col("value").cast(pl.Float64)}
    if run.info.reward_column in rows.columns and with_known_returns(run, rows).height:
        gamma = discount(run, gamma)
        columns[f"return at γ = {gamma:g}"] = realised_return(run, gamma)
    table = _thinned(rows, columns, _LINE_POINTS).unpivot(index="step", variable_name="series", value_name="y")
    colours = alt.Color(
        "series:N",
        title=None,
        scale=alt.Scale(domain=list(columns), range=[BLUE, ORANGE]),
        legend=alt.Legend(orient="bottom"),
    )
    line = draw(table).mark_line(strokeWidth=1.5, point=rows.height <= 30)
    return _tall(line.encode(x=x, y=_y("value"), color=colours, tooltip=["step:Q", "series:N", "y:Q"]), 110)
