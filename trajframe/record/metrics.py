"""The numbers that somebody else's loop logs about its updates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajframe.errors import TrajframeError, require_whole
from trajframe.store.files import AnyPath
from trajframe.store.metrics_log import MetricsWriter
from trajframe.store.writer import FILE_SECONDS
from trajframe.table.copies import host


class MetricsLog:
    """Appends to the metrics of the run in `folder`. Calls with no step between them belong to one update."""

    def __init__(self, folder: AnyPath) -> None:
        self._writer = MetricsWriter(folder, upload_seconds=FILE_SECONDS)
        self._updates, self._logged_at = -1, -1

    def add(self, metrics: Mapping[str, Any], iteration: int | None, global_step: int) -> None:
        """An `iteration` or `global_step` among the `metrics` takes the place of ours."""
        if "run" in metrics:
            raise TrajframeError("the recorder fills in run itself. Log under another name.")
        row = {name: _number_or_text(name, value) for name, value in metrics.items()}
        self._updates, self._logged_at = self._updates + (global_step != self._logged_at), global_step
        clocks = {"iteration": self._updates if iteration is None else iteration, "global_step": global_step}
        clocks = {name: require_whole(name, row.pop(name, ours), least=0) for name, ours in clocks.items()}
        self._writer.append(clocks | row)

    def publish(self) -> None:
        """Upload what a remote run has logged."""
        self._writer.publish()


def _number_or_text(name: str, value: Any) -> object:
    if value is None or isinstance(value, str):
        return value
    numbers = np.asarray(host(value))
    if numbers.size != 1 or numbers.dtype.kind not in "biuf":
        raise TrajframeError(f"cannot log {name}: a metric is one number or text, not {value!r}. Log its mean.")
    return numbers.item()
