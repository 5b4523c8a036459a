"""Whether a critic's values are on the scale of the returns that they stand beside.

A critic that is merely untrained has values of any size, so size alone is no sign. One that learnt from scaled rewards
follows the returns at a multiple of them, or stays away from them however long it is trained.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from trajframe.analysis.check.findings import Finding
from trajframe.analysis.check.rows import is_known
from trajframe.errors import TrajframeError
from trajframe.estimators.expressions import gae
from trajframe.kernels.types import Floats
from trajframe.table.flags import FLAGS

HELD_ROWS = 200_000
# Where γ is unknown, the values must be off at each of these. Any γ in use is within a factor of about 3 of one.
_USUAL_GAMMAS = (0.9, 0.99, 0.999)
# A sound critic with λ = 0 can lag by a factor of 6 for a whole run, and one of Stable-Baselines3's by 35 as it grows.
_NEAR, _FAR, _HOPELESS = 2.5, 8.0, 50.0
_TRAINED_ITERATIONS, _TRAINED_ROWS, _SETTLED_GROWTH = 5, 2500, 1.2
_MOST_BLOCKS, _LEAST_BLOCK_ROWS = 8, 200
_LEAST_FIT = 0.5
_NEEDED = ("episode", "step", *FLAGS, "iteration", "value", "final_value")


class _Fit(NamedTuple):
    """The returns are about `scale` times the values. `follows` is whether that multiple explains them.

    `size` is the mean size of a value.
    """

    scale: float
    follows: bool
    size: float

    def is_within(self, factor: float) -> bool:
        return 1 / factor < self.scale < factor


def scale_columns(schema: pl.Schema, reward: str) -> list[str]:
    """The columns that `values_off_scale` reads."""
    return [
        name for name in schema if name in (*_NEEDED, reward) or ("rew" in name.lower() and schema[name].is_float())
    ]


def values_off_scale(rows: pl.DataFrame, gamma: float | None, reward: str) -> Iterator[Finding]:
    """`rows` are the latest of one run, in the `scale_columns`."""
    if not (is_known(rows, "value") and is_known(rows, reward)):
        return
    gammas = _USUAL_GAMMAS if gamma is None else (gamma,)
    fits = _fits(rows, gammas, reward)
    if not all(blocks and blocks[-1].scale > 0 and not blocks[-1].is_within(_FAR) for blocks in fits):
        return
    others = [name for name in rows.columns if name not in (*_NEEDED, reward)]
    owner = next((name for name in others if _is_owner(rows, name, reward, gammas)), None)
    iterations = rows["iteration"].n_unique() if "iteration" in rows.columns else 1
    is_trained = iterations >= _TRAINED_ITERATIONS and rows.height >= _TRAINED_ROWS
    if owner or any(map(_follows_from_afar, fits)) or (is_trained and all(map(_stays_away, fits))):
        scale = fits[len(fits) // 2][-1].scale
        size = f"{max(scale, 1 / scale):,.0f} times {'smaller' if scale > 1 else 'larger'}"
        message = (
            f"value is on another scale: about {size} than the returns of {reward} at γ {gammas[len(fits) // 2]:g}"
        )
        yield Finding("warning", "value_scale", message + (f", and near those of {owner}" if owner else ""))


def _follows_from_afar(blocks: Sequence[_Fit]) -> bool:
    """A young critic lags behind the returns, but catches up."""
    following = [fit for fit in blocks if fit.follows]
    return 2 * sum(not fit.is_within(_FAR) for fit in following) > len(following)


def _stays_away(blocks: Sequence[_Fit]) -> bool:
    later = blocks[len(blocks) // 2 :]
    has_settled = later[-1].size < _SETTLED_GROWTH * later[0].size
    return all(fit.scale > 0 and not fit.is_within(_FAR if has_settled else _HOPELESS) for fit in later)


def _is_owner(rows: pl.DataFrame, other: str, reward: str, gammas: Sequence[float]) -> bool:
    """Whether the column `other` is a rescaled `reward`, on the values' scale."""
    same_sign = rows.select((pl.col(other).sign() == pl.col(reward).sign()).fill_null(False).mean()).item()
    return same_sign > 0.99 and any(blocks and blocks[-1].is_within(_NEAR) for blocks in _fits(rows, gammas, other))


def _fits(rows: pl.DataFrame, gammas: Sequence[float], reward: str) -> list[list[_Fit]]:
    """For each discount, a fit for each of a few blocks of rows. There are none if the rows are few or broken."""
    try:
        with warnings.catch_warnings(action="ignore"):
            table = rows.with_columns(
                paid=gae(gammas, 1, reward=reward), unpaid=gae(gammas, 1, reward=pl.col("value") * 0)
            )
    except TrajframeError:
        return [[] for _ in gammas]
    in_training_order = table.sort(name for name in ("iteration", "episode") if name in table.columns)
    value, paid, unpaid = (in_training_order[name].to_numpy() for name in ("value", "paid", "unpaid"))
    # With no rewards, GAE(1) is minus the part of each value that is due before the bootstrap.
    with np.errstate(invalid="ignore"):
        return [_fit_blocks(value, due, earned) for due, earned in zip(-unpaid.T, (paid - unpaid).T, strict=True)]


def _fit_blocks(value: Floats, due: Floats, earned: Floats) -> list[_Fit]:
    numbers = np.stack([value, due, earned], axis=1, dtype=np.float64)
    numbers = numbers[np.isfinite(numbers).all(axis=1)]
    if not (blocks := min(_MOST_BLOCKS, len(numbers) // _LEAST_BLOCK_ROWS)):
        return []
    return [_fit(*block.T) for block in np.array_split(numbers, blocks)]


def _fit(value: Floats, due: Floats, earned: Floats) -> _Fit:
    if not (due.any() and earned.any()):
        return _Fit(0.0, follows=False, size=0.0)
    scale = float(earned @ due / (due @ due))
    error = earned - scale * due
    # The second test is explained variance. Alone, it would pass where the returns are mostly bootstrap.
    allowed = (1 - _LEAST_FIT) * min(np.mean(earned**2), np.var(scale * value + error))
    return _Fit(scale, follows=scale > 0 and bool(np.mean(error**2) < allowed), size=float(np.abs(value).mean()))
