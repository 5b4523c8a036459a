"""Sets of discounts."""

import math

from trajframe.errors import TrajframeError, require_between, require_whole

# For steps that do not record their own.
DEFAULT_GAMMA = 0.99


def discount_grid(n: int, gamma_max: float, k: float = 1.0) -> list[float]:
    """`n` discounts that rise to `gamma_max`, spaced to approximate hyperbolic discounting (arXiv 1902.06865).

    γᵢ = (1 − bⁱ)^k for i = 1…n, where b = (1 − gamma_max^(1/k))^(1/n).

    >>> [round(gamma, 3) for gamma in tj.discount_grid(4, 0.99)]
    [0.684, 0.9, 0.968, 0.99]
    """
    n, gamma_max, k = require_whole("n", n), require_between("gamma_max", gamma_max, 0, 1), require_between("k", k, 0)
    if gamma_max in (0, 1) or k == 0:
        raise TrajframeError(f"a grid needs gamma_max above 0 and below 1, and k above 0, not {gamma_max:g} and {k:g}.")
    exponent = math.log(gamma_max) / k
    if exponent < -600:
        # gamma_max^(1/k) underflows; in that limit 1 − bⁱ is i/n of it.
        return [gamma_max * (i / n) ** k for i in range(1, n + 1)]
    log_b = _log_one_minus_exp(exponent) / n
    return [math.exp(k * _log_one_minus_exp(i * log_b)) for i in range(1, n)] + [gamma_max]


def _log_one_minus_exp(x: float) -> float:
    return math.log(-math.expm1(x)) if x > -math.log(2) else math.log1p(-math.exp(x))
