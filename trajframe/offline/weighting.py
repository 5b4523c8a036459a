"""Per-decision importance sampling (Precup, Sutton and Singh 2000) and its doubly robust form (arXiv 1511.03722).

With w[t] the product of π/μ up to step t, and w[−1] = 1, each is a mean over complete episodes:

    plain           Σ γᵗ·w[t]·r[t]
    weighted        the same, with w[t] divided by its mean over all episodes; one that has ended keeps its last weight
    doubly robust   Σ γᵗ·(w[t]·(r[t] − Q[t]) + w[t−1]·V[t])
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from trajframe.kernels.types import Floats, Integers
from trajframe.offline.intervals import Measured, mean_of
from trajframe.offline.transitions import Transitions

# Steps whose discount is below this hardly count, so their weights are not held against an estimate.
_LEAST_DISCOUNT = 0.01
LEAST_EFFECTIVE_EPISODES = 30
# Above this, a mean of the weights settles too slowly to be trusted.
_MOST_TAIL_INDEX = 0.7
_MOST_STANDARD_ERRORS = 2.5
# How far the rounding of stored logprobs may move a weight.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Weights:
    """The `counted_rows` of `steps`, with log w[t] for each. Products would overflow, so logarithms are summed."""

    steps: Transitions
    log_weight: Floats

    @classmethod
    def of(cls, steps: Transitions, log_ratios: Floats) -> "Weights":
        rows = steps.counted_rows
        table = pl.DataFrame({"episode": steps.episode[rows], "ratio": log_ratios[rows]})
        return cls(steps, table.select(pl.col("ratio").cum_sum().over("episode")).to_series().to_numpy())

    @cached_property
    def _step(self) -> Integers:
        return self.steps.step[self.steps.counted_rows]

    @cached_property
    def _reward(self) -> Floats:
        return self.steps.reward[self.steps.counted_rows]

    @cached_property
    def _starts(self) -> Integers:
        return np.flatnonzero(self._step == 0)

    @cached_property
    def _lengths(self) -> Integers:
        return np.diff(self._starts, append=len(self._step))

    @cached_property
    def _episode_weights(self) -> Floats:
        """Each episode's log weight, at the last of its steps that matters."""
        matters = self.steps.gamma ** self._step.astype(np.float64) >= _LEAST_DISCOUNT
        return np.asarray(self.log_weight[self._starts + np.add.reduceat(matters, self._starts, dtype=np.int64) - 1])

    @cached_property
    def effective_episodes(self) -> float:
        """(Σw)²/Σw² over episodes."""
        if (largest := self._episode_weights.max()) == -np.inf:
            return 0.0
        weights = np.exp(self._episode_weights - largest)
        return float(weights.sum() ** 2 / np.square(weights).sum())

    @property
    def have_collapsed(self) -> bool:
        return self.effective_episodes < min(LEAST_EFFECTIVE_EPISODES, len(self._starts) / 2)

    @property
    def have_heavy_tail(self) -> bool:
        """By Hill's estimate of k, where the chance of a weight above w falls as w^(−1/k)."""
        ranked = np.sort(self._episode_weights[self._episode_weights > -np.inf])
        count = int(min(len(ranked) / 5, 3 * math.sqrt(len(ranked))))
        return count > 0 and bool(ranked[-count:].mean() - ranked[-count - 1] > _MOST_TAIL_INDEX)

    def mean_if_not_one(self, *, is_plain: bool) -> float | None:
        """The episodes' mean weight, if it is not 1, as it must be where the data cover the policy.

        A gap counts if chance does not explain it, and it could move the estimate by half of a standard error. The
        plain estimate loses the whole return of the episodes that are missing, and the others only its deviation.
        """
        mean, returns = mean_of(np.exp(self._episode_weights)), behavior_returns(self.steps)
        harmless = min(0.5 / math.sqrt(len(returns)), 0.1)
        if is_plain and returns.any():
            harmless *= returns.std() / math.sqrt(np.square(returns).mean())
        by_chance = _MOST_STANDARD_ERRORS * mean.error
        return None if abs(mean.value - 1) <= max(_ROUNDING, harmless, by_chance) else mean.value

    def plain(self) -> Measured:
        return self._mean(self._discounted(self.log_weight) * self._reward)

    def doubly_robust(self, q: Floats, v: Floats) -> Measured:
        before = np.where(self._step == 0, 0, np.roll(self.log_weight, 1))
        return self._mean(self._discounted(self.log_weight) * (self._reward - q) + self._discounted(before) * v)

    def weighted(self) -> Measured:
        """The weighted estimate. Its error is by the delta method, from how much each episode moves it."""
        step, lengths, longest = self._step, self._lengths, int(self._lengths.max())
        last = self.log_weight[self._starts + lengths - 1]
        running, ending = np.full(longest, -np.inf), np.full(longest + 1, -np.inf)
        np.logaddexp.at(running, step, self.log_weight)
        np.logaddexp.at(ending, lengths, last)
        log_total = np.logaddexp(running, np.logaddexp.accumulate(ending)[:longest])
        log_total[log_total == -np.inf] = 0  # no episode is left, and every share is 0
        share = self._discounted(self.log_weight - log_total[step])
        discounted_mean = np.bincount(step, share * self._reward)
        mean = np.bincount(step, np.exp(self.log_weight - log_total[step]) * self._reward)
        influence = np.add.reduceat(share * (self._reward - mean[step]), self._starts)
        # After its end an episode earns 0, which is below or above each later mean.
        for sign in (1, -1):
            terms = np.append(np.log(np.maximum(sign * discounted_mean, 0)) - log_total, -np.inf)
            influence -= sign * np.exp(last + np.logaddexp.accumulate(terms[::-1])[::-1][lengths])
        return self._widened(float(discounted_mean.sum()), mean_of(influence * len(lengths)).error)

    def _discounted(self, log_weight: Floats) -> Floats:
        log_discount = np.where(self._step > 0, self._step * np.log(self.steps.gamma), 0)
        return np.asarray(np.exp(log_weight + log_discount))

    def _mean(self, terms: Floats) -> Measured:
        mean = mean_of(np.add.reduceat(terms, self._starts))
        return self._widened(mean.value, mean.error)

    def _widened(self, value: float, error: float) -> Measured:
        """`value`, with an error at least that of the effective episodes' returns if the weights have collapsed.

        The few episodes that then carry all the weight would understate the spread.
        """
        if self.have_collapsed:
            spread = mean_of(behavior_returns(self.steps)).error * math.sqrt(len(self._starts))
            error = max(error, spread / math.sqrt(max(self.effective_episodes, 1)))
        return Measured(value, error, max(self.effective_episodes - 1, 1))


def behavior_returns(steps: Transitions) -> Floats:
    """The discounted return of each complete episode."""
    step, reward = steps.step[steps.counted_rows], steps.reward[steps.counted_rows]
    return np.add.reduceat(steps.gamma ** step.astype(np.float64) * reward, np.flatnonzero(step == 0))
