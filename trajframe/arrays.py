"""The estimators on NumPy arrays, for people's own training loops.

All arguments have one shape, [T] or time-major [T, N]; nothing is broadcast. `next_value[t]` is V of the state that
step t led to: on a truncated step, the episode's final state and not the next episode's first. It is ignored where
`terminated`, which wins over `truncated`. Sums stop at either flag and at the last row.

`gamma` is a number, an array with a discount for each step, or a list. A list adds a last axis to the result, with an
entry for each γ, and the values may then have that axis too. Sums are taken in float64; float32 in gives float32 out.

`mask` is true on the steps that the policy chose. The others are passed over without discounting, and their result
is 0. A reward on one of them goes to the last chosen step before it.

An entry that `numpy.ma` masks is a null, and it is an error if a result depends on it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trajframe.errors import TrajframeError, counted, require_between, require_whole, warn
from trajframe.kernels.scans import frozen, gae_lane, gae_lanes, reverse_scan
from trajframe.kernels.segments import nstep_segments, pass_over_masked, vtrace_segments
from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.table.flag_numbers import is_strict_flag
from trajframe.workers.threads import map_threads, usable_threads

__all__ = ["VTrace", "gae", "geometric_cumsum", "lambda_returns", "nstep_returns", "returns", "td_error", "vtrace"]

Discounts = float | Sequence[float] | ArrayLike
# With fewer than these, a thread costs more than it saves.
_ENTRIES_A_THREAD, _LANES_A_THREAD = 2**18, 128


class VTrace(NamedTuple):
    """What `vtrace` returns: the critic's target, and the advantage for the policy's gradient."""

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
    mask: ArrayLike | None = None,
) -> Floats:
    """Generalised advantage estimation (arXiv 1506.02438): A[t] = δ[t] + γ·λ·A[t+1], with δ as in `td_error`.

    Every array is [T] or time-major [T, N]. `next_value[t]` is V of the state that step t led to, and the flags mark
    an episode's last step. Steps that are false in `mask` are passed over.

    >>> ends = {"terminated": [False, True], "truncated": [False, False]}
    >>> tj.arrays.gae([1, 1], [0, 2], next_value=[2, 0], gamma=0.5, lam=0.5, **ends).tolist()
    [1.75, -1.0]
    """
    lam = require_between("lam", lam, 0, 1)
    lanes = _Lanes.of(gamma, reward=reward, value=value, next_value=next_value)
    if mask is not None:
        return lanes.where_chosen(partial(gae, lam=lam), mask, terminated, truncated)[0]
    given = lanes.numbers
    out = np.empty_like(given["reward"])
    ends = lanes.flags("terminated", terminated), lanes.flags("truncated", truncated)
    arguments = given["reward"], given["value"], given["next_value"], *ends, lanes.gamma, lam
    if out.shape[1] == 1:
        gae_lane(*arguments, out)
    else:
        _share_lanes(lambda first, stop: gae_lanes(*arguments, first, stop, out), out)
    return lanes.result(out)


def td_error(
    reward: ArrayLike,
    value: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    gamma: Discounts,
    mask: ArrayLike | None = None,
) -> Floats:
    """δ[t] = reward[t] + γ·next_value[t] − value[t]. The arguments are those of `gae`.

    `truncated` is needed only with a `mask`.

    >>> tj.arrays.td_error([1, 1], [0, 2], next_value=[2, 9], terminated=[False, True], gamma=0.5).tolist()
    [2.0, -1.0]
    """
    if truncated is None and mask is not None:
        raise TrajframeError("with a mask, td_error needs truncated too, to keep each reward in its own episode.")
    ends = {"terminated": terminated, "truncated": terminated if truncated is None else truncated}
    return gae(reward, value, next_value=next_value, **ends, gamma=gamma, lam=0, mask=mask)


def lambda_returns(
    reward: ArrayLike,
    value: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Discounts,
    lam: float,
    mask: ArrayLike | None = None,
) -> Floats:
    """The TD(λ) target, `gae` + `value`: what SB3 and CleanRL call "returns". The arguments are those of `gae`.

    >>> ends = {"terminated": [False, False], "truncated": [False, True]}
    >>> tj.arrays.lambda_returns([1, 1], [0, 0], next_value=[0, 20], gamma=0.9, lam=1, **ends).round(2).tolist()
    [18.1, 19.0]
    """
    if mask is not None:
        lanes = _Lanes.of(gamma, reward=reward, value=value, next_value=next_value)
        return lanes.where_chosen(partial(lambda_returns, lam=lam), mask, terminated, truncated)[0]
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
    mask: ArrayLike | None = None,
) -> Floats:
    """G[t] = reward[t] + γ·G[t+1]. Given `next_value`, an episode that was cut short bootstraps from it.

    The other arguments are those of `gae`.

    >>> ends = {"terminated": [0, 0, 1], "truncated": [0, 0, 0]}
    >>> tj.arrays.returns([1, 1, 1], gamma=0.5, **ends).tolist()
    [1.75, 1.5, 1.0]
    >>> tj.arrays.returns([0, 0, 1], gamma=0.5, mask=[1, 0, 1], **ends).tolist()
    [0.5, 0.0, 1.0]
    """
    lanes = _Lanes.of(gamma, reward=reward, **({} if next_value is None else {"next_value": next_value}))
    if mask is not None:
        return lanes.where_chosen(returns, mask, terminated, truncated)[0]
    ended, last = lanes.endings(terminated, truncated)
    x = lanes.numbers["reward"]
    if next_value is not None:
        x = x + lanes.gamma * np.where(last & ~ended, lanes.numbers["next_value"], 0)
    return lanes.result(_scan(x, lanes.gamma, last))


def geometric_cumsum(
    x: ArrayLike, ratio: Discounts, *, done: ArrayLike | None = None, mask: ArrayLike | None = None
) -> Floats:
    """y[t] = x[t] + ratio·y[t+1], starting afresh at each `done`. Steps that are false in `mask` are passed over.

    >>> tj.arrays.geometric_cumsum([1, 1, 1], 0.5, done=[False, True, False]).tolist()
    [1.5, 1.0, 1.0]
    """
    lanes = _Lanes.of(ratio, "ratio", x=x)
    done = np.zeros(lanes.shape, np.bool_) if done is None else done
    last = lanes.flags("done", done)
    if mask is not None:
        return returns(x, terminated=done, truncated=done, gamma=ratio, mask=mask)
    return lanes.result(_scan(lanes.numbers["x"], lanes.gamma, last))


def nstep_returns(
    reward: ArrayLike,
    *,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    n: int,
    gamma: Discounts,
    mask: ArrayLike | None = None,
) -> Floats:
    """The discounted sum of the next `n` rewards, plus γⁿ·V of the state reached; fewer where the episode ends.

    The other arguments are those of `gae`.

    >>> ends = {"terminated": [0, 0, 1], "truncated": [0, 0, 0]}
    >>> tj.arrays.nstep_returns([1, 1, 1], next_value=[8, 8, 8], n=2, gamma=0.5, **ends).tolist()
    [3.5, 1.5, 1.0]
    """
    n = require_whole("n", n)
    lanes = _Lanes.of(gamma, reward=reward, next_value=next_value)
    if mask is not None:
        return lanes.where_chosen(partial(nstep_returns, n=n), mask, terminated, truncated)[0]
    given, stops = lanes.as_segments(terminated, truncated)
    out, following = np.empty(len(given["reward"])), given["next_value"]
    n = min(n, lanes.shape[0] or 1)
    nstep_segments(given["reward"], following, stops, frozen(following[stops - 1]), given["gamma"], n, out)
    return lanes.from_segments(out)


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
    mask: ArrayLike | None = None,
) -> VTrace:
    """V-trace (arXiv 1802.01561), for `log_ratio` = log π(action) − log μ(action), where μ acted.

    With ρ = min(rho_max, π/μ) and c = λ·min(c_max, π/μ): e[t] = ρ[t]·δ[t] + γ·c[t]·e[t+1]. The value target is
    value + e, and the advantage is ρ[t]·(δ[t] + γ·λ·e[t+1]). On-policy they are `lambda_returns` and `gae`, whose
    arguments these are.

    >>> ends = {"terminated": [False, True], "truncated": [False, False]}
    >>> result = tj.arrays.vtrace([1, 4], [0, 0], next_value=[0, 0], log_ratio=np.log([1, 0.5]), gamma=1, **ends)
    >>> result.value_target.round(2).tolist()
    [3.0, 2.0]
    """
    lam = require_between("lam", lam, 0, 1)
    rho_max, c_max = require_cap("rho_max", rho_max), require_cap("c_max", c_max)
    lanes = _Lanes.of(gamma, reward=reward, value=value, next_value=next_value, log_ratio=log_ratio)
    if mask is not None:
        unmasked = partial(vtrace, lam=lam, rho_max=rho_max, c_max=c_max)
        return VTrace(*lanes.where_chosen(unmasked, mask, terminated, truncated))
    given, stops = lanes.as_segments(terminated, truncated)
    out, following = np.empty((2, len(given["reward"]))), given["next_value"]
    columns = given["reward"], given["value"], following, importance_ratio(given["log_ratio"])
    vtrace_segments(*columns, stops, frozen(following[stops - 1]), given["gamma"], lam, rho_max, c_max, *out)
    return VTrace(*map(lanes.from_segments, out))


def importance_ratio(log_ratio: Floats) -> Floats:
    with np.errstate(over="ignore"):  # the caps take care of infinity
        return np.exp(log_ratio)


class Chosen(NamedTuple):
    """The `rows` that a mask keeps, out of rows that lie segment after segment.

    Each takes with it the masked rows up to its entry of `span_ends`, and its `reward` includes theirs. `stops` counts
    the chosen rows up to each segment's end. The `unclaimed` segments have a reward before their first chosen row.
    """

    rows: Integers
    reward: Floats
    span_ends: Integers
    stops: Integers
    unclaimed: Integers

    @classmethod
    def by(cls, mask: Flags, reward: Floats, stops: Integers) -> "Chosen":
        rows = np.flatnonzero(mask)
        credited, span_ends, is_unclaimed = np.empty(len(rows)), np.empty_like(rows), np.empty(len(stops), np.bool_)
        pass_over_masked(frozen(reward, np.float64), frozen(mask), stops, credited, span_ends, is_unclaimed)
        return cls(rows, credited, span_ends, np.searchsorted(rows, stops), np.flatnonzero(is_unclaimed))


def warn_of_unclaimed_rewards(episodes: int) -> None:
    warn(
        f"in {counted(episodes, 'episode')}, a masked row has a reward before any chosen row. No action led to it, "
        "so it is left out. Move it to a later row, or set it to 0."
    )


def require_cap(name: str, cap: float) -> float:
    """A cap on an importance ratio. Infinity means none."""
    return math.inf if cap == math.inf else require_between(name, cap, 0)


def require_discounts(name: str, discounts: NDArray[Any]) -> None:
    if discounts.size and not (discounts.min() >= 0 and discounts.max() <= 1):
        wrong = discounts[~((discounts >= 0) & (discounts <= 1))]
        raise TrajframeError(f"{name} must be between 0 and 1 on every step, not {wrong[0]}.")


def discount_list(name: str, discounts: Sequence[object]) -> list[float]:
    if not len(discounts):
        raise TrajframeError(f"{name} is an empty list. Give at least one discount.")
    return [require_between(name, discount, 0, 1) for discount in discounts]


def _share_lanes(scan: Callable[[int, int], None], out: Floats) -> None:
    """`scan(first, stop)` over the lanes of `out`, which threads share if there are enough."""
    lanes = out.shape[1]
    if (threads := min(out.size // _ENTRIES_A_THREAD, lanes // _LANES_A_THREAD)) <= 1:
        return scan(0, lanes)
    threads = min(threads, usable_threads())
    map_threads(lambda share: scan(lanes * share // threads, lanes * (share + 1) // threads), range(threads), threads)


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
    nulls: dict[str, Flags]

    @classmethod
    def of(cls, gamma: Discounts, gamma_name: str = "gamma", /, **given: ArrayLike) -> "_Lanes":
        arrays = {name: _numbers(name, numbers) for name, numbers in given.items()}
        first, shape = next((name, array.shape) for name, array in arrays.items())
        if len(shape) not in (1, 2):
            raise TrajframeError(f"{first} has shape {shape}, but must be [T] or time-major [T, N].")
        sizes = [array.itemsize for array in arrays.values() if array.dtype.kind == "f"]
        heads = (len(gamma),) if isinstance(gamma, list | tuple) else ()
        lanes = cls(first, shape, heads, np.float32 if max(sizes, default=8) <= 4 else np.float64, np.empty(0), {}, {})
        lanes.gamma = lanes._discounts(gamma_name, gamma)
        lanes.numbers = {name: lanes._spread(name, array, lanes.dtype) for name, array in arrays.items()}
        masks = {name: nulls for name, numbers in given.items() if (nulls := _nulls(numbers)) is not None}
        lanes.nulls = {name: lanes._spread(name, mask, np.bool_) for name, mask in masks.items()}
        return lanes

    def flags(self, name: str, flags: ArrayLike) -> Flags:
        if _nulls(flags) is not None:
            raise _null_error(name)
        array = _numbers(name, flags)
        if array.dtype != np.bool_ and (wrong := array[~is_strict_flag(array)]).size:
            raise TrajframeError(f"{name} must hold True and False, or 1 and 0, not {wrong[0]}.")
        return self._spread(name, array, np.bool_)

    def endings(self, terminated: ArrayLike, truncated: ArrayLike) -> tuple[Flags, Flags]:
        """Where an episode terminated, and where a sum stops for any reason."""
        ended = self.flags("terminated", terminated)
        last = ended | self.flags("truncated", truncated)
        last[-1:] = True
        return ended, frozen(last)

    def as_segments(self, terminated: ArrayLike, truncated: ArrayLike) -> tuple[dict[str, Floats], Integers]:
        """The numbers and `gamma`, lane after lane, and the row before which each sum stops."""
        ended, last = self.endings(terminated, truncated)
        given = self.numbers | {"gamma": np.broadcast_to(self.gamma, last.shape)}
        if "next_value" in given:
            given["next_value"] = np.where(ended, 0, given["next_value"])
        return {name: frozen(each.T, np.float64).ravel() for name, each in given.items()}, np.flatnonzero(last.T) + 1

    def from_segments(self, out: Floats) -> Floats:
        return self.result(np.ascontiguousarray(out.reshape(self._width, self.shape[0]).T, self.dtype))

    def where_chosen(
        self, estimator: Callable[..., Any], mask: ArrayLike, terminated: ArrayLike, truncated: ArrayLike
    ) -> list[Floats]:
        """Each result of `estimator` on the chosen steps alone, with 0 on the others."""
        given, stops = self.as_segments(terminated, truncated)
        is_chosen = self.flags("mask", mask).T.ravel()
        if "reward" in self.nulls:
            given["reward"] = np.where(self.nulls["reward"].T.ravel() & ~is_chosen, 0, given["reward"])
        chosen = Chosen.by(is_chosen, given["reward"], stops)
        if len(chosen.unclaimed):
            warn_of_unclaimed_rewards(len(chosen.unclaimed) // math.prod(self.heads))
        kept = {name: each[chosen.span_ends if name == "next_value" else chosen.rows] for name, each in given.items()}
        last = np.zeros(len(chosen.rows), np.bool_)
        last[chosen.stops[chosen.stops > 0] - 1] = True
        # `next_value` is 0 already where an episode terminated.
        results = np.atleast_2d(estimator(**kept | {"reward": chosen.reward}, terminated=last & False, truncated=last))
        spread = np.zeros((len(results), len(given["reward"])))
        spread[:, chosen.rows] = results
        return list(map(self.from_segments, spread))

    def result(self, out: Floats) -> Floats:
        if self.nulls and np.isnan(out).any():
            raise _null_error(" or ".join(self.nulls))
        return out.astype(self.dtype, copy=False).reshape(self.shape + self.heads)

    @property
    def _width(self) -> int:
        return math.prod(self.shape[1:] + self.heads)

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
    """A null becomes NaN, which reaches exactly the results that depend on it."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TrajframeError(f"{name} is not an array of numbers that NumPy can read: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TrajframeError(f"{name} holds {array.dtype}, not numbers.")
    return array if (nulls := _nulls(given)) is None else np.where(nulls, np.nan, array)


def _nulls(given: Any) -> Flags | None:
    """The entries that `numpy.ma` masks, if there are any."""
    return np.ma.getmaskarray(given) if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given) else None


def _null_error(name: str) -> TrajframeError:
    return TrajframeError(f"{name} has masked entries where values are needed. Fill them, as with numpy.ma.filled.")
