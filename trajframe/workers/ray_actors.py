"""Workers as Ray actors."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from trajframe.errors import TrajframeError, import_extra, option
from trajframe.workers.interrupts import beyond_ctrl_c
from trajframe.workers.messages import answer, decode_answer, encode_call, raise_failures
from trajframe.workers.pool import WORKER_ENVIRONMENT, Lost, Result, available_cores
from trajframe.workers.processes import require_process_count
from trajframe.workers.state import WorkerState

START_SECONDS = 120
# Ray's agents outlive a killed driver by a minute. This ends the processes that we started once its input closes.
_JANITOR = """
import contextlib, psutil, sys
started = [process for process in psutil.process_iter() if str(process.pid) in sys.argv]
sys.stdin.read()
for process in started:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


def _ray() -> Any:
    return import_extra("ray", extra="ray", purpose=option("backend", "ray"))


@contextmanager
def ray_cluster(address: str | None, workers: int | None) -> Iterator[int]:
    """Use the caller's own Ray session, or join the cluster at `address`, or start one here. Yields its core count."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = _ray()
    with nullcontext() if ray.is_initialized() else _session(ray, address, workers):
        cores = int(ray.cluster_resources().get("CPU", 0))
        if cores < (workers or 1):
            raise TrajframeError(f"the Ray cluster has {cores} CPUs, too few for {workers or 1} workers.")
        yield cores


@contextmanager
def _session(ray: Any, address: str | None, workers: int | None) -> Iterator[None]:
    driver = import_extra("psutil", extra="ray", purpose=option("backend", "ray")).Process()
    others = set(driver.children())
    cores = require_process_count("workers", workers) if workers and not address else available_cores()
    local = {"num_cpus": cores, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, **({} if address else local))
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise TrajframeError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
    started = [each for child in set(driver.children()) - others for each in (child, *child.children(recursive=True))]
    command = [sys.executable, "-P", "-c", _JANITOR, *(str(each.pid) for each in started)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **beyond_ctrl_c()):
        try:
            yield
        finally:
            ray.shutdown()


class _Worker:
    def __init__(self, path: list[str]) -> None:
        # Where the driver's folders exist here too, its modules can be imported.
        sys.path += [entry for entry in path if entry not in sys.path]
        self._state = WorkerState()

    def answer(self, call: bytes) -> bytes:
        return answer(self._state, call)


class RayActors:
    def __init__(self, size: int) -> None:
        self.size, self._ray = size, _ray()
        self._class = self._ray.remote(_Worker).options(
            num_cpus=1, scheduling_strategy="SPREAD", runtime_env={"env_vars": WORKER_ENVIRONMENT}
        )
        self._actors = self._start(size)

    def _start(self, count: int) -> list[Any]:
        actors = [self._class.remote([str(Path(entry).absolute()) for entry in sys.path]) for _ in range(count)]
        try:
            self._ray.get([actor.__ray_ready__.remote() for actor in actors], timeout=START_SECONDS)
        except self._ray.exceptions.GetTimeoutError as error:
            raise TrajframeError(
                f"Ray found no free CPU for a worker in {START_SECONDS} s. Lower {option('workers')}."
            ) from error
        except self._ray.exceptions.RayError as error:
            raise TrajframeError(f"a Ray worker cannot start. Is trajframe on every node?\n{error}") from error
        return actors

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        calls = [encode_call(function, each) for each in arguments]
        pending = [actor.answer.remote(call) for actor, call in zip(self._actors, calls, strict=False)]
        return raise_failures([self._answer(worker, future) for worker, future in enumerate(pending)])

    def _answer(self, worker: int, future: Any) -> Any:
        try:
            return decode_answer(self._ray.get(future))
        except self._ray.exceptions.RayError as error:
            self._ray.kill(self._actors[worker])
            self._actors[worker] = self._start(1)[0]
            return Lost(type(error).__name__)

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
