"""Q as a table, for few states and actions. It solves the stored steps' empirical model exactly.

Q[k] follows from V[k−1] by one `bellman_target`, so its parameters are V[k−1]. A round then takes each state's value
from those of the states that it leads to, which is much less work than fitting every state and action.
"""

import copy
from typing import Self

import numpy as np

from trajframe.kernels.sparse import sparse_product
from trajframe.kernels.types import Flags, Floats, Integers
from trajframe.offline.fitted_q import Backup, bellman_target
from trajframe.offline.targets import TargetPolicy


class TableQ:
    """An entry for each pair of a state and an action: the mean target of its `used` steps.

    A pair that was never taken gets the mean target of all steps. One whose outcome was never stored is taken to stay
    in its state. A move is a pair with its next state, and a link is a state with its next state.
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
        self._is_unseen = self._visits == 0

    def without(self, fold: int) -> Self:
        other = copy.copy(self)
        other._fit(self._used & (self._fold != fold))
        return other

    def of_unseen(self) -> Self:
        """The table for a reward of 1, and an end, on each action that was never taken in its state."""
        other = copy.copy(self)
        other._reward, other._is_unseen = self._is_unseen.astype(np.float64), np.zeros_like(self._is_unseen)
        return other

    def backup(self) -> Backup:
        policy, gamma, count = self._policy, self._target.steps.gamma, len(self._policy) + 1
        reward = (policy * self._reward.reshape(policy.shape)).sum(axis=1)
        link_chance = np.bincount(self._link, policy.ravel()[self._move_pair] * self._chance)
        unseen = (policy * self._is_unseen.reshape(policy.shape)).sum(axis=1)
        share = self._visits / max(self._visits.sum(), 1)
        mean_reward, arrivals = (
            share @ self._reward,
            np.bincount(self._move_end, share[self._move_pair] * self._chance, count),
        )

        def backup(values: Floats | None) -> Floats:
            following = np.zeros(count)
            if values is not None:
                sparse_product(self._first_links, self._link_end, link_chance, values, following[:-1])
                mean_target = bellman_target(mean_reward, gamma, arrivals @ values)
                following[:-1] = bellman_target(reward, gamma, following[:-1]) + unseen * mean_target
            return following

        return backup

    def _entries(self, values: Floats) -> Floats:
        """Q for each state and action, from the next states' `values`."""
        next_value = np.bincount(self._move_pair, self._chance * values[self._move_end], self._policy.size)
        fitted = bellman_target(self._reward, self._target.steps.gamma, next_value)
        mean_target = fitted @ self._visits / max(self._visits.sum(), 1)
        return np.where(self._is_unseen, mean_target, fitted).reshape(self._policy.shape)

    def state_values(self, parameters: Floats, rows: Integers) -> Floats:
        return self._expected(self._entries(parameters), rows)

    def q_and_v(self, parameters: Floats, rows: Integers) -> tuple[Floats, Floats]:
        """Q of the stored action, and V, on these steps."""
        entries = self._entries(parameters)
        return entries.take(self._pair[rows]), self._expected(entries, rows)

    def _expected(self, entries: Floats, rows: Integers) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", entries[self._state[rows]], self._target.probabilities[rows]))
