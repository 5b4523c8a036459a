"""What `recompute` adds to a table of one run's steps."""

import hashlib
import math
import pkgutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.estimators import expressions
from trajframe.jobs.recompute.estimators import Estimator
from trajframe.jobs.recompute.known import ESTIMATORS
from trajframe.table.endings import what_follows
from trajframe.table.episode_index import BOUNDARY_COLUMNS, find_episodes

if TYPE_CHECKING:
    from trajframe.nets.critic import Critic
    from trajframe.nets.policy import Policy
    from trajframe.rollout.behaviors import FunctionCritic

_VALUES = ("value", "final_value", "value_heads", "final_value_heads")
_FOR_EVER = 2**40
_IDENTIFYING_ROWS = 256


class Estimates(NamedTuple):
    """New and replaced columns, and how many episodes had no final value to bootstrap from."""

    columns: pl.DataFrame
    stand_ins: int


@dataclass(frozen=True)
class AdvantageSettings:
    """One run's settings. `heads` says which of the value heads belongs to each γ, where there is one for each."""

    estimator: str
    gammas: tuple[float, ...]
    is_list: bool
    lam: float
    n: int
    rho_max: float
    c_max: float
    reward: str
    normalize: bool
    critic: "Critic | FunctionCritic | None" = None
    policy: "Policy | None" = None
    heads: tuple[int, ...] | None = None

    @property
    def method(self) -> type[Estimator]:
        """The class that `estimator` names."""
        return _estimator_class(self.estimator)

    def _configured_method(self) -> Estimator:
        return self.method(self._gamma, self.lam, self.n, self.rho_max, self.c_max)

    @property
    def record(self) -> dict[str, Any]:
        """The settings that shape the output, as the footer records them."""
        return {
            "estimator": self.estimator,
            "gamma": self._gamma,
            **{name: getattr(self, name) for name in self.method.parameters},
            "reward": self.reward,
            "normalize": self.normalize,
        }

    @property
    def horizon(self) -> int:
        """How many steps ahead a result depends on: those beyond weigh under 1e-30, far below float64's rounding."""
        decay = max(self.gammas) * self._configured_method().largest_trace
        return _FOR_EVER if not decay < 1 else 1 + math.ceil(math.log(1e-30) / math.log(max(decay, 1e-30)))

    @property
    def inputs(self) -> list[str]:
        names = [*BOUNDARY_COLUMNS, "iteration", self.reward, *_VALUES]
        if self.method.is_off_policy:
            names += ["logprob", "target_logprob"]
        names += ["state", "final_state"] if self.critic else []
        return list(dict.fromkeys([*names, *(["state", "action", "action_mask"] if self.policy else [])]))

    def outdated(self, columns: Collection[str], *, has_earlier_policy: bool) -> list[str]:
        """Those of a run's `columns` that other settings made, and that these would not replace."""
        stale = {column for name in ESTIMATORS for column in _estimator_class(name).columns} - set(self.method.columns)
        if self.critic is not None and len(self.critic.gammas) <= 1:
            stale |= set(_VALUES[2:])
        if has_earlier_policy and not self.method.is_off_policy:
            stale.add("target_logprob")
        return [name for name in columns if name in stale and name != self.reward]

    def estimate(self, steps: pa.Table, context: Sequence[pl.DataFrame] = ()) -> Estimates:
        """For the rows of `steps`, whose episodes go on in `context`."""
        names = [name for name in self.inputs if name in steps.column_names and name != "run"]
        table = pl.DataFrame(pl.from_arrow(steps.select(names), rechunk=False))
        if context:
            others = [other.select(name for name in names if name in other) for other in context]
            table = pl.concat([table, *others], how="diagonal_relaxed")
        if steps.num_rows:
            table = table.with_columns(run=pl.repeat(steps["run"][0].as_py(), pl.len()))
        table, relabelled = self._relabel(table)
        method, stand_ins = self._configured_method(), 0
        if method.needs_values:
            table, stand_ins = self._with_ends(table, steps.num_rows)
        value, returns = pl.col("_value"), expressions.partial_returns(self._gamma, reward=self.reward)
        estimates = method.estimates(reward=self.reward, value=value, final_value=pl.col("_final"))
        table = table.with_columns(returns, *estimates).head(steps.num_rows).with_columns(**method.derived(value))
        return Estimates(table.select(*relabelled, *method.columns), stand_ins)

    def _relabel(self, table: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
        if self.critic is None and self.policy is None:
            return table, []
        from trajframe.offline.relabel import with_logprobs, with_values

        changed: list[str] = []
        if self.critic is not None:
            table = with_values(table, self.critic)
            changed += _VALUES if len(self.critic.gammas) > 1 else _VALUES[:2]
        if self.policy is not None:
            table = with_logprobs(table, self.policy)
            changed.append("target_logprob")
        return table, changed

    def _with_ends(self, table: pl.DataFrame, own_rows: int) -> tuple[pl.DataFrame, int]:
        """With `_value` and `_final`. The last value stands in here, to be counted once for the run and not by file."""
        value, final = pl.col("value"), pl.col("final_value")
        if self.heads is not None:
            lists = (pl.col(name).cast(pl.List(pl.Float32)).list for name in _VALUES[2:])
            value, final = (each.gather([*self.heads]) if self.is_list else each.get(self.heads[0]) for each in lists)
        table = table.with_columns(_value=value, _final=final)
        index = find_episodes(table.to_dict(), len(table))
        rows = index.source_rows(index.last_rows)
        endings = what_follows(index.terminated, table["_final"], rows)
        if len(rows := rows[endings.lacks_final]):
            stands_in = pl.int_range(pl.len()).is_in(rows.tolist())
            table = table.with_columns(_final=pl.when(stands_in).then("_value").otherwise("_final"))
        if self.heads is not None and self.is_list:
            table = table.with_columns(pl.col("_value").list.to_array(len(self.heads)))
        return table, int(np.count_nonzero(rows < own_rows))

    @property
    def _gamma(self) -> float | list[float]:
        return list(self.gammas) if self.is_list else self.gammas[0]


def _estimator_class(name: str) -> type[Estimator]:
    found: type[Estimator] = pkgutil.resolve_name(f"trajframe.jobs.recompute.{ESTIMATORS[name]}")
    return found


def critic_digest(critic: "Critic | FunctionCritic", steps: pl.LazyFrame) -> str:
    """Equal for two critics exactly when their numbers are. A function is known by its values of the first `steps`."""
    from trajframe.nets.critic import Critic
    from trajframe.offline.relabel import with_values

    if not isinstance(critic, Critic):
        values = with_values(steps.head(_IDENTIFYING_ROWS).collect(), critic)["value"]
        return hashlib.sha256(values.to_numpy().tobytes()).hexdigest()[:16]
    numbers = (
        critic.network.parameters,
        critic.scale,
        critic.shift,
        critic.normalizer.mean,
        critic.normalizer.variance,
    )
    return hashlib.sha256(b"".join(part.tobytes() for part in numbers)).hexdigest()[:16]
