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
) -> None:
    for index in range(len(parameters)):
        g = gradient[index]
        mean[index] = np.float32(0.9) * mean[index] + np.float32(0.1) * g
        square[index] = np.float32(0.999) * square[index] + np.float32(0.001) * g * g
        # Moments of a gradient that stays zero would decay into denormal numbers, which are very slow.
        mean[index] = mean[index] if abs(mean[index]) > 1e-30 else _ZERO
        square[index] = square[index] if square[index] > 1e-30 else _ZERO
        parameters[index] -= rate * mean[index] / (np.sqrt(square[index]) + floor)
