"""The surrogate objective, mean(π/π_current · advantage) + bonus · entropy, which every learner's step is judged by."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from trajframe.kernels.types import Floats
from trajframe.learn.shards import ForwardPass, Shard, Shards, add, map_chunks
from trajframe.nets.masks import mask_rows


@dataclass(frozen=True)
class StepReport(Mapping[str, Any]):
    """What one update did. It also reads as a dict.

    `kl` is the mean KL(old‖new), `entropy` the old policy's, and `outcome` "accepted" or why nothing changed.
    `effective_sample_size` is (Σw)²/Σw² over the importance weights, as a share of the rows.
    """

    outcome: str
    kl: float = 0.0
    surrogate_gain: float = 0.0
    entropy: float = float("nan")
    backtracks: int = 0
    logprob_drift: float = 0.0
    effective_sample_size: float = 1.0

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


class Baseline(NamedTuple):
    """The size of the batch, and the current policy's mean entropy on it."""

    rows: int
    entropy: float


def standardize_advantages(shards: Shards[Shard]) -> Baseline:
    """Give each discount's advantages mean 0 and deviation 1 over the whole batch, then weigh them.

    Constant advantages become 0.
    """
    weight, first = shards.sum(_weighted_power, 0.0, 1)
    mean = first / weight
    std = np.sqrt(shards.sum(_weighted_power, mean, 2)[1] / weight)
    with np.errstate(all="ignore"):
        inverse_std = np.where(std > 1e-12 * np.abs(mean), 1 / std, 0.0)
    rows, entropy = shards.sum(_standardize, mean, inverse_std)
    return Baseline(rows, entropy / rows)


def _weighted_power(shard: Shard, center: Floats | float, power: int) -> tuple[float, Floats]:
    weight = np.ones(len(shard)) if shard.weight is None else shard.weight
    with np.errstate(all="ignore"):
        return float(weight.sum()), weight @ (shard.advantage - center) ** power


def _standardize(shard: Shard, mean: Floats, inverse_std: Floats) -> tuple[int, float]:
    with np.errstate(all="ignore"):
        standard = (shard.advantage - mean) * inverse_std
    shard.advantage = (standard if shard.weight is None else standard * shard.weight[:, None]).astype(np.float32)
    return len(shard), shard.total_entropy()


def measure(shards: Shards[Shard], parameters: Floats, baseline: Baseline, entropy_bonus: float) -> tuple[float, float]:
    """The surrogate's gain under `parameters`, and their mean KL from the current policy."""
    gain, entropy, kl = (total / baseline.rows for total in shards.sum(_losses, parameters, bool(entropy_bonus)))
    return gain + entropy_bonus * (entropy - baseline.entropy), kl


def _losses(shard: Shard, parameters: Floats, with_entropy: bool) -> tuple[float, float, float]:
    candidate = shard.policy.with_parameters(parameters)

    def of_chunk(chunk: ForwardPass) -> tuple[float, float, float]:
        new = candidate.distribution(shard.inputs[chunk.rows], mask_rows(shard.masks, chunk.rows))
        change = np.expm1(new.logprob(shard.actions[chunk.rows]) - shard.current_logprob[chunk.rows])
        gain = float((change @ shard.advantage[chunk.rows]).mean())
        return gain, new.total_entropy() if with_entropy else 0.0, chunk.distribution.total_kl(new)

    return add(map_chunks(of_chunk, shard.passes))
