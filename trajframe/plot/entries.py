"""The numbers in a state or an action, named for an axis."""

import polars as pl

from trajframe.analysis.reshape import Entry, entries, with_arrays
from trajframe.formats.sources import Run
from trajframe.plot.style import text

_STATE_NAMES = {
    "Acrobot": ("cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "θ₁ velocity", "θ₂ velocity"),
    "Blackjack": ("player's sum", "dealer's card", "usable ace"),
    "CartPole": ("cart position", "cart velocity", "pole angle", "pole angular velocity"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
    "Pendulum": ("cos θ", "sin θ", "angular velocity"),
}
# The entries that tell most, where they are not the first two.
TELLING_PAIRS = {"CartPole": (0, 2), "Pendulum": (0, 2), "Acrobot": (0, 2)}
MOST_ENTRIES = 512


def family(run: Run) -> str:
    return str(run.info.env).rpartition("-v")[0]


def numeric_entries(run: Run, steps: pl.LazyFrame, column: str) -> list[Entry]:
    """Each as Float64. Of an image, at most MOST_ENTRIES evenly spaced ones."""
    if column not in steps.collect_schema():
        return []
    dtype = with_arrays(steps.select(column).head(1000), column).collect_schema()[column]
    values = pl.col(column) if dtype == steps.collect_schema()[column] else pl.col(column).cast(dtype, strict=False)
    found = [entry for entry in entries(values, dtype, column, most=MOST_ENTRIES) if _is_number(entry.dtype)]
    names = _STATE_NAMES.get(family(run), ()) if column == "state" else ()
    if len(names) != len(found):
        names = tuple(text(entry.name) for entry in found)
    return [Entry(name, entry.value.cast(pl.Float64), entry.dtype) for name, entry in zip(names, found, strict=True)]


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype == pl.Boolean
