"""What reading costs, in CPU time: `tj.read` against polars, which verifies nothing, and the verbs on a sweep.

python -m benchmarks.reading [RUNS ...]

With several numbers of runs, a verb is linear if its time for each run stays the same.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj
from benchmarks.harness import in_turns, report, scratch


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    work()
    return clock() - start


def measure(out: Path, rows: int, width: int) -> None:
    rng, row = np.random.default_rng(0), np.arange(rows)
    numbers = {name: rng.random(rows) for name in ("reward", "value", "logprob")}
    steps = pl.DataFrame({"state": rng.random((rows, width), np.float32), "done": row % 200 == 199, **numbers})
    run = tj.write(steps, out)
    ways = (lambda: tj.read(run), lambda: tj.scan(run).collect())
    verified, plain = in_turns(*(partial(seconds, way) for way in ways), rounds=9)
    report(f"tj.read over tj.scan, {rows:,} states of {width} numbers", verified / plain, "×")


def make_sweep(out: Path, count: int) -> list[Path]:
    """Runs of twenty CartPole episodes each, in ten groups."""
    samples = [tj.collect("CartPole-v1", n_episodes=20, seed=seed).drop("run") for seed in range(7)]
    infos = (tj.RunInfo(env="CartPole-v1", seed=seed, group=f"g{seed % 10}") for seed in range(count))
    return [tj.write(samples[seed % 7], out, name=f"s{seed}", info=info) for seed, info in enumerate(infos)]


def measure_sweep(out: Path, count: int) -> None:
    runs = make_sweep(out, count)
    ways = (lambda: tj.read(out), lambda: pl.read_parquet(out / "*" / "*.parquet"))
    for name, clock in (("CPU", time.process_time), ("wall", time.perf_counter)):
        ours, glob = in_turns(*(partial(seconds, way, clock) for way in ways), rounds=3)
        report(f"tj.read over polars' glob, {count:,} runs, {name} time", ours / glob, "×")
    for verb in (tj.read, tj.describe, tj.compare, tj.check):
        with warnings.catch_warnings(action="ignore", category=tj.TrajframeNote):
            verb(runs[:2])
            report(f"tj.{verb.__name__} of {count:,} runs, for each", 1000 * seconds(partial(verb, out)) / count, "ms")


def main(*counts: int) -> None:
    with scratch() as name:
        measure(Path(name), 3_000_000, 4)
        measure(Path(name), 300_000, 128)
        for count in counts or (100, 400):
            measure_sweep(Path(name, f"sweep-{count}"), count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
