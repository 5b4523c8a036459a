"""A batch in pieces. An update asks each piece for sums and counts, and adds them, wherever the pieces live."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from trajframe.nets.distributions import Distribution
from trajframe.nets.mlp import Floats
from trajframe.nets.model import chunks
from trajframe.nets.policy import Policy, logprob_drift
from trajframe.workers.pool import Memory
from trajframe.workers.threads import map_threads, usable_threads

Sums = TypeVar("Sums")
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


class Chunk(NamedTuple):
    """Some rows, and the current policy's forward pass over them."""

    rows: slice
    activations: list[Floats]
    distribution: Distribution


class Minibatch(NamedTuple):
    """One of `parts` equal shares of a shard's rows, in the order that `seed` gives."""

    seed: tuple[int, ...]
    part: int
    parts: int


@dataclass(eq=False)
class Shard:
    """`features` are encoded states, `actions` are in the head's coordinates, and `logprob` is the acting policy's.

    `advantage` and `target` have a column for each discount. `age` counts the updates since the rows were collected.
    """

    features: Floats
    actions: Floats
    logprob: Floats
    index: int = 0
    age: int = 0
    is_used: bool = True
    trajectory: Any = None
    regression: Any = None
    advantage: Floats = field(init=False)
    target: Floats = field(init=False)
    weight: Floats | None = None
    policy: Policy = field(init=False)
    inputs: Floats = field(init=False)
    current_logprob: Floats = field(init=False)
    chunks: list[Chunk] = field(init=False)
    fisher_chunks: list[Chunk] = field(init=False)
    _order: tuple[tuple[int, ...], Floats] | None = None

    def __len__(self) -> int:
        return len(self.logprob)

    def bind(self, policy: Policy) -> float:
        """Centre the shard on `policy`: cache its forward pass, and return the drift of the stored logprobs."""
        self.policy = policy
        self.inputs, self.current_logprob = np.empty(self.features.shape, np.float32), np.empty(len(self), np.float32)

        def forward(rows: slice) -> Chunk:
            chunk = Chunk(rows, *policy.forward(policy.normalizer(self.features[rows], self.inputs[rows])))
            self.current_logprob[rows] = chunk.distribution.logprob(self.actions[rows])
            return chunk

        self.chunks = self.fisher_chunks = self.map(forward, chunks(len(self)))
        return logprob_drift(self.logprob, self.current_logprob)

    def map(self, function: Callable[[Any], Sums], pieces: Sequence[Any]) -> list[Sums]:
        def quietly(piece: Any) -> Sums:
            with np.errstate(all="ignore"):  # a step that overflows is rejected by its loss
                return function(piece)

        return map_threads(quietly, pieces, usable_threads() if len(pieces) >= _CHUNKS_FOR_THREADS else 1)

    def rows_of(self, minibatch: Minibatch) -> Floats:
        if self._order is None or self._order[0] != minibatch.seed:
            rng = np.random.default_rng([*minibatch.seed, self.index, self.age])
            self._order = minibatch.seed, rng.permutation(len(self))
        return self._order[1][minibatch.part :: minibatch.parts]


def shards_in(memory: Memory) -> list[Shard]:
    shards: list[Shard] = memory.setdefault("shards", [])
    return shards


def _sum_here(memory: Memory, function: Callable[..., Sums], arguments: tuple[Any, ...]) -> Sums:
    return add([function(shard, *arguments) for shard in shards_in(memory) if shard.is_used])


class Shards:
    """All of a batch's shards. `call(function, *arguments)` runs `function(memory, *arguments)` wherever some are."""

    def __init__(self, call: Callable[..., list[Any]]) -> None:
        self.call = call

    @classmethod
    def here(cls, shards: Sequence[Shard] = ()) -> "Shards":
        memory: Memory = {"shards": list(shards)}
        return cls(lambda function, *arguments: [function(memory, *arguments)])

    def sum(self, function: Callable[..., Sums], *arguments: Any) -> Sums:
        """`function(shard, *arguments)`, added over the shards in use."""
        return cast(Sums, add(self.call(_sum_here, function, arguments)))


def minibatches(seed: tuple[int, ...], *, epochs: int, parts: int, rows: int) -> list[Minibatch]:
    parts = min(parts, rows)
    return [Minibatch((*seed, epoch), part, parts) for epoch in range(epochs) for part in range(parts)]
