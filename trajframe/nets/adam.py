"""Adam (Kingma and Ba 2014, arXiv 1412.6980), with β = 0.9, 0.999."""

from dataclasses import dataclass

import numpy as np

from trajframe.kernels.layers import adam_update
from trajframe.kernels.regression import regress
from trajframe.kernels.types import Floats, Integers
from trajframe.nets.mlp import MLP


@dataclass
class Adam:
    mean: Floats
    square: Floats
    steps: int = 0

    @classmethod
    def new(cls, parameters: Floats) -> "Adam":
        return cls(np.zeros_like(parameters), np.zeros_like(parameters))

    def descend(self, parameters: Floats, gradient: Floats, rate: float) -> None:
        """Move `parameters`, in place, against `gradient`. A gradient too large to square, or NaN, is skipped."""
        gradient, sizes = gradient.astype(parameters.dtype, copy=False), _step_sizes(self.steps + 1, rate)
        self.steps += adam_update(parameters, gradient, self.mean, self.square, *sizes)

    def regress(self, network: MLP, inputs: Floats, targets: Floats, minibatches: list[Integers], rate: float) -> None:
        """`descend` on the mean squared error of each minibatch of rows in turn, moving the network in place."""
        rows, stops = np.concatenate(minibatches), np.cumsum([len(each) for each in minibatches])
        sizes = np.array([_step_sizes(self.steps + 1 + ahead, rate) for ahead in range(len(stops))])
        self.steps += regress(*network.definition, inputs, targets, rows, stops, self.mean, self.square, sizes)


def _step_sizes(step: int, rate: float) -> tuple[np.float32, np.float32]:
    """The rate and the denominator's floor, with the correction for the moments' bias folded in."""
    unbiased = (1 - 0.999**step) ** 0.5
    return np.float32(rate * unbiased / (1 - 0.9**step)), np.float32(1e-8 * unbiased)
