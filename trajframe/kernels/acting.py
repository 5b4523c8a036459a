"""What a rollout does on every tick, each in one call: with few lanes, calls cost more than arithmetic."""

import numpy as np

from trajframe.kernels import categorical, mlp
from trajframe.kernels.jit import kernel
from trajframe.kernels.layers import standardize
from trajframe.kernels.types import Floats, Integers


@kernel
def draw_choices(
    features: Floats,
    mean: Floats,
    inverse_std: Floats,
    clip: float,
    parameters: Floats,
    sizes: Integers,
    is_tanh: bool,
    edges: Integers,
    start: Integers,
    uniform: Floats,
    choice: Integers,
    logprob: Floats,
) -> None:
    """From raw `features` to each part's `choice`, counted from its `start`, and their `logprob`."""
    rows, units = len(features), 0
    for depth in range(1, len(sizes) - 1):
        units += sizes[depth]
    inputs, logits = np.empty((rows, sizes[0]), np.float32), np.empty((rows, sizes[-1]), np.float32)
    probability, log_probability = np.empty_like(logits), np.empty_like(logits)
    standardize(features, mean, inverse_std, clip, inputs)
    mlp.forward(parameters, sizes, is_tanh, inputs, 1, np.empty(rows * units, np.float32), logits)
    categorical.softmax(logits, edges, probability, log_probability)
    categorical.draw(probability, edges, uniform, choice)
    categorical.sum_chosen(log_probability, edges, choice, logprob)
    for row in range(rows):
        for part in range(len(start)):
            choice[row, part] += start[part]


@kernel
def are_finite(reward: Floats, states: Floats, next_states: Floats) -> bool:
    is_finite = True
    for number in reward:
        is_finite &= number - number == 0
    for number in states.flat:
        is_finite &= number - number == 0
    for number in next_states.flat:
        is_finite &= number - number == 0
    return is_finite
