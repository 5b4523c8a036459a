"""The loops around a network: normalising its inputs, and Adam's step."""

import numpy as np

from trajframe.kernels.jit import kernel
from trajframe.kernels.types import Floats

_ZERO = np.float32(0)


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
) -> bool:
    """Returns False, and changes nothing, if the gradient has a NaN or is too large to square."""
    usable = 0
    for index in range(len(gradient)):
        usable += abs(gradient[index]) < np.float32(1e18)
    if usable < len(gradient):
        return False
    for index in range(len(parameters)):
        g = gradient[index]
        first = np.float32(0.9) * mean[index] + np.float32(0.1) * g
        second = np.float32(0.999) * square[index] + np.float32(0.001) * g * g
        # Moments of a gradient that stays zero would decay into denormal numbers, which are very slow.
        first = first if abs(first) > 1e-30 else _ZERO
        second = second if second > 1e-30 else _ZERO
        mean[index], square[index] = first, second
        parameters[index] -= rate * first / (np.sqrt(second) + floor)
    return True
