"""The protocol that every engine serves: call this on every worker."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from trajframe.errors import TrajframeError, option
from trajframe.workers.state import WorkerState

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_LOSSES_IN_A_ROW = 3
# Workers are the parallelism, so each keeps its libraries to one thread.
WORKER_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "POLARS_MAX_THREADS"), "1"
)


@dataclass(frozen=True)
class Lost:
    """In place of the result of a worker that died. Its replacement starts with an empty `WorkerState`."""

    reason: str


class Pool(Protocol):
    size: int

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        """Run `function(state, *arguments[i])` on each worker i at once. `state` is its `WorkerState`.

        An exception on a worker is raised here once all have answered: a `TrajframeError` as itself, and any other
        as one that quotes its traceback.
        """

    def close(self) -> None: ...


class InProcess:
    """One worker: the caller itself."""

    size = 1

    def __init__(self) -> None:
        self._state = WorkerState()

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        return [function(self._state, *only) for only in arguments]

    def close(self) -> None:
        self._state = WorkerState()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _apply(_: WorkerState, function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


def map_items(pool: Pool, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`function` of each item, in no set order. An item whose worker dies is tried again, so it must be repeatable."""
    waiting = [(item, 0) for item in items]
    while waiting:
        sent, waiting = waiting[: pool.size], waiting[pool.size :]
        for (item, losses), answer in zip(sent, pool.call(_apply, [(function, item) for item, _ in sent]), strict=True):
            if not isinstance(answer, Lost):
                yield answer
            elif losses + 1 < MOST_LOSSES_IN_A_ROW:
                waiting.insert(0, (item, losses + 1))
            else:
                raise TrajframeError(f"workers keep dying on one item ({answer.reason}). Try {option('workers', 1)}.")
