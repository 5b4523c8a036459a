"""The estimators, as polars expressions.

Each finds the episodes itself and returns Float64, aligned with the input rows. With the key columns, row order never
changes a result. A segment ends at an episode's last row in the table, or at a batch cut: a row with a final value
whose next row has another `iteration`. V'[t] is 0 if terminated[t], value[t+1] inside a segment, and final_value[t]
at its end.

`gamma` is a number, a column with a discount for each step, or a list. A list gives an Array with an entry for each γ,
and `value` may then be an Array of heads. `final_value` is the stored column by default, unless `value` is another.

`mask` is true on the rows that the policy chose. The others are passed over without discounting, and their result is
null. A reward on one of them goes to the last chosen row before it.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl

from trajframe import arrays
from trajframe.errors import require_between, require_whole
from trajframe.estimators.arguments import Column, Discount, Gamma, Inputs, is_column, over_episodes
from trajframe.estimators.segments import Segments, doubt_partial_sums, scan_segments
from trajframe.kernels.scans import frozen
from trajframe.kernels.segments import gae_discounts, gae_segments, nstep_segments, vtrace_segments
from trajframe.kernels.types import Floats


def geometric_cumsum(x: Column, ratio: Gamma, *, mask: Column | None = None) -> pl.Expr:
    """y[t] = x[t] + ratio·y[t+1], over the rest of the episode. The result has `x`'s name.

    `x` is a column's name or an expression. `ratio` and `mask` are like the `gamma` and `mask` of `gae`.

    >>> steps = pl.DataFrame({"cost": [1, 1, 1, 4], "done": [0, 0, 1, 1]})
    >>> steps.select(tj.geometric_cumsum("cost", 0.5))["cost"].to_list()
    [1.75, 1.5, 1.0, 4.0]
    """
    sums = _sums("x", x, Discount.of(ratio, "ratio"), mask)
    return sums.alias(x if isinstance(x, str) else x.meta.output_name())


def returns(
    gamma: Gamma,
    *,
    reward: Column = "reward",
    bootstrap: bool = False,
    value: Column = "value",
    final_value: Column | None = None,
    mask: Column | None = None,
) -> pl.Expr:
    """`returns`: G[t] = reward[t] + γ·G[t+1], to the episode's last row. `bootstrap` adds γ·V' there.

    Without `bootstrap`, it says how many episodes are cut off before their end, since their sums are partial. The
    other arguments are those of `gae`.

    >>> steps = pl.DataFrame({"reward": [1, 0, 4], "done": [0, 0, 1], "chosen": [True, False, True]})
    >>> steps.select(tj.returns(0.5))["returns"].to_list()
    [2.0, 2.0, 4.0]
    >>> steps.select(tj.returns(0.5, mask="chosen"))["returns"].to_list()
    [3.0, None, 4.0]
    """
    if not bootstrap:
        return _sums("reward", reward, Discount.of(gamma), mask).alias("returns")
    fill, columns = partial(_fill_sums, of="reward"), _valued(reward, value, final_value, mask)
    return _estimator(fill, Discount.of(gamma), columns, needs=("reward",)).alias("returns")


def partial_returns(gamma: Gamma, *, reward: Column = "reward") -> pl.Expr:
    """`returns`, for a caller who expects episodes to be cut off and deals with them."""
    return _sums("reward", reward, Discount.of(gamma), None, expects_cuts=True).alias("returns")


def td_error(
    gamma: Gamma,
    *,
    reward: Column = "reward",
    value: Column = "value",
    final_value: Column | None = None,
    mask: Column | None = None,
) -> pl.Expr:
    """`td_error`: δ[t] = reward[t] + γ·V'[t] − value[t]. V' and the arguments are as in `gae`.

    >>> steps = pl.DataFrame({"reward": [1, 1], "value": [0, 2], "done": [0, 1]})
    >>> steps.select(tj.td_error(0.5))["td_error"].to_list()
    [2.0, -1.0]
    """
    return gae(gamma, 0, reward=reward, value=value, final_value=final_value, mask=mask).alias("td_error")


def gae(
    gamma: Gamma,
    lam: float,
    *,
    reward: Column = "reward",
    value: Column = "value",
    final_value: Column | None = None,
    mask: Column | None = None,
) -> pl.Expr:
    """`advantage`: A[t] = δ[t] + γ·λ·A[t+1], where δ[t] = reward[t] + γ·V'[t] − value[t] (arXiv 1506.02438).

    It finds the episodes itself, and the result is Float64, aligned with the rows. V' is the next row's `value`. It is
    0 after a termination, and `final_value` where an episode is truncated, unfinished or cut by a training batch.

    `gamma` is a number, a column with a discount for each step, or a list, which gives an Array. `reward`, `value` and
    `final_value` are columns' names or expressions. So is `mask`, which is true on the rows that the policy chose. The
    other rows are passed over without discounting, and get null. Their rewards go to the last chosen row before them.

    >>> steps = pl.DataFrame({"reward": [1, 1], "value": [0, 2], "done": [0, 1]})
    >>> steps.select(tj.gae(0.5, 0.5))["advantage"].to_list()
    [1.75, -1.0]
    """
    fill = partial(_fill_gae, lam=require_between("lam", lam, 0, 1))
    return _estimator(fill, Discount.of(gamma), _valued(reward, value, final_value, mask)).alias("advantage")


def lambda_returns(
    gamma: Gamma,
    lam: float,
    *,
    reward: Column = "reward",
    value: Column = "value",
    final_value: Column | None = None,
    mask: Column | None = None,
) -> pl.Expr:
    """`lambda_returns`: `gae` + value, which SB3 and CleanRL call "returns". The arguments are those of `gae`.

    >>> steps = pl.DataFrame({"reward": [1, 1], "value": [0, 0], "truncated": [0, 1], "final_value": [None, 20]})
    >>> steps.select(tj.lambda_returns(0.9, 1).round(2))["lambda_returns"].to_list()
    [18.1, 19.0]
    """
    lam = require_between("lam", lam, 0, 1)

    def fill(segments: Segments, out: Floats) -> None:
        _fill_gae(segments, out, lam=lam)
        out += segments.columns["value"]

    return _estimator(fill, Discount.of(gamma), _valued(reward, value, final_value, mask)).alias("lambda_returns")


def nstep_returns(
    n: int,
    gamma: Gamma,
    *,
    reward: Column = "reward",
    value: Column = "value",
    final_value: Column | None = None,
    mask: Column | None = None,
) -> pl.Expr:
    """`nstep_returns`: the discounted sum of the next `n` rewards, plus γⁿ·V' of the last; fewer at a segment's end.

    V' and the other arguments are as in `gae`. With a `mask`, `n` counts chosen rows.

    >>> steps = pl.DataFrame({"reward": [1, 1, 1], "value": [8, 8, 8], "done": [0, 0, 1]})
    >>> steps.select(tj.nstep_returns(2, 0.5))["nstep_returns"].to_list()
    [3.5, 1.5, 1.0]
    """
    n = require_whole("n", n)

    def fill(segments: Segments, out: Floats) -> None:
        for value, ahead, discount, (sums,) in _each_discount(segments, out):
            rewards = segments.columns["reward"]
            nstep_segments(rewards, value[1:], segments.stops, ahead, discount, min(n, len(out)), sums)

    return _estimator(fill, Discount.of(gamma), _valued(reward, value, final_value, mask)).alias("nstep_returns")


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
    mask: Column | None = None,
) -> pl.Expr:
    """`vtrace`: a Struct of `value_target` and `advantage`, for training a policy on steps that another one took.

    With w = exp(target_logprob − logprob), ρ = min(rho_max, w) and c = λ·min(c_max, w) (arXiv 1802.01561):
    e[t] = ρ[t]·δ[t] + γ·c[t]·e[t+1]. The value target is value + e, and the advantage is ρ[t]·(δ[t] + γ·λ·e[t+1]).
    δ and the other arguments are as in `gae`.

    >>> steps = pl.DataFrame({"reward": [1, 4], "value": 0, "done": [0, 1], "logprob": np.log([0.5, 0.5])})
    >>> steps = steps.with_columns(target_logprob=np.log([0.5, 0.25]))
    >>> steps.select(tj.vtrace(1)).unnest("vtrace")["value_target"].round(2).to_list()
    [3.0, 2.0]
    """
    discount, lam = Discount.of(gamma), require_between("lam", lam, 0, 1)
    caps = arrays.require_cap("rho_max", rho_max), arrays.require_cap("c_max", c_max)

    def fill(segments: Segments, *outs: Floats) -> None:
        given = segments.columns
        with np.errstate(invalid="ignore"):
            ratio = arrays.importance_ratio(np.subtract(given["target_logprob"], given["logprob"], dtype=np.float64))
        for own, ahead, discounts, results in _each_discount(segments, *outs):
            vtrace_segments(
                given["reward"], own, own[1:], ratio, segments.stops, ahead, discounts, lam, *caps, *results
            )

    def compute(inputs: Inputs) -> pl.Series:
        both = scan_segments(inputs, fill, discount, needs=("reward", "value", "logprob", "target_logprob"), outputs=2)
        return pl.DataFrame(dict(zip(arrays.VTrace._fields, both, strict=True))).to_struct()

    columns = _valued(reward, value, final_value, mask) | {"logprob": logprob, "target_logprob": target_logprob}
    dtype = pl.Struct(dict.fromkeys(arrays.VTrace._fields, discount.dtype))
    return over_episodes(compute, dtype, columns | {"gamma": discount.column}, also=["iteration"]).alias("vtrace")


def _valued(reward: Column, value: Column, final_value: Column | None, mask: Column | None) -> dict[str, Column | None]:
    if final_value is None and is_column(value, "value"):
        final_value = "final_value"
    return {"reward": reward, "value": value, "final_value": final_value, "mask": mask}


def _estimator(
    fill: Callable[[Segments, Floats], None],
    discount: Discount,
    columns: dict[str, Column | None],
    *,
    needs: tuple[str, ...] = ("reward", "value"),
) -> pl.Expr:
    def compute(inputs: Inputs) -> pl.Series:
        return scan_segments(inputs, fill, discount, needs=needs)[0]

    also = ["iteration"] if "value" in needs else []
    return over_episodes(compute, discount.dtype, columns | {discount.name: discount.column}, also=also)


def _sums(
    argument: str, column: Column, discount: Discount, mask: Column | None, *, expects_cuts: bool = False
) -> pl.Expr:
    def compute(inputs: Inputs) -> pl.Series:
        (sums,) = scan_segments(inputs, partial(_fill_sums, of=argument), discount, needs=(argument,), bootstrap=False)
        if not expects_cuts:
            doubt_partial_sums(inputs)
        return sums

    columns = {argument: column, discount.name: discount.column, "mask": mask}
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


def _each_discount(segments: Segments, *outs: Floats) -> Iterator[tuple[Floats, Floats, Floats, list[Floats]]]:
    """For each discount: its head's `value` and `ahead`, its `gamma`, and its column of each of `outs`."""
    value = segments.columns["value"]
    for column, gamma in enumerate(segments.gamma.T):
        head = min(column, value.shape[1] - 1)
        yield frozen(value[:, head]), frozen(segments.ahead[:, head]), frozen(gamma), [out[:, column] for out in outs]
