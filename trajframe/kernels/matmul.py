"""NumPy's matrix product, for kernels to call: the same BLAS and the same bits as `a @ b`, without the GIL.

numba's own `np.dot` needs SciPy, and so would use a second BLAS. NumPy hands out its ufuncs' loops for this purpose,
as the docstring of `numpy.ufunc._get_strided_loop` describes. It calls that interface experimental. Where it is missing
or has changed, the same loop is read from the ufunc's table of loops, which is part of NumPy's public C interface.
"""

import ctypes
import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from trajframe.kernels.jit import inner_kernel
from trajframe.kernels.types import Floats


class _CallInfo(ctypes.Structure):
    """The start of NumPy's `ufunc_call_info`. A loop from the ufunc's table has no `context`."""

    _fields_ = (
        ("loop", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("auxdata", ctypes.c_void_p),
        ("needs_gil", ctypes.c_bool),
    )


class _UFuncFields(ctypes.Structure):
    """The start of NumPy's `PyUFuncObject`, after the header that every Python object has."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_void_p)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


class _UFuncProbe:
    """`array @ probe` gives the ufunc behind `@`, even if another library has wrapped `np.matmul`."""

    def __array_ufunc__(self, ufunc: np.ufunc, *arguments: object) -> np.ufunc:
        return ufunc


def _strided_loop(dtype: np.dtype[Any]) -> tuple[_CallInfo, object] | None:
    """The loop by the experimental interface, and the object that keeps it alive. None if that fails in any way."""
    try:
        ufunc: Any = np.matmul
        _, capsule = ufunc._resolve_dtypes_and_context((dtype, dtype, dtype))
        ufunc._get_strided_loop(capsule)
        prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(_CallInfo), ctypes.py_object, ctypes.c_char_p)
        # The name changes with the layout, and a wrong one raises ValueError.
        info = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"numpy_1.24_ufunc_call_info").contents
    except Exception:
        return None
    return (info, capsule) if info.loop and info.context and not info.needs_gil else None


def _table_loop(dtype: np.dtype[Any]) -> tuple[_CallInfo, object]:
    """The loop from the ufunc's table, and the ufunc."""
    ufunc = operator.matmul(np.empty(0), _UFuncProbe())
    fields = _UFuncFields.from_address(id(ufunc) + object.__basicsize__)
    if (fields.nin, fields.nout, fields.ntypes) != (ufunc.nin, ufunc.nout, ufunc.ntypes):
        raise ImportError(f"cannot find the matrix product of NumPy {np.__version__}. Install an older NumPy.")
    index = ufunc.types.index(f"{dtype.char * 2}->{dtype.char}")
    return _CallInfo(loop=fields.functions[index], auxdata=fields.data[index]), ufunc


def _publish_loop(dtype: np.dtype[Any]) -> object:
    """Name the loop to the linker, so that cached code holds no address. The result must be kept alive."""
    info, owner = _strided_loop(dtype) or _table_loop(dtype)
    binding.add_symbol(f"trajframe_matmul_{dtype}", ctypes.addressof(info))
    return info, owner


_LOOPS = [_publish_loop(np.dtype(dtype)) for dtype in (np.float32, np.float64)]


@intrinsic  # type: ignore[untyped-decorator]
def _call_loop(typing_context: Any, a: Any, b: Any, out: Any, addresses: Any, shape: Any, strides: Any) -> Any:
    """Call the loop for the dtype that `a`, `b` and `out` share. It returns 0, or −1 if it ran out of memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, name = ir.IntType(8).as_pointer(), f"trajframe_matmul_{out.dtype}"
        info = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, ir.ArrayType(pointer, 3), name)
        loop, ufunc_context, auxdata = (builder.extract_value(builder.load(info), field) for field in range(3))
        on_stack = []
        for numbers in arguments[3:]:
            with builder.goto_entry_block():
                slot = builder.alloca(numbers.type)
            builder.store(numbers, slot)
            on_stack.append(builder.bitcast(slot, pointer))

        def call(returns: Any, *pointers: Any) -> Any:
            function = ir.FunctionType(returns, [pointer] * len(pointers))
            return builder.call(builder.bitcast(loop, function.as_pointer()), pointers)

        with builder.if_else(builder.icmp_unsigned("==", ufunc_context, pointer(None))) as (from_table, strided):
            with from_table:
                call(ir.VoidType(), *on_stack, auxdata)
                table_block = builder.block
            with strided:
                returned, strided_block = call(ir.IntType(32), ufunc_context, *on_stack, auxdata), builder.block
        status = builder.phi(returned.type)
        status.add_incoming(returned.type(0), table_block)
        status.add_incoming(returned, strided_block)
        return status

    return (types.int32(a, b, out, addresses, shape, strides), generate) if a.dtype == b.dtype == out.dtype else None


@inner_kernel
def matmul(a: Floats, b: Floats, out: Floats, groups: int) -> None:
    """out ← a·b, as a product of its own for each of `groups` equal runs of a's rows."""
    rows, depth, columns = len(a) // groups, len(b), b.shape[1]
    # Like NumPy, which chooses its routine by the strides, give an axis of one entry a stride of 0.
    strides = (
        *(a.strides[0] * rows, 0, out.strides[0] * rows),
        *(a.strides[0] * (rows != 1), a.strides[1] * (depth != 1)),
        *(b.strides[0] * (depth != 1), b.strides[1] * (columns != 1)),
        *(out.strides[0] * (rows != 1), out.strides[1] * (columns != 1)),
    )
    if _call_loop(a, b, out, (a.ctypes.data, b.ctypes.data, out.ctypes.data), (groups, rows, depth, columns), strides):
        raise MemoryError
