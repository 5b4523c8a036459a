"""The one way that kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a serial loop that releases the GIL, and cache it where a folder is writable."""
    return _compile(function, fastmath=False)


def fused_kernel(function: Function) -> Function:
    """A `kernel` that may fuse a multiply with an add. NaN and infinity behave as usual."""
    return _compile(function, fastmath={"contract"})


def inner_kernel(function: Function) -> Function:
    """A `fused_kernel` for other kernels alone to call, which compiles sooner. Python must never call it."""
    return _compile(function, fastmath={"contract"}, no_cpython_wrapper=True)


def _compile(function: Function, *, fastmath: bool | set[str], no_cpython_wrapper: bool = False) -> Function:
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath=fastmath)
    try:
        from trajframe.kernels.numba_internals import attach_cache, known_options
    except Exception:  # numba's private parts have changed: the same code is compiled, but in every process
        return cast(Function, jit(function))
    compiled = jit(function, **known_options(no_cfunc_wrapper=True, no_cpython_wrapper=no_cpython_wrapper))
    with suppress(Exception):  # no folder is writable, or numba makes its caches in another way
        attach_cache(compiled)
    return cast(Function, compiled)
