"""What `recompute` asks of an estimator, and the built-in ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import polars as pl

from trajframe.estimators import expressions


@dataclass(frozen=True)
class Estimator(ABC):
    """A way to compute `columns` from a run's steps. `returns` is computed for every estimator.

    `parameters` names the fields besides γ that shape the result, for the footer to record. An estimator that
    `is_off_policy` can also read `logprob` and `target_logprob`.
    """

    columns: ClassVar[tuple[str, ...]]
    parameters: ClassVar[tuple[str, ...]] = ()
    needs_values: ClassVar[bool] = True
    is_off_policy: ClassVar[bool] = False

    gamma: float | list[float]
    lam: float
    n: int
    rho_max: float
    c_max: float

    @abstractmethod
    def estimates(self, **inputs: Any) -> list[pl.Expr]:
        """Expressions over whole episodes. `inputs` are `reward`, `value` and `final_value`, as in `tj.gae`."""

    def derived(self, value: pl.Expr) -> dict[str, pl.Expr]:
        """Those of `columns` that follow, row by row, from the `estimates`, `returns` and `value`."""
        return {}

    @property
    def largest_trace(self) -> float:
        """The largest factor, besides γ, by which a result weighs the next step's."""
        return 1


class GAE(Estimator):
    columns = ("advantage", "returns", "lambda_returns")
    parameters = ("lam",)

    def estimates(self, **inputs: Any) -> list[pl.Expr]:
        return [expressions.gae(self.gamma, self.lam, **inputs)]

    def derived(self, value: pl.Expr) -> dict[str, pl.Expr]:
        return {"lambda_returns": pl.col("advantage") + value}


class TDError(Estimator):
    columns = ("advantage", "returns", "td_error")

    def estimates(self, **inputs: Any) -> list[pl.Expr]:
        return [expressions.gae(self.gamma, 0, **inputs)]

    def derived(self, value: pl.Expr) -> dict[str, pl.Expr]:
        return {"td_error": pl.col("advantage")}


class NStep(Estimator):
    columns = ("advantage", "returns", "nstep_returns")
    parameters = ("n",)

    def estimates(self, **inputs: Any) -> list[pl.Expr]:
        return [expressions.nstep_returns(self.n, self.gamma, **inputs)]

    def derived(self, value: pl.Expr) -> dict[str, pl.Expr]:
        return {"advantage": pl.col("nstep_returns") - value}


class VTraceTargets(Estimator):
    columns = ("advantage", "returns", "value_target")
    parameters = ("lam", "rho_max", "c_max")
    is_off_policy = True

    def estimates(self, **inputs: Any) -> list[pl.Expr]:
        return [expressions.vtrace(self.gamma, lam=self.lam, rho_max=self.rho_max, c_max=self.c_max, **inputs)]

    def derived(self, value: pl.Expr) -> dict[str, pl.Expr]:
        return {name: pl.col("vtrace").struct.field(name) for name in ("advantage", "value_target")}

    @property
    def largest_trace(self) -> float:
        return max(1, self.c_max * self.lam)


class Returns(Estimator):
    columns = ("returns",)
    needs_values = False

    def estimates(self, **inputs: Any) -> list[pl.Expr]:
        return []
