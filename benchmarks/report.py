"""The HTML report: its time against `describe` for many small runs, and its memory for long episodes of images.

python -m benchmarks.report [RUNS ...]
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj
from benchmarks.harness import report, run_trajframe, scratch
from benchmarks.reading import make_sweep


def measure_time(folder: Path, count: int) -> None:
    runs, page = folder / "runs", folder / "report.html"
    make_sweep(runs, count)
    seconds = run_trajframe("plot", runs, "--out", page).seconds
    report(f"a report of {count:,} runs", seconds, "s")
    report(f"a report of {count:,} runs, over describe", seconds / run_trajframe("describe", runs).seconds, "×")
    report(f"a report of {count:,} runs, size", page.stat().st_size / 1e6, "MB")


def peak_mb(folder: Path, length: int) -> float:
    """Of the report of one episode of 84×84×4 images."""
    step = np.arange(length)
    frames = np.zeros((length, 84, 84, 4), np.uint8)
    frames[step, step % 84] = 255
    run = tj.write(pl.DataFrame({"state": frames, "reward": np.ones(length), "done": step == length - 1}), folder)
    peak = run_trajframe("plot", run, "--out", folder / "report.html").peak_mb
    report(f"a report of an episode of {length:,} images, peak memory", peak, "MB")
    return peak


def main(*counts: int) -> None:
    for count in counts:
        with scratch() as folder:
            measure_time(Path(folder), count)
    with scratch() as folder:
        short, long = (peak_mb(Path(folder), length) for length in (1000, 10_000))
    report("a report's memory for an episode ten times as long", long / short, "×")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or (200,)))
