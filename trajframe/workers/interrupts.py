"""Ctrl-C, SIGTERM and SIGHUP, held back until the work in hand can be stored."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_HANGUP = [signal.SIGHUP] if hasattr(signal, "SIGHUP") else []
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANGUP)
_CREATE_NEW_PROCESS_GROUP = 0x200  # `subprocess` has this name only on Windows


class Interrupted(KeyboardInterrupt):
    """A job was stopped. `kept` is what it leaves: a run's folder, or the table of a `collect` with no `out`."""

    def __init__(self, signal_number: int = signal.SIGINT) -> None:
        super().__init__()
        self.signal_number = signal_number
        self.kept: object = None


def beyond_ctrl_c() -> dict[str, Any]:
    """The arguments of `subprocess.Popen` for a child that the terminal's Ctrl-C does not reach."""
    return {"creationflags": _CREATE_NEW_PROCESS_GROUP} if sys.platform == "win32" else {"start_new_session": True}


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises `Interrupted` once a signal has come. A second signal raises at once.

    A signal that is ignored, as SIGHUP is under nohup, stays so.
    """
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        received.append(number)
        # A terminal that closes may hang up twice, through the shell and through the kernel.
        if len(received) > 1 and number not in _HANGUP:
            raise Interrupted(number)

    def raise_if_received() -> None:
        if received:
            raise Interrupted(received[0])

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = STOP_SIGNALS if can_handle else ()
    previous = {n: signal.signal(n, receive) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield raise_if_received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    raise_if_received()


@contextmanager
def keeping(kept: Callable[[], object]) -> Iterator[None]:
    """Make any interruption an `Interrupted` that says what was kept."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        stopped = interrupt if isinstance(interrupt, Interrupted) else Interrupted()
        stopped.kept = kept()
        raise stopped from None
