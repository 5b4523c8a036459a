"""Timing, memory and reporting for every benchmark."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple


class Process(NamedTuple):
    seconds: float
    peak_mb: float
    stdout: str


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The fastest of `repeats` calls, after one that warms caches and compilers."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def in_turns(*measures: Callable[[], float], rounds: int = 5) -> list[float]:
    """The median of each measure. They take turns, so that a change in the machine's speed falls on all of them."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*taken, strict=True)]


def run_python(*arguments: object, python: str = sys.executable) -> Process:
    """Time a whole Python process, and read its peak resident memory."""
    # A child's peak starts from its parent's, so a small launcher stands between this process and the one measured.
    launcher = (
        "import os, subprocess, sys, time\n"
        "start = time.perf_counter()\n"
        "_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)\n"
        "print(time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)\n"
        "sys.exit(os.waitstatus_to_exitcode(status))"
    )
    command = [sys.executable, "-S", "-c", launcher, python, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    seconds, peak = map(float, result.stderr.split()[-2:])
    return Process(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), result.stdout)


def run_trajframe(*arguments: object) -> Process:
    return run_python("-m", "trajframe", *arguments)


def scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trajframe-benchmark-")


def report(what: str, measured: float, unit: str) -> None:
    print(f"{what:<68} {measured:>12,.2f} {unit}", flush=True)
