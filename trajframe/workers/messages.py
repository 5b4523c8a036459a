"""Calls and answers as bytes. Pickles pass only between a driver and its own workers, and never touch a disk."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from trajframe.errors import TrajframeError, flags_in_use, option, use_flags
from trajframe.workers.state import WorkerState


def encode_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """What a script or a notebook defines is sent by value, so that a worker need not run it."""
    try:
        return bytes(cloudpickle.dumps((function, arguments, flags_in_use()), protocol=5))
    except Exception as error:
        raise TrajframeError(
            f"cannot send the job to a worker: {error}. Make such objects inside the environment, "
            f"or use {option('workers', 1)}."
        ) from error


def can_send(value: object) -> bool:
    try:
        encode_call(bool, (value,))
    except TrajframeError:
        return False
    return True


def attempt(state: WorkerState, load: Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]) -> Any:
    """On a worker: the result of the call that `load` returns, or a `TrajframeError` in its place."""
    try:
        function, arguments = load()
        return function(state, *arguments)
    except TrajframeError as error:
        return error
    except Exception:  # as text, since it might not survive pickling
        return TrajframeError(f"a worker raised an exception:\n{traceback.format_exc().rstrip()}")


def answer(state: WorkerState, call: bytes) -> bytes:
    """On a worker: run an encoded call, and encode its result or its error."""
    result = attempt(state, lambda: _decode_call(call))
    if isinstance(result, TrajframeError) and not can_send(result):
        result = TrajframeError(str(result))
    return bytes(cloudpickle.dumps(result, protocol=5))


def _decode_call(call: bytes) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    function, arguments, flags = pickle.loads(call)
    use_flags(flags)
    return function, arguments


def decode_answer(message: bytes) -> Any:
    return pickle.loads(message)


def raise_failures(answers: list[Any]) -> list[Any]:
    for each in answers:
        if isinstance(each, TrajframeError):
            raise each
    return answers
