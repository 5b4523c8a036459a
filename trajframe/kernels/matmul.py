"""NumPy's matrix product, for kernels to call: the same BLAS and the same bits as `a @ b`, without the GIL.

numba's own `np.dot` needs SciPy, and so would use a second BLAS. NumPy hands out its ufuncs' loops for this purpose,
as the docstring of `numpy.ufunc._get_strided_loop` describes. It calls that interface experimental, so where it is
missing a plain loop stands in.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajframe.kernels.jit import inner_kernel
from trajframe.kernels.types import Floats


class _CallInfo(ctypes.Structure):
    """The start of NumPy's `ufunc_call_info`."""

    _fields_ = (
        ("loop", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("auxdata", ctypes.c_void_p),
        ("needs_gil", ctypes.c_bool),
    )


def _numpy_loop(dtype: np.dtype[Any]) -> tuple[_CallInfo, object] | None:
    """The loop, and the object that keeps it alive."""
    ufunc: Any = np.matmul
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(_CallInfo), ctypes.py_object, ctypes.c_char_p)
    try:
        _, capsule = ufunc._resolve_dtypes_and_context((dtype, dtype, dtype))
        ufunc._get_strided_loop(capsule)
        # The name changes with the layout, and a wrong one raises ValueError.
        info = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"numpy_1.24_ufunc_call_info").contents
    except (AttributeError, TypeError, ValueError):
        return None
    return None if info.needs_gil else (info, capsule)


def _plain_loop(dtype: np.dtype[Any]) -> tuple[_CallInfo, object]:
    size, integers = dtype.itemsize, types.CPointer(types.intp)

    def loop(context: Any, data: Any, shape: Any, strides: Any, auxdata: Any) -> int:
        for group in range(shape[0]):
            for row in range(shape[1]):
                for column in range(shape[3]):
                    total, a, b = 0.0, group * strides[0] + row * strides[3], column * strides[6]
                    for k in range(shape[2]):
                        total += data[0][(a + k * strides[4]) // size] * data[1][(b + k * strides[5]) // size]
                    data[2][(group * strides[2] + row * strides[7] + column * strides[8]) // size] = total
        return 0

    arrays = types.CPointer(types.CPointer(numba.from_dtype(dtype)))
    compiled = numba.cfunc(types.int32(types.voidptr, arrays, integers, integers, types.voidptr))(loop)
    return _CallInfo(compiled.address), compiled


def _publish_loop(dtype: np.dtype[Any]) -> object:
    """Name the loop to the linker, so that cached code holds no address. The result must be kept alive."""
    info, owner = _numpy_loop(dtype) or _plain_loop(dtype)
    binding.add_symbol(f"trajframe_matmul_{dtype}", ctypes.addressof(info))
    return info, owner


_LOOPS = [_publish_loop(np.dtype(dtype)) for dtype in (np.float32, np.float64)]


@intrinsic  # type: ignore[untyped-decorator]
def _call_loop(typing_context: Any, a: Any, b: Any, out: Any, shape: Any, strides: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, name = cgutils.voidptr_t, f"trajframe_matmul_{out.dtype}"
        info = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, ir.ArrayType(pointer, 3), name)
        loop, ufunc_context, auxdata = cgutils.unpack_tuple(builder, builder.load(info))
        given = zip((a, b, out), arguments[:3], strict=True)
        data = [builder.bitcast(context.make_array(kind)(context, builder, each).data, pointer) for kind, each in given]
        tuples = (cgutils.pack_array(builder, data), *arguments[3:])
        on_stack = [builder.bitcast(cgutils.alloca_once_value(builder, each), pointer) for each in tuples]
        function = builder.bitcast(loop, ir.FunctionType(cgutils.int32_t, [pointer] * 5).as_pointer())
        return builder.call(function, [ufunc_context, *on_stack, auxdata])

    return (types.int32(a, b, out, shape, strides), generate) if a.dtype == b.dtype == out.dtype else None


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
    if _call_loop(a, b, out, (groups, rows, depth, columns), strides):
        raise MemoryError
