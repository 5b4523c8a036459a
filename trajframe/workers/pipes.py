"""Messages over a child process's standard input and output, and the child's loop."""

import os
import queue
import sys
import threading
from typing import IO

from trajframe.workers.messages import answer
from trajframe.workers.state import WorkerState

_HEADER_BYTES = 8


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_HEADER_BYTES) + message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes | None:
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
        while (call := receive(calls)) is not None:
            waiting.put(call)
        os._exit(0)  # at once, even in the middle of a slow step

    threading.Thread(target=listen, daemon=True).start()
    state = WorkerState()
    while True:
        message = answer(state, waiting.get())
        try:
            send(answers, message)
        except OSError:
            os._exit(0)
