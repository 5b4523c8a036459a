"""Conjugate gradient and the trust region's line search, over callables."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

ACCEPTED = "accepted"
KL_SLACK = 1.5


def conjugate_gradient(
    matvec: Callable[[Vector], Vector], b: Vector, *, iterations: int, tolerance: float = 1e-10
) -> tuple[Vector, float]:
    """Approximate x in A·x = b, for an A known only by its products; and xᵀ·A·x, which costs no further product.

    Stops early, with the best x so far, once the squared residual is within `tolerance` or A shows no positive
    curvature.
    """
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    squared = float(residual @ residual)
    for _ in range(iterations):
        if squared <= tolerance:
            break
        product = matvec(direction)
        curvature = float(direction @ product)
        if not 0 < curvature < math.inf:
            break
        x += squared / curvature * direction
        residual -= squared / curvature * product
        previous, squared = squared, float(residual @ residual)
        direction = residual + squared / previous * direction
    return x, float(x @ (b - residual))


class Search(NamedTuple):
    """`fraction` of the full step was taken: 0 unless the `outcome` is "accepted"."""

    fraction: float
    gain: float
    kl: float
    backtracks: int
    outcome: str


def line_search(measure: Callable[[float], tuple[float, float]], *, max_kl: float, tries: int) -> Search:
    """Halve the step until `measure(fraction)`, its (surrogate gain, KL), is no loss and within 1.5·`max_kl`."""
    outcome = "no tries"
    for backtracks in range(tries):
        gain, kl = measure(0.5**backtracks)
        if not (math.isfinite(gain) and math.isfinite(kl)):
            outcome = "loss not finite"
        elif kl > KL_SLACK * max_kl:
            outcome = "KL too large"
        elif gain < 0:
            outcome = "surrogate got worse"
        else:
            return Search(0.5**backtracks, gain, kl, backtracks, ACCEPTED)
    return Search(0.0, 0.0, 0.0, tries, outcome)
