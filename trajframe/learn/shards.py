"""A batch in pieces. An update asks each piece for sums and counts, and adds them, wherever the pieces live."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from trajframe.kernels.types import Flags, Floats
from trajframe.nets.distributions import Coordinates, Distribution
from trajframe.nets.features import Features
from trajframe.nets.masks import mask_rows
from trajframe.nets.mlp import Activations
from trajframe.nets.model import chunks
from trajframe.nets.policy import Policy, logprob_drift
from trajframe.workers.pool import Item
from trajframe.workers.state import WorkerState
from trajframe.workers.threads import map_threads, usable_threads

Sums = TypeVar("Sums")
Rest = ParamSpec("Rest")
# With fewer chunks than this, handing work to a thread costs more than it saves.
_CHUNKS_FOR_THREADS = 3


def add(parts: Sequence[Sums]) -> Sums:
    """Numbers and arrays add, in float64; lists join; tuples do either, field by field. None counts for nothing."""
    present: list[Any] = [part for part in parts if part is not None]
    if len(present) <= 1:
        return cast(Sums, present[0] if present else None)
    first = present[0]
    if isinstance(first, tuple):
        return cast(Sums, getattr(first, "_make", tuple)(add(column) for column in zip(*present, strict=True)))
    if isinstance(first, np.ndarray):
        return cast(Sums, reduce(operator.iadd, present[1:], first.astype(np.float64)))
    return cast(Sums, reduce(operator.add, present))


def map_chunks(function: Callable[[Item], Sums], parts: Sequence[Item]) -> list[Sums]:
    """`function` of each of a shard's chunks, on threads where that pays."""

    def quietly(part: Item) -> Sums:
        with np.errstate(all="ignore"):  # a step that overflows is rejected by its loss
            return function(part)

    return map_threads(quietly, parts, usable_threads() if len(parts) >= _CHUNKS_FOR_THREADS else 1)


class ForwardPass(NamedTuple):
    """The current policy on a chunk of a shard's rows."""

    rows: slice
    activations: Activations
    distribution: Distribution


@dataclass(eq=False)
class Shard:
    """Rows as a policy step reads them.

    `features` are encoded states, `actions` are in the head's coordinates, and `logprob` is the acting policy's.
    `masks` are the action masks that it acted under, if it had any.
    `advantage` has a column for each discount. `weight` is each row's importance, where another policy acted.
    `bind` sets the fields from `policy` on.
    """

    features: Features
    actions: Coordinates
    logprob: Floats
    masks: Flags | None = None
    advantage: Floats = field(init=False)
    weight: Floats | None = field(default=None, init=False)
    policy: Policy = field(init=False)
    inputs: Floats = field(init=False)
    current_logprob: Floats = field(init=False)
    passes: list[ForwardPass] = field(init=False)
    fisher_passes: list[ForwardPass] = field(init=False)

    def __len__(self) -> int:
        return len(self.logprob)

    def bind(self, policy: Policy) -> float:
        """Centre the shard on `policy`: cache its forward pass, and return the drift of the stored logprobs."""
        self.policy = policy
        self.inputs, self.current_logprob = np.empty(self.features.shape, np.float32), np.empty(len(self), np.float32)

        def forward(rows: slice) -> ForwardPass:
            inputs = policy.normalizer(self.features[rows], self.inputs[rows])
            chunk = ForwardPass(rows, *policy.forward(inputs, mask_rows(self.masks, rows)))
            self.current_logprob[rows] = chunk.distribution.logprob(self.actions[rows])
            return chunk

        self.passes = self.fisher_passes = map_chunks(forward, chunks(len(self)))
        return logprob_drift(self.logprob, self.current_logprob)

    @property
    def log_ratio(self) -> Floats:
        """Of the current policy's probability of each action to the acting policy's."""
        return self.current_logprob.astype(np.float64) - self.logprob

    def total_entropy(self) -> float:
        """The current policy's, summed over the rows."""
        return sum(chunk.distribution.total_entropy() for chunk in self.passes)


AnyShard = TypeVar("AnyShard", bound=Shard, covariant=True)


@dataclass
class ShardsInUse:
    """Those on one worker that the update sums over."""

    shards: Sequence[Shard]


def _sum_here(state: WorkerState, function: Callable[..., Sums], *arguments: object) -> Sums:
    return add([function(shard, *arguments) for shard in state.require(ShardsInUse).shards])


class Shards(Generic[AnyShard]):
    """All of a batch's shards. `call(function, *arguments)` runs `function(state, *arguments)` wherever some are.

    Only shards that `are_here`, in this process, may be called from two threads at once.
    """

    def __init__(self, call: Callable[..., list[Any]], *, are_here: bool = False) -> None:
        self.call, self.are_here = call, are_here

    @classmethod
    def here(cls, shards: Sequence[AnyShard] = ()) -> "Shards[AnyShard]":
        """Shards that live in this process."""
        state = WorkerState(ShardsInUse(shards))
        return cls(lambda function, *arguments: [function(state, *arguments)], are_here=True)

    def sum(
        self, function: Callable[Concatenate[AnyShard, Rest], Sums], *arguments: Rest.args, **keywords: Rest.kwargs
    ) -> Sums:
        """`function(shard, *arguments)`, added over the shards in use."""
        return cast(Sums, add(self.call(_sum_here, function, *arguments, **keywords)))
