"""The main paths, timed in this checkout and in an earlier commit by turns. It names those that became slower.

python -m benchmarks.regressions COMMIT [PATH ...]

The exit status is 1 if any did. Each version runs in a process of its own, with the libraries that are installed here.
"""

import argparse
import io
import math
import os
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import in_turns, scratch
from benchmarks.main_paths import PATHS

ROOT = Path(__file__).parents[1]
# Two timings of the same code differ by less than this.
SLOWER = 1.1


def start(tree: Path, folder: Path) -> subprocess.Popen[str]:
    """A process that times the paths with the trajframe in `tree`, and keeps its files in `folder`."""
    folder.mkdir()
    command = [sys.executable, "-P", str(ROOT / "benchmarks" / "main_paths.py")]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def seconds(version: subprocess.Popen[str], path: str) -> float:
    """NaN if that version does not have the path."""
    print(path, file=version.stdin, flush=True)
    if not (answer := version.stdout.readline()):
        raise SystemExit(f"{path} failed.")
    return float(answer)


def main(commit: str, paths: list[str], folder: Path) -> list[str]:
    """Print each path's times, and return those that became slower."""
    archive = subprocess.run(["git", "archive", commit, "trajframe"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "code", filter="data")
    slower = []
    with ExitStack() as running:
        versions = [
            running.enter_context(start(*each)) for each in ((folder / "code", folder / "then"), (ROOT, folder / "now"))
        ]
        print(f"{'path':<20}{commit:>12}{'now':>12}{'ratio':>8}")
        for path in paths:
            measures = [partial(seconds, version, path) for version in versions]
            then, now = in_turns(*measures, rounds=3)
            if now > SLOWER * then:  # a longer look, before it is named
                then, now = in_turns(*measures, rounds=7)
            slower += [path] * (now > SLOWER * then)
            before = "absent" if math.isnan(then) else f"{then:.3f} s"
            ratio = "" if math.isnan(then) else f"{now / then:.2f}"
            print(f"{path:<20}{before:>12}{now:>10.3f} s{ratio:>8}{'  slower' * (path in slower)}", flush=True)
    return slower


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("paths", nargs="*", help=f"any of {', '.join(PATHS)}. Default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.paths) - set(PATHS):
        parser.error(f"there is no path {unknown.pop()!r}")
    with scratch() as name:
        found = main(arguments.commit, arguments.paths or list(PATHS), Path(name))
    print(f"Slower than {arguments.commit}: {', '.join(found) or 'none'}")
    sys.exit(bool(found))
