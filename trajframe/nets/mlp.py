"""A multilayer perceptron over one flat parameter vector, with forward-mode and reverse-mode derivatives."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from trajframe.errors import TrajframeError, require_whole
from trajframe.kernels.layers import add_bias_floored, add_bias_tanh, pull_gradient, push_tangent
from trajframe.kernels.types import Floats

Layer = tuple[Floats, Floats]
ACTIVATIONS = ("tanh", "relu")
MOST_UNITS = 2**17
MOST_PARAMETERS = 2**28


def count_parameters(sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


class MLP:
    """`sizes` runs from the inputs to the outputs; the last layer is linear.

    `layers` are (weight, bias) views of `parameters`. Inputs must have the parameters' dtype.
    """

    def __init__(self, sizes: Sequence[int], activation: str, parameters: Floats) -> None:
        if activation not in ACTIVATIONS:
            raise TrajframeError(f"no activation is called {activation!r}. Choose from {', '.join(ACTIVATIONS)}.")
        if parameters.shape != (count_parameters(sizes),):
            raise TrajframeError(f"layers of sizes {list(sizes)} cannot have {parameters.size} parameters.")
        self.sizes, self.activation, self.parameters = tuple(sizes), activation, parameters
        self.layers = self.split(parameters)
        self._is_tanh = activation == "tanh"

    def __reduce__(self) -> tuple[Any, ...]:
        return MLP, (self.sizes, self.activation, self.parameters)

    @classmethod
    def new(cls, sizes: Sequence[int], activation: str, rng: np.random.Generator, *, head_gain: float) -> "MLP":
        """Orthogonal weights (gain √2, and `head_gain` in the last layer) and zero biases."""
        sizes = [require_whole("a layer's size", size) for size in sizes]
        count = count_parameters(sizes)
        if count > MOST_PARAMETERS or max(sizes[1:-1], default=0) > MOST_UNITS:
            raise TrajframeError(
                f"layers of sizes {sizes} are too large: a network has at most {MOST_UNITS:,} units in a hidden "
                f"layer and {MOST_PARAMETERS:,} parameters in all. Choose smaller hidden layers."
            )
        network = cls(sizes, activation, np.zeros(count, np.float32))
        for weight, _ in network.layers:
            gain = head_gain if weight is network.layers[-1][0] else np.sqrt(2)
            basis, triangle = np.linalg.qr(rng.standard_normal((max(weight.shape), min(weight.shape))))
            basis *= np.sign(np.diag(triangle))
            weight[:] = gain * (basis if basis.shape == weight.shape else basis.T)
        return network

    def with_parameters(self, parameters: Floats) -> "MLP":
        return MLP(self.sizes, self.activation, parameters)

    def split(self, vector: Floats) -> list[Layer]:
        """A vector in the parameters' layout, as (weight, bias) views."""
        layers, start = [], 0
        for inputs, outputs in pairwise(self.sizes):
            middle = start + inputs * outputs
            layers.append((vector[start:middle].reshape(inputs, outputs), vector[middle : middle + outputs]))
            start = middle + outputs
        return layers

    def forward(self, inputs: Floats) -> list[Floats]:
        """The inputs, each hidden layer's activations, and the outputs.

        Inputs of shape [T, N, d] give the same bits as T calls on [N, d].
        """
        activations = [inputs]
        for depth, (weight, bias) in enumerate(self.layers, 1):
            z = activations[-1] @ weight
            rows = z if z.ndim == 2 else z.reshape(-1, len(bias))
            if depth == len(self.layers):
                add_bias_floored(rows, bias, -np.inf)
            elif self._is_tanh:
                add_bias_tanh(rows, bias)
            else:
                add_bias_floored(rows, bias, 0.0)
            activations.append(z)
        return activations

    def __call__(self, inputs: Floats) -> Floats:
        return self.forward(inputs)[-1]

    def tangent(self, activations: list[Floats], direction: list[Layer]) -> Floats:
        """J·v: how the outputs move as the parameters move along `direction`, a vector that has been `split`."""
        moved: Floats = activations[0] @ direction[0][0]
        for depth in range(1, len(self.layers)):
            push_tangent(moved, direction[depth - 1][1], activations[depth], self._is_tanh)
            moved = moved @ self.layers[depth][0]
            moved += activations[depth] @ direction[depth][0]
        add_bias_floored(moved, direction[-1][1], -np.inf)
        return moved

    def backward(self, activations: list[Floats], output_gradient: Floats) -> Floats:
        """Jᵀ·g: the gradient in the parameters, summed over rows."""
        total = np.zeros_like(self.parameters)
        gradients, gradient = self.split(total), output_gradient
        np.matmul(np.ones(len(gradient), gradient.dtype), gradient, out=gradients[-1][1])
        for depth in reversed(range(len(self.layers))):
            np.matmul(activations[depth].T, gradient, out=gradients[depth][0])
            if depth:
                # BLAS is quicker on a contiguous copy than on the transposed view.
                gradient = gradient @ np.ascontiguousarray(self.layers[depth][0].T)
                pull_gradient(gradient, activations[depth], self._is_tanh, gradients[depth - 1][1])
        return total

    def absorb_input_change(self, scale: Floats, shift: Floats) -> "MLP":
        """The network that gives, for x, what this one gives for x·scale + shift. They cover the leading inputs."""
        network = self.with_parameters(self.parameters.copy())
        weight, bias = network.layers[0]
        bias += shift @ weight[: len(shift)]
        weight[: len(scale)] *= scale[:, None]
        return network
