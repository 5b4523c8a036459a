"""`tj.Writer` against polars writing the same rows, and its memory at two sizes.

Arguments: the millions of steps at which to measure memory (default 1 and 5).
"""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import trajframe as tj
from benchmarks.harness import in_turns, report, run_python, scratch

TICKS, LANES, STATE, ACTION, CHUNKS = 32, 4096, 48, 12, 16
SCRIPT = "import sys; from benchmarks.writer import *; store(sys.argv[1], random_chunk(), *map(int, sys.argv[2:]))"


def random_chunk() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    entries = {"state": (STATE,), "next_state": (STATE,), "action": (ACTION,)}
    entries |= dict.fromkeys(("reward", "logprob", "value", "next_value"), ())
    return {name: rng.standard_normal((TICKS, LANES, *shape), np.float32) for name, shape in entries.items()}


def store(out: Path | str, chunk: dict[str, np.ndarray], count: int, mean_length: int) -> None:
    """Episodes end at random. The numbers change between chunks, so that no compressor meets a row twice."""
    rng = np.random.default_rng(0)
    with tj.Writer(out) as writer:
        for iteration in range(count):
            for values in chunk.values():
                values *= 1.001
            terminated, truncated = rng.random((2, TICKS, LANES), np.float32) < 0.5 / mean_length
            writer.add(chunk | {"terminated": terminated, "truncated": truncated}, iteration)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_with_polars(folder: Path, mean_length: int) -> None:
    chunk, out = random_chunk(), folder / "runs"
    store(out, chunk, CHUNKS, mean_length)
    rows = tj.read(out).rechunk()

    def writer_seconds() -> float:
        shutil.rmtree(out)
        return seconds(lambda: store(out, chunk, CHUNKS, mean_length))

    ours, theirs = in_turns(writer_seconds, lambda: seconds(lambda: rows.write_parquet(folder / "a.parquet")), rounds=3)
    shutil.rmtree(out)
    report(
        f"tj.Writer, {TICKS} × {LANES:,} chunks, episodes of about {mean_length:,} steps", len(rows) / ours, "steps/s"
    )
    report("  time over polars' write_parquet of the same rows", ours / theirs, "×")


def main() -> None:
    with scratch() as name:
        for mean_length in (100, 1000):
            compare_with_polars(Path(name), mean_length)
        for millions in map(int, sys.argv[1:] or (1, 5)):
            count = round(millions * 1e6 / (TICKS * LANES))
            peak = run_python("-c", SCRIPT, Path(name) / "runs", count, 100).peak_mb
            shutil.rmtree(Path(name) / "runs")
            report(f"tj.Writer, {millions}M steps in episodes of about 100, peak memory", peak, "MB")


if __name__ == "__main__":
    main()
