"""The estimators on NumPy arrays, for people's own training loops.

All arguments have one shape, [T] or time-major [T, N]; nothing is broadcast. `next_value[t]` is V of the state that
step t led to: on a truncated step, the episode's final state and not the next episode's first. It is ignored where
`terminated`, which wins over `truncated`. Sums stop at either flag and at the last row.

`gamma` is a number, an array with a discount for each step, or a list. A list adds a last axis to the result, with an
entry for each γ, and the values may then have that axis too. Sums are taken in float64; float32 in gives float32 out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trajframe.errors import TrajframeError, require_between, require_whole
from trajframe.kernels.scans import frozen, gae_lane, gae_lanes, nstep_lanes, reverse_scan
from trajframe.kernels.types import Flags, Floats

__all__ = ["VTrace", "gae", "geometric_cumsum", "lambda_returns", "nstep_returns", "returns", "td_error", "vtrace"]

Discounts = float | Sequence[float] | ArrayLike


class VTrace(NamedTuple):
    value_target: Floats
    advantage: Floats


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Discounts,
    lam: float,
) -> Floats:
    """Generalised advantage estimation (arXiv 1506.02438): A[t] = δ[t] + γ·λ·A[t+1]."""
    lam = require_between("lam", lam, 0, 1)
    lanes = _Lanes.of(gamma, reward=reward, value=value, next_value=next_value)
    given = lanes.numbers
    out = np.empty_like(given["reward"])
    ends = lanes.flags("terminated", terminated), lanes.flags("truncated", truncated)
    scan = gae_lane if out.shape[1] == 1 else gae_lanes
    scan(given["reward"], given["value"], given["next_value"], *ends, lanes.gamma, lam, out)
    return lanes.result(out)


def td_error(
    reward: ArrayLike,
    value: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    gamma: Discounts,
) -> Floats:
    """δ[t] = reward[t] + γ·next_value[t] − value[t]. `truncated` changes nothing, and is taken for symmetry."""
    truncated = terminated if truncated is None else truncated
    return gae(reward, value, next_value=next_value, terminated=terminated, truncated=truncated, gamma=gamma, lam=0)


def lambda_returns(
    reward: ArrayLike,
    value: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Discounts,
    lam: float,
) -> Floats:
    """The TD(λ) target, `gae` + `value`: what SB3 and CleanRL call "returns"."""
    out = gae(reward, value, next_value=next_value, terminated=terminated, truncated=truncated, gamma=gamma, lam=lam)
    values = np.asarray(value)
    out += values if values.ndim == out.ndim else values[..., None]
    return out


def returns(
    reward: ArrayLike,
    *,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Discounts,
    next_value: ArrayLike | None = None,
) -> Floats:
    """G[t] = reward[t] + γ·G[t+1]. Given `next_value`, an episode that was cut short bootstraps from it."""
    lanes = _Lanes.of(gamma, reward=reward, **({} if next_value is None else {"next_value": next_value}))
    ended, last = lanes.endings(terminated, truncated)
    x = lanes.numbers["reward"]
    if next_value is not None:
        x = x + lanes.gamma * np.where(last & ~ended, lanes.numbers["next_value"], 0)
    return lanes.result(_scan(x, lanes.gamma, last))


def geometric_cumsum(x: ArrayLike, ratio: Discounts, *, done: ArrayLike | None = None) -> Floats:
    """y[t] = x[t] + ratio·y[t+1], starting afresh at each `done`."""
    lanes = _Lanes.of(ratio, "ratio", x=x)
    last = lanes.flags("done", np.zeros(lanes.shape, np.bool_) if done is None else done)
    return lanes.result(_scan(lanes.numbers["x"], lanes.gamma, last))


def nstep_returns(
    reward: ArrayLike, *, next_value: ArrayLike, terminated: ArrayLike, truncated: ArrayLike, n: int, gamma: Discounts
) -> Floats:
    """The discounted sum of the next `n` rewards, plus γⁿ·V of the state reached; fewer where the episode ends."""
    n = require_whole("n", n)
    lanes = _Lanes.of(gamma, reward=reward, next_value=next_value)
    ended, last = lanes.endings(terminated, truncated)
    ahead = frozen(np.where(ended, 0, lanes.numbers["next_value"]))
    out = np.empty_like(ahead)
    nstep_lanes(lanes.numbers["reward"], ahead, last, lanes.gamma, min(n, len(out) or 1), out)
    return lanes.result(out)


def vtrace(
    reward: ArrayLike,
    value: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratio: ArrayLike,
    gamma: Discounts,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> VTrace:
    """V-trace (arXiv 1802.01561), for `log_ratio` = log π(action) − log μ(action), where μ acted.

    With ρ = min(rho_max, π/μ) and c = λ·min(c_max, π/μ): e[t] = ρ[t]·δ[t] + γ·c[t]·e[t+1]. The value target is
    value + e, and the advantage is ρ[t]·(δ[t] + γ·λ·e[t+1]). On-policy they are `lambda_returns` and `gae`.
    """
    lam = require_between("lam", lam, 0, 1)
    rho_max, c_max = require_cap("rho_max", rho_max), require_cap("c_max", c_max)
    lanes = _Lanes.of(gamma, reward=reward, value=value, next_value=next_value, log_ratio=log_ratio)
    given = {name: numbers.astype(np.float64, copy=False) for name, numbers in lanes.numbers.items()}
    ended, last = lanes.endings(terminated, truncated)
    with np.errstate(over="ignore", invalid="ignore"):
        ratio = np.exp(given["log_ratio"])
        rho = np.minimum(ratio, rho_max)
        delta = given["reward"] + lanes.gamma * np.where(ended, 0, given["next_value"]) - given["value"]
        error = _scan(rho * delta, lanes.gamma * lam * np.minimum(ratio, c_max), last)
        advantage = rho * (delta + lanes.gamma * lam * np.where(last, 0, np.roll(error, -1, axis=0)))
        return VTrace(lanes.result(given["value"] + error), lanes.result(advantage))


def require_cap(name: str, cap: float) -> float:
    """A cap on an importance ratio. Infinity means none."""
    return cap if cap == np.inf else require_between(name, cap, 0)


def require_discounts(name: str, discounts: NDArray[Any]) -> None:
    if discounts.size and not (discounts.min() >= 0 and discounts.max() <= 1):
        wrong = discounts[~((discounts >= 0) & (discounts <= 1))]
        raise TrajframeError(f"{name} must be between 0 and 1 on every step, not {wrong[0]}.")


def discount_list(name: str, discounts: Sequence[object]) -> list[float]:
    if not len(discounts):
        raise TrajframeError(f"{name} is an empty list. Give at least one discount.")
    return [require_between(name, discount, 0, 1) for discount in discounts]


def _scan(x: Floats, c: Floats, last: Flags) -> Floats:
    out = np.empty(x.shape)
    reverse_scan(frozen(x, np.float64), frozen(np.broadcast_to(c, x.shape), np.float64), last, out)
    return out


@dataclass
class _Lanes:
    """Checked arguments as the kernels take them: [T, lanes], where each γ of a list has lanes of its own."""

    first: str
    shape: tuple[int, ...]
    heads: tuple[int, ...]
    dtype: type[np.floating[Any]]
    gamma: Floats
    numbers: dict[str, Floats]

    @classmethod
    def of(cls, gamma: Discounts, gamma_name: str = "gamma", /, **given: ArrayLike) -> "_Lanes":
        arrays = {name: _numbers(name, numbers) for name, numbers in given.items()}
        first, shape = next((name, array.shape) for name, array in arrays.items())
        if len(shape) not in (1, 2):
            raise TrajframeError(f"{first} has shape {shape}, but must be [T] or time-major [T, N].")
        sizes = [array.itemsize for array in arrays.values() if array.dtype.kind == "f"]
        heads = (len(gamma),) if isinstance(gamma, list | tuple) else ()
        lanes = cls(first, shape, heads, np.float32 if max(sizes, default=8) <= 4 else np.float64, np.empty(0), {})
        lanes.gamma = lanes._discounts(gamma_name, gamma)
        lanes.numbers = {name: lanes._spread(name, array, lanes.dtype) for name, array in arrays.items()}
        return lanes

    def flags(self, name: str, flags: ArrayLike) -> Flags:
        array = _numbers(name, flags)
        if array.dtype != np.bool_ and (wrong := array[(array != 0) & (array != 1)]).size:
            raise TrajframeError(f"{name} must hold True and False, or 1 and 0, not {wrong[0]}.")
        return self._spread(name, array, np.bool_)

    def endings(self, terminated: ArrayLike, truncated: ArrayLike) -> tuple[Flags, Flags]:
        """Where an episode terminated, and where a sum stops for any reason."""
        ended = self.flags("terminated", terminated)
        last = ended | self.flags("truncated", truncated)
        last[-1:] = True
        return ended, frozen(last)

    def result(self, out: Floats) -> Floats:
        return out.astype(self.dtype, copy=False).reshape(self.shape + self.heads)

    @property
    def _width(self) -> int:
        return int(np.prod(self.shape[1:] + self.heads))

    def _discounts(self, name: str, gamma: Discounts) -> Floats:
        if isinstance(gamma, list | tuple):
            return frozen(np.resize(discount_list(name, gamma), (1, self._width)))
        if np.ndim(gamma) == 0:
            number = gamma.item() if hasattr(gamma, "item") else gamma
            return frozen(np.full((1, self._width), require_between(name, number, 0, 1)))
        discounts = self._spread(name, _numbers(name, gamma), np.float64)
        require_discounts(name, discounts)
        return discounts

    def _spread(self, name: str, array: NDArray[Any], dtype: type) -> NDArray[Any]:
        if array.shape == self.shape and self.heads:
            array = np.repeat(array[..., None], self.heads[0], axis=-1)
        elif array.shape != self.shape + (self.heads if name.endswith("value") else ()):
            remedy = "For several discounts, pass a list" if name in ("gamma", "ratio") else "Reshape one of them"
            raise TrajframeError(f"{name} has shape {array.shape}, but {self.first} has {self.shape}. {remedy}.")
        return frozen(array, dtype).reshape(len(array), self._width)


def _numbers(name: str, given: Any) -> NDArray[Any]:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TrajframeError(f"{name} is not an array of numbers that NumPy can read: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TrajframeError(f"{name} holds {array.dtype}, not numbers.")
    return array
