"""Fitting a critic to stored steps, with no environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, require_whole, warn
from trajframe.estimators.arguments import Discount
from trajframe.estimators.expressions import partial_returns
from trajframe.estimators.next_states import as_states
from trajframe.kernels.types import Floats, Integers
from trajframe.learn.critic_update import squared_error_gradient
from trajframe.nets.adam import Adam
from trajframe.nets.critic import Critic
from trajframe.nets.features import encode
from trajframe.nets.model import chunks
from trajframe.offline.spaces import space_of
from trajframe.table.boundaries import require_columns, require_table, with_keys
from trajframe.table.endings import what_follows
from trajframe.table.episode_index import find_episodes
from trajframe.table.flags import FLAGS
from trajframe.table.schema import KEY
from trajframe.table.spaces import Space, as_batch
from trajframe.workers.threads import one_blas_thread

MOST_ROWS = 300_000
MOST_BYTES = 256 * 2**20
MOST_UPDATES = 10**8
ROUNDS = 25
BATCH_ROWS = 256
LEARNING_RATE = 3e-3


def fit_critic(
    steps: pl.DataFrame | pl.LazyFrame,
    *,
    gamma: float | Sequence[float],
    reward: str | pl.Expr = "reward",
    seed: int = 0,
    hidden: Sequence[int] = (64, 64),
    updates: int = 4000,
    time_limit: int | None = None,
    observation_space: Space | None = None,
) -> Critic:
    """A critic for the behaviour in `steps`, with a head for each `gamma`. Stored values are not used.

    It regresses on discounted returns. An episode that did not terminate bootstraps from the critic being fitted, so a
    time limit is not taken for an ending. The weights kept are those that did best on a tenth of the episodes, held
    out. A large table is sampled by episode, in bounded memory. With `time_limit`, the critic also reads the step.

    >>> steps = pl.DataFrame({"state": [0, 1] * 50, "reward": 1.0, "done": [False, True] * 50})
    >>> critic = tj.fit_critic(steps, gamma=0.5, updates=300)
    >>> [round(float(value), 1) for value in critic(np.array([0, 1]))]
    [1.5, 1.0]
    """
    require_table(steps, "fit_critic")
    discount, updates = Discount.of(gamma), require_whole("updates", updates, most=MOST_UPDATES)
    if discount.column is not None:
        raise TrajframeError("a critic belongs to fixed discounts. Give gamma as a number or a list.")
    schema = steps.collect_schema()
    require_columns(schema, ["state", *([reward] if isinstance(reward, str) else [])], "fit_critic")
    states = [name for name in ("state", "final_state") if schema.get(name, pl.Null) != pl.Null]
    rows = with_keys(steps.lazy()).select(*KEY, *FLAGS, *states, reward=reward)
    if "state" not in states or rows.head(1).collect().is_empty():
        raise TrajframeError("fit_critic needs steps with states, and the table has none.")
    space = observation_space or space_of(rows, [pl.col(name) for name in states], schema["state"])
    critic = Critic.new(space, seed=seed, gamma=discount.numbers, hidden=hidden, time_limit=time_limit)
    with one_blas_thread():
        critic, examples = _examples(_sample(rows, len(critic.normalizer.mean), seed), critic)
        return _fit(critic, examples, updates, np.random.default_rng([seed, *b"fit"]))


def _sample(rows: pl.LazyFrame, features: int, seed: int) -> pl.DataFrame:
    """All rows if they fit; else random episodes, of which a very long one counts as several."""
    total, most = rows.select(pl.len()).collect().item(), max(min(MOST_ROWS, MOST_BYTES // (12 * features)), 1024)
    if total > most:
        window = pl.struct("run", "episode", window=pl.col("step") // (most // 64)).hash(seed)
        rows = rows.with_columns(episode=window).filter(pl.col("episode") < int(2**64 * (most / total)))
    return rows.collect().sort(KEY)


@dataclass(frozen=True)
class _Examples:
    """A row's target is `sums` + `weight`·V(the row of `ends` that its `episode` led to)."""

    inputs: Floats
    sums: Floats
    weight: Floats
    episode: Integers
    ends: Floats

    def targets(self, critic: Critic) -> Floats:
        targets: Floats = self.sums + self.weight * _values(critic, self.ends)[self.episode]
        return targets


def _examples(table: pl.DataFrame, critic: Critic) -> tuple[Critic, _Examples]:
    """The examples, and `critic` with a normaliser for their states."""
    space = critic.observation_space
    last_rows, step = find_episodes(table.to_dict(), len(table)).last_rows, table["step"].to_numpy()
    episode = np.repeat(np.arange(len(last_rows)), np.diff(last_rows, prepend=-1))
    endings = what_follows(table["terminated"], table.get_column("final_state", default=None), last_rows)
    endings.warn_if_unflagged()
    goes_on = ~endings.terminated
    weight = (
        goes_on[episode, None] * np.array(critic.gammas) ** (last_rows[episode] + 1 - np.arange(len(table)))[:, None]
    )
    sums = table.select(partial_returns(critic.gammas)).to_series().to_numpy()

    features = encode(space, as_batch(space, table["state"], "state"))
    # Where the final state is unknown the last one stands in, as in the estimators.
    ends = features[last_rows].astype(np.float64)
    if len(known := np.flatnonzero(endings.has_final)):
        finals = as_states(endings.finals, table["state"].dtype)
        ends[known] = encode(space, as_batch(space, finals, "final_state"))
    ends[~goes_on] = 0
    sound = _finite_rows(features) & _finite_rows(sums) & _finite_rows(ends)[episode]
    if not sound.any():
        raise TrajframeError("every step has NaN or infinity in its state or its return. See tj.check.")
    if not sound.all():
        warn(f"fit_critic left out {np.count_nonzero(~sound):,} steps with NaN or infinity in their state or return.")
        features, step, episode = features[sound], step[sound], episode[sound]
        sums, weight = sums[sound], weight[sound]

    normalizer = critic.normalizer.updated(len(features), critic.normalizer.moments(features))
    inputs = critic.with_time(normalizer(features), step)
    end_inputs = critic.with_time(normalizer(np.nan_to_num(ends)), table["step"].to_numpy()[last_rows] + 1)
    return replace(critic, normalizer=normalizer), _Examples(inputs, sums, weight, episode, end_inputs)


def _fit(critic: Critic, examples: _Examples, updates: int, rng: np.random.Generator) -> Critic:
    episodes = np.unique(examples.episode)
    is_held_out = np.isin(examples.episode, rng.permutation(episodes)[: len(episodes) // 10])
    train, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    watched = rng.permutation(train)[:20_000]
    judged = rng.permutation(held_out if len(held_out) else train)[:20_000]

    critic = _centred(critic, examples, watched)
    targets = examples.targets(critic)
    critic = replace(critic, scale=np.maximum(targets[train].std(axis=0), 1e-6).astype(np.float32))
    adam, best, least = Adam.new(critic.network.parameters), critic, np.inf
    for share in np.array_split(np.arange(updates), min(ROUNDS, updates)):
        network = critic.network.with_parameters(critic.network.parameters.copy())
        scaled = ((targets - critic.shift) / critic.scale).astype(np.float32)
        for update in share:
            rows = train[rng.integers(len(train), size=BATCH_ROWS)]
            gradient = squared_error_gradient(network, examples.inputs[rows], scaled[rows]) / np.float32(BATCH_ROWS)
            adam.descend(network.parameters, gradient, LEARNING_RATE * (1 - update / updates))
        critic = _centred(replace(critic, network=network), examples, watched)
        targets = examples.targets(critic)
        if (
            loss := np.mean(((_values(critic, examples.inputs[judged]) - targets[judged]) / critic.scale) ** 2)
        ) <= least:
            best, least = critic, loss
    return best


def _centred(critic: Critic, examples: _Examples, rows: Integers) -> Critic:
    """With the constant added that makes the mean error zero, given that it moves the bootstrapped targets too.

    Left to repeated bootstrapping, that constant takes hundreds of rounds where episodes are short beside 1/(1 − γ).
    """
    error = (examples.targets(critic)[rows] - _values(critic, examples.inputs[rows])).mean(axis=0)
    room = 1 - examples.weight[rows].mean(axis=0)
    return replace(critic, shift=(critic.shift + error / np.where(room > 1e-6, room, 1)).astype(np.float32))


def _values(critic: Critic, inputs: Floats) -> Floats:
    values: Floats = np.concatenate([critic.network(inputs[rows]) for rows in chunks(len(inputs))])
    return values.astype(np.float64) * critic.scale + critic.shift


def _finite_rows(matrix: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite(matrix).all(axis=1))
