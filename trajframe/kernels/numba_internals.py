"""All that uses private parts of numba. It only saves compiling time, and `jit.py` does without it if it fails."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.cpu import CPUTargetOptions
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import is_jitted


def known_options(**options: bool) -> dict[str, bool]:
    """Those of `options` that this numba has. An unknown one would raise on a kernel's first call."""
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


def attach_cache(compiled: Any) -> None:
    """Keep a jitted function's code on disk, in a cache that notices damage and changes in the kernels it calls."""
    compiled._cache = _ExpendableCache(compiled.py_func)


def _files_called(function: Callable[..., Any]) -> set[str]:
    """The source files of the kernels that `function` calls, directly or through others."""
    names, own = function.__code__.co_names, function.__globals__
    scopes = [own, *(vars(own[name]) for name in names if isinstance(own.get(name), ModuleType))]
    named = (scope[name] for scope in scopes for name in names if name in scope)
    callees = [each.py_func for each in named if is_jitted(each) and each.py_func is not function]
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

    def load_overload(self, *arguments: object, **keywords: object) -> object:
        try:
            signature, context = arguments
            # numba's own method first imports its whole compiler, and SciPy, which finished code has no need of.
            rtsys.initialize(context)
            return self._load_overload(signature, context, **keywords)
        except Exception:
            with suppress(Exception):
                self.flush()
            return None

    def save_overload(self, *arguments: object, **keywords: object) -> None:
        with suppress(Exception):
            super().save_overload(*arguments, **keywords)
