"""The chart of what training logged, be it ours or somebody else's loop."""

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt
import numpy as np
import polars as pl

from trajframe.analysis.inputs import StepsOrSource
from trajframe.errors import TrajframeError, option, phrase
from trajframe.formats.errors import listed
from trajframe.formats.sources import Run
from trajframe.kernels.types import Floats
from trajframe.plot.style import (
    GREY,
    Chart,
    NothingToDraw,
    Panel,
    Series,
    clock,
    draw,
    finish,
    grid,
    panel_title,
    sized,
    text,
    with_legends,
    wrapped,
)
from trajframe.store.metrics_log import read_metrics
from trajframe.store.parts import Names

# What is drawn of our own trainer's many metrics. Of another loop's, everything is.
_USUAL = ("kl", "entropy", "explained_variance", "backtracks")
_OWN_TITLES = {"kl": "KL from the old policy", "explained_variance": "explained variance of targets"}
_CLOCKS = ("global_step", "iteration")
_PEAKS = ("kl", "backtracks")
_POINTS = 150
_MOST_METRICS = 24


class _Log(NamedTuple):
    """`metrics` has, by name, the steps on which each was logged and its values."""

    run: Run
    series: str
    metrics: dict[str, tuple[Floats, Floats]]

    @property
    def is_ours(self) -> bool:
        return "collect_s" in self.metrics


def diagnostics(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    metrics: Names = None,
    run: Names = None,
    env: Names = None,
    width: int | None = None,
    height: int | None = None,
) -> Chart:
    """What training logged: a panel for each metric, and a line for each run, coloured `by` a key of `tj.compare`.

    `metrics` names columns of `tj.metrics`. For our own training the default is KL against its limit, entropy,
    explained variance and backtracks. For a recorded loop it is every number that was logged. `width` and `height` are
    each panel's, in pixels.

    >>> run = tj.train("CartPole-v1", n_iterations=2, batch_steps=256, tuned=False, out="runs")
    >>> tj.plot.diagnostics(run, metrics=["kl", "mean_length"]).save("diagnostics.svg")
    """
    series = Series.of(source, by, run, env)
    if not (logs := [log for each, name in series.named() if (log := _Log(each, name, _numbers(each))).metrics]):
        trainer = phrase(python="tj.train", shell="`trajframe train`")
        raise NothingToDraw(f"no run has training metrics. They come from {trainer}, or from a recorder's log().")
    names = _chosen(logs, metrics)
    shown = names if metrics is not None else names[:_MOST_METRICS]
    sheets, of_run = series.sheets([(log.run, log.series) for log in logs]), {log.run: log for log in logs}
    cells = [
        (sheet, name, having)
        for sheet in sheets
        for name in shown
        if (having := [of_run[each] for each in sheet.runs if name in of_run[each].metrics])
    ]
    columns, size = grid(len(cells), width, height)
    if len(sheets) > 1:
        columns, size = min(len(shown), 4), sized((200, 150), width, height)
    panels = [
        _panel(own, name, sheet.colours).properties(title=panel_title(sheet.title), **size)
        for sheet, name, own in cells
    ]
    remarks = _remarks(logs, shown)
    if len(shown) < len(names):
        remarks.append(f"These are the first {len(shown)} of {len(names)} metrics. Choose with {option('metrics')}.")
    return with_legends(finish(panels, columns, size["width"], "Training diagnostics", *remarks), sheets)


def _numbers(run: Run) -> dict[str, tuple[Floats, Floats]]:
    pairs: dict[str, list[tuple[float, float]]] = {}
    for row in read_metrics(run.stored.folder) if run.stored else []:
        if isinstance(step := row.get("global_step"), int | float):
            for name, value in row.items():
                if name not in _CLOCKS and isinstance(value, int | float) and abs(value) < 1e300:
                    pairs.setdefault(name, []).append((step, value))
    arrays = {name: np.array(sorted(each, key=lambda pair: pair[0]), np.float64) for name, each in pairs.items()}
    return {name: (array[:, 0], array[:, 1]) for name, array in arrays.items()}


def _chosen(logs: Sequence[_Log], wanted: Names) -> list[str]:
    known = list(dict.fromkeys(name for log in logs for name in log.metrics))
    if wanted is None:
        others = [name for log in logs if not log.is_ours for name in log.metrics]
        return list(dict.fromkeys([*(name for name in _USUAL if name in known), *others])) or known
    names = [wanted] if isinstance(wanted, str) else list(dict.fromkeys(wanted))
    if missing := [name for name in names or [""] if name not in known]:
        raise TrajframeError(f"no run logged a number called {missing[0]!r}. There are: {listed(known, 30)}.")
    return names


def _limits(logs: Sequence[_Log]) -> list[float]:
    limits = (log.run.info.settings.get("max_kl") for log in logs)
    return sorted({float(limit) for limit in limits if isinstance(limit, int | float)})


def _remarks(logs: Sequence[_Log], shown: Sequence[str]) -> list[str]:
    remarks = ["A line for each run."]
    if "kl" in shown and _limits(logs):
        remarks[0] += " Dashed: the KL limit; the line search accepts up to 1.5 times that."
        if any(log.run.info.settings.get("anneal") for log in logs):
            remarks.append("In an annealed run the limit starts there, and shrinks.")
    if any(len(log.metrics[name][0]) > _POINTS for log in logs for name in shown if name in log.metrics):
        remarks.append("Where iterations share a point, it has their mean, or their greatest KL and backtracks.")
    if "explained_variance" in shown:
        remarks.append(
            "Explained variance is cut at −1. It is of each batch's targets, which lean on the critic itself. "
            "The chart of value against realised return gives that of the returns, which can be far lower."
        )
    return remarks


def _thinned(log: _Log, name: str, field: str) -> pl.DataFrame:
    step, value = log.metrics[name]
    stretch = (step - step[0]) * _POINTS // (step[-1] - step[0] + 1) if len(step) > _POINTS else np.arange(len(step))
    starts = np.flatnonzero(np.diff(stretch, prepend=-1))
    counts = np.diff(starts, append=len(step))
    value = np.maximum.reduceat(value, starts) if name in _PEAKS else np.add.reduceat(value, starts) / counts
    value = np.maximum(value, -1) if name == "explained_variance" else value
    table = pl.DataFrame({"global_step": step[starts + counts - 1], field: value})
    return table.with_columns(series=pl.lit(log.series), run=pl.lit(text(log.run.info.run)))


def _panel(logs: Sequence[_Log], name: str, colours: alt.Color) -> Panel:
    field = name if name in _USUAL else "y"
    table = pl.concat(_thinned(log, name, field) for log in logs)
    scale, axis = alt.Scale(zero=name in _USUAL and name != "entropy"), alt.Axis(tickCount=5, format=".4~g")
    if name == "backtracks":
        most = max(int(table[field].to_numpy().max()), 1)
        scale, axis = alt.Scale(domain=[0, most]), alt.Axis(format="d", tickCount=min(most, 5))
    title = _OWN_TITLES.get(name, name) if all(log.is_ours for log in logs) else name
    y = alt.Y(f"{field}:Q", title=wrapped(text(title)), scale=scale, axis=axis)
    base = draw(table).encode(x=clock(max(table["global_step"])), y=y, color=colours, detail=alt.Detail("run:N"))
    opacity = 0.9 if len(logs) < 6 or len({log.series for log in logs}) == len(logs) else 0.5
    has_points = name == "backtracks" or table["run"].is_unique().any()
    marks = (
        base.mark_circle(size=16, opacity=opacity) if has_points else base.mark_line(strokeWidth=1.2, opacity=opacity)
    )
    layers = [
        marks.encode(
            tooltip=[alt.Tooltip("run:N"), alt.Tooltip("global_step:Q"), alt.Tooltip(f"{field}:Q", format=".4~g")]
        )
    ]
    if name == "kl" and (limits := _limits(logs)):
        rules = draw(pl.DataFrame({"kl": limits}))
        layers.append(rules.mark_rule(color=GREY, strokeDash=[5, 4], strokeWidth=1.5).encode(y=y))
    return alt.layer(*layers)
