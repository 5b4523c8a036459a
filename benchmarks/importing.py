"""Reading long and wide CSV files against `pl.read_csv`, and converting one that holds many runs."""

import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj
from benchmarks.harness import in_turns, report, scratch

EPISODE_LENGTH = 200


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def log(rows: int) -> pl.DataFrame:
    rng, row = np.random.default_rng(0), np.arange(rows)
    keys = {"episode": row // EPISODE_LENGTH, "step": row % EPISODE_LENGTH}
    states = {f"obs_{index}": rng.normal(size=rows).astype(np.float32) for index in range(4)}
    rest = {"action": rng.integers(2, size=rows), "reward": rng.random(rows), "done": (row + 1) % EPISODE_LENGTH == 0}
    return pl.DataFrame(keys | states | rest)


def measure_reading(file: Path) -> None:
    table = log(1_000_000)
    pixels = np.random.default_rng(0).integers(256, size=(20, 84 * 84))
    images = pl.DataFrame(pixels, [f"obs_{index}" for index in range(84 * 84)])
    tables = {
        "1,000,000 rows with ids, steps and flags": table,
        "1,000,000 rows with flags alone": table.drop("episode", "step"),
        "1,000,000 rows with sparse rewards": table.with_columns(reward=pl.col("done").cast(pl.Float64)),
        "20 rows with 84×84 pixels as columns": images.hstack(table[:20].select("action", "reward", "done")),
    }
    for what, rows in tables.items():
        rows.write_csv(file)
        ours, theirs = in_turns(*(partial(seconds, partial(read, file)) for read in (tj.read, pl.read_csv)), rounds=7)
        report(f"tj.read over pl.read_csv, {what}", ours / theirs, "×")


def measure_converting(file: Path) -> None:
    def converting(rows: int, runs: int) -> float:
        log(rows).with_columns(run=pl.format("r{}", pl.int_range(rows) * runs // rows)).write_csv(file)
        return min(seconds(lambda: tj.convert(file, tempfile.mkdtemp(dir=file.parent))) for _ in range(3))

    base = converting(1_000_000, 1)
    report("convert 1,000,000 rows in one run", base, "s")
    report("the same rows in 10 runs, over that", converting(1_000_000, 10) / base, "×")
    report("the same rows in 100 runs, over that", converting(1_000_000, 100) / base, "×")
    report("twice the rows in 100 runs, over that", converting(2_000_000, 100) / base, "×")


def main() -> None:
    with scratch() as name, warnings.catch_warnings(action="ignore", category=tj.TrajframeNote):
        measure_reading(Path(name) / "log.csv")
        measure_converting(Path(name) / "log.csv")


if __name__ == "__main__":
    main()
