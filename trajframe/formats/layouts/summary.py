"""A training summary, such as progress.csv, evaluations.npz or monitor.csv. It holds no steps, and is refused."""

import re
from pathlib import Path

from trajframe.formats.errors import NotSteps
from trajframe.formats.layouts.base import Rows
from trajframe.formats.readers.raw import Raw

_TOTALS = re.compile(r"(?i)ep_?rew_?mean|eval/mean_reward|time/total_timesteps|AverageEpRet|training_iteration")


def recognises(raw: Raw) -> bool:
    is_named = Path(raw.origin).name == "progress.csv" or any(map(_TOTALS.search, raw.shapes))
    is_summary = (is_named and "action" not in raw.by_role()) or raw.has("timesteps", "results", "ep_lengths")
    return (is_summary or list(raw.shapes)[:3] == ["r", "l", "t"]) and "reward" not in raw.options.columns


def arrange(raw: Raw) -> Rows:
    kind = "a monitor file, with a line for each episode" if raw.has("r", "l") else "with a row for each report"
    remedy = "Read it with polars or NumPy. To get steps, record them with tj.Recorder or tj.SB3Recorder."
    raise NotSteps(f"{raw.origin} is a training summary, {kind}, and holds no steps", remedy)
