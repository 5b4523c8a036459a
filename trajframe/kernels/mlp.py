"""A network's passes over some rows, each in one call, so that threads seldom wait for the GIL.

`parameters` holds each layer's [inputs, outputs] weights and then its biases. `hidden` holds each hidden layer's
[rows, units] activations in turn. The caller sees to it that the arrays are contiguous and fit `sizes`.
"""

import numpy as np

from trajframe.kernels.jit import inner_kernel, kernel
from trajframe.kernels.matmul import matmul
from trajframe.kernels.types import Floats, Integers

# tanh(x) ≈ x·P(x²)/Q(x²): a minimax fit on |x| ≤ 8.7, with relative error 2e-8. Beyond that tanh is 1 in float32.
_EDGE = np.float32(8.7)
_P1, _P2, _P3, _P4 = map(np.float32, [0.13403215, 0.00352193858, 2.10437593e-05, 1.39620786e-08])
_Q1, _Q2, _Q3, _Q4 = map(np.float32, [0.467365396, 0.025977225, 0.000332875673, 8.02389332e-07])
_ONE, _ZERO = np.float32(1), np.float32(0)


@kernel
def forward(
    parameters: Floats, sizes: Integers, is_tanh: bool, inputs: Floats, groups: int, hidden: Floats, outputs: Floats
) -> None:
    """Fill `hidden` and `outputs`. Each of `groups` equal runs of rows gets the bits that it would get alone."""
    below, last = inputs, len(sizes) - 2
    for depth in range(last + 1):
        weight, bias = _layer(parameters, sizes, depth)
        z = outputs if depth == last else _activations(hidden, sizes, len(inputs), depth)
        matmul(below, weight, z, groups)
        if depth < last and is_tanh:
            _add_bias_tanh(z, bias)
        else:
            _add_bias_floored(z, bias, 0.0 if depth < last else -np.inf)
        below = z


@kernel
def tangent(
    parameters: Floats, sizes: Integers, is_tanh: bool, inputs: Floats, hidden: Floats, direction: Floats, out: Floats
) -> None:
    """out ← J·direction."""
    rows, last = len(inputs), len(sizes) - 2
    below, moved_below = inputs, out
    for depth in range(last + 1):
        weight_change, bias_change = _layer(direction, sizes, depth)
        moved = out if depth == last else np.empty((rows, len(bias_change)), out.dtype)
        matmul(below, weight_change, moved, 1)
        if depth:
            carried = np.empty((rows, len(bias_change)), out.dtype)
            matmul(moved_below, _layer(parameters, sizes, depth)[0], carried, 1)
            _add(moved, carried)
        if depth < last:
            below, moved_below = _activations(hidden, sizes, rows, depth), moved
            _push_tangent(moved, bias_change, below, is_tanh)
        else:
            _add_bias_floored(moved, bias_change, -np.inf)


@kernel
def backward(
    parameters: Floats, sizes: Integers, is_tanh: bool, inputs: Floats, hidden: Floats, gradient: Floats, out: Floats
) -> None:
    """out ← Jᵀ·gradient, where `out` begins as zeros."""
    rows, last = len(inputs), len(sizes) - 2
    ones = np.empty((1, rows), out.dtype)
    ones[:] = 1
    matmul(ones, gradient, _layer(out, sizes, last)[1].reshape(1, sizes[-1]), 1)
    for depth in range(last, -1, -1):
        if depth:
            below = _activations(hidden, sizes, rows, depth - 1)
            matmul(below.T, gradient, _layer(out, sizes, depth)[0], 1)
            gradient = _times_transposed(gradient, _layer(parameters, sizes, depth)[0])
            _pull_gradient(gradient, below, is_tanh, _layer(out, sizes, depth - 1)[1])
        else:
            matmul(inputs.T, gradient, _layer(out, sizes, depth)[0], 1)


@inner_kernel
def _layer(parameters: Floats, sizes: Integers, depth: int) -> tuple[Floats, Floats]:
    start, inputs, outputs = 0, sizes[depth], sizes[depth + 1]
    for earlier in range(depth):
        start += (sizes[earlier] + 1) * sizes[earlier + 1]
    middle = start + inputs * outputs
    return parameters[start:middle].reshape(inputs, outputs), parameters[middle : middle + outputs]


@inner_kernel
def _activations(hidden: Floats, sizes: Integers, rows: int, depth: int) -> Floats:
    start, units = 0, sizes[depth + 1]
    for earlier in range(depth):
        start += rows * sizes[earlier + 1]
    return hidden[start : start + rows * units].reshape(rows, units)


@inner_kernel
def _times_transposed(gradient: Floats, weight: Floats) -> Floats:
    inputs, outputs = weight.shape
    # BLAS is quicker on a contiguous copy than on the transposed view.
    transposed, product = np.empty((outputs, inputs), weight.dtype), np.empty((len(gradient), inputs), weight.dtype)
    for column in range(outputs):
        for unit in range(inputs):
            transposed[column, unit] = weight[unit, column]
    if outputs > 1:
        matmul(gradient, transposed, product, 1)
        return product
    for row in range(len(gradient)):  # NumPy has no quick routine for an outer product
        slope = gradient[row, 0]
        for unit in range(inputs):
            product[row, unit] = slope * transposed[0, unit]
    return product


@inner_kernel
def _add(total: Floats, addend: Floats) -> None:
    for row in range(total.shape[0]):
        for unit in range(total.shape[1]):
            total[row, unit] += addend[row, unit]


@inner_kernel
def _add_bias_tanh(z: Floats, bias: Floats) -> None:
    """Unlike the system's tanh, a rational function compiles to vector instructions."""
    for row in range(z.shape[0]):
        for unit in range(z.shape[1]):
            x = z[row, unit] + bias[unit]
            x = _EDGE if x > _EDGE else x
            x = -_EDGE if x < -_EDGE else x
            u = x * x
            above = _ONE + u * (_P1 + u * (_P2 + u * (_P3 + u * _P4)))
            below = _ONE + u * (_Q1 + u * (_Q2 + u * (_Q3 + u * _Q4)))
            z[row, unit] = x * above / below


@inner_kernel
def _add_bias_floored(z: Floats, bias: Floats, floor: float) -> None:
    """ReLU with a floor of 0, and a linear layer with one of −inf."""
    for row in range(z.shape[0]):
        for unit in range(z.shape[1]):
            x = z[row, unit] + bias[unit]
            z[row, unit] = floor if x < floor else x


@inner_kernel
def _push_tangent(tangent: Floats, bias: Floats, activation: Floats, is_tanh: bool) -> None:
    """tangent ← (tangent + bias)·slope, where the slope follows from the activation."""
    for row in range(tangent.shape[0]):
        for unit in range(tangent.shape[1]):
            h = activation[row, unit]
            slope = _ONE - h * h if is_tanh else (_ONE if h > 0 else _ZERO)
            tangent[row, unit] = (tangent[row, unit] + bias[unit]) * slope


@inner_kernel
def _pull_gradient(gradient: Floats, activation: Floats, is_tanh: bool, bias_gradient: Floats) -> None:
    """gradient ← gradient·slope, and its sum over rows is added to `bias_gradient`."""
    for row in range(gradient.shape[0]):
        for unit in range(gradient.shape[1]):
            h = activation[row, unit]
            slope = _ONE - h * h if is_tanh else (_ONE if h > 0 else _ZERO)
            scaled = gradient[row, unit] * slope
            gradient[row, unit] = scaled
            bias_gradient[unit] += scaled
