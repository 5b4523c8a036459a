"""Advantages that need no critic: each episode's total against those of the other attempts at its problem."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError, require_between
from trajframe.estimators import doubts
from trajframe.estimators.arguments import Column, Inputs, is_column, over_episodes
from trajframe.estimators.segments import cut_off_rows, read_mask, read_rewards, where_chosen
from trajframe.kernels.types import Floats
from trajframe.table.boundaries import NullColumn
from trajframe.table.flags import FLAGS
from trajframe.table.numbering import Numbers, number_rows

METHODS = ("grpo", "mean", "rloo")


def group_advantage(
    by: Column | Sequence[Column],
    *,
    reward: Column = "reward",
    method: str = "grpo",
    eps: float = 1e-6,
    mask: Column | None = None,
) -> pl.Expr:
    """`advantage`: how an episode's total reward R compares with those of its group, on each of the episode's rows.

    `by` is a column's name, an expression or a list of them. It is read on each episode's first row, so `"state"`
    groups by start state. Each episode counts once, however many rows it has. With m and s the mean and the sample
    deviation of a group's n totals, `method` is one of:

    - "grpo": (R − m) / (s + eps) (arXiv 2402.03300)
    - "mean": R − m (arXiv 2503.20783)
    - "rloo": R minus the mean of the others, which is (R − m)·n / (n − 1) (arXiv 2402.14740)

    A group of one, or of equal totals, gets exactly 0. Rows that are false in `mask` get null, and their rewards count.

    >>> steps = pl.DataFrame({"prompt": list("aaab"), "episode": [0, 0, 1, 2], "reward": [0, 1, 0, 5]})
    >>> steps.select(tj.group_advantage("prompt", method="mean"))["advantage"].to_list()
    [0.5, 0.5, -0.5, 0.0]
    """
    if method not in METHODS:
        raise TrajframeError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    eps = require_between("eps", eps, 0)
    listed: Sequence[Any] = by if isinstance(by, list | tuple) else [by]
    if not listed or not all(isinstance(each, str | pl.Expr) for each in listed):
        raise TrajframeError(f"by must be a column's name, an expression or a list of them, not {by!r}.")
    keys = {f"by[{place}]" if len(listed) > 1 else "by": each for place, each in enumerate(listed)}

    def compute(inputs: Inputs) -> pl.Series:
        if not inputs.length:
            return pl.Series(dtype=pl.Float64)
        if not inputs.boundaries.keys() & {"episode", "step", *FLAGS}:
            raise TrajframeError(
                "group_advantage needs an episode, step or done column to tell the attempts apart. "
                "If each row is a whole attempt, add one with steps.with_columns(done=True)."
            )
        index, chosen = inputs.index, read_mask(inputs)
        with np.errstate(invalid="ignore", over="ignore"):  # a total that is not finite makes its own group NaN
            totals = np.add.reduceat(index.arrange(read_rewards(inputs, "reward", chosen)), index.first_rows)
            columns = [_on_first_rows(inputs, name, may_change=is_column(key, "state")) for name, key in keys.items()]
            advantages = _against_group(totals, number_rows(pl.DataFrame(columns)), method, eps)
        _doubt_partial_totals(inputs)
        return where_chosen(pl.Series(index.restore(np.repeat(advantages, index.lengths))), chosen)

    return over_episodes(compute, pl.Float64(), {**keys, "reward": reward, "mask": mask}).alias("advantage")


def _on_first_rows(inputs: Inputs, argument: str, *, may_change: bool) -> pl.Series:
    column, index = inputs[argument], inputs.index
    firsts = column.gather(index.source_rows(index.first_rows))
    if firsts.has_nulls():
        label = f"{inputs.labels[argument]}, which is read on each episode's first row,"
        raise NullColumn.of(label, firsts, "Fill it, or filter out those episodes")
    if not may_change:
        episodes = index.restore(np.repeat(np.arange(len(firsts)), index.lengths))
        differs = (column.is_not_null() & column.ne_missing(firsts.gather(episodes))).to_numpy()
        inputs.doubt(doubts.group_changes, index.last_rows[np.unique(episodes[differs])])
    return firsts


def _against_group(totals: Floats, groups: Numbers, method: str, eps: float) -> Floats:
    # Summing in order of size makes the last bits independent of the rows' order.
    order, sizes = np.lexsort((totals, groups)), np.bincount(groups)
    starts, size = np.cumsum(sizes) - sizes, sizes[groups]

    def group_sum(numbers: Floats) -> Floats:
        return np.add.reduceat(numbers[order], starts)[groups]

    # Measured from the group's least, equal totals are exactly 0, which their rounded mean might not be.
    above_least = totals - totals[order[starts]][groups]
    centered: Floats = above_least - group_sum(above_least) / size
    if method == "mean":
        return centered
    others = np.maximum(size - 1, 1)
    if method == "rloo":
        return cast(Floats, centered * size / others)
    spread = np.sqrt(group_sum(centered**2) / others) + eps
    return cast(Floats, centered / np.where(spread == 0, 1, spread))


def _doubt_partial_totals(inputs: Inputs) -> None:
    index = inputs.index
    inputs.doubt(doubts.totals_partial, cut_off_rows(inputs))
    if "step" in inputs.boundaries:
        first_steps = inputs.boundaries["step"].gather(index.source_rows(index.first_rows)).to_numpy()
        # Other people's tables may count their steps from 1.
        inputs.doubt(doubts.totals_partial, index.last_rows[first_steps > min(first_steps.min(), 1)])
