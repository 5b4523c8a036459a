"""A number with its standard error, and the interval that follows."""

import math
from typing import NamedTuple

from trajframe.intervals import t_quantile
from trajframe.kernels.types import Floats


class Measured(NamedTuple):
    """`error` is NaN where too little is known. `freedom` is its degrees of freedom. The truth is within `limits`."""

    value: float
    error: float
    freedom: float
    limits: tuple[float, float] = (-math.inf, math.inf)

    def interval(self, confidence: float) -> tuple[float | None, float | None]:
        """Two-sided, by Student's t."""
        if not math.isfinite(self.error):
            return None, None
        reach = self.error * t_quantile((1 + confidence) / 2, self.freedom)
        return max(self.value - reach, self.limits[0]), min(self.value + reach, self.limits[1])


def mean_of(sample: Floats) -> Measured:
    count = len(sample)
    error = float(sample.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan
    return Measured(float(sample.mean()), error, count - 1)


def with_errors(value: float, *parts: Measured) -> Measured:
    """`value`, with the independent errors of `parts` added. Their freedoms combine by Welch's rule."""
    variance = sum(part.error**2 for part in parts)
    spread = sum(part.error**4 / max(part.freedom, 1) for part in parts)
    return Measured(value, math.sqrt(variance), variance**2 / spread if spread > 0 else 1)
