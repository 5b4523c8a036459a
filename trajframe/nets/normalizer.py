"""A running z-score of a network's inputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium import spaces

from trajframe.kernels.layers import add_moments, standardize
from trajframe.kernels.types import Floats
from trajframe.nets.features import Features, count_features
from trajframe.table.spaces import Space, leaves


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Each feature's mean and variance over the `count` rows seen so far. It never changes: updates make a new one."""

    mean: Floats
    variance: Floats
    count: int = 0
    clip: float = 10.0

    @classmethod
    def new(cls, space: Space, *, clip: float = 10.0) -> "Normalizer":
        """Before any row is seen: bytes (images, RAM) are centred on their range, and the rest pass unchanged."""
        count_features(space)
        is_byte = np.concatenate(
            [
                np.full(count_features(leaf), isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8)
                for leaf, _ in leaves(space)
            ]
        )
        return cls(np.where(is_byte, 127.5, 0.0), np.where(is_byte, 128.0**2, 1.0), clip=clip)

    @cached_property
    def inverse_std(self) -> Floats:
        inverse: Floats = 1 / np.sqrt(self.variance + 1e-8)
        return inverse

    def __call__(self, features: Features, out: Floats | None = None) -> Floats:
        inputs = np.empty(features.shape, np.float32) if out is None else out
        standardize(features, self.mean, self.inverse_std, float(self.clip), inputs)
        return inputs

    def moments(self, features: Features) -> Floats:
        """Sums over these rows that `updated` needs. Those of several shards add up."""
        sums = np.zeros((3, len(self.mean)))
        add_moments(features, self.mean, self.clip / self.inverse_std, sums)
        return sums

    def updated(self, rows: int, moments: Floats) -> "Normalizer":
        count = self.count + rows
        shift = moments[0] / count
        variance = np.maximum((self.count * self.variance + moments[1]) / count - shift**2, 0)
        return Normalizer(self.mean + shift, variance, count, self.clip)

    def change_from(self, newer: "Normalizer", moments: Floats) -> tuple[Floats, Floats]:
        """(scale, shift) that turn `newer`'s inputs back into this one's, for `MLP.absorb_input_change`.

        A feature that was clipped is left to move: undoing its change would multiply its weights without bound.
        """
        unclipped = moments[2] == 0
        scale, shift = self.inverse_std / newer.inverse_std, (newer.mean - self.mean) * self.inverse_std
        return np.where(unclipped, scale, 1.0), np.where(unclipped, shift, 0.0)
