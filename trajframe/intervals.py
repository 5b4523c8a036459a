"""How a confidence interval is made from scores, and when it is withheld. benchmarks/coverage.py measures each one.

Scores come as `Strata`: an array for each environment. The environments are fixed, so only the spread within each is
uncertain. Nothing is resampled.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np

from trajframe.kernels.types import Floats

Strata: TypeAlias = Sequence[Floats]

# A sample that lacks its distribution's tail understates the mean, the spread and the skew at once. With the
# Cornish-Fisher term as it stands, the interval of ten lognormal scores holds 88% of the time.
_SKEW_ALLOWANCE, _MOST_FURTHER = 3, 1.5
# A handful of scores hardly shows its skew at all. This, over their number, is the share by which the tails shrink.
_UNSEEN_SKEW = 0.4
# The errors of a sample's quantiles partly cancel in their average: it keeps 0.85 of them for normal scores, and all
# of them for scores with two values.
_SHARE_OF_RANK_ERROR = 0.88


class Interval(NamedTuple):
    """`low` and `high` are None if the interval is withheld, and `reason` then says why."""

    low: float | None
    high: float | None
    reason: str | None = None

    def within(self, least: float, most: float) -> "Interval":
        if self.low is None or self.high is None:
            return self
        return Interval(max(self.low, least), min(self.high, most))


TOO_FEW = Interval(None, None, "it takes two scores or more in each environment")
NO_SPREAD = Interval(None, None, "the scores are all equal, which does not show how far another could differ")


def mean_interval(strata: Strata, confidence: float) -> Interval:
    """For the pooled scores' mean: Student's t, reaching further on the side of the longer tail.

    Scores of 0 and 1 get `rate_interval`.
    """
    if min(map(len, strata)) < 2:
        return TOO_FEW
    if not np.isfinite(scores := np.concatenate(strata)).all():
        return Interval(None, None, "some scores are not finite")
    if is_rate(scores):
        return Interval(*rate_interval(scores, confidence))
    return _skewed_t(strata, confidence)


def _skewed_t(strata: Strata, confidence: float) -> Interval:
    if not any(map(np.ptp, strata)):
        return NO_SPREAD
    scores = np.concatenate(strata)
    deviation, freedom = _deviation_of_sum(strata, [len(each) - 1 for each in strata])
    skew = sum(
        (((each - each.mean()) / deviation) ** 3).sum() * len(each) ** 2 / ((len(each) - 1) * (len(each) - 2))
        for each in strata
        if len(each) > 2
    )
    t = t_quantile(1 - (1 - confidence) / 2 * (1 - _UNSEEN_SKEW / len(scores)), freedom)
    further = float(np.clip(_SKEW_ALLOWANCE * skew * (2 * t**2 + 1) / 6, -_MOST_FURTHER * t, _MOST_FURTHER * t))
    mean, error = float(scores.mean()), deviation / len(scores)
    return Interval(mean - error * (t + max(-further, 0)), mean + error * (t + max(further, 0)))


def _deviation_of_sum(strata: Strata, freedoms: Sequence[float]) -> tuple[float, float]:
    """The standard deviation of the sum of all scores, and its degrees of freedom by Welch's rule."""
    parts = np.array([len(each) * each.var(ddof=1) for each in strata])
    if not (variance := float(parts.sum())):
        return 0, 1
    return math.sqrt(variance), float(1 / ((parts / variance) ** 2 / freedoms).sum())


def is_rate(scores: Floats) -> bool:
    return bool(((scores == 0) | (scores == 1)).all())


def rate_interval(outcomes: Floats, confidence: float) -> tuple[float, float]:
    """Wilson's, with Poisson's bound for one or two successes or failures, where Wilson's holds as little as 84%.

    Brown, Cai and DasGupta 2001, "Interval estimation for a binomial proportion".
    """
    trials, z = len(outcomes), t_quantile((1 + confidence) / 2, math.inf)

    def least(count: int) -> float:
        wilson = float(_wilson(np.array(count / trials), trials, -z)) if count else 0.0
        if count == trials:  # the exact bound is the lower one for six trials or fewer
            return min(wilson, float((1 - confidence) ** (1 / trials)))
        if count not in (1, 2):
            return wilson
        # Wilson and Hilferty's cube approximates the quantile of the gamma distribution.
        root = 1 - 1 / (9 * count) - t_quantile(max(confidence, 0.5), math.inf) / (3 * math.sqrt(count))
        return min(wilson, count * max(root, 0) ** 3 / trials)

    successes = int(outcomes.sum())
    return least(successes), 1 - least(trials - successes)


def _wilson(share: Floats, trials: int, z: float) -> Floats:
    """The upper bound of each share, or for a negative `z` the lower."""
    spread: Floats = np.sqrt(share * (1 - share) / trials + (z / (2 * trials)) ** 2)
    return (share + z**2 / (2 * trials) + z * spread) / (1 + z**2 / trials)


def iqm_interval(strata: Strata, confidence: float) -> Interval:
    """For the pooled scores' interquartile mean: Yuen's interval, widened to what their ranks allow.

    Yuen's does not see the trimmed scores, though a second mode among them may belong in the middle half. So the IQM is
    also taken with the share of scores above each gap moved to its Wilson bounds.
    """
    scores = np.sort(np.concatenate(strata))
    count, cut = len(scores), len(scores) // 4
    if min(map(len, strata)) < 2:
        return TOO_FEW
    kept = scores[cut : count - cut]
    estimate = float(kept.mean())
    if is_rate(scores):
        low, high = _in_middle_half(np.array(rate_interval(scores, confidence)))
        return Interval(min(float(low), estimate), max(float(high), estimate))
    if not any(map(np.ptp, strata)):
        return NO_SPREAD
    winsorized = [each.clip(kept[0], kept[-1]) for each in strata]
    freedoms = [min(len(each) * len(kept) / count, len(each) - 1) for each in strata]
    deviation, freedom = _deviation_of_sum(winsorized, freedoms)
    error = deviation * math.sqrt((count - 1) / (count * len(kept) * (len(kept) - 1)))
    reach = error * t_quantile((1 + confidence) / 2, freedom)

    pooled_deviation = _deviation_of_sum([np.concatenate(winsorized)], [1])[0]
    within_strata = min(deviation / pooled_deviation, 1) if pooled_deviation else 1
    z = _SHARE_OF_RANK_ERROR * within_strata * t_quantile((1 + confidence) / 2, math.inf)
    above = np.arange(count - 1, 0, -1) / count
    low, high = (scores[0] + np.diff(scores) @ _in_middle_half(_wilson(above, count, side)) for side in (-z, z))
    return Interval(min(float(low), estimate - reach), max(float(high), estimate + reach))


def _in_middle_half(share: Floats) -> Floats:
    """How much of the middle half of a distribution lies in its top `share`."""
    inside: Floats = np.clip(2 * share - 0.5, 0, 1)
    return inside


def difference_interval(own: Strata, other: Strata, confidence: float) -> Interval:
    """For the mean of `own` − `other`, whose scores are paired by position.

    Scores of 0 and 1 get Bonett and Price's interval, which adds a pair that is won and a pair that is lost.
    """
    if min(map(len, own)) < 2:
        return Interval(None, None, "it takes two pairs or more in each environment")
    differences = [ours - theirs for ours, theirs in zip(own, other, strict=True)]
    if is_rate(np.concatenate([*own, *other])):
        padded = np.concatenate([*differences, [-1, 1]])
        reach = t_quantile((1 + confidence) / 2, math.inf) * padded.std() / math.sqrt(len(padded))
        return Interval(float(padded.mean() - reach), float(padded.mean() + reach)).within(-1, 1)
    interval = _skewed_t(differences, confidence)
    return Interval(None, None, "every pair differs by the same amount") if interval is NO_SPREAD else interval


def improvement(own: Strata, other: Strata) -> float:
    """P(a score of `own` beats one of `other`), ties counting half, averaged over the environments."""
    return float(np.mean([_beaten(ours, theirs).mean() for ours, theirs in zip(own, other, strict=True)]))


def _beaten(own: Floats, other: Floats) -> Floats:
    """The share of `other` that each score of `own` beats."""
    ordered = np.sort(other)
    return (np.searchsorted(ordered, own, "left") + np.searchsorted(ordered, own, "right")) / (2 * len(other))


def improvement_interval(own: Strata, other: Strata, confidence: float) -> Interval:
    """For `improvement`: the probabilities from which it lies within t standard errors, each by its own variance.

    That variance is Newcombe's (2006, "Confidence intervals for an effect size measure based on the Mann-Whitney
    statistic", method 5). It is lessened for ties, and raised to the sample's own where that is greater, as it is when
    one group is far more spread out. Scores of 0 and 1 get Newcombe's interval for a difference of rates.
    """
    if min(map(len, [*own, *other])) < 2:
        return TOO_FEW
    estimate = improvement(own, other)
    if len(own) == 1 and is_rate(np.concatenate([*own, *other])):
        ours, theirs = (np.array(rate_interval(each, confidence)) - each.mean() for each in (*own, *other))
        down, up = np.hypot(ours, theirs[::-1]) / 2
        return Interval(estimate - float(down), estimate + float(up)).within(0, 1)
    # The grid is fine near the estimate, since many scores give a narrow interval, and near 0 and 1.
    steps = np.sin(np.linspace(0, math.pi / 2, 401)) ** 2
    chances = estimate + np.array([[-estimate], [1 - estimate]]) * steps
    variance = sum(_variance_of_improvement(*pair, chances) for pair in zip(own, other, strict=True)) / len(own) ** 2
    errors = abs(chances - estimate) / np.sqrt(np.maximum(variance, 1e-30))
    t = t_quantile((1 + confidence) / 2, 2 * sum(min(map(len, pair)) for pair in zip(own, other, strict=True)))
    low, high = (float(np.interp(t, *side)) for side in zip(errors, chances, strict=True))
    return Interval(low, high).within(0, 1)


def _variance_of_improvement(own: Floats, other: Floats, chances: Floats) -> Floats:
    """Of one environment's estimate, if the truth were each of `chances`."""
    count = len(own) + len(other)

    def modelled(p: Floats) -> Floats:
        return p * (1 - p) * (1 + (count / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (len(own) * len(other))

    ties = np.unique(np.concatenate([own, other]), return_counts=True)[1].astype(np.float64)
    # Two further scores that tie with none keep a sample of equal scores from claiming certainty.
    scale = 1 - (ties**3 - ties).sum() / ((count + 2) ** 3 - (count + 2))
    won, lost = _beaten(own, other), _beaten(other, own)
    if observed := won.var(ddof=1) / len(own) + lost.var(ddof=1) / len(other):
        scale = max(scale, observed / modelled(won.mean()))
    return float(scale) * modelled(chances)


@lru_cache(maxsize=1024)
def t_quantile(probability: float, freedom: float) -> float:
    """Of Student's t, for a `probability` above a half. With n degrees, atan(t/√n) has the density cos^(n−1)."""
    probability = min(probability, 1 - 1e-12)
    if freedom > 10_000:
        return NormalDist().inv_cdf(probability)
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 4001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(2 * probability - 1, mass / mass[-1], edges))
