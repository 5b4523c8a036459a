"""The one way that kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a serial loop that releases the GIL, and cache it where a folder is writable."""
    return _compile(function, fastmath=False)


def fused_kernel(function: Function) -> Function:
    """A `kernel` that may fuse a multiply with an add. NaN and infinity behave as usual."""
    return _compile(function, fastmath={"contract"})


def _compile(function: Function, **options: object) -> Function:
    try:
        return cast(Function, numba.njit(nogil=True, error_model="numpy", cache=True, **options)(function))
    except RuntimeError:  # numba found no writable folder for its cache
        return cast(Function, numba.njit(nogil=True, error_model="numpy", **options)(function))
