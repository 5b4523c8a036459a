"""Q as a table, for few states and actions. It solves the stored steps' empirical model exactly.

Q[k] follows from V[k−1] by one `bellman_target`, so its parameters are V[k−1]. A round then takes each state's value
from those of the states that it leads to, which is much less work than fitting every state and action.
"""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np

from trajframe.kernels.sparse import sparse_product
from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.offline.fitted_q import Backup, bellman_target, last_iterate
from trajframe.offline.targets import TargetPolicy


class TableQ:
    """An entry for each pair of a state and an action: the mean target of its `used` steps.

    A pair that was never taken gets the mean target of its state's steps, or of all steps if the state has none. One
    whose outcome was never stored is taken to stay in its state.

    A move is a pair with its next state, and a link is a state with its next state.
    """

    def __init__(self, target: TargetPolicy, state: Integers, used: Flags, fold: Integers) -> None:
        steps, self._target, self._state = target.steps, target, state
        states, actions = int(state.max()) + 1, int(target.action_count)
        self._pair = state[: len(steps)] * actions + target.taken_numbers
        sums = np.column_stack([np.bincount(state, column) for column in target.probabilities.T])
        self._policy = sums / sums.sum(axis=1, keepdims=True)
        # A termination leads to one further state, which is worth 0.
        successor = np.where(steps.successor >= 0, state[steps.successor], states)
        successor = np.where(steps.has_outcome, successor, state[: len(steps)])
        moves, self._move = np.unique(self._pair * (states + 1) + successor, return_inverse=True)
        self._move_pair, self._move_end = np.divmod(moves, states + 1)
        links, self._link = np.unique(self._move_pair // actions * (states + 1) + self._move_end, return_inverse=True)
        self._link_end = (links % (states + 1)).astype(np.uint32)
        self._first_links = np.searchsorted(links // (states + 1), np.arange(states + 1))
        self._used, self._fold = used, fold
        self._fit(used)

    def _fit(self, rows: Flags) -> None:
        """Count each pair's visits, its mean reward, and the chance of each of its moves."""
        steps, size = self._target.steps, self._policy.size
        pair, has_outcome = self._pair[rows], steps.has_outcome[rows]
        self._visits = np.bincount(pair, minlength=size)
        self._reward = np.bincount(pair, steps.reward[rows], size) / np.maximum(self._visits, 1)
        is_counted = has_outcome | (np.bincount(pair, has_outcome, size) == 0)[pair]
        counts = np.bincount(self._move[rows], is_counted, len(self._move_pair))
        self._chance = counts / np.maximum(np.bincount(self._move_pair, counts)[self._move_pair], 1)

    def without(self, fold: int) -> Self:
        other = copy.copy(self)
        other._fit(self._used & (self._fold != fold))
        return other

    def backup(self) -> Backup:
        policy, gamma = self._on_seen_pairs(self._unseen_mass()), self._target.steps.gamma
        reward = (policy * self._reward.reshape(policy.shape)).sum(axis=1)
        share, is_unvisited = self._visits / max(self._visits.sum(), 1), ~policy.any(axis=1)
        arrivals = np.bincount(self._move_end, share[self._move_pair] * self._chance, len(policy) + 1)
        mean_reward, next_value = share @ self._reward, self._next_values(policy)

        def backup(values: Floats | None) -> Floats:
            if values is None:
                return np.zeros(len(policy) + 1)
            mean_target = bellman_target(mean_reward, gamma, arrivals @ values)
            return np.append(np.where(is_unvisited, mean_target, bellman_target(reward, gamma, next_value(values))), 0)

        return backup

    def chance_of_straying(self) -> float:
        """The discounted chance that an episode takes an action never taken in its state, beyond the acting policy's.

        The acting policy has rare actions that a sample lacks too. They do no harm, as the stored actions of the state
        are a fair sample of its choices. Without `logprob` their share is not known, and none is allowed for.
        """
        steps, unseen = self._target.steps, self._unseen_mass()
        straying = unseen
        if steps.logprob is not None and np.isfinite(steps.logprob).all():
            acting = np.bincount(self._pair, np.exp(steps.logprob), self._policy.size) / np.maximum(self._visits, 1)
            seen = acting.reshape(self._policy.shape).sum(axis=1)
            straying = np.clip(unseen - np.where(seen > 0, 1 - seen, 0), 0, unseen)
        next_value = self._next_values(self._on_seen_pairs(unseen - straying))

        def backup(chances: Floats | None) -> Floats:
            return np.append(straying if chances is None else straying + steps.gamma * next_value(chances), 0)

        chances, _ = last_iterate(backup, steps.horizon)
        return float(chances[self._state[steps.first_rows]].mean())

    def _unseen_mass(self) -> Floats:
        """The policy's probability, in each state, of the actions that were never taken there."""
        return np.asarray((self._policy * (self._visits == 0).reshape(self._policy.shape)).sum(axis=1))

    def _on_seen_pairs(self, further: Floats) -> Floats:
        """The policy's probabilities of the stored pairs, plus each state's `further`, shared as its steps are."""
        visits = self._visits.reshape(self._policy.shape)
        shares = visits / np.maximum(visits.sum(axis=1, keepdims=True), 1)
        return np.asarray(self._policy * (visits > 0) + further[:, None] * shares)

    def _next_values(self, policy: Floats) -> Callable[[Floats], Floats]:
        """A function from the states' values to the mean V(s′) that follows each state, under `policy`."""
        chance = np.bincount(self._link, policy.ravel()[self._move_pair] * self._chance).astype(np.float64)

        def next_value(values: Floats) -> Floats:
            expected = np.empty(len(policy))
            sparse_product(self._first_links, self._link_end, chance, np.asarray(values, np.float64), expected)
            return expected

        return next_value

    def _entries(self, values: Floats) -> Floats:
        """Q for each state and action, from the next states' `values`."""
        next_value = np.bincount(self._move_pair, self._chance * values[self._move_end], self._policy.size).astype(
            np.float64
        )
        fitted = bellman_target(self._reward, self._target.steps.gamma, next_value).reshape(self._policy.shape)
        visits = self._visits.reshape(fitted.shape)
        totals, counts = (fitted * visits).sum(axis=1), visits.sum(axis=1)
        means = np.where(counts > 0, totals / np.maximum(counts, 1), totals.sum() / max(counts.sum(), 1))
        return np.where(visits > 0, fitted, means[:, None])

    def state_values(self, parameters: Floats, rows: Integers) -> Floats:
        return self._expected(self._entries(parameters), rows)

    def q_and_v(self, parameters: Floats, rows: Integers) -> tuple[Floats, Floats]:
        """Q of the stored action, and V, on these steps."""
        entries = self._entries(parameters)
        return entries.take(self._pair[rows]), self._expected(entries, rows)

    def _expected(self, entries: Floats, rows: Integers) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", entries[self._state[rows]], self._target.probabilities[rows]))
