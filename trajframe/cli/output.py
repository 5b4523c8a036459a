"""Results on stdout, progress on stderr."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

Update = Callable[[float, float | None, str], None]


def print_json(document: Any) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    text = json.dumps(document, default=str)
    print(json.dumps(json.loads(text, parse_constant=lambda _: None)))


def is_speaker(backend: str) -> bool:
    """Under MPI every rank runs the command, and only the first prints."""
    if backend != "mpi":
        return True
    from trajframe.workers.mpi import is_first_rank

    return is_first_rank()


@contextmanager
def stopping_politely() -> Iterator[None]:
    """Say what an interrupted job kept, and exit with the signal's usual status."""
    from trajframe.workers.interrupts import Interrupted

    try:
        # What an environment prints must not end up among the results.
        with redirect_stdout(sys.stderr):
            yield
    except Interrupted as stopped:
        kept = f" What was collected is in {stopped.kept}" if Path(str(stopped.kept)).is_dir() else ""
        print(f"Interrupted.{kept}", file=sys.stderr)
        sys.exit(128 + stopped.signal_number)


@contextmanager
def progress(label: str) -> Iterator[Update]:
    """Yield `update(done, total, detail)`: a live bar on a terminal, else a line every few seconds."""
    if not sys.stderr.isatty():
        yield _line_printer(label)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=True) as bar:
        task = bar.add_task(label, total=None, detail="")
        yield lambda done, total, detail: bar.update(task, completed=done, total=total, detail=detail)


def _line_printer(label: str) -> Update:
    due = 0.0

    def update(done: float, total: float | None, detail: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 3
            share = f" {min(done / total, 1):4.0%}" if total else ""
            print(f"{label}{share}  {detail}", file=sys.stderr, flush=True)

    return update
