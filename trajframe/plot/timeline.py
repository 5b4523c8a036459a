"""One episode, step by step."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import polars as pl

from trajframe.analysis.inputs import StepsOrSource, runs_of
from trajframe.analysis.reshape import Entry
from trajframe.errors import TrajframeError
from trajframe.formats.sources import Run
from trajframe.plot.distributions import discount, realised_return, with_known_returns
from trajframe.plot.states import choices_of, further_columns, has_pictures, numeric_entries
from trajframe.plot.style import (
    BLUE,
    ORANGE,
    ROW_LABELS,
    Chart,
    NothingToDraw,
    draw,
    finish,
    named_ticks,
    row_height,
    sized,
    text,
    whole_axis,
    wrapped,
)
from trajframe.store.parts import Names
from trajframe.table.episodes import episodes

_WIDTH = 640
_LINE_POINTS = 1000
_MOST_LINES, _MOST_COLUMNS, _MOST_CHOICES = 6, 16, 20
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
    """One episode's states, actions, rewards, values and further numeric columns over time.

    The default is the latest complete episode of the first run that has any. Beside the value is the return that
    followed, at `gamma` or the run's own. A long episode is averaged over stretches of steps, and its rewards are
    summed. `width` and `height` are in pixels, and the panels share that height.

    >>> steps = tj.collect("CartPole-v1", n_episodes=3)
    >>> tj.plot.episode(steps, episode=0, gamma=0.9).save("episode.svg")
    """
    chosen, facts = _find(runs_of(source, run=run, env=env), episode)
    steps, schema = chosen.steps.filter(episode=facts["episode"]), chosen.steps.collect_schema()
    rows = states = steps.drop("final_state", *["state"] * has_pictures(schema), strict=False).sort("step").collect()
    if has_pictures(schema):
        drawn = rows["step"].gather_every(_stride(rows, _HEATMAP_POINTS))
        states = steps.filter(pl.col("step").is_in(drawn.implode())).select("step", "state").collect().sort("step")
    first, last = rows["step"][0], rows["step"][-1]
    x = alt.X(
        "step:Q", title="step", axis=whole_axis(), scale=alt.Scale(domain=[first, max(last, first + 1)], nice=False)
    )
    choices = choices_of(chosen)
    panels = [
        panel
        for name, table in (("state", states), ("action", rows))
        for panel in _entry_panels(table, numeric_entries(chosen, table.lazy(), name), name, x, choices.get(name, {}))
    ]
    stride = _stride(rows, _LINE_POINTS)
    panels += [_line(rows, entry, x, {}, is_summed=True) for entry in numeric_entries(chosen, rows.lazy(), "reward")]
    further = _further_panels(chosen, rows, x)
    # Without a state column, these are most likely its entries.
    panels = panels + further if "state" in schema else further + panels
    if "value" in rows.columns and rows["value"].count():
        panels.append(_values(chosen, rows, gamma, x))
    if not panels:
        raise NothingToDraw("the episode has no numeric state, action, reward, value or further column.")
    usual = sum(panel.height for panel in panels)
    size = sized((_WIDTH, usual), width, height)
    for panel in panels:
        panel.width, panel.height = size["width"], max(round(panel.height * size["height"] / usual), 1)
    for panel in panels[:-1]:
        panel.encoding.x = x.axis(title=None, labels=False, tickMinStep=1)
    earned = "unknown" if facts["episode_return"] is None else f"{facts['episode_return']:,.6g}"
    subtitle = f"Steps {first:,} to {last:,}, return {earned}, {facts['ending']}."
    if stride > 1:
        subtitle += f" Each point of a line is the mean of {stride:,} steps, or the sum of their rewards."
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


def _stride(rows: pl.DataFrame, points: int) -> int:
    return -(-rows.height // points)


def _thinned(rows: pl.DataFrame, columns: dict[str, pl.Expr], points: int, *, is_summed: bool = False) -> pl.DataFrame:
    stretch, values = pl.int_range(pl.len()) // _stride(rows, points), pl.exclude("step")
    table = rows.select("step", *(column.alias(name) for name, column in columns.items()))
    merged = pl.when(values.count() > 0).then(values.sum()) if is_summed else values.mean()
    return table.group_by(stretch.alias("stretch"), maintain_order=True).agg(pl.first("step"), merged).drop("stretch")


def _entry_panels(
    rows: pl.DataFrame, entries: Sequence[Entry], column: str, x: alt.X, choices: Mapping[int, str]
) -> list[alt.Chart]:
    if len(entries) <= _MOST_LINES:
        return [_line(rows, entry, x, choices) for entry in entries]
    return [_heatmap(rows, entries, column, x)]


def _further_panels(run: Run, rows: pl.DataFrame, x: alt.X) -> list[alt.Chart]:
    """The columns that hold one number each are treated together, as the entries of a state are."""
    found = {
        name: numeric_entries(run, rows.lazy(), name) for name in further_columns(rows.schema) if rows[name].count()
    }
    singles = [entries[0] for entries in found.values() if len(entries) == 1]
    are_few = len(singles) <= _MOST_COLUMNS
    panels = [_line(rows, entry, x, {}) for entry in singles] if are_few else [_heatmap(rows, singles, "columns", x)]
    for name, entries in found.items():
        panels += _entry_panels(rows, entries, text(name), x, {}) if entries[1:] else []
    return panels


def _tall(panel: alt.Chart, height: int) -> alt.Chart:
    panel.height = height
    return panel


def _y(title: str, **axis: Any) -> alt.Y:
    """With a level title, which a low panel has room for."""
    level: dict[str, Any] = {"titleAngle": 0, "titleAlign": "right", "titleBaseline": "middle", "titleX": -52}
    axis.setdefault("tickCount", 3)
    return alt.Y("y:Q", title=wrapped(title), axis=alt.Axis(**level | axis), scale=alt.Scale(zero=False))


def _line(
    rows: pl.DataFrame, entry: Entry, x: alt.X, choices: Mapping[int, str], *, is_summed: bool = False
) -> alt.Chart:
    table, height = _thinned(rows, {"y": entry.value}, _LINE_POINTS, is_summed=is_summed), 58
    is_whole = (is_summed or rows.height <= _LINE_POINTS) and bool((table["y"] % 1 == 0).all())
    line = draw(table).mark_line(
        color=BLUE, strokeWidth=1.3, interpolate="step-after" if is_whole else "linear", point=rows.height <= 30
    )
    extremes = table.select(low=pl.col("y").min(), high=pl.col("y").max()).drop_nulls().to_numpy().ravel().tolist()
    y = _y(entry.name, format="d", values=extremes) if is_whole else _y(entry.name, format=".5~g")
    named = {value: name for value, name in choices.items() if extremes and extremes[0] <= value <= extremes[1]}
    if 0 < len(named) <= _MOST_CHOICES:
        y = _y(entry.name, **named_ticks(named), titleX=alt.Undefined, tickCount=alt.Undefined, labelOverlap=False)
        height = max(height, len(named) * row_height(list(named.values())))
    return _tall(line.encode(x=x, y=y, tooltip=[alt.Tooltip("step:Q"), alt.Tooltip("y:Q")]), height)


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
    y = alt.Y("entry:N", title=title, sort=None, axis=alt.Axis(**ROW_LABELS))
    height = len(places) * row_height([entries[place].name for place in places])
    return _tall(draw(cells).mark_rect(clip=True).encode(x=x, x2=alt.X2("until:Q"), y=y, color=shade), height)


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
    return _tall(
        line.encode(
            x=x,
            y=_y("value"),
            color=colours,
            tooltip=[alt.Tooltip("step:Q"), alt.Tooltip("series:N"), alt.Tooltip("y:Q")],
        ),
        110,
    )
