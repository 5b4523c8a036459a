"""The one way that kernels are compiled."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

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


def _compile(function: Function, **options: object) -> Function:
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError):  # numba found no writable folder for a cache
        compiled._cache = _ExpendableCache(function)
    return cast(Function, compiled)


def _files_called(function: Callable[..., Any]) -> set[str]:
    """The source files of the kernels that `function` calls, directly or through others."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    callees = [each.py_func for each in named if isinstance(each, Dispatcher)]
    return {file for callee in callees for file in (callee.__code__.co_filename, *_files_called(callee))}


class _ChecksummedCode(CompileResultCacheImpl):  # type: ignore[misc]
    """numba would run damaged machine code, which may crash or compute something else."""

    def reduce(self, compiled: object) -> tuple[bytes, int]:
        code = dumps(super().reduce(compiled))
        return code, zlib.crc32(code)

    def rebuild(self, context: object, stored: tuple[bytes, int]) -> object:
        code, checksum = stored
        if zlib.crc32(code) != checksum:
            raise ValueError("the cached code is damaged")
        return super().rebuild(context, pickle.loads(code))


class _ExpendableCache(FunctionCache):  # type: ignore[misc]
    """What cannot be loaded is compiled again, and what cannot be saved is not. A damaged pickle can raise anything."""

    _impl_class = _ChecksummedCode

    def _index_key(self, signature: object, codegen: object) -> tuple[object, ...]:
        """numba watches only a kernel's own file, although the cached code includes the kernels that it calls."""
        files = sorted(_files_called(self._py_func) - {self._py_func.__code__.co_filename})
        return *super()._index_key(signature, codegen), *(zlib.crc32(Path(file).read_bytes()) for file in files)

    def load_overload(self, signature: object, context: object) -> object:
        try:
            # numba's own method first imports its whole compiler, and SciPy, which finished code has no need of.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)
