"""Adam (Kingma and Ba 2014, arXiv 1412.6980), with β = 0.9, 0.999."""

from dataclasses import dataclass

import numpy as np

from trajframe.kernels.layers import adam_update
from trajframe.kernels.types import Floats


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
        if not np.abs(gradient).max() < 1e18:
            return
        self.steps += 1
        unbiased = (1 - 0.999**self.steps) ** 0.5
        step, floor = np.float32(rate * unbiased / (1 - 0.9**self.steps)), np.float32(1e-8 * unbiased)
        adam_update(parameters, gradient.astype(parameters.dtype, copy=False), self.mean, self.square, step, floor)
