"""The protocol that every engine serves: call this on every worker."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from trajframe.errors import TrajframeError, option
from trajframe.workers.state import WorkerState

Item = TypeVar("Item")
Result = TypeVar("Result")
Memory = WorkerState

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
    is_local: bool

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        """Run `function(state, *arguments[i])` on each worker i at once. `state` is its `WorkerState`.

        An exception on a worker is raised here, with its traceback, once all have answered.
        """

    def close(self) -> None: ...


class InProcess:
    """One worker: the caller itself."""

    size = 1
    is_local = True

    def __init__(self) -> None:
        self._state = WorkerState()

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        return [function(self._state, *only) for only in arguments]

    def close(self) -> None:
        self._state = WorkerState()


@dataclass(frozen=True)
class Failure:
    """An error on its way from a worker, in parts: pickle would rebuild it by calling its class with the message."""

    message: str
    kind: type[TrajframeError] = TrajframeError
    facts: dict[str, object] = field(default_factory=dict)

    def error(self) -> TrajframeError:
        error = self.kind.__new__(self.kind, self.message)
        vars(error).update(self.facts)
        return error


def attempt(state: WorkerState, load: Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]) -> Any:
    """On a worker: the result of the call that `load` returns, or its `Failure`."""
    try:
        function, arguments = load()
        return function(state, *arguments)
    except TrajframeError as error:
        return Failure(str(error), type(error), vars(error))
    except Exception:
        return Failure(f"a worker raised an exception:\n{traceback.format_exc().rstrip()}")


def raise_failures(answers: list[Any]) -> list[Any]:
    for answer in answers:
        if isinstance(answer, Failure):
            raise answer.error()
    return answers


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
