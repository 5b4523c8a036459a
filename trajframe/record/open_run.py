"""A run that somebody else's loop is filling: which process it belongs to, and how it is closed."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakSet

from trajframe.errors import TrajframeError
from trajframe.record.metrics import MetricsLog
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.info import RunInfo
from trajframe.store.sink import Sink, status_after
from trajframe.store.writer import RunWriter
from trajframe.table.spaces import Space


class OpenRun:
    """Claims a new run in `out`, and closes it at exit if nobody has before.

    Of a process and its forks, the run belongs to the first that calls `_open_sink`. A subclass gives the steps to that
    sink, and keeps `global_step` and `iteration` up to date for the metrics.
    """

    def __init__(self, out: StrPath, info: RunInfo) -> None:
        self._writer = RunWriter.create(out, info, name=info.run)
        self.path: AnyPath = self._writer.folder
        self._writer.folder = self.path.absolute()  # the caller may change its working folder
        self.metrics = MetricsLog(self._writer.folder)
        self.global_step, self.iteration, self._has_iterations = 0, 0, False
        self._sink: Sink | None = None
        self._is_closing = self._is_closed = self._is_foreign = False
        self._status = "finished"
        self._claim = _Claim()
        _open_runs.add(self)
        self._at_exit = closing_at_exit(self.close)

    def _open_sink(self, info: RunInfo, spaces: tuple[Space, Space], *, lane_column: bool = False) -> Sink:
        """Begin to store, with `info` in the footers."""
        if not self._claim.take():
            raise _used_by_two_processes()
        self._writer.info = info
        self._at_exit, earlier = closing_at_exit(self.close), self._at_exit  # a fork has not inherited that
        earlier.cancel()
        self._sink = Sink(self._writer, spaces, lane_column=lane_column)
        return self._sink

    def _require_own_process(self) -> None:
        if self._is_foreign:
            raise _used_by_two_processes()

    def after_fork(self) -> None:
        """In the child, which has none of the parent's threads. A run that has begun stays the parent's."""
        self._is_foreign = self._sink is not None and not self._is_closed

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._require_own_process()
        self.metrics.add(metrics, self.iteration if self._has_iterations else None, self.global_step)

    def close(self, status: str = "finished") -> None:
        """Store everything, with open episodes as unfinished. Ctrl-C waits for that, unless it comes twice.

        Later calls do nothing, and nor does a call in a process that the run does not belong to.
        """
        try:
            self._close(status)
        except KeyboardInterrupt:
            self._close(status)
            raise

    def _close(self, status: str) -> None:
        if self._is_closed or self._is_foreign:
            return
        self._is_closing = True
        if self._sink is None:
            if self._claim.take():
                self._writer.close()
            return self._mark_closed()
        self._submit_rest()
        try:
            self._sink.close(self._status if status == "finished" else status)
        except Exception:
            self._mark_closed()
            with suppress(TrajframeError):  # the error about the steps is the one to tell
                self.metrics.publish()
            raise
        self._mark_closed()
        self.metrics.publish()

    def _submit_rest(self) -> None:
        """Give the sink the steps that were held back."""
        raise NotImplementedError

    def _mark_closed(self) -> None:
        self._is_closed, self._sink = True, None
        self._at_exit.cancel()


class _Claim:
    """The right to write a run. Of a process and its forks, the first to ask has it: it reads a pipe's only byte."""

    def __init__(self) -> None:
        self._pipe, writing_end = os.pipe()
        os.write(writing_end, b"x")
        os.close(writing_end)
        self._has_asked, self._owner = False, 0

    def take(self) -> bool:
        if not self._has_asked:
            self._has_asked, self._owner = True, os.getpid() if os.read(self._pipe, 1) else 0
            os.close(self._pipe)
        return self._owner == os.getpid()


def _used_by_two_processes() -> TrajframeError:
    return TrajframeError(
        "another process is storing this run, and a fork cannot share it. Make a recorder in each process, or a "
        "writer: inside the function that you give AsyncVectorEnv, or in a DataLoader's __iter__. They can share one "
        "out folder."
    )


def _after_fork() -> None:
    for run in _open_runs:
        run.after_fork()


_open_runs: WeakSet[OpenRun] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def closing_at_exit(close: Callable[[str], None], priority: int = 10) -> Finalize:
    """Unlike atexit's, this runs when a multiprocessing child ends too, and never in a child for its parent."""
    return Finalize(None, lambda: close(status_after(getattr(sys, "last_value", None))), exitpriority=priority)
