"""`trajframe advantages` against polars merely reading and rewriting the same files, and its memory at two sizes."""

import shutil
from pathlib import Path

from benchmarks.harness import Process, report, run_python, run_trajframe, scratch
from benchmarks.summaries import make_store

# Each takes the output folder and then the files.
REWRITES = {
    "read_parquet and write_parquet": "pl.read_parquet(file).write_parquet(target)",
    "scan_parquet and sink_parquet": "pl.scan_parquet(file).sink_parquet(target)",
}
SCRIPT = """
import os, sys, polars as pl
os.mkdir(sys.argv[1])
for file in sys.argv[2:]:
    target = os.path.join(sys.argv[1], os.path.basename(file))
    {}
"""


def main() -> None:
    with scratch() as name:
        store, out = Path(name) / "big", Path(name) / "out"
        make_store(store)
        files = sorted(store.iterdir())

        def advantages(millions: int) -> Process:
            process = run_trajframe("advantages", *files[:millions], "--out", out)
            shutil.rmtree(out)
            return process

        advantages(1)  # compiles the kernels
        ours = advantages(50).seconds
        report("trajframe advantages, 50M rows, whole process", ours, "s")
        for label, line in REWRITES.items():
            theirs = run_python("-c", SCRIPT.format(line), out, *files[:50]).seconds
            shutil.rmtree(out)
            report(f"  time over polars' {label}", ours / theirs, "×")
        for millions in (10, 100):
            report(f"trajframe advantages, {millions}M rows, peak memory", advantages(millions).peak_mb, "MB")


if __name__ == "__main__":
    main()
