"""A trained or recorded run's metrics.jsonl: a line for each iteration."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

from trajframe.store.files import METRICS_FILE, TRAIN_FOLDER, AnyPath, PathError, atomic_file, writing
from trajframe.store.remote import RemoteError, RemotePath

_CLOCKS = ("iteration", "global_step")


@overload
def metrics_path(run: Path) -> Path: ...
@overload
def metrics_path(run: RemotePath) -> RemotePath: ...
def metrics_path(run: AnyPath) -> AnyPath:
    return run / TRAIN_FOLDER / METRICS_FILE


def run_of_metrics(file: AnyPath) -> AnyPath | None:
    """The folder of the run whose metrics `file` is, if it is any run's."""
    return file.parent.parent if file.parts[-2:] == (TRAIN_FOLDER, METRICS_FILE) else None


def _metrics_line(metrics: dict[str, Any]) -> str:
    """Numbers that are not finite are written as null, which strict JSON can hold."""
    row = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in metrics.items()}
    return json.dumps(row) + "\n"


def append_metrics(run: Path, metrics: dict[str, Any]) -> None:
    with writing(path := metrics_path(run)):
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(_metrics_line(metrics))


class MetricsWriter:
    """Appends to the metrics of the run in the folder `run`.

    An object cannot be appended to, so a remote run's log is kept in memory and uploaded whole, at most once in
    `upload_seconds`, and by `publish`.
    """

    def __init__(self, run: AnyPath, *, upload_seconds: float) -> None:
        self._run, self._upload_seconds = run, upload_seconds
        self._lines, self._due = "", 0.0

    def append(self, metrics: dict[str, Any]) -> None:
        if not isinstance(self._run, RemotePath):
            return append_metrics(self._run, metrics)
        self._lines += _metrics_line(metrics)
        if time.monotonic() >= self._due:
            with suppress(RemoteError):  # it is all sent again later
                self.publish()
            self._due = time.monotonic() + self._upload_seconds

    def publish(self) -> None:
        if self._lines and isinstance(path := metrics_path(self._run), RemotePath):
            path.create(self._lines.encode(), replace=True)


def read_metrics(run: AnyPath) -> list[dict[str, Any]]:
    """Every whole line. A last line that a kill tore is ignored; damage elsewhere is an error."""
    path = metrics_path(run)
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n") if path.exists() else []
    rows: list[dict[str, Any]] = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            row = {} if number == len(lines) else None
        if not isinstance(row, dict):
            raise PathError(path, f"{path}, line {number}: not a JSON object", "Mend or delete the line")
        if rows and _adds_to(row, rows[-1]):
            rows[-1] |= row
        elif row:
            rows.append(row)
    return rows


def _adds_to(row: dict[str, Any], earlier: dict[str, Any]) -> bool:
    """A recorded loop may log one update in several calls."""
    return row.keys() & earlier.keys() == set(_CLOCKS) and all(row[name] == earlier[name] for name in _CLOCKS)


def mend_metrics(run: Path) -> None:
    """Make the file end with a whole line, so that more can follow."""
    path = metrics_path(run)
    with writing(path), path.open("a+b") as file:
        file.seek(0)
        whole, newline, last = file.read().rpartition(b"\n")
        try:
            json.loads(last)
        except ValueError:
            file.truncate(len(whole + newline))
        else:
            file.write(b"\n")


def copy_metrics(source: AnyPath, run: AnyPath) -> None:
    """Give `run` the log of the run in `source`, if that has one and `run` has none yet."""
    if metrics_path(source).is_file() and not metrics_path(run).exists():
        with writing(run):
            metrics_path(run).parent.mkdir(exist_ok=True)
        with atomic_file(metrics_path(run)) as temporary:
            temporary.write_bytes(metrics_path(source).read_bytes())
