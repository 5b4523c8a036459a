"""Choosing an engine, and running a job on it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from trajframe.errors import TrajframeError, option, require_whole
from trajframe.workers.pool import InProcess, Pool, Result, available_cores
from trajframe.workers.processes import Processes, require_process_count

BACKENDS = ("process", "ray", "mpi")


@dataclass(frozen=True)
class Engine:
    """The user's `workers`, `backend` and `address`."""

    workers: int | None = None
    backend: str = "process"
    address: str | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise TrajframeError(f"no backend is called {self.backend!r}. Choose from {', '.join(BACKENDS)}.")
        if self.address is not None and self.backend != "ray":
            raise TrajframeError(f"{option('address')} names a Ray cluster. Add {option('backend', 'ray')}.")
        if self.workers is not None:
            require_count = require_process_count if self.backend == "process" else require_whole
            object.__setattr__(self, "workers", require_count("workers", self.workers))

    def run(self, job: "Callable[[Launcher], Result]") -> Result:
        """Run `job` on the driver. Under MPI that is rank 0; the other ranks work for it, then return its result."""
        if self.backend == "mpi":
            from trajframe.workers.mpi import run_under_mpi

            return run_under_mpi(self.workers, lambda pool: job(Launcher(pool.size, lambda *_: pool)))
        if self.backend == "ray":
            from trajframe.workers.ray_actors import RayActors, ray_cluster

            with ray_cluster(self.address, self.workers) as cores:
                return job(Launcher(self.workers or cores, lambda size, _: RayActors(size)))
        return job(Launcher(self.workers, _start_processes))


@dataclass(frozen=True)
class Launcher:
    """Workers that can be started. `size` is None where the user left it to us."""

    size: int | None
    _start: Callable[[int, Callable[[], bool]], Pool]

    def start(self, *, most: int, pays: Callable[[], bool] = lambda: False) -> "closing[Pool]":
        """A pool for work that splits `most` ways. Left to us, it has a worker a core if `pays()`, else none."""
        size = min(self.size or available_cores(), max(most, 1))
        return closing(self._start(size, pays if self.size is None else lambda: True))


def _start_processes(size: int, pays: Callable[[], bool]) -> Pool:
    if size == 1 or not pays():
        return InProcess()
    return Processes(size)
