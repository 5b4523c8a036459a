"""`describe` and `episodes` against the bare polars queries, and their memory, on 100M stored CartPole steps.

The store is one collected run of a million steps, repeated under new episode numbers.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

import trajframe as tj
from benchmarks.harness import best_seconds, report, run_python, run_trajframe, scratch
from trajframe.store.info import Footer, RunInfo
from trajframe.store.writer import write_part

FILE_ROWS = 1_000_000
FILES = 100
TIMED_FILES = 10


def make_store(folder: Path) -> None:
    steps = tj.collect("CartPole-v1", n_steps=FILE_ROWS).with_columns(run=pl.lit("big"))
    steps, footer = steps.head(FILE_ROWS), Footer(RunInfo(run="big", env="CartPole-v1"))
    folder.mkdir()

    def write(number: int) -> None:
        moved = steps.with_columns(pl.col("episode", "global_step") + 2 * number * FILE_ROWS)
        write_part(folder / f"part-{number:06d}.parquet", moved.to_arrow(compat_level=pl.CompatLevel.oldest()), footer)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(FILES)))


def bare_episodes(files: list[Path]) -> pl.LazyFrame:
    """What a user would write for the same columns."""
    return (
        pl.scan_parquet(files)
        .group_by("run", "episode")
        .agg(
            pl.col("terminated", "truncated").any(),
            pl.col("iteration", "global_step").max(),
            first_iteration=pl.min("iteration"),
            first_step=pl.min("step"),
            length=pl.len(),
            episode_return=pl.sum("reward"),
        )
    )


def bare_describe(files: list[Path]) -> pl.LazyFrame:
    earned = pl.col("episode_return").filter((pl.col("first_step") == 0) & (pl.col("terminated") | pl.col("truncated")))
    return (
        bare_episodes(files)
        .group_by("run")
        .agg(
            pl.sum("length", "terminated", "truncated"),
            pl.len(),
            mean=earned.mean(),
            std=earned.std(),
            min=earned.min(),
            median=earned.median(),
            max=earned.max(),
        )
    )


def main() -> None:
    with scratch() as name:
        store = Path(name) / "big"
        make_store(store)
        files = sorted(store.iterdir())[:TIMED_FILES]
        pairs = {
            "episodes": (lambda: tj.episodes(tj.scan(files)).collect(), bare_episodes),
            "describe of a LazyFrame": (lambda: tj.describe(tj.scan(files)), bare_describe),
            "describe": (lambda: tj.describe(files), bare_describe),
        }
        for verb, (ours, bare) in pairs.items():
            seconds, bare_seconds = best_seconds(ours, 3), best_seconds(lambda bare=bare: bare(files).collect(), 3)
            report(f"tj.{verb}, {TIMED_FILES}M rows", seconds, "s")
            report("  over the bare polars query", seconds / bare_seconds, "×")
        script = f"import trajframe as tj; tj.episodes(tj.scan({str(store)!r})).collect()"
        processes = {"tj.episodes": run_python("-c", script), "trajframe describe": run_trajframe("describe", store)}
        for label, process in processes.items():
            report(f"{label}, {FILES}M rows, whole process", process.seconds, "s")
            report("  peak memory", process.peak_mb, "MB")


if __name__ == "__main__":
    main()
