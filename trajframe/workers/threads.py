"""This process's own cores: threads over chunks of rows, with BLAS held to one thread in each."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import cast

import numpy  # noqa: F401  (its BLAS must be loaded before the controller looks for one)
from threadpoolctl import ThreadpoolController

from trajframe.workers.pool import Item, Result, available_cores

# Python's own share of the work holds the GIL, so more threads than this gain nothing.
MOST_THREADS = 8


def usable_threads() -> int:
    """A thread for each core, unless OMP_NUM_THREADS asks for fewer, as it does on our workers."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available_cores(), MOST_THREADS, int(asked) if asked.isdecimal() else MOST_THREADS))


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """Our products are too small to gain from BLAS's threads, and their last bits would depend on the thread count."""
    return cast(AbstractContextManager[object], _controller().limit(limits=1, user_api="blas"))


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="trajframe")


def map_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`function` of each item, in order. The caller's thread is one of the `threads`."""
    results: dict[int, Result] = {}
    waiting = iter(range(len(items)))

    def work() -> None:
        for index in waiting:
            results[index] = function(items[index])

    others = [_executor().submit(work) for _ in range(min(threads, len(items)) - 1)]
    work()
    for other in others:
        if not other.cancel():
            other.result()
    return [results[index] for index in range(len(items))]
