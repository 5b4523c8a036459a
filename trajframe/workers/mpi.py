"""Workers as MPI ranks. Rank 0 is the driver and also the first worker."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from trajframe.errors import TrajframeError, import_extra, option
from trajframe.workers.interrupts import STOP_SIGNALS
from trajframe.workers.messages import answer, attempt, decode_answer, encode_call, raise_failures
from trajframe.workers.pool import Lost, Pool, Result
from trajframe.workers.state import WorkerState
from trajframe.workers.threads import one_blas_thread

_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0002


def _world() -> Any:
    try:
        return import_extra("mpi4py.MPI", extra="mpi", purpose=option("backend", "mpi")).COMM_WORLD
    except RuntimeError as error:
        raise TrajframeError(
            f"mpi4py found no MPI library ({str(error).splitlines()[0]}). Try: pip install mpich"
        ) from error


def is_first_rank() -> bool:
    return bool(_world().rank == 0)


def _receive(world: Any, source: int) -> Any:
    """MPI's own wait spins, which would take a core from the ranks that have work."""
    start = time.perf_counter()
    while not world.iprobe(source):
        if time.perf_counter() - start > _SPIN_SECONDS:
            time.sleep(_NAP_SECONDS)
        elif hasattr(os, "sched_yield"):
            os.sched_yield()
    return world.recv(source=source)


class Ranks:
    """A rank that dies cannot be replaced: MPI ends the whole job."""

    def __init__(self, world: Any) -> None:
        self._world, self.size = world, world.size
        self._state = WorkerState()
        self._owing: list[int] = []

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        self.collect_answers()  # any that an interruption left unread
        for rank, call in enumerate([encode_call(function, each) for each in arguments[1:]], 1):
            self._world.send(call, rank)
            self._owing.append(rank)
        own = attempt(self._state, lambda: (function, arguments[0]))
        return raise_failures([own, *self.collect_answers()])

    def collect_answers(self) -> list[Any]:
        answers = []
        while self._owing:
            answers.append(_receive(self._world, self._owing[0]))
            self._owing.pop(0)
        return [decode_answer(message) for message in answers]

    def close(self) -> None:
        self._state = WorkerState()


def run_under_mpi(workers: int | None, job: Callable[[Pool], Result]) -> Result:
    """Run `job` on rank 0 while the others serve it. All return its result; if it fails, the others exit quietly."""
    world = _world()
    if workers not in (None, world.size):
        raise TrajframeError(f"under MPI each rank is a worker, and there are {world.size}. Use mpiexec -n {workers}.")
    if world.size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if world.rank:
        return _serve(world)  # type: ignore[no-any-return]
    ranks = Ranks(world)
    ending: tuple[Result, ...] = ()
    try:
        ending = (job(ranks),)
        return ending[0]
    finally:
        ranks.collect_answers()
        for rank in range(1, world.size):
            world.send(ending, rank)


def _serve(world: Any) -> Any:
    # mpiexec passes signals to every rank, and rank 0 still needs the others to finish their round.
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    state = WorkerState()
    try:
        with one_blas_thread():
            while isinstance(message := _receive(world, 0), bytes):
                world.send(answer(state, message), 0)
    except BaseException:  # this rank cannot answer, and the others would wait for it for ever
        world.Abort(1)
    for number, handler in previous.items():
        signal.signal(number, handler)
    if not message:
        raise SystemExit(0)  # rank 0 reports the error, and its status is the job's
    return message[0]
