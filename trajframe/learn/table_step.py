"""`trpo_step`: one update from the columns of a steps table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError
from trajframe.estimators.expressions import gae, vtrace
from trajframe.kernels.types import Floats
from trajframe.learn.algorithms.reuse import effective_share, weigh
from trajframe.learn.algorithms.trpo import natural_step
from trajframe.learn.settings import Settings
from trajframe.learn.shards import Shard, Shards
from trajframe.learn.surrogate import StepReport
from trajframe.nets.features import encode
from trajframe.nets.masks import MASK_COLUMN
from trajframe.nets.policy import Policy
from trajframe.rollout.scoring import has_masks, stored_masks
from trajframe.table import arrow
from trajframe.table.spaces import as_batch
from trajframe.workers.threads import one_blas_thread

TableLike: TypeAlias = pl.DataFrame | pl.LazyFrame | pa.Table | Mapping[str, Any]


def trpo_step(
    policy: Policy,
    batch: TableLike | Sequence[TableLike],
    *,
    max_kl: float = Settings.max_kl,
    cg_iterations: int = Settings.cg_iterations,
    cg_damping: float = Settings.cg_damping,
    entropy_bonus: float = Settings.entropy_bonus,
    fisher_subsample: int = Settings.fisher_subsample,
    gamma: float = Settings.gamma,
    lam: float = Settings.lam,
    off_policy: bool = False,
    ratio_cap: float = Settings.ratio_cap,
    min_ess: float = Settings.min_ess,
) -> tuple[Policy, StepReport]:
    """One trust-region update on `state`, `action`, `logprob` and `advantage`, from a table or several.

    Advantages are standardised over all the rows. A table without them gets GAE's, at `gamma` and `lam`. The new
    policy's parameters are finite: where no step is safe it is `policy` itself, and the report's `outcome` says why.

    A batch whose `logprob` is not this policy's is refused. With `off_policy`, its rows are weighted by their
    probability ratio, up to `ratio_cap`; missing advantages are then V-trace's; and no step is taken if the effective
    sample size is under `min_ess` of the rows. The trust region is always centred on `policy`.

    `max_kl` is the size of the trust region. It and the other keywords mean what they do in `train`.

    >>> from gymnasium.spaces import Box, Discrete
    >>> policy, states, actions = tj.Policy.new(Box(-1, 1, (2,)), Discrete(2)), np.zeros((2, 2)), np.array([0, 1])
    >>> batch = {"state": states, "action": actions, "logprob": policy.logprob(states, actions), "advantage": [0, 1]}
    >>> improved, report = tj.trpo_step(policy, batch, max_kl=0.01)
    >>> report.outcome, bool(improved.probabilities(states)[0, 1] > 0.5)
    ('accepted', True)
    """
    settings = Settings(
        max_kl=max_kl,
        cg_iterations=cg_iterations,
        cg_damping=cg_damping,
        entropy_bonus=entropy_bonus,
        fisher_subsample=fisher_subsample,
        gamma=gamma,
        lam=lam,
        ratio_cap=ratio_cap,
        min_ess=min_ess,
    )
    if not isinstance(policy, Policy):
        raise TrajframeError(f"trpo_step takes a Policy first, not {type(policy).__name__}. See tj.Policy.load.")
    tables = [table for table in map(_frame, batch if isinstance(batch, Sequence) else [batch]) if table.height]
    if not tables:
        raise TrajframeError("the batch has no rows.")
    pieces = [_shard(policy, table) for table in tables]
    shards = Shards.here(pieces)
    with one_blas_thread():
        drift = float(np.max([shard.bind(policy) for shard in pieces]))
        if not np.isfinite(drift):
            raise TrajframeError("state or action has NaN or infinity. Filter out those episodes.")
        if drift > policy.logprob_tolerance and not off_policy:
            raise TrajframeError(
                f"the batch's logprob is not this policy's: they differ by up to {drift:.3g}, and rounding explains "
                f"{policy.logprob_tolerance:.1g}. A step on another policy's batch would go the wrong way. Use the "
                "policy that acted, as tj.Policy.load(run, iteration=N) on that iteration's rows, or pass "
                "off_policy=True to weigh the rows by importance."
            )
        share = effective_share(shards.sum(weigh, ratio_cap)) if off_policy else 1.0
        if share < min_ess or not share:
            entropy = shards.sum(Shard.total_entropy) / shards.sum(len)
            updated, report = policy, StepReport("effective sample size too small", entropy=entropy)
        else:
            for shard, table in zip(pieces, tables, strict=True):
                shard.advantage = _advantage(shard, table, settings)
            updated, report = natural_step(policy, shards, settings)
    return updated, replace(report, logprob_drift=drift, effective_sample_size=share)


def _frame(table: TableLike) -> pl.DataFrame:
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    if not isinstance(table, pl.DataFrame | pa.Table | Mapping):
        raise TrajframeError(f"a batch is a polars or Arrow table, or several, not {type(table).__name__}.")
    return pl.DataFrame(table)


def _numbers(table: pl.DataFrame, name: str) -> Floats:
    values = arrow.to_numpy(table[name].to_arrow(), name)
    if not np.isfinite(values).all():
        raise TrajframeError(f"{name} has NaN or infinity. Filter out those episodes.")
    return values.reshape(table.height, -1)


def _shard(policy: Policy, table: pl.DataFrame) -> Shard:
    needed = ["state", "action", "logprob", *([] if {"reward", "value"} <= set(table.columns) else ["advantage"])]
    if missing := [name for name in needed if name not in table.columns]:
        raise TrajframeError(
            f"the batch has no {missing[0]} column. trpo_step needs state, action, logprob, advantage."
        )
    if table["logprob"].null_count():
        raise TrajframeError("logprob has nulls, as when actions were random. TRPO needs the acting policy's logprobs.")
    if (logprob := _numbers(table, "logprob")).shape[1] != 1:
        raise TrajframeError("logprob must be one number a row. Sum it over the action's entries.")
    features = encode(policy.observation_space, as_batch(policy.observation_space, table["state"], "state"))
    is_masked = has_masks(table.schema, is_expected=policy.action_mask is not None)
    masks = stored_masks(policy.action_space, table[MASK_COLUMN]) if is_masked else None
    return Shard(features, policy.coordinates(table["action"]), logprob[:, 0], masks)


def _advantage(shard: Shard, table: pl.DataFrame, settings: Settings) -> Floats:
    """Not yet weighted by importance."""
    if "advantage" in table.columns:
        return _numbers(table, "advantage").astype(np.float64, copy=False)
    if shard.weight is None:
        return _numbers(table.select(gae(settings.gamma, settings.lam)), "advantage")
    estimate = vtrace(settings.gamma, target_logprob="target_logprob", lam=settings.lam).struct.field("advantage")
    weighted = _numbers(table.with_columns(target_logprob=shard.current_logprob).select(estimate), "advantage")
    rho = np.minimum(shard.weight, 1)[:, None]
    unweighted: Floats = np.divide(weighted, rho, out=np.zeros_like(weighted), where=rho > 0)
    return unweighted
