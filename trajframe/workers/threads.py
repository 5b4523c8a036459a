"""This process's own cores: threads over chunks of rows, with BLAS held to one thread in each."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy  # noqa: F401  (its BLAS must be loaded before the controller looks for one)
from threadpoolctl import ThreadpoolController

from trajframe.workers.pool import Item, Result, available_cores

# Python's own share of the work holds the GIL, so more threads than this gain nothing.
MOST_THREADS = 8
_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_SINGLE_THREADED = 1


def usable_threads() -> int:
    """A thread for each core, unless OMP_NUM_THREADS asks for fewer, as it does on our workers."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available_cores(), MOST_THREADS, int(asked) if asked.isdecimal() else MOST_THREADS))


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _accelerate() -> Any:
    """Apple's BLAS, which threadpoolctl cannot limit, if it has the switch for each thread that came with macOS 15."""
    library = ctypes.CDLL(_ACCELERATE) if sys.platform == "darwin" else None
    return library if hasattr(library, "BLASSetThreading") else None


def _set_accelerate_threading(mode: int) -> int:
    """Set the calling thread's mode, and return its former one."""
    if (library := _accelerate()) is None:
        return mode
    former = int(library.BLASGetThreading())
    library.BLASSetThreading(mode)
    return former


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Our products are too small to gain from BLAS's threads, and their last bits would depend on the thread count."""
    former = _set_accelerate_threading(_SINGLE_THREADED)
    try:
        with _controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _set_accelerate_threading(former)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "trajframe", partial(_set_accelerate_threading, _SINGLE_THREADED))


def _job(work: Callable[[], Result]) -> tuple[Future[Result], Callable[[], None]]:
    """The future result of `work`, and a function that computes it. Only the first call of that function counts."""
    future, claim = Future[Result](), threading.Lock()

    def run() -> None:
        if claim.acquire(blocking=False) and future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    return future, run


def _offer(work: Callable[[], Result]) -> Future[Result]:
    """Offer `work` to another thread. There may be none, so cancel the future before waiting for it."""
    future, run = _job(work)
    try:
        _pool().submit(run)
    except RuntimeError:  # Python shuts every pool down when the main thread ends, though the user's threads go on
        with suppress(RuntimeError):  # at exit, Python 3.12 starts no thread either
            threading.Thread(target=run, name="trajframe").start()
    return future


@contextmanager
def on_new_thread(work: Callable[[], Result]) -> Iterator[Future[Result]]:
    """Run `work`, which waits and needs no core, beside the block. The block's end waits for the thread."""
    future, run = _job(work)
    (thread := threading.Thread(target=run, name="trajframe")).start()
    try:
        yield future
    finally:
        thread.join()


@contextmanager
def meanwhile(work: Callable[[], Result], *, on_a_thread: bool) -> Iterator[Callable[[], Result]]:
    """Give a function for the result of `work`, which runs beside the block if there is a core for it.

    Otherwise it runs when that function is called. Either way, none of it outlasts the block.
    """
    if not on_a_thread or usable_threads() == 1:
        yield work
        return
    future = _offer(work)
    try:
        yield lambda: work() if future.cancel() else future.result()
    finally:
        if not future.cancel():
            wait([future])


def map_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    *,
    on_result: Callable[[Result], object] | None = None,
) -> list[Result]:
    """`function` of each item, in order. The caller's thread is one of the `threads`, so calls may nest.

    `on_result` is given each result, in order, on the caller's thread. After an error or an interrupt no more items are
    begun, and those under way are waited for. Of several errors, the earliest item's is raised.
    """
    waiting = iter(range(len(items)))
    finished: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    results: list[Result] = []

    def work(after_each: Callable[[], None]) -> None:
        while not errors and (index := next(waiting, None)) is not None:
            try:
                finished[index] = function(items[index])
            except Exception as error:
                errors[index] = error
            after_each()

    def gather() -> None:
        while len(results) in finished:
            results.append(finished.pop(len(results)))
            if on_result is not None:
                on_result(results[-1])

    others = [_offer(partial(work, lambda: None)) for _ in range(min(threads, len(items)) - 1)]
    try:
        work(gather)
    finally:
        deque(waiting, maxlen=0)
        for other in others:
            if not other.cancel():
                other.result()
    gather()
    if errors:
        raise errors[min(errors)]
    return results
