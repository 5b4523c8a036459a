"""The estimators, as polars expressions.

Each finds the episodes itself and returns Float64, aligned with the input rows. With the key columns, row order never
changes a result. A segment ends at an episode's last row in the table, or at a batch cut: a row with a final value
whose next row has another `iteration`. V'[t] is 0 if terminated[t], value[t+1] inside a segment, and final_value[t]
at its end.

`gamma` is a number, a column with a discount for each step, or a list. A list gives an Array with an entry for each γ,
and `value` may then be an Array of heads. `final_value` is the stored column by default, unless `value` is another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from trajframe import arrays
from trajframe.errors import require_between, require_whole
from trajframe.estimators.arguments import Column, Discount, Gamma, Inputs, is_column, over_episodes
from trajframe.estimators.segments import Segments, as_column, doubt_partial_sums, scan_segments
from trajframe.kernels.scans import frozen
from trajframe.kernels.segments import gae_discounts, gae_segments
from trajframe.kernels.types import Floats


def geometric_cumsum(x: Column, ratio: Gamma) -> pl.Expr:
    """y[t] = x[t] + ratio·y[t+1], over the rest of the episode. The result has `x`'s name."""
    sums = _sums("x", x, Discount.of(ratio, "ratio"))
    return sums.alias(x if isinstance(x, str) else x.meta.output_name())


def returns(
    gamma: Gamma,
    *,
    reward: Column = "reward",
    bootstrap: bool = False,
    value: Column = "value",
    final_value: Column | None = None,
) -> pl.Expr:
    """`returns`: G[t] = reward[t] + γ·G[t+1], to the episode's last row. `bootstrap` adds γ·V' there.

    Without `bootstrap`, it says how many episodes are cut off before their end, since their sums are partial.
    """
    if not bootstrap:
        return _sums("reward", reward, Discount.of(gamma)).alias("returns")
    fill, columns = partial(_fill_sums, of="reward"), _valued(reward, value, final_value)
    return _estimator(fill, Discount.of(gamma), columns, needs=("reward",)).alias("returns")


def partial_returns(gamma: Gamma, *, reward: Column = "reward") -> pl.Expr:
    """`returns`, for a caller who expects episodes to be cut off and deals with them."""
    return _sums("reward", reward, Discount.of(gamma), expects_cuts=True).alias("returns")


def td_error(
    gamma: Gamma, *, reward: Column = "reward", value: Column = "value", final_value: Column | None = None
) -> pl.Expr:
    """`td_error`: δ[t] = reward[t] + γ·V'[t] − value[t]."""
    return gae(gamma, 0, reward=reward, value=value, final_value=final_value).alias("td_error")


def gae(
    gamma: Gamma, lam: float, *, reward: Column = "reward", value: Column = "value", final_value: Column | None = None
) -> pl.Expr:
    """`advantage`: A[t] = δ[t] + γ·λ·A[t+1], to the segment's end (arXiv 1506.02438)."""
    fill = partial(_fill_gae, lam=require_between("lam", lam, 0, 1))
    return _estimator(fill, Discount.of(gamma), _valued(reward, value, final_value)).alias("advantage")


def lambda_returns(
    gamma: Gamma, lam: float, *, reward: Column = "reward", value: Column = "value", final_value: Column | None = None
) -> pl.Expr:
    """`lambda_returns`: `gae` + value, which SB3 and CleanRL call "returns"."""
    lam = require_between("lam", lam, 0, 1)

    def fill(segments: Segments, out: Floats) -> None:
        _fill_gae(segments, out, lam=lam)
        out += segments.columns["value"]

    return _estimator(fill, Discount.of(gamma), _valued(reward, value, final_value)).alias("lambda_returns")


def nstep_returns(
    n: int, gamma: Gamma, *, reward: Column = "reward", value: Column = "value", final_value: Column | None = None
) -> pl.Expr:
    """`nstep_returns`: the discounted sum of the next `n` rewards, plus γⁿ·V' of the last; fewer at a segment's end."""
    n = require_whole("n", n)

    def fill(segments: Segments, out: Floats) -> None:
        out[:] = arrays.nstep_returns(segments.columns["reward"], n=n, **_transitions(segments)).reshape(out.shape)

    return _estimator(fill, Discount.of(gamma), _valued(reward, value, final_value)).alias("nstep_returns")


def vtrace(
    gamma: Gamma,
    *,
    target_logprob: Column = "target_logprob",
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    reward: Column = "reward",
    value: Column = "value",
    final_value: Column | None = None,
    logprob: Column = "logprob",
) -> pl.Expr:
    """`vtrace`: a Struct of `value_target` and `advantage`, for a policy other than the one that acted.

    With w = exp(target_logprob − logprob), ρ = min(rho_max, w) and c = λ·min(c_max, w) (arXiv 1802.01561):
    e[t] = ρ[t]·δ[t] + γ·c[t]·e[t+1]. The value target is value + e, and the advantage is ρ[t]·(δ[t] + γ·λ·e[t+1]).
    """
    discount, lam = Discount.of(gamma), require_between("lam", lam, 0, 1)
    caps = {"rho_max": arrays.require_cap("rho_max", rho_max), "c_max": arrays.require_cap("c_max", c_max)}

    def fill(segments: Segments, out: Floats) -> None:
        given = segments.columns
        log_ratio, value = given["target_logprob"] - given["logprob"], _as_heads(given["value"])
        both = arrays.vtrace(given["reward"], value, log_ratio=log_ratio, lam=lam, **caps, **_transitions(segments))
        out[:] = np.column_stack(both)

    def compute(inputs: Inputs) -> pl.Series:
        out = scan_segments(inputs, fill, discount, needs=("reward", "value", "logprob", "target_logprob"), outputs=2)
        halves = zip(arrays.VTrace._fields, np.hsplit(out, 2), strict=True)
        return pl.DataFrame({name: as_column(half, discount) for name, half in halves}).to_struct()

    columns = _valued(reward, value, final_value) | {"logprob": logprob, "target_logprob": target_logprob}
    dtype = pl.Struct(dict.fromkeys(arrays.VTrace._fields, discount.dtype))
    return over_episodes(compute, dtype, columns | {"gamma": discount.column}, also=["iteration"]).alias("vtrace")


def _valued(reward: Column, value: Column, final_value: Column | None) -> dict[str, Column | None]:
    if final_value is None and is_column(value, "value"):
        final_value = "final_value"
    return {"reward": reward, "value": value, "final_value": final_value}


def _estimator(
    fill: Callable[[Segments, Floats], None],
    discount: Discount,
    columns: dict[str, Column | None],
    *,
    needs: tuple[str, ...] = ("reward", "value"),
) -> pl.Expr:
    def compute(inputs: Inputs) -> pl.Series:
        return as_column(scan_segments(inputs, fill, discount, needs=needs), discount)

    also = ["iteration"] if "value" in needs else []
    return over_episodes(compute, discount.dtype, columns | {discount.name: discount.column}, also=also)


def _sums(argument: str, column: Column, discount: Discount, *, expects_cuts: bool = False) -> pl.Expr:
    def compute(inputs: Inputs) -> pl.Series:
        out = scan_segments(inputs, partial(_fill_sums, of=argument), discount, needs=(argument,), bootstrap=False)
        if not expects_cuts:
            doubt_partial_sums(inputs)
        return as_column(out, discount)

    columns = {argument: column, discount.name: discount.column}
    return over_episodes(compute, discount.dtype, columns, also=[] if expects_cuts else ["final_value"])


def _fill_gae(segments: Segments, out: Floats, *, lam: float) -> None:
    _scan(segments.columns["reward"], segments.columns["value"], segments, lam, out)


def _fill_sums(segments: Segments, out: Floats, *, of: str) -> None:
    """A discounted sum is the advantage, at λ = 1, over a value of zero."""
    _scan(segments.columns[of], frozen(np.zeros((len(out), segments.ahead.shape[1]), np.float32)), segments, 1.0, out)


def _scan(reward: Floats, value: Floats, segments: Segments, lam: float, out: Floats) -> None:
    if segments.gamma.size == 1:
        gae_segments(
            reward, value.ravel(), segments.stops, segments.ahead.ravel(), segments.gamma.item(), lam, out.ravel()
        )
    else:
        gae_discounts(reward, value, segments.stops, segments.ahead, segments.gamma, lam, out)


def _transitions(segments: Segments) -> dict[str, Any]:
    """`segments` in the terms of `tj.arrays`. Each segment counts as truncated, since `ahead` is 0 if it terminated."""
    next_value = np.roll(segments.columns["value"], -1, axis=0).astype(np.float64)
    last = np.zeros(len(next_value), np.bool_)
    next_value[segments.stops - 1], last[segments.stops - 1] = segments.ahead, True
    gamma = segments.gamma[0].tolist() if len(segments.gamma) == 1 else segments.gamma[:, 0]
    return {"next_value": _as_heads(next_value), "terminated": np.zeros_like(last), "truncated": last, "gamma": gamma}


def _as_heads(value: Floats) -> Floats:
    return value[:, 0] if value.shape[1] == 1 else value
