"""The states as a Q function reads them, and the Q for those that are too many for a table: a network's last layer.

It is linear in its parameters, so that a round of the fit is one product, whatever the number of steps.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError, counted
from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.nets.adam import Adam
from trajframe.nets.features import Features, encode
from trajframe.nets.mlp import MLP, count_parameters
from trajframe.nets.model import chunks
from trajframe.nets.normalizer import Normalizer
from trajframe.offline.fitted_q import Backup, bellman_target
from trajframe.offline.targets import MOST_LISTED, Choice, TargetPolicy
from trajframe.table.spaces import Space, as_batch

HIDDEN = (64, 64)
UPDATES = 8000
BATCH_ROWS = 256
UPDATES_A_ROUND = 20
LEARNING_RATE = 3e-3
# The first that keeps a fit from blowing up is used. The last leaves little but a constant, which cannot.
RIDGES = (1e-7, 1e-5, 1e-3, 1e-1, 1e3)
# States that recur this often on average are taken for categories, whatever their type.
_LEAST_VISITS = 20


@dataclass(frozen=True)
class States:
    """The stored states, in the form that each Q function reads. Every policy of an estimate shares them."""

    column: pl.Series
    space: Space

    def is_tabular(self, target: TargetPolicy) -> bool:
        """Whether the states and the actions of `target` are few enough for a table."""
        if target.action_count > MOST_LISTED:
            return False
        return self.column.dtype.is_integer() or (self.numbers.max() + 1) * _LEAST_VISITS <= len(self.column)

    @cached_property
    def numbers(self) -> Integers:
        """The same number, from 0, for equal states."""
        rows = self.column.to_frame("state").with_row_index()
        firsts = rows.select(pl.min("index").over(pl.col("state").hash()).rank("dense") - 1)
        return firsts.to_series().to_numpy().astype(np.int64)

    @cached_property
    def inputs(self) -> Floats:
        features: Features = encode(self.space, as_batch(self.space, self.column, "state"))
        if count := int(np.count_nonzero(~np.isfinite(features).all(axis=1))):
            raise TrajframeError(f"NaN or infinity is in {counted(count, 'state')}. Filter out their episodes.")
        blank = Normalizer.new(self.space)
        return blank.updated(len(features), blank.moments(features))(features)


class _Regressor:
    """A network whose outputs are standardised by the mean and deviation of its latest targets (arXiv 1602.07714)."""

    def __init__(self, network: MLP, least_scale: float) -> None:
        self.network, self._adam = network, Adam.new(network.parameters)
        self._least_scale, self._scale, self._shift = least_scale, least_scale, 0.0

    def predict(self, inputs: Floats, weights: Floats) -> Floats:
        """Each row's weighted mean of the outputs, in the targets' units."""
        outputs = np.concatenate([self.network(inputs[part]) for part in chunks(len(inputs))])
        return np.asarray(np.einsum("ij,ij->i", outputs, weights).astype(np.float64) * self._scale + self._shift)

    def fit(self, inputs: Floats, weights: Floats, targets: Floats, learning_rate: float) -> None:
        """One pass of Adam over the outputs' weighted squared errors."""
        self._rescale(max(float(targets.std()), self._least_scale), float(targets.mean()))
        standard = ((targets - self._shift) / self._scale).astype(np.float32)[:, None]
        shares = weights / np.float32(BATCH_ROWS)
        for start in range(0, len(inputs), BATCH_ROWS):
            batch = slice(start, start + BATCH_ROWS)
            passed = self.network.forward(inputs[batch])
            gradient = self.network.backward(passed, (passed.outputs - standard[batch]) * shares[batch])
            self._adam.descend(self.network.parameters, gradient, learning_rate)

    def _rescale(self, scale: float, shift: float) -> None:
        """Change the standardisation, and the last layer with it, so that predictions stay as they are."""
        weight, bias = self.network.layers[-1]
        weight *= self._scale / scale
        bias[:] = (bias * self._scale + self._shift - shift) / scale
        self._scale, self._shift = scale, shift


class NetworkQ:
    """The last layer of a network that has learnt the policy's Q from the `used` steps."""

    def __init__(
        self,
        target: TargetPolicy,
        inputs: Floats,
        used: Flags,
        fold: Integers,
        updates: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._target, self._states, self.ridge = target, inputs, RIDGES[0]
        network = self._train(np.flatnonzero(used & target.steps.has_outcome), updates, rng)
        sizes = network.sizes[:-1]
        self._trunk = MLP(sizes, network.activation, network.parameters[: count_parameters(sizes)])
        self._shape = (network.sizes[-1], HIDDEN[-1] + 1)
        self._sums = [self._moments(np.flatnonzero(used & (fold == each))) for each in range(fold.max() + 1)]

    def _inputs(self, choice: Choice, rows: Integers) -> Floats:
        return np.concatenate([self._states.take(rows, axis=0), choice.inputs.take(rows, axis=0)], axis=1)

    def _train(self, rows: Integers, updates: int | None, rng: np.random.Generator) -> MLP:
        """Learn the hidden layers by fitted Q evaluation, with a few Adam steps on sampled `rows` for each round."""
        steps, taken, chosen = self._target.steps, self._target.taken, self._target.chosen
        sizes = [self._states.shape[1] + taken.inputs.shape[1], *HIDDEN, taken.weights.shape[1]]
        q = _Regressor(MLP.new(sizes, "relu", rng, head_gain=0.1), 0.1 * float(np.abs(steps.reward).mean()) or 1.0)
        rounds = -(-(updates or min(UPDATES, 500 + len(rows) // 8)) // UPDATES_A_ROUND) if len(rows) else 0
        # A network that does not read the time learns the nearest discount that has no horizon.
        gamma = min(steps.gamma, 1 - 1 / min(steps.horizon, 1000))
        rewards = (steps.reward.min(), steps.reward.max(), *([0] if steps.terminated.any() else []))
        low, high = min(rewards) / (1 - gamma), max(rewards) / (1 - gamma)
        pool = np.repeat(rows, self._target.sample_weights[rows])
        for k in range(rounds):
            drawn, choice = rng.choice(pool, UPDATES_A_ROUND * BATCH_ROWS), chosen[k % len(chosen)]
            after = steps.successor[drawn]
            next_value = q.predict(self._inputs(choice, after), choice.weights.take(after, axis=0))
            y = bellman_target(steps.reward[drawn], gamma, np.where(after >= 0, np.clip(next_value, low, high), 0))
            q.fit(self._inputs(taken, drawn), taken.weights.take(drawn, axis=0), y, LEARNING_RATE * (1 - k / rounds))
        return q.network

    def _features(self, choice: Choice, rows: Integers) -> Floats:
        """φ: the last hidden layer, and a constant."""
        features = np.ones((len(rows), self._shape[1]))
        np.maximum(self._trunk(self._inputs(choice, rows)), 0, out=features[:, :-1])
        return features

    def _moments(self, rows: Integers) -> list[Floats]:
        """For each output, weighted sums over its steps: φφᵀ and φ·r; where the outcome is known, φφᵀ and φ·E_π φ′ᵀ."""
        steps, taken, chosen = self._target.steps, self._target.taken, self._target.chosen
        outputs, width = self._shape
        sums: list[Floats] = [np.zeros((outputs, width, columns)) for columns in (width, 1, width, outputs * width)]
        for output in range(outputs):
            own = rows[taken.weights[rows, output] > 0]
            for part in (own[each] for each in chunks(len(own))):
                features, after = self._features(taken, part), steps.successor[part]
                following = sum(each.weights[after, :, None] * self._features(each, after)[:, None] for each in chosen)
                weighted = features * self._target.sample_weights[part, None]
                known = weighted * steps.has_outcome[part, None]
                goes_on = known * (after >= 0)[:, None] / len(chosen)
                sums[0][output] += weighted.T @ features
                sums[1][output] += weighted.T @ steps.reward[part, None]
                sums[2][output] += known.T @ features
                sums[3][output] += goes_on.T @ np.reshape(following, (len(part), -1))
        return sums

    def without(self, fold: int) -> Self:
        other = copy.copy(self)
        other._sums = self._sums[:fold] + self._sums[fold + 1 :]
        return other

    def backup(self) -> Backup:
        """Least squares is linear in its target. So the two terms of the Bellman target are each fitted just once."""
        gram, rewards, known_gram, following = (np.sum(parts, axis=0) for parts in zip(*self._sums, strict=True))
        reward = _solve(gram, rewards, self.ridge).reshape(-1)
        transition = self._target.steps.gamma * _solve(known_gram, following, self.ridge).reshape(len(reward), -1)
        return lambda parameters: reward if parameters is None else reward + transition @ parameters

    def _value(self, parameters: Floats, choice: Choice, rows: Integers, limit: float = np.inf) -> Floats:
        q = self._features(choice, rows) @ parameters.reshape(self._shape).T
        return np.asarray((np.clip(q, -limit, limit) * choice.weights[rows]).sum(axis=1))

    def state_values(self, parameters: Floats, rows: Integers, limit: float = np.inf) -> Floats:
        return np.asarray(np.mean([self._value(parameters, each, rows, limit) for each in self._target.chosen], axis=0))

    def q_and_v(self, parameters: Floats, rows: Integers) -> tuple[Floats, Floats]:
        """Q of the stored action, and V, on these steps. No Q is larger than the rewards allow."""
        limit = max(map(abs, self._target.steps.value_range))
        return self._value(parameters, self._target.taken, rows, limit), self.state_values(parameters, rows, limit)


def _solve(gram: Floats, moments: Floats, strength: float) -> Floats:
    """Least squares for each output, with a ridge on all but the constant."""
    ridge = np.full(gram.shape[-1], strength * gram[:, -1, -1].sum() + 1e-9)
    ridge[-1] = 1e-9
    return np.linalg.solve(gram + np.diag(ridge), moments)
