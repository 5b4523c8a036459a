"""Workers as long-lived child processes.

They are started afresh, never forked (a fork after polars has run hangs), and not through `multiprocessing`, which
would run the user's script again. Messages pass over a child's standard input and output.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from trajframe.errors import TrajframeError, counted, option, require_whole
from trajframe.workers.interrupts import beyond_ctrl_c
from trajframe.workers.messages import answer, decode_answer, encode_call, raise_failures
from trajframe.workers.pool import WORKER_ENVIRONMENT, Lost, Result, available_cores
from trajframe.workers.state import WorkerState

_HEADER_BYTES = 8
# A worker raises SIGTERM itself on this message. On Windows, one sent from outside kills it on the spot.
_WIND_UP = b""
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from trajframe.workers.processes import serve; serve()"
)


def require_process_count(keyword: str, count: object) -> int:
    """`count` as an int, unless so many processes could only exhaust this machine."""
    whole, cores = require_whole(keyword, count), available_cores()
    if whole > max(256, 4 * cores):
        raise TrajframeError(
            f"{option(keyword, whole)} is far too many processes for a machine with {counted(cores, 'core')}. "
            f"Try {option(keyword, cores)}."
        )
    return whole


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_HEADER_BYTES) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    """The next message, or None if the other end has gone."""
    header = pipe.read(_HEADER_BYTES)
    message = pipe.read(int.from_bytes(header))
    return message if len(header) == _HEADER_BYTES and len(message) == int.from_bytes(header) else None


def serve() -> None:
    """Answer calls until the driver goes, however it goes."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # An environment that reads or prints must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        while (call := _receive(calls)) is not None:
            if call == _WIND_UP:
                signal.raise_signal(signal.SIGTERM)
            else:
                waiting.put(call)
        os._exit(0)  # at once, even in the middle of a slow step

    threading.Thread(target=listen, daemon=True).start()
    state = WorkerState()
    while True:
        message = answer(state, waiting.get())
        try:
            _send(answers, message)
        except OSError:
            os._exit(0)


class _Child:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps([os.fspath(entry) for entry in sys.path])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | WORKER_ENVIRONMENT,
            # Ctrl-C then reaches the driver alone, which still needs its workers' last rows.
            **beyond_ctrl_c(),
        )
        assert self.process.stdin and self.process.stdout
        self.calls: IO[bytes] = self.process.stdin
        self.answers: IO[bytes] = self.process.stdout

    def stop(self) -> str:
        """End the process, and say how it ended."""
        for pipe in (self.calls, self.answers):
            with suppress(OSError):
                pipe.close()
        try:
            status = self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        return f"exit status {status}" if status >= 0 else f"signal {-status}: {signal.strsignal(-status)}"


class Processes:
    def __init__(self, size: int) -> None:
        self.size = size
        self._children = [_Child() for _ in range(size)]
        self._is_mid_call = False

    def call(self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result | Lost]:
        if self._is_mid_call:  # an interruption left answers unread, and no later answer could be trusted
            return [Lost("interrupted")] * len(arguments)
        calls = [encode_call(function, each) for each in arguments]
        self._is_mid_call = True
        for child, call in zip(self._children, calls, strict=False):
            with suppress(OSError):  # a dead child shows in the missing answer
                _send(child.calls, call)
        answers = [self._answer(worker) for worker in range(len(calls))]
        self._is_mid_call = False
        return raise_failures(answers)

    def _answer(self, worker: int) -> Any:
        if (message := _receive(self._children[worker].answers)) is not None:
            return decode_answer(message)
        reason = self._children[worker].stop()
        self._children[worker] = _Child()
        return Lost(reason)

    def interrupt(self) -> None:
        """Ask each worker to wind up the call that it is in. Any thread may call this."""
        for child in self._children:
            with suppress(OSError, ValueError):  # it has gone, or its pipe is closed
                _send(child.calls, _WIND_UP)

    def close(self) -> None:
        for child in self._children:
            child.stop()
