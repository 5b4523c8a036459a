"""The kernels' matrix product against `@`, with NumPy's experimental interface and with the fallback."""

import sys
from functools import partial

import numba
import numpy as np

from benchmarks.harness import best_seconds, in_turns, report, run_python
from trajframe.kernels.types import Floats
from trajframe.workers.threads import one_blas_thread

# Rows, inputs and outputs: a tick of 32 lanes, a minibatch, a chunk of a batch, and Humanoid's first layer.
SHAPES = [(32, 64, 64), (256, 64, 64), (1024, 64, 64), (1024, 348, 64)]
CALLS = 50


def with_operator(a: Floats, b: Floats, out: Floats) -> None:
    for _ in range(CALLS):
        a @ b


def measure(way: str) -> None:
    if way == "fallback":
        np.matmul = None  # type: ignore[assignment]
    from trajframe.kernels.matmul import matmul

    @numba.njit(nogil=True)
    def in_a_kernel(a: Floats, b: Floats, out: Floats) -> None:
        for _ in range(CALLS):
            matmul(a, b, out, 1)

    rng = np.random.default_rng(0)
    for rows, inputs, outputs in SHAPES:
        arrays = [rng.random(shape, np.float32) for shape in ((rows, inputs), (inputs, outputs), (rows, outputs))]
        with one_blas_thread():
            calls = (partial(work, *arrays) for work in (in_a_kernel, with_operator))
            own, peer = in_turns(*(partial(best_seconds, call, 3) for call in calls))
        report(f"{way}, {rows:,} × {inputs} × {outputs}: time over that of @", own / peer, "×")


def main() -> None:
    for way in ("default", "fallback"):  # the choice is made on import, so each has a process
        print(run_python("-m", "benchmarks.products", way).stdout, end="")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
