"""The steps of a network that lie between its matrix products, each in one pass over the rows, in place."""

import numpy as np

from trajframe.kernels.jit import fused_kernel, kernel
from trajframe.kernels.types import Floats

# tanh(x) ≈ x·P(x²)/Q(x²): a minimax fit on |x| ≤ 8.7, with relative error 2e-8. Beyond that tanh is 1 in float32.
_EDGE = np.float32(8.7)
_P1, _P2, _P3, _P4 = map(np.float32, [0.13403215, 0.00352193858, 2.10437593e-05, 1.39620786e-08])
_Q1, _Q2, _Q3, _Q4 = map(np.float32, [0.467365396, 0.025977225, 0.000332875673, 8.02389332e-07])
_ONE, _ZERO = np.float32(1), np.float32(0)


@fused_kernel
def add_bias_tanh(z: Floats, bias: Floats) -> None:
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


@kernel
def add_bias_floored(z: Floats, bias: Floats, floor: float) -> None:
    """ReLU with a floor of 0, and a linear layer with one of −inf."""
    for row in range(z.shape[0]):
        for unit in range(z.shape[1]):
            x = z[row, unit] + bias[unit]
            z[row, unit] = floor if x < floor else x


@fused_kernel
def push_tangent(tangent: Floats, bias: Floats, activation: Floats, is_tanh: bool) -> None:
    """tangent ← (tangent + bias)·slope, where the slope follows from the activation."""
    for row in range(tangent.shape[0]):
        for unit in range(tangent.shape[1]):
            h = activation[row, unit]
            slope = _ONE - h * h if is_tanh else (_ONE if h > 0 else _ZERO)
            tangent[row, unit] = (tangent[row, unit] + bias[unit]) * slope


@fused_kernel
def pull_gradient(gradient: Floats, activation: Floats, is_tanh: bool, bias_gradient: Floats) -> None:
    """gradient ← gradient·slope, and its sum over rows is added to `bias_gradient`."""
    for row in range(gradient.shape[0]):
        for unit in range(gradient.shape[1]):
            h = activation[row, unit]
            slope = _ONE - h * h if is_tanh else (_ONE if h > 0 else _ZERO)
            scaled = gradient[row, unit] * slope
            gradient[row, unit] = scaled
            bias_gradient[unit] += scaled


@kernel
def standardize(features: Floats, mean: Floats, inverse_std: Floats, clip: float, out: Floats) -> None:
    for row in range(features.shape[0]):
        for column in range(features.shape[1]):
            x = (features[row, column] - mean[column]) * inverse_std[column]
            x = clip if x > clip else x
            out[row, column] = -clip if x < -clip else x


@kernel
def add_moments(features: Floats, mean: Floats, reach: Floats, sums: Floats) -> None:
    """Add, for each column, Σd, Σd² and the count of |d| ≥ reach to the rows of `sums`, where d = feature − mean."""
    for row in range(features.shape[0]):
        for column in range(features.shape[1]):
            offset = features[row, column] - mean[column]
            sums[0, column] += offset
            sums[1, column] += offset * offset
            sums[2, column] += abs(offset) >= reach[column]


@kernel
def adam_update(
    parameters: Floats, gradient: Floats, mean: Floats, square: Floats, rate: np.float32, floor: np.float32
) -> None:
    for index in range(len(parameters)):
        g = gradient[index]
        mean[index] = np.float32(0.9) * mean[index] + np.float32(0.1) * g
        square[index] = np.float32(0.999) * square[index] + np.float32(0.001) * g * g
        # Moments of a gradient that stays zero would decay into denormal numbers, which are very slow.
        mean[index] = mean[index] if abs(mean[index]) > 1e-30 else _ZERO
        square[index] = square[index] if square[index] > 1e-30 else _ZERO
        parameters[index] -= rate * mean[index] / (np.sqrt(square[index]) + floor)
