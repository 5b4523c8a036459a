"""Results on stdout, progress on stderr. Commands print through here, so no file's control codes get past."""

import codecs
import io
import json
import os
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from trajframe.errors import printable
from trajframe.workers.interrupts import Interrupted

ShowProgress = Callable[[float, float | None, str], None]


def spell_out_missing_letters() -> None:
    """Let stdout and stderr take any text. On Windows a pipe is encoded as cp1252, which has no γ or λ."""
    codecs.register_error("trajframe.spell_out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and codecs.lookup(stream.encoding).name != "utf-8":
            stream.reconfigure(errors="trajframe.spell_out")


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """A Greek letter's name, and any other character's escape."""
    assert isinstance(error, UnicodeEncodeError)
    letter = error.object[error.start]
    _, is_greek, name = unicodedata.name(letter, "").partition("GREEK SMALL LETTER ")
    return name.lower().replace("lamda", "lambda") if is_greek else ascii(letter)[1:-1], error.start + 1


def print_result(*lines: object) -> None:
    print(*(printable(str(line)) for line in lines), sep="\n")


def print_table(rows: Sequence[Sequence[str]], are_numbers: Sequence[bool]) -> None:
    """In columns, with text to the left and numbers to the right."""
    from rich.cells import cell_len

    columns = []
    for texts, is_number in zip(zip(*rows, strict=True), are_numbers, strict=True):
        cells = [printable(text).replace("\n", " ") for text in texts]
        width = max(map(cell_len, cells))
        pads = [" " * (width - cell_len(cell)) for cell in cells]
        columns.append([pad + cell if is_number else cell + pad for cell, pad in zip(cells, pads, strict=True)])
    print_result(*("  ".join(line).rstrip() for line in zip(*columns, strict=True)))


def print_status(line: str) -> None:
    with suppress(OSError):  # the terminal has closed, and the job still has its work to store
        print(printable(line), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    text = json.dumps(document, default=str)
    print(json.dumps(json.loads(text, parse_constant=lambda _: None)))


def should_print(backend: str | None) -> bool:
    """Under MPI every rank runs the command, and only the first prints."""
    if backend != "mpi":
        return True
    from trajframe.workers.mpi import is_first_rank

    return is_first_rank()


@contextmanager
def stopping_politely(advice: str = "") -> Iterator[None]:
    """Say what an interrupted job kept, or else give `advice`, and exit with the signal's usual status."""
    try:
        # What an environment prints must not end up among the results.
        with redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt as interrupt:
        stopped = interrupt if isinstance(interrupt, Interrupted) else Interrupted()
        # A run in object storage is not asked for, as that may be what the user gave up waiting on.
        if isinstance(stopped.kept, os.PathLike) and (not isinstance(stopped.kept, Path) or stopped.kept.is_dir()):
            advice = f"What was collected is in {stopped.kept}"
        print_status(f"Interrupted. {advice}".rstrip())
        sys.exit(128 + stopped.signal_number)


@contextmanager
def progress(label: str) -> Iterator[ShowProgress]:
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
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=True)
    task = bar.add_task(label, total=None, detail="")
    bar.start()
    try:
        yield lambda done, total, detail: bar.update(task, completed=done, total=total, detail=printable(detail))
    finally:
        with suppress(OSError):  # as in `print_status`
            bar.stop()


def _line_printer(label: str) -> ShowProgress:
    due = 0.0

    def update(done: float, total: float | None, detail: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 3
            share = f" {min(done / total, 1):4.0%}" if total else ""
            print_status(f"{label}{share}  {detail}")

    return update
