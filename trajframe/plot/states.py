"""The numbers in a state, named for an axis, and the chart of where the agent has been."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import altair as alt
import numpy as np
import polars as pl

from trajframe.analysis.inputs import Opened, StepsOrSource, runs_of
from trajframe.analysis.progress import label_keys
from trajframe.analysis.reshape import Entry, choice_labels, count_entries, entries, entry_labels, with_arrays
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
    named_ticks,
    panel_title,
    share_of_steps,
    text,
    wrapped,
)
from trajframe.store.parts import Names, natural_key
from trajframe.table.images import as_pictures
from trajframe.table.schema import COLUMNS, FINAL_COLUMNS, LANE_COLUMN

_AXES = ("x", "y")
# The entries that tell most, where they are not the first two.
_TELLING_PAIRS = {"CartPole": (0, 2), "Pendulum": (0, 2), "Acrobot": (0, 2)}
_MOST_ENTRIES = 512
_FEW_ENTRIES = 64
_MOST_LABELS = 20
_MOST_PARTS = 48
_NOT_DRAWN = {*COLUMNS, *FINAL_COLUMNS, LANE_COLUMN, "reset_seed"}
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

    def encoding(self, choices: Mapping[int, str]) -> dict[str, Any]:
        domain = [self.start, self.start + self.width * self.number]
        axis = alt.Axis(grid=False, tickCount=5, tickMinStep=1 if self.width == 1 else alt.Undefined)
        if self.are_values and self.number <= _MOST_LABELS:
            centres = [self.start + (place + 0.5) * self.width for place in range(self.number)]
            axis = alt.Axis(grid=False, values=[round(each, 6) for each in centres], format=".4~g", labelOverlap=True)
            if named := {value: name for value, name in choices.items() if value in centres}:
                axis = alt.Axis(grid=False, labelOverlap=True, **named_ticks(named))
        return {"title": wrapped(self.title), "scale": alt.Scale(domain=domain, nice=False, zero=False), "axis": axis}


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
    `by` has keys of `tj.compare`, or columns that have one value in each episode, such as its outcome. `width` and
    `height` are each panel's, in pixels.

    >>> steps = tj.collect("CartPole-v1", n_episodes=20)
    >>> tj.plot.visitation(steps, "cart position", "pole angle", bins=20).save("visits.svg")
    """
    bins = require_whole("bins", bins, most=MOST_MARKS)
    cells = []
    source = Opened([], runs_of(source))
    runs, keys = runs_of(source, run=run, env=env), label_keys(by)
    splits = [key for key in keys if key not in ("run", "env") and any(_varies(each, key) for each in runs)]
    of_runs = [key for key in keys if key not in splits]
    named = Series.of(source, of_runs, run, env).named() if of_runs else [(each, "") for each in runs]
    for title, members in gather(named, lambda member: env_title(member[0])).items():
        # Runs of an unknown environment need not have the same states.
        for alike in gather(
            members, lambda member: str(count_entries(member[0].steps.collect_schema().get("state")))
        ).values():
            cells += [(title, alike[0][0], *group) for group in _count_visits(alike, [x, y], bins, splits)]
    if not cells:
        raise NothingToDraw(
            "no run has stored numeric states. To draw other columns, give tj.plot.visitation their names as x and y."
        )
    columns, size = grid(len(cells), width, height)
    panels = [
        _panel(counts, axes, choices_of(first)).properties(title=panel_title(title, *lines), **size)
        for title, first, lines, axes, counts in cells
    ]
    return finish(panels, columns, size["width"], "State visitation", "The share of each panel's stored steps.")


def _varies(run: Run, key: str) -> bool:
    return key in run.steps.collect_schema() and run.steps.select(pl.col(key).n_unique()).collect().item() > 1


def _parts_of_episodes(run: Run, keys: Sequence[str]) -> pl.DataFrame:
    """Each `episode`, with its values of `keys` as the name of a `part`. Nulls beside a value are skipped."""
    schema = run.steps.collect_schema()
    if nested := [key for key in keys if key in schema and schema[key].is_nested()]:
        raise TrajframeError(f"{nested[0]!r} has several entries on a row. Split by a column that has one.")
    columns = (pl.col(key) if key in schema else pl.lit(None) for key in keys)
    rows = run.steps.select("episode", *(each.cast(pl.String).alias(str(i)) for i, each in enumerate(columns)))
    found = rows.group_by("episode").agg(pl.all().drop_nulls().unique().head(2)).sort("episode").collect()
    for place, key in enumerate(keys):
        if len(mixed := found.filter(pl.col(str(place)).list.len() > 1)):
            raise TrajframeError(
                f"{key!r} changes within episode {mixed['episode'][0]} of {run.info.run}. Split by what has one value "
                f"in each episode, such as pl.col({key!r}).last().over('run', 'episode')."
            )
    labels = (pl.lit(f"{key} = ") + pl.col(str(i)).list.first().fill_null("null") for i, key in enumerate(keys))
    parts = found.select("episode", part=pl.concat_str(labels, separator=", "))
    if (count := parts["part"].n_unique()) > _MOST_PARTS:
        raise TrajframeError(
            f"{', '.join(keys)} has {count:,} values in {run.info.run}, and a chart has room for {_MOST_PARTS}. "
            "Put them in classes first, as polars' cut does."
        )
    return parts


def _family(run: Run) -> str:
    return str(run.info.env).rpartition("-v")[0]


def numeric_entries(run: Run, steps: pl.LazyFrame, column: str) -> list[Entry]:
    """Each as Float64. Of an image, at most _MOST_ENTRIES evenly spaced ones."""
    if column not in steps.collect_schema():
        return []
    values, dtype = pl.col(column), steps.collect_schema()[column]
    if (
        dtype.is_nested()
        and (fixed := with_arrays(steps.select(column).head(1000), column).collect_schema()[column]) != dtype
    ):
        values, dtype = values.cast(fixed, strict=False), fixed
    found = [entry for entry in entries(values, dtype, column, most=_MOST_ENTRIES) if _is_number(entry.dtype)]
    names = entry_labels(run.info, column, dtype, known_tasks=True)
    return [Entry(text(names.get(name, name)), value.cast(pl.Float64), kind) for name, value, kind in found]


def choices_of(run: Run) -> dict[str, dict[int, str]]:
    """The names of the values of a Discrete "state" and "action", where the run has them."""
    schema = run.steps.collect_schema()
    return {name: choice_labels(run.info, name, schema[name]) for name in ("state", "action") if name in schema}


def further_columns(schema: pl.Schema) -> list[str]:
    """The user's own columns, such as infos and unnested states, but for those as large as images."""
    return [name for name, kind in schema.items() if name not in _NOT_DRAWN and count_entries(kind) <= _MOST_ENTRIES]


def has_pictures(schema: pl.Schema) -> bool:
    return (
        count_entries(schema.get("state")) >= 64
        and as_pictures(pl.Series([], dtype=schema["state"]).to_arrow()) is not None
    )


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
    members: Sequence[tuple[Run, str]], wanted: Sequence[int | str | None], bins: int, splits: Sequence[str]
) -> list[tuple[list[str], list[_Bins], pl.DataFrame]]:
    """For each group of one environment's runs, the lines of its name and the steps in each cell of a shared grid.

    A group is split further by its episodes' values of `splits`.
    """
    chosen: list[Entry] = []
    points: list[tuple[pl.LazyFrame, str]] = []
    for run, series in members:
        own = _choose(run, wanted)
        if own and not chosen:
            chosen, wanted = own, [entry.name for entry in own]
        if own:
            numbers = {axis: entry.value for axis, entry in zip(_AXES, own, strict=False)}
            values = run.steps.select("episode", **numbers).filter(pl.all_horizontal(pl.col(*numbers).is_finite()))
            if splits:
                values = values.join(_parts_of_episodes(run, splits).lazy(), on="episode")
            points.append((values.drop("episode"), series))
    if not points:
        return []
    everything = pl.concat(values for values, _ in points).drop("part", strict=False)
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
    found = []
    for series, group in gather(points, lambda point: point[1]).items():
        rows = pl.concat(values for values, _ in group).group_by(*places, *["part"] * bool(splits))
        counts = rows.len("steps").sort(pl.all()).collect()
        parts = counts.partition_by("part", as_dict=True) if splits else {("",): counts}
        for (part,), table in sorted(parts.items(), key=lambda item: natural_key(Path(item[0][0]))):
            found.append(([line for name in (series, part) if name for line in wrapped(text(name))], axes, table))
    return [each for each in found if each[2].height]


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


def _panel(counts: pl.DataFrame, axes: Sequence[_Bins], choices: Mapping[str, Mapping[int, str]]) -> Panel:
    x, *y = (axis.encoding(choices.get(axis.title, {})) for axis in axes)
    edges = [
        (axis.start + (pl.col(name) + side) * axis.width).alias(name + suffix)
        for name, axis in zip(_AXES, axes, strict=False)
        for side, suffix in enumerate(["", "2"])
    ]
    table = counts.select(*edges, "steps", share=pl.col("steps") / pl.col("steps").cast(pl.Int64).sum())
    base = draw(table).encode(x=alt.X("x:Q", **x), x2=alt.X2("x2:Q"), tooltip=[alt.Tooltip("steps:Q", format=",")])
    if len(axes) == 1:
        share = alt.Y("share:Q", title="share of steps", axis=alt.Axis(format="~%"))
        gap = 1 if axes[0].are_values and axes[0].number <= _MOST_LABELS else 0
        return cast(Panel, base.mark_rect(color=BLUE, xOffset=gap, x2Offset=-gap).encode(y=share, y2=alt.datum(0)))
    # Cells overlap a little, or anti-aliasing would leave hairlines between them.
    cells = base.mark_rect(x2Offset=0.5, y2Offset=-0.5)
    return cast(Panel, cells.encode(y=alt.Y("y:Q", **y[0]), y2=alt.Y2("y2:Q"), color=share_of_steps("viridis")))
