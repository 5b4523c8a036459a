"""The stratified bootstrap of Agarwal et al. 2021 (arXiv 2108.13264): scores are resampled within each environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from trajframe.intervals import TOO_FEW, Interval
from trajframe.kernels.types import Floats, Integers

ResampledGroup: TypeAlias = Mapping[str | None, "Resampled"]

# More scores than this are resampled in blocks of near neighbours, so that time and memory stay bounded.
_MOST_SINGLE = 500


@dataclass(frozen=True)
class Resampled:
    """One environment's sorted `scores`. `counts` has a row for each replicate: how often it drew each of `values`."""

    scores: Floats
    values: Floats
    counts: Floats

    @classmethod
    def of(cls, scores: Floats, resamples: int, generator: np.random.Generator) -> "Resampled":
        # Sorted, so that the intervals do not depend on what the runs are called.
        scores, size = np.sort(scores), len(scores)
        if size <= _MOST_SINGLE:
            draws = generator.integers(size, size=(resamples, size)) + size * np.arange(resamples)[:, None]
            counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
            return cls(scores, scores, counts.astype(np.float32))
        # Edges at even ranks keep the blocks small, and edges at even values give outliers blocks of their own.
        edges = np.append(scores[:: size // 200], np.linspace(scores[0], scores[-1], 100))
        starts = np.unique(np.searchsorted(scores, edges))
        sizes, lowest = np.diff(starts, append=size), scores[starts]
        values = lowest + np.add.reduceat(scores - np.repeat(lowest, sizes), starts) / sizes
        return cls(scores, values, generator.multinomial(size, sizes / size, resamples).astype(np.float32))


def _can_vary(group: ResampledGroup) -> bool:
    return any(len(each.scores) > 1 for each in group.values())


def _percentiles(replicates: Floats, confidence: float) -> Interval:
    tail = (1 - confidence) / 2
    low, high = np.quantile(replicates, [tail, 1 - tail])
    return Interval(float(low), float(high))


def trimmed_mean_percentiles(group: ResampledGroup, share: float, confidence: float) -> Interval:
    """For the pooled scores' mean without the lowest and the highest `share`. The IQM's share is 1/4."""
    if not _can_vary(group):
        return TOO_FEW
    count = sum(len(each.scores) for each in group.values())
    cut = int(count * share)
    values = np.concatenate([each.values for each in group.values()])
    order = np.argsort(values)
    reached = np.concatenate([each.counts for each in group.values()], axis=1)[:, order].cumsum(1, dtype=np.float64)
    kept = np.diff(reached.clip(cut, count - cut), axis=1, prepend=cut)
    return _percentiles(kept @ values[order] / (count - 2 * cut), confidence)


def improvement_percentiles(group: ResampledGroup, rival: ResampledGroup, confidence: float) -> Interval:
    """For `intervals.improvement`, over the environments that both ran."""
    if not (_can_vary(group) and _can_vary(rival)):
        return TOO_FEW
    replicates = []
    for own, other in [(group[env], rival[env]) for env in group if env in rival]:
        pairs = 2 * len(own.scores) * len(other.scores)
        below, not_above = _ranks(other.values, own.values)
        reached = np.pad(other.counts.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
        replicates.append((own.counts * (reached[:, below] + reached[:, not_above])).sum(1) / pairs)
    return _percentiles(np.mean(replicates, 0), confidence)


def _ranks(ordered: Floats, values: Floats) -> tuple[Integers, Integers]:
    return np.searchsorted(ordered, values, "left"), np.searchsorted(ordered, values, "right")
