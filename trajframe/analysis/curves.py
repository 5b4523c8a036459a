"""Learning curves as numbers: each run's returns over its clock, and their mean and band across a group."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from trajframe.analysis.continuations import joined
from trajframe.analysis.inputs import StepsOrSource, name_of_check, opened, runs_of
from trajframe.analysis.progress import Label, count_lanes, episodes_of, label_keys, labels, progress, read_episodes
from trajframe.errors import TrajframeError, argument, note, require_whole, warn
from trajframe.formats.errors import listed
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run
from trajframe.intervals import mean_interval
from trajframe.kernels.types import Floats, Integers
from trajframe.store.parts import Names, located
from trajframe.store.remote import StorageOptions

BANDS = {
    "range": "lowest to highest run",
    "ci": "95% interval of the mean",
    "percentile": "95% percentile bootstrap interval of the mean",
}
_NUMBERS = pl.Schema({**dict.fromkeys(("global_step", "mean_return", "low", "high"), pl.Float64()), "runs": pl.Int64()})
_MOST_POINTS, _MOST_SHARED_POINTS = 1_000_000, 2000


def learning_curves(
    source: StepsOrSource,
    *,
    by: str | Sequence[str] = "group",
    points: int = 60,
    band: Literal["range", "ci", "percentile"] = "range",
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """The numbers behind `tj.plot.learning_curve`: a row for each environment, group and point.

    The columns are `env`, the keys of `by`, `global_step`, `mean_return`, the band's `low` and `high`, and `runs`. A
    group's rows cover the steps that all of its runs have. With `by="run"`, each run has its whole curve.

    source: a table, or folders and files.
    by: columns of `tj.runs`, tags, settings or a table's own columns.
    points: into how many stretches a run's clock is cut, at most. The episodes that end in each are averaged.
    band: "range" for the lowest and highest run, "ci" for the 95% interval of their mean that `tj.compare` gives, or
        "percentile" for the bootstrap's. "ci" is null for a single run, and where all runs are equal.
    run, env, columns, time_limit, layout: as for `tj.scan`.

    >>> steps = pl.DataFrame({"reward": [1, 3, 5, 7], "done": True})
    >>> tj.learning_curves(steps, points=2).select("global_step", "mean_return").rows()
    [(1.5, 2.0), (3.5, 6.0)]
    """
    source = located(source, storage_options)
    points, keys = require_curve_options(band, points), [key for key in label_keys(by) if key != "env"]
    if taken := [key for key in keys if key in _NUMBERS]:
        raise TrajframeError(f"cannot group by {taken[0]!r}, which names a column of the result. Rename the key.")
    runs = runs_of(opened(source, columns, time_limit, layout), run=run, env=env)
    envs = pl.Series("env", [each.info.env for each in runs], pl.String)
    members = pl.DataFrame([envs, *(pl.Series(key, labels(runs, key), strict=False) for key in keys)])
    models = joined(runs, members.rows())
    runs, members = list(models.values()), members[list(models)]
    curves = run_curves(runs, points)
    groups: dict[tuple[Label, ...], list[pl.DataFrame]] = {}
    for label, each in zip(members.iter_rows(), runs, strict=True):
        if each in curves:
            groups.setdefault(label, []).append(curves[each])
    shared = {label: across_runs(own, band, points) for label, own in groups.items()}
    if apart := [", ".join(map(str, label[1:] or label)) for label, table in shared.items() if table.is_empty()]:
        warn(f"the runs of {listed(apart)} have no steps in common, so there is no mean. Pass by='run' for their own.")
    rows = [(*label, *row, len(groups[label])) for label, table in shared.items() for row in table.iter_rows()]
    return pl.DataFrame(rows, {**members.schema, **_NUMBERS}, orient="row")


def require_curve_options(band: str, points: int) -> int:
    if str(band) not in BANDS:
        raise TrajframeError(f'{argument("band")} is "range", "ci" or "percentile", not {band!r}.')
    return require_whole("points", points, least=2, most=_MOST_POINTS)


def run_curves(runs: Sequence[Run], points: int) -> dict[Run, pl.DataFrame]:
    """`global_step` and `mean_return` for each run that has a complete episode with a finite return."""
    read_episodes(runs)
    curves = {run: curve for run in runs if (curve := _curve(run, points)) is not None}
    if 0 < len(curves) < len(runs):
        left_out = listed([run.info.run for run in runs if run not in curves])
        warn(f"the learning curve leaves out {left_out}: no episode is complete, with a finite return.")
    return curves


def _curve(run: Run, points: int) -> pl.DataFrame | None:
    episodes = progress(run)
    clock, earned, weight = (episodes[name].to_numpy() for name in ("clock", "episode_return", "weight"))
    if not (is_finite := np.isfinite(earned)).any():
        return None
    if not is_finite.all():
        warn(f"the learning curve leaves out returns of {run.info.run} that are not finite. See {name_of_check()}.")
    clock, earned, weight = clock[is_finite].astype(np.float64), earned[is_finite], weight[is_finite]
    lanes, first_ends = _first_episodes(run)
    if not episodes["is_sample"][0]:
        first_ends = max(first_ends, clock[min(np.searchsorted(weight.cumsum(), lanes), len(clock) - 1)])
        clock = _in_waves(clock, weight, lanes, first_ends)
    starts = _stretches(clock, points, lanes)
    means = (np.add.reduceat(each * weight, starts) / np.add.reduceat(weight, starts) for each in (clock, earned))
    return pl.DataFrame(dict(zip(("global_step", "mean_return"), means, strict=True)))


def _first_episodes(run: Run) -> tuple[int, float]:
    """How many lanes a run has, and the clock by which their first episodes, if stored, had all ended."""
    table, stated = episodes_of(run), run.info.settings.get("lanes")
    if table.is_empty() or table["began"].has_nulls():
        return stated if isinstance(stated, int) else 1, 0
    lanes = stated if isinstance(stated, int) else table.select(count_lanes()).item()
    began, ended, is_complete = (table[name].to_numpy() for name in ("began", "ended", "complete"))
    return lanes, ended[is_complete & (began < began.min() + lanes)].max(initial=0)


def _in_waves(clock: Floats, weight: Floats, lanes: int, first_ends: float) -> Floats:
    """`clock`, with the episodes of lanes that began together moved to when the last of them ended.

    Until then, those that have ended are the short ones. Lanes begin together at the start, and again each time that
    most of them reach the time limit together.
    """
    moved, start, stop = clock.copy(), 0, first_ends
    while start < len(clock):
        end = int(np.searchsorted(clock, stop, side="right"))
        moved[start:end] = clock[max(end - 1, 0)]
        if weight[np.searchsorted(clock, stop - lanes, side="right") : end].sum() <= max(lanes / 2, 1):
            break
        start, stop = end, stop + first_ends
    return moved


def _stretches(clock: Floats, points: int, lanes: int) -> Integers:
    """The first row of each of up to `points` equal stretches. Episodes that end together are never parted."""
    width = max((clock[-1] - clock[0] + 1) / points, 2 * (lanes - 1))
    starts = np.flatnonzero(np.diff((clock - clock[0]) // width, prepend=-1))
    centres = np.add.reduceat(clock, starts) / np.diff(starts, append=len(clock))
    # Lanes that end on one tick differ a little on the clock. Cut in two, they would make a vertical line.
    return starts[np.diff(centres, prepend=-np.inf) >= max(lanes, width / 3)]


def across_runs(curves: Sequence[pl.DataFrame], band: str, points: int) -> pl.DataFrame:
    """Mean, low and high where every curve is known. A mean over only those that went on would flatter or slander."""
    start = max(curve["global_step"][0] for curve in curves)
    stop = min(curve["global_step"][-1] for curve in curves)
    steps = np.unique(np.linspace(start, stop, min(points, _MOST_SHARED_POINTS) if start <= stop else 0))
    if len(curves) == 1:
        steps = curves[0]["global_step"].to_numpy()
    values = np.array([np.interp(steps, curve["global_step"], curve["mean_return"]) for curve in curves])
    low, high = values.min(0), values.max(0)
    if band == "ci" and len(steps):
        found = [mean_interval([column], 0.95) for column in values.T]
        low, high = np.array([each[:2] for each in found], np.float64).T
        if reason := next((each.reason for each in found if each.reason), None):
            note(f"a band is withheld {'where' if len(curves) > 1 else 'for a single run, since'} {reason}.")
    if band == "percentile" and len(steps):
        shares = np.random.default_rng(0).multinomial(len(curves), [1 / len(curves)] * len(curves), 2000) / len(curves)
        low, high = np.quantile(shares @ values, [0.025, 0.975], axis=0)
    return pl.DataFrame(
        {"global_step": steps, "mean_return": values.mean(0), "low": low, "high": high}, nan_to_null=True
    )
