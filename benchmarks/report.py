"""The HTML report of many small runs: how long the command takes, and how large the page is.

python -m benchmarks.report [RUNS ...]
"""

import sys
from pathlib import Path

import trajframe as tj
from benchmarks.harness import report, run_trajframe, scratch


def make_runs(out: Path, count: int) -> None:
    """Twenty CartPole episodes each, in ten groups."""
    for seed in range(count):
        tj.collect("CartPole-v1", n_episodes=20, seed=seed, out=out, name=f"s{seed}", group=f"g{seed % 10}", workers=1)


def main(*counts: int) -> None:
    for count in counts:
        with scratch() as folder:
            runs, page = Path(folder, "runs"), Path(folder, "report.html")
            make_runs(runs, count)
            seconds = run_trajframe("plot", runs, "--out", page).seconds
            report(f"a report of {count:,} runs", seconds, "s")
            report(f"a report of {count:,} runs, size", page.stat().st_size / 1e6, "MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or (200, 2000)))
