"""The numbers that somebody else's loop logs about its updates."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trajframe.envs.vectors import host
from trajframe.errors import TrajframeError, require_whole
from trajframe.store.files import as_remote
from trajframe.store.metrics_log import append_metrics, metrics_line, metrics_path
from trajframe.store.remote import RemoteError
from trajframe.store.writer import FILE_SECONDS


class MetricsLog:
    """Appends to the metrics of the run in `folder`. Calls with no step between them belong to one update.

    An object cannot be appended to, so a remote run's log is kept here, and sent whole now and then.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._due = folder, 0.0
        self._lines = ""
        self._updates, self._logged_at = -1, -1

    def add(self, metrics: Mapping[str, Any], iteration: int | None, global_step: int) -> None:
        """An `iteration` or `global_step` among the `metrics` takes the place of ours."""
        if "run" in metrics:
            raise TrajframeError("the recorder fills in run itself. Log under another name.")
        row = {name: _plain(name, value) for name, value in metrics.items()}
        self._updates, self._logged_at = self._updates + (global_step != self._logged_at), global_step
        clocks = {"iteration": self._updates if iteration is None else iteration, "global_step": global_step}
        clocks = {name: require_whole(name, row.pop(name, ours), least=0) for name, ours in clocks.items()}
        if not as_remote(self._folder):
            return append_metrics(self._folder, clocks | row)
        self._lines += metrics_line(clocks | row)
        if time.monotonic() >= self._due:
            with suppress(RemoteError):  # it is all sent again later
                self.publish()
            self._due = time.monotonic() + FILE_SECONDS

    def publish(self) -> None:
        if self._lines and (remote := as_remote(metrics_path(self._folder))):
            remote.create(self._lines.encode(), replace=True)


def _plain(name: str, value: Any) -> object:
    if value is None or isinstance(value, str):
        return value
    numbers = np.asarray(host(value))
    if numbers.size != 1 or numbers.dtype.kind not in "biuf":
        raise TrajframeError(f"cannot log {name}: a metric is one number or text, not {value!r}. Log its mean.")
    return numbers.item()
