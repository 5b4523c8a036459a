"""Altair charts of runs, and a report of them all. Each takes a steps table or a source, and aggregates in polars."""

from trajframe.plot.curves import learning_curve
from trajframe.plot.distributions import return_distribution, value_vs_return
from trajframe.plot.files import report, save
from trajframe.plot.metrics import diagnostics
from trajframe.plot.states import visitation
from trajframe.plot.timeline import episode

__all__ = [
    "diagnostics",
    "episode",
    "learning_curve",
    "report",
    "return_distribution",
    "save",
    "value_vs_return",
    "visitation",
]
