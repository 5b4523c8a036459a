"""A multilayer perceptron over one flat parameter vector, with forward-mode and reverse-mode derivatives."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trajframe.errors import TrajframeError, require_whole
from trajframe.kernels import mlp
from trajframe.kernels.types import Floats

Layer = tuple[Floats, Floats]
ACTIVATIONS = ("tanh", "relu")
MOST_UNITS = 2**17
MOST_PARAMETERS = 2**28


def count_parameters(sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


class Activations(NamedTuple):
    """A forward pass, as the derivatives need it. `hidden` has the layers one after another."""

    inputs: Floats
    hidden: Floats
    outputs: Floats


class MLP:
    """`sizes` runs from the inputs to the outputs; the last layer is linear. It computes in its parameters' dtype."""

    def __init__(self, sizes: Sequence[int], activation: str, parameters: Floats) -> None:
        if activation not in ACTIVATIONS:
            raise TrajframeError(f"no activation is called {activation!r}. Choose from {', '.join(ACTIVATIONS)}.")
        if len(sizes) < 2 or min(sizes) < 1 or parameters.shape != (count_parameters(sizes),):
            raise TrajframeError(f"layers of sizes {list(sizes)} cannot have {parameters.size} parameters.")
        self.sizes, self.activation, self.parameters = tuple(sizes), activation, parameters
        # The first three arguments of every kernel that runs the network.
        self.definition = parameters, np.array(sizes, np.int64), activation == "tanh"
        self._units = sum(sizes[1:-1])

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
        for depth, (weight, _) in enumerate(network.layers, 2):
            gain = head_gain if depth == len(sizes) else np.sqrt(2)
            basis, triangle = np.linalg.qr(rng.standard_normal((max(weight.shape), min(weight.shape))))
            basis *= np.sign(np.diag(triangle))
            weight[:] = gain * (basis if basis.shape == weight.shape else basis.T)
        return network

    def with_parameters(self, parameters: Floats) -> "MLP":
        return MLP(self.sizes, self.activation, parameters)

    @property
    def layers(self) -> list[Layer]:
        """(weight, bias) views of `parameters`."""
        layers, start, vector = [], 0, self.parameters
        for inputs, outputs in pairwise(self.sizes):
            middle = start + inputs * outputs
            layers.append((vector[start:middle].reshape(inputs, outputs), vector[middle : middle + outputs]))
            start = middle + outputs
        return layers

    def forward(self, inputs: Floats) -> Activations:
        """Inputs of shape [T, N, d] give the same bits as T calls on [N, d]."""
        dtype, shape = self.parameters.dtype, inputs.shape
        if shape[-1] != self.sizes[0]:
            raise TrajframeError(f"a network that reads {self.sizes[0]} inputs was given {shape[-1]}.")
        rows, groups = np.ascontiguousarray(inputs, dtype), 1
        if len(shape) == 3:
            rows, groups = rows.reshape(-1, shape[-1]), max(shape[0], 1)
        hidden, outputs = np.empty(len(rows) * self._units, dtype), np.empty((len(rows), self.sizes[-1]), dtype)
        mlp.forward(*self.definition, rows, groups, hidden, outputs)
        return Activations(rows, hidden, outputs if len(shape) == 2 else outputs.reshape(*shape[:2], self.sizes[-1]))

    def __call__(self, inputs: Floats) -> Floats:
        return self.forward(inputs).outputs

    def tangent(self, activations: Activations, direction: "MLP") -> Floats:
        """J·v: how the outputs move as the parameters move along those of `direction`."""
        moved = np.empty_like(activations.outputs)
        mlp.tangent(*self.definition, activations.inputs, activations.hidden, direction.parameters, moved)
        return moved

    def backward(self, activations: Activations, output_gradient: Floats) -> Floats:
        """Jᵀ·g: the gradient in the parameters, summed over rows."""
        total = np.zeros(len(self.parameters), self.parameters.dtype)
        gradient = np.ascontiguousarray(output_gradient, total.dtype).reshape(activations.outputs.shape)
        mlp.backward(*self.definition, activations.inputs, activations.hidden, gradient, total)
        return total

    def absorb_input_change(self, scale: Floats, shift: Floats) -> "MLP":
        """The network that gives, for x, what this one gives for x·scale + shift. They cover the leading inputs."""
        network = self.with_parameters(self.parameters.copy())
        weight, bias = network.layers[0]
        bias += shift @ weight[: len(shift)]
        weight[: len(scale)] *= scale[:, None]
        return network
