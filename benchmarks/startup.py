"""`trajframe collect` of 10,000 steps, as a process, against a process that only imports our main libraries."""

from benchmarks.harness import in_turns, report, run_python, run_trajframe, scratch


def collect() -> float:
    with scratch() as out:
        return run_trajframe("collect", "--env", "CartPole-v1", "--steps", 10_000, "--out", out).seconds


def import_libraries() -> float:
    return run_python("-c", "import polars, numba, gymnasium, pyarrow").seconds


def main() -> None:
    collect()  # compiles the kernels, as only the first run after installing does
    ours, imports = in_turns(collect, import_libraries, rounds=7)
    report("importing polars, numba, Gymnasium and pyarrow", imports, "s")
    report("trajframe collect, 10,000 steps", ours, "s")
    report("ratio", ours / imports, "×")


if __name__ == "__main__":
    main()
