"""The report's comparison: which runs are of a fixed policy, and their scores side by side."""

from collections.abc import Sequence

import altair as alt
import polars as pl

from trajframe.analysis.progress import episodes_of, read_episodes
from trajframe.formats.sources import Run
from trajframe.plot.style import BLUE, GREY, ROW_LABELS, Chart, draw, finish, panel_title, row_height, sized, text


def fixed_runs(runs: Sequence[Run]) -> list[Run]:
    """The runs whose policy did not change, so that their episodes are samples and the order means nothing.

    A footer says that a run was collected. Steps alone show it only if their lanes stopped apart, so beside such a run,
    any other that has no footer and one iteration of complete episodes is taken to be collected too.
    """
    read_episodes(runs)
    sure = {run for run in runs if run.info.settings.get("command") == "collect" or _is_sample(episodes_of(run))}
    return [run for run in runs if run in sure or (sure and not run.info.settings and _is_one_batch(episodes_of(run)))]


def _is_sample(episodes: pl.DataFrame) -> bool:
    return bool(episodes["is_sample"].any())


def _is_one_batch(episodes: pl.DataFrame) -> bool:
    first = episodes["first_iteration"].min()
    return first is not None and first == episodes["iteration"].max() and episodes["complete"].all()


def scores_chart(comparison: pl.DataFrame, env: str | None, width: int | None, height: int | None) -> Chart:
    """The means and intervals in a table of `compare`. `env` is its environment, if it has no column for that."""
    keys = [name for name in comparison.columns[: comparison.columns.index("runs")] if name != "env"] or ["env"]
    table = comparison.select(
        "mean",
        low="mean_low",
        high="mean_high",
        env="env" if "env" in comparison.columns else pl.lit(env, pl.String),
        name=pl.Series([text(", ".join(map(str, dict.fromkeys(row)))) for row in comparison[keys].iter_rows()]),
    )
    size, panels = sized((520, 100), width, height), []
    x = alt.X("mean:Q", title="mean return", scale=alt.Scale(zero=False, padding=12), axis=alt.Axis(tickCount=6))
    y = alt.Y("name:N", title=None, sort=None, axis=alt.Axis(grid=True, **ROW_LABELS))
    numbers = [alt.Tooltip(f"{name}:Q", format=".5~g") for name in ("mean", "low", "high")]
    for (name,), own in table.partition_by("env", as_dict=True).items():
        known, withheld = own.drop_nulls("low"), own.filter(pl.col("low").is_null())
        layers = [
            draw(own)
            .mark_circle(size=70, opacity=1, color=BLUE)
            .encode(x=x, y=y, tooltip=[alt.Tooltip("name:N"), *numbers])
        ]
        if len(known):
            bars = draw(known).mark_rule(strokeWidth=2, color=BLUE)
            layers.append(bars.encode(x=alt.X("low:Q", title="mean return"), x2=alt.X2("high:Q"), y=y))
        if len(withheld):
            layers.append(draw(withheld).mark_text(text="no interval", dy=-10, color=GREY).encode(x=x, y=y))
        panel = alt.layer(*layers, title=panel_title(text(name or "unknown environment")))
        rows = len(own) * (row_height(own["name"].to_list()) + (17 if len(own) <= 20 or len(withheld) else 5))
        panels.append(panel.properties(width=size["width"], height=rows if height is None else size["height"]))
    return finish(panels, 1, size["width"], "Scores", "Dot: the mean. Bar: its 95% interval, as in the table.")
