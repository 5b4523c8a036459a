"""The target policies of an off-policy estimate, and what each would do in the stored states."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from gymnasium import spaces

from trajframe.errors import TrajframeError, argument, counted, option
from trajframe.kernels.types import Floats, Integers
from trajframe.nets.features import choices
from trajframe.nets.heads import CategoricalHead, GaussianHead, head_for
from trajframe.offline.spaces import space_of
from trajframe.offline.transitions import Transitions
from trajframe.rollout.adapters.agent import AgentBehavior
from trajframe.rollout.adapters.base import Behavior, is_alike
from trajframe.rollout.adapters.simple import FunctionBehavior, RandomBehavior
from trajframe.rollout.behaviors import as_behavior, is_stored
from trajframe.rollout.scoring import as_scorer
from trajframe.store.checkpoints import find_checkpoint, kept_checkpoints
from trajframe.store.files import PATH_TYPES, user_path
from trajframe.table.space_json import space_from_json
from trajframe.table.spaces import Space, SpaceValues, as_batch, concatenate

# Actions are listed one by one up to this many. A network has an output for each, so it stops sooner.
MOST_LISTED, MOST_OUTPUTS = 256, 20
DRAWS = 4
_BATCH_ROWS = 16_384
_TRACE_STEPS, _MOST_LOG_RATIO = 10, 2
_MEAN_WEIGHT, _MOST_WEIGHT = 4, 120


def named_policies(given: Any, *, checkpoints: bool) -> dict[str, Any]:
    """One policy, a list or a dict of them, by name. With `checkpoints`, a run stands for all that it kept."""
    if isinstance(given, Mapping):
        pairs = [(str(name), policy) for name, policy in given.items()]
    else:
        listed = given if isinstance(given, list | tuple) else [given]
        pairs = [(_name(policy, position), policy) for position, policy in enumerate(listed)]
    if not pairs:
        raise TrajframeError(f"{argument('policy')} is empty. Give at least one policy.")
    if checkpoints:
        pairs = [pair for name, policy in pairs for pair in _checkpoints(name, policy)]
    seen: Counter[str] = Counter()
    named = {}
    for name, policy in pairs:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = policy
    return named


def _name(policy: Any, position: int) -> str:
    return str(policy) if isinstance(policy, PATH_TYPES) else f"policy {position}"


def _checkpoints(name: str, policy: Any) -> list[tuple[str, Any]]:
    if not is_stored(policy) or user_path(policy).is_file():
        return [(name, policy)]
    latest = find_checkpoint(policy)
    return [(str(path), path) for path in (*kept_checkpoints(latest).values(), latest)]


@dataclass(frozen=True)
class Choice:
    """What is done in each of some states, in the form that a Q function reads.

    Q(state, `inputs`) has a column for each of `weights`, and the weighted sum is the choice's value. Listed actions
    have no inputs, and their probabilities as weights. Others are the inputs, and have one weight.
    """

    inputs: Floats
    weights: Floats


@dataclass(frozen=True)
class TargetPolicy:
    """The policy π to evaluate, with its actions and probabilities in the stored `steps`. `adapter` calls it."""

    name: str
    adapter: Behavior
    steps: Transitions
    observation_space: Space
    action_space: Space
    deterministic: bool
    seed: int

    @classmethod
    def of(cls, name: str, policy: Any, steps: Transitions, *, deterministic: bool, seed: int) -> "TargetPolicy":
        """Refuses a policy that was made for other spaces, or that needs the steps before a state."""
        stored = [
            None if described is None else space_from_json(described)
            for described in (steps.info.observation_space, steps.info.action_space)
        ]
        adapter = _adapter(policy, stored[1])
        adapter.require_no_memory()
        own = [adapter.observation_space, adapter.action_space]
        for ours, theirs in zip(own, stored, strict=True):
            if ours is not None and theirs is not None and not is_alike(ours, theirs):
                raise TrajframeError(f"{name} was made for {ours}, but the steps have {theirs}.")
        state_space, action_space = (
            next((space for space in known if space is not None), None) for known in zip(stored, own, strict=True)
        )
        if state_space is None:
            state_space = _space_of(steps.states)
        if action_space is None:
            action_space = _action_space(adapter, steps)
            adapter = _adapter(policy, action_space)
        return cls(name, adapter, steps, state_space, action_space, deterministic, seed)

    @cached_property
    def head(self) -> CategoricalHead | GaussianHead:
        return head_for(self.action_space)

    @cached_property
    def _coordinates(self) -> Any:
        return self.head.from_actions(as_batch(self.action_space, self.steps.actions, "action"))

    @cached_property
    def _counts(self) -> tuple[int, ...]:
        return tuple(choices(self.action_space)[1].tolist()) if isinstance(self.head, CategoricalHead) else ()

    @property
    def action_count(self) -> float:
        return math.prod(self._counts) if self._counts else math.inf

    @cached_property
    def taken_numbers(self) -> Integers:
        """Each stored action's place in the list of all actions."""
        return self._numbers(self._coordinates)

    def _numbers(self, coordinates: Integers) -> Integers:
        return np.asarray(np.ravel_multi_index(tuple(coordinates.T), self._counts))

    @cached_property
    def probabilities(self) -> Floats:
        """Of each listed action in each of the states. A policy that gives only actions is sampled."""
        count, table = len(self.steps.states), np.zeros((len(self.steps.states), int(self.action_count)), np.float32)
        if self.deterministic or not self.adapter.gives_logprobs:
            for drawn in self._draws:
                table[np.arange(count), self._numbers(drawn)] += 1 / len(self._draws)
            return table
        for number, coordinates in enumerate(np.ndindex(self._counts)):
            table[:, number] = np.exp(self._logprob(pl.Series(self.head.to_actions(np.tile(coordinates, (count, 1))))))
        totals = table.sum(axis=1, keepdims=True)
        if not (np.abs(totals - 1) < 0.01).all():
            worst = totals.flat[np.argmax(np.abs(totals - 1))]
            raise TrajframeError(f"under {self.name}, the actions of {self.action_space} add up to {worst:.3g}, not 1.")
        return np.asarray(table / totals)

    @cached_property
    def _draws(self) -> list[Any]:
        rng = np.random.default_rng([self.seed, *b"draws"])

        def draw() -> SpaceValues:
            parts = self._batches(len(self.steps.states))
            return concatenate([self.adapter.sample(x, rng, mask, self.deterministic) for _, x, mask in parts])

        try:
            draws = [as_batch(self.action_space, draw(), "action") for _ in range(1 if self.deterministic else DRAWS)]
        except NotImplementedError as error:
            raise TrajframeError(f"{self.name} gives only logprobs, and actions are needed. Use a tj.Agent.") from error
        if not all(np.isfinite(actions).all() for actions in draws):
            raise TrajframeError(f"{self.name} gave an action that is not finite. Is a state NaN? See tj.check.")
        return [self.head.from_actions(actions) for actions in draws]

    def _inputs(self, coordinates: Any) -> Floats:
        """Bounded actions run from −1 to 1 already. Others are brought to about that size."""
        stored = self.head.as_inputs(self._coordinates)
        if not np.isfinite(stored).all():
            raise TrajframeError("a stored action is NaN or infinite. Filter out its episode.")
        size = np.maximum(np.sqrt(np.square(stored).mean(axis=0)), 1)
        return np.asarray(self.head.as_inputs(coordinates) / size, np.float32)

    @cached_property
    def taken(self) -> Choice:
        """The stored action of each step."""
        if self.action_count > MOST_OUTPUTS:
            return Choice(self._inputs(self._coordinates), np.ones((len(self.steps), 1), np.float32))
        one_hot = np.eye(int(self.action_count), dtype=np.float32)[self.taken_numbers]
        return Choice(one_hot[:, :0], one_hot)

    @cached_property
    def chosen(self) -> list[Choice]:
        """The policy's actions in each of the states: their probabilities, or several draws of equal weight."""
        if self.action_count > MOST_OUTPUTS:
            return [Choice(self._inputs(drawn), np.ones((len(drawn), 1), np.float32)) for drawn in self._draws]
        return [Choice(self.probabilities[:, :0], self.probabilities)]

    def missing_for_ratios(self) -> str | None:
        """What importance ratios need and do not have, in words for a message. None if they can be computed."""
        if self.steps.logprob is None:
            return "the acting policy's logprob on every step"
        if count := int(np.count_nonzero(~np.isfinite(self.steps.logprob))):
            return f"a finite logprob, which {counted(count, 'step')} lack"
        if not self.steps.is_complete.any():
            return "complete episodes"
        if self.deterministic and not self._counts:
            return f"discrete actions when {option('deterministic', True)}, as no stored action is exactly the policy's"
        if not self.deterministic and not self.adapter.gives_logprobs:
            return f"the logprobs of {self.name}, which gives only actions"
        return None

    @cached_property
    def log_ratios(self) -> Floats:
        """log π − log μ of each stored action."""
        assert self.steps.logprob is not None
        if self.deterministic:
            is_own = (self._draws[0][: len(self.steps)] == self._coordinates).all(axis=1)
            return np.asarray(np.where(is_own, 0, -np.inf) - self.steps.logprob)
        return np.asarray(self._logprob(self.steps.actions) - self.steps.logprob)

    @cached_property
    def sample_weights(self) -> Integers:
        """How many times each step counts in a network's fit: more if the policy would take it and those before.

        A fit's errors matter where the policy goes, which may be a small part of the data. The counts depend on nothing
        that follows an action, so they do not bias what is learnt of it.
        """
        if not self.missing_for_ratios():
            ratio = np.exp(np.minimum(self.log_ratios, _MOST_LOG_RATIO))
        elif self.action_count <= MOST_OUTPUTS:
            ratio = self.probabilities[np.arange(len(self.steps)), self.taken_numbers]
            ratio = ratio / (ratio.mean() or 1)
        else:
            return np.ones(len(self.steps), np.int64)
        trace = np.zeros(len(ratio))
        for _ in range(_TRACE_STEPS):
            trace = ratio * (1 + np.where(self.steps.step > 0, np.roll(trace, 1), 0))
        return np.asarray(1 + np.minimum(_MEAN_WEIGHT * trace / (trace.mean() or 1), _MOST_WEIGHT).round(), np.int64)

    def _logprob(self, actions: pl.Series) -> Floats:
        parts = self._batches(len(actions))
        logprob = np.concatenate([self.adapter.logprob(x, actions[rows], mask) for rows, x, mask in parts])
        if not (logprob < np.inf).all():
            raise TrajframeError(f"{self.name} gave a logprob that is NaN or +inf. Is a state NaN? See tj.check.")
        return logprob

    def _batches(self, count: int) -> list[tuple[slice, pl.Series, pl.Series | None]]:
        states, masks = self.steps.states, self.steps.masks
        spans = [slice(start, min(start + _BATCH_ROWS, count)) for start in range(0, count, _BATCH_ROWS)]
        return [(rows, states[rows], None if masks is None else masks[rows]) for rows in spans]


def _adapter(policy: Any, action_space: Space | None) -> Behavior:
    """A function of states and actions is taken to give their logprobs, as in `tj.with_logprobs`."""
    adapter = as_behavior(policy, action_space)
    is_scorer = isinstance(adapter, FunctionBehavior) and as_scorer(policy).gives_logprobs
    return as_scorer(policy) if is_scorer else adapter


def _action_space(adapter: Behavior, steps: Transitions) -> Space:
    """One that holds the stored actions and, if they are whole numbers, the policy's own too."""
    actions = steps.actions
    if isinstance(adapter, RandomBehavior) and not actions.dtype.is_integer():
        raise TrajframeError("the random policy needs the action space, which only a stored run's files record.")
    if actions.dtype.is_integer() and isinstance(adapter, AgentBehavior | FunctionBehavior):
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(steps))[:_BATCH_ROWS]
        own = adapter.sample(steps.states[rows], rng, None if steps.masks is None else steps.masks[rows])
        actions = pl.concat([actions.cast(pl.Int64), pl.Series(np.ravel(own)).cast(pl.Int64, strict=False)])
    return _space_of(actions)


def _space_of(column: pl.Series) -> Space:
    """For steps that do not record their spaces, judged by a policy that does not know them either."""
    if column.dtype == pl.String:
        return spaces.Text(2**31)
    return space_of(column.to_frame("x").lazy(), [pl.col("x")], column.dtype)
