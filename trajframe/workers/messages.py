"""Calls and answers as bytes. Pickles pass only between a driver and its own workers, and never touch a disk."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from trajframe.errors import TrajframeError
from trajframe.workers.pool import Memory, attempt


def encode_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """What a script or a notebook defines is sent by value, so that a worker need not run it."""
    try:
        return bytes(cloudpickle.dumps((function, arguments), protocol=5))
    except Exception as error:
        raise TrajframeError(
            f"cannot send the job to a worker: {error}. Make such objects inside the environment, or use --workers 1."
        ) from error


def can_send(value: object) -> bool:
    try:
        encode_call(bool, (value,))
    except TrajframeError:
        return False
    return True


def answer(memory: Memory, call: bytes) -> bytes:
    """On a worker: run an encoded call, and encode its result or its failure."""
    return bytes(cloudpickle.dumps(attempt(memory, lambda: pickle.loads(call)), protocol=5))


def decode_answer(message: bytes) -> Any:
    return pickle.loads(message)
