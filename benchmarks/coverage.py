"""How often each 95% interval holds the truth, and how wide it is: python -m benchmarks.coverage

It prints the table of docs/reference/comparing.md, whose truths are those of a million scores, or exact for rates. Then
it prints the table of `benchmarks.sepsis`.
"""

import argparse
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks import sepsis
from trajframe.analysis.bootstrap import Resampled, trimmed_mean_percentiles
from trajframe.intervals import (
    Interval,
    difference_interval,
    improvement,
    improvement_interval,
    iqm_interval,
    mean_interval,
)
from trajframe.kernels.types import Floats

Draw = Callable[[np.random.Generator, tuple[int, ...]], Floats]
LEVEL, POPULATION = 0.95, 1_000_000


def two_modes(share: float) -> Draw:
    return lambda rng, shape: (rng.random(shape) < share) + rng.normal(0, 0.1, shape)


SCORES: dict[str, Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "two modes, 50:50": two_modes(0.5),
    "two modes, 70:30": two_modes(0.7),
}
RATES = (0.01, 0.05, 0.3, 0.5, 0.95)


def cell(intervals: Iterable[Interval], truth: float, unit: float = 1) -> str:
    """The share that hold `truth`, and their median width in `unit`s. A withheld interval counts as a miss."""
    low, high = np.array([each[:2] for each in intervals], float).T
    return f"{np.mean((low <= truth) & (truth <= high)):.1%} ({np.nanmedian(high - low) / unit:.2f})"


def row(own: Floats, rival: Floats, partner: Floats, truths: dict[str, float], unit: float) -> list[str]:
    """Each array has a row for each trial. `rival` is independent of `own`, and `partner` is paired with it."""
    rng, some = np.random.default_rng(0), own[: len(own) // 3]
    resampled = ({None: Resampled.of(each, 1000, rng)} for each in some)
    return [
        cell((mean_interval([each], LEVEL) for each in own), truths["mean"], unit),
        cell((iqm_interval([each], LEVEL) for each in some), truths["iqm"], unit),
        cell((improvement_interval([x], [y], LEVEL) for x, y in zip(some, rival, strict=False)), truths["chance"]),
        cell((difference_interval([x], [y], LEVEL) for x, y in zip(some, partner, strict=False)), truths["gap"], unit),
        cell((trimmed_mean_percentiles(each, 0, LEVEL) for each in resampled), truths["mean"], unit),
    ]


def row_of_scores(draw: Draw, size: int, trials: int) -> list[str]:
    """The rival is worse by half a standard deviation. A partner shares half of its score with its pair."""
    rng = np.random.default_rng(size)
    population = np.sort(draw(rng, (POPULATION,)))
    mean, deviation = float(population.mean()), float(population.std())
    truths = {
        "mean": mean,
        "iqm": float(population[POPULATION // 4 : -POPULATION // 4].mean()),
        "chance": improvement([population], [population - deviation / 2]),
        "gap": mean / 4,
    }
    own, rival, luck = draw(rng, (3, trials, size))
    return row(own, rival - deviation / 2, own / 2 + luck / 4, truths, deviation)


def row_of_rates(rate: float, size: int, trials: int) -> list[str]:
    """The rival and the partner succeed 0.8 times as often. A partner has its pair's luck in half of the episodes."""
    luck, rival, fresh, coin = np.random.default_rng(size).random((4, trials, size))
    truths = {"mean": rate, "iqm": min(max(2 * rate - 0.5, 0), 1), "chance": 0.5 + rate / 10, "gap": rate / 5}
    own, others = luck < rate, np.array([rival, np.where(coin < 0.5, luck, fresh)]) < 0.8 * rate
    return row(own.astype(float), *others.astype(float), truths, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4500, help="for the mean; the other columns take a third")
    parser.add_argument("--no-sepsis", action="store_true", help="leave out tj.estimate's intervals on ICU-Sepsis")
    arguments = parser.parse_args()
    print("| scores | n | mean | IQM | P(improvement) | paired difference | mean, by the percentile bootstrap |")
    print("| --- |" + " ---: |" * 6)
    for name, draw in SCORES.items():
        for size in (3, 5, 10, 30):
            print(f"| {name} | {size} | {' | '.join(row_of_scores(draw, size, arguments.trials))} |", flush=True)
    for rate in RATES:
        print(f"| 0 or 1, rate {rate} | 20 | {' | '.join(row_of_rates(rate, 20, arguments.trials))} |", flush=True)
    if not arguments.no_sepsis:
        print()
        sepsis.print_table()


if __name__ == "__main__":
    main()
