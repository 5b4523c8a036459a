"""A batch of action distributions, with the derivatives that policy gradients need.

A derivative has two parts: one in the network's outputs, a row each, and one in `log_std`, summed over rows.
"""

import math
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels import categorical
from trajframe.kernels.types import Flags, Floats, Integers

# Actions as a distribution takes them, a row each: indices from 0 for a categorical, real numbers for a Gaussian.
Coordinates = NDArray[Any]
Derivative = tuple[Floats, Floats]


class Distribution(Protocol):
    """Actions here are in the head's own coordinates: see `heads`."""

    def sample(self, rng: np.random.Generator) -> Coordinates: ...
    def mode(self) -> Coordinates: ...
    def logprob(self, actions: Coordinates) -> Floats: ...

    def total_entropy(self) -> float: ...

    def total_kl(self, other: Self) -> float:
        """Σ KL(self‖other) over rows."""

    def gradient(self, actions: Coordinates, weights: Floats, entropy_weight: float) -> Derivative:
        """Of Σ weights·logprob(actions) + entropy_weight·Σ entropy."""

    def fisher_product(self, outputs: Floats, log_std: Floats) -> Derivative:
        """M·t, for the Fisher matrix M of the distribution's own parameters. Overwrites `outputs`."""


class Categorical:
    """Independent choices side by side: choice p has the logits in columns edges[p]:edges[p + 1].

    A column that is false in `mask` has probability 0, and takes no part in any sum or derivative.
    """

    def __init__(self, logits: Floats, edges: Integers, mask: Flags | None = None) -> None:
        self.edges, self.p, self.log_p = edges, np.empty_like(logits), np.empty_like(logits)
        categorical.softmax(logits if mask is None else np.where(mask, logits, -np.inf), edges, self.p, self.log_p)
        self._allowed_log_p = self.log_p if mask is None else np.where(mask, self.log_p, 0)

    def sample(self, rng: np.random.Generator) -> Coordinates:
        choice = np.empty((len(self.p), len(self.edges) - 1), np.int64)
        categorical.draw(self.p, self.edges, rng.random(choice.shape), choice)
        return choice

    def mode(self) -> Coordinates:
        return np.stack([part.argmax(axis=1) for part in np.split(self.log_p, self.edges[1:-1], axis=1)], axis=1)

    def logprob(self, actions: Coordinates) -> Floats:
        logprob = np.empty(len(actions), self.p.dtype)
        categorical.sum_chosen(self.log_p, self.edges, actions, logprob)
        return logprob

    def total_entropy(self) -> float:
        return -float((self.p * self._allowed_log_p).sum(dtype=np.float64))

    def total_kl(self, other: Self) -> float:
        return float((self.p * (self._allowed_log_p - other._allowed_log_p)).sum(dtype=np.float64))

    def gradient(self, actions: Coordinates, weights: Floats, entropy_weight: float) -> Derivative:
        gradient = np.empty_like(self.p)
        categorical.weigh_scores(self.p, self.edges, actions, weights, gradient)
        if entropy_weight:
            gradient += self.fisher_product(self._allowed_log_p * -entropy_weight, gradient[0, :0])[0]
        return gradient, gradient[0, :0]

    def fisher_product(self, outputs: Floats, log_std: Floats) -> Derivative:
        categorical.center_and_weigh(self.p, self.edges, outputs)
        return outputs, log_std


class Gaussian:
    """Independent normal entries, whose `log_std` is the same in every state.

    `log_volume` is the log of the factor by which the head stretches these coordinates into the environment's.
    """

    def __init__(self, mean: Floats, log_std: Floats, log_volume: float = 0.0) -> None:
        self.mean, self.log_std, self.std = mean, log_std, np.exp(log_std)
        self._log_normalizer = float(log_std.sum()) + log_volume + len(log_std) * math.log(2 * math.pi) / 2

    def sample(self, rng: np.random.Generator) -> Coordinates:
        sample: Floats = self.mean + self.std * rng.standard_normal(self.mean.shape, np.float32)
        return sample

    def mode(self) -> Coordinates:
        return self.mean

    def logprob(self, actions: Coordinates) -> Floats:
        z = (actions - self.mean) / self.std
        logprob: Floats = (z[:, None] @ z[:, :, None])[:, 0, 0] * -0.5 - self._log_normalizer
        return logprob

    def total_entropy(self) -> float:
        return len(self.mean) * (self._log_normalizer + len(self.log_std) / 2)

    def total_kl(self, other: Self) -> float:
        widening = other.log_std.astype(np.float64) - self.log_std
        moved = np.square((self.mean - other.mean) / other.std).sum(dtype=np.float64)
        return float(len(self.mean) * (widening + np.expm1(-2 * widening) / 2).sum() + moved / 2)

    def gradient(self, actions: Coordinates, weights: Floats, entropy_weight: float) -> Derivative:
        z = (actions - self.mean) / self.std
        return z * weights[:, None] / self.std, weights @ (z * z - 1) + entropy_weight * len(z)

    def fisher_product(self, outputs: Floats, log_std: Floats) -> Derivative:
        outputs /= self.std * self.std
        return outputs, 2 * len(outputs) * log_std
