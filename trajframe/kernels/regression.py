"""A whole pass of minibatch regression in one call, which leaves the GIL to another thread throughout."""

from typing import Any

import numpy as np

from trajframe.kernels.jit import kernel
from trajframe.kernels.layers import adam_update
from trajframe.kernels.mlp import backward, forward
from trajframe.kernels.types import Floats, Integers


@kernel
def regress(
    parameters: Floats,
    sizes: Integers,
    is_tanh: bool,
    inputs: Floats,
    targets: Floats,
    rows: Integers,
    stops: Integers,
    mean: Floats,
    square: Floats,
    step_sizes: Floats,
) -> int:
    """An Adam step on the mean of ½·(output − target)² for each minibatch of `rows`, which `stops` divide.

    `step_sizes` has the rate and the floor of each of Adam's next steps. Returns how many steps were taken.
    """
    units = start = taken = 0
    groups: Any = np.int64(1)  # for a literal, numba would compile `forward` once more
    for depth in range(1, len(sizes) - 1):
        units += sizes[depth]
    gradient = np.empty(len(parameters), np.float32)
    for stop in stops:
        count = stop - start
        chosen, error = np.empty((count, sizes[0]), np.float32), np.empty((count, sizes[-1]), np.float32)
        for row in range(count):
            for column in range(sizes[0]):
                chosen[row, column] = inputs[rows[start + row], column]
        hidden = np.empty(count * units, np.float32)
        forward(parameters, sizes, is_tanh, chosen, groups, hidden, error)
        for row in range(count):
            for head in range(sizes[-1]):
                error[row, head] -= targets[rows[start + row], head]
        gradient[:] = 0
        backward(parameters, sizes, is_tanh, chosen, hidden, error, gradient)
        for index in range(len(gradient)):
            gradient[index] /= np.float32(count)
        taken += adam_update(parameters, gradient, mean, square, step_sizes[taken, 0], step_sizes[taken, 1])
        start = stop
    return taken
