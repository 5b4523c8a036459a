"""What verifying checksums costs: `tj.read` against a scan of the same files, which verifies nothing."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj
from benchmarks.harness import in_turns, report, scratch


def processor_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(out: Path, rows: int, width: int) -> None:
    rng, row = np.random.default_rng(0), np.arange(rows)
    numbers = {name: rng.random(rows) for name in ("reward", "value", "logprob")}
    steps = pl.DataFrame({"state": rng.random((rows, width), np.float32), "done": row % 200 == 199, **numbers})
    run = tj.write(steps, out)
    ways = (lambda: tj.read(run), lambda: tj.scan(run).collect())
    verified, plain = in_turns(*(partial(processor_seconds, way) for way in ways), rounds=9)
    report(f"tj.read over tj.scan, {rows:,} states of {width} numbers", verified / plain, "×")


def main() -> None:
    with scratch() as name:
        measure(Path(name), 3_000_000, 4)
        measure(Path(name), 300_000, 128)


if __name__ == "__main__":
    main()
