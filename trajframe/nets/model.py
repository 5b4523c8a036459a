"""What a policy and a critic share: a space of states, its normaliser, and a network."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from trajframe.kernels.types import Floats
from trajframe.nets.features import count_features, encode
from trajframe.nets.mlp import MLP
from trajframe.nets.normalizer import Normalizer
from trajframe.store.checkpoints import Section, find_checkpoint, load_checkpoint, save_checkpoint
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.parts import located
from trajframe.store.remote import StorageOptions
from trajframe.table.space_json import space_from_json, space_to_json
from trajframe.table.spaces import Space, SpaceValues, as_batch, leaves, take

# Few enough that a layer's activations stay in a core's own cache.
CHUNK_ROWS = 1024


def chunks(rows: int) -> list[slice]:
    return [slice(start, min(start + CHUNK_ROWS, rows)) for start in range(0, rows, CHUNK_ROWS)]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    SECTION: ClassVar[str]

    observation_space: Space
    normalizer: Normalizer
    network: MLP

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layers={list(self.network.sizes)}, activation={self.network.activation!r})"

    @classmethod
    def load(
        cls, run_or_file: StrPath, *, iteration: int | None = None, storage_options: StorageOptions = None
    ) -> Self:
        """From a checkpoint file, or from a run: its latest, or the one that acted in `iteration`.

        >>> from gymnasium.spaces import Box, Discrete
        >>> path = tj.Policy.new(Box(-1, 1, (2,)), Discrete(4), hidden=[16]).save("policy.npz")
        >>> tj.Policy.load(path)
        Policy(layers=[2, 16, 4], activation='tanh')
        """
        run_or_file = located(run_or_file, storage_options)
        path = find_checkpoint(run_or_file, iteration)
        return load_checkpoint(path, lambda sections: cls.from_section(sections[cls.SECTION]))

    def save(self, path: StrPath) -> AnyPath:
        """Write a new .npz file, normaliser included, and return its path. It replaces no file.

        >>> from gymnasium.spaces import Box
        >>> tj.Critic.new(Box(-1, 1, (2,))).save("critic.npz").name
        'critic.npz'
        """
        return save_checkpoint(path, {self.SECTION: self.to_section()})

    def inputs(self, states: SpaceValues) -> Floats:
        """A batch of raw states as the network's inputs."""
        return self.normalizer(encode(self.observation_space, states))

    def renormalized(self, newer: Normalizer, moments: Floats) -> Self:
        """With the `newer` normaliser, and a first layer that makes up for it, so that the outputs stay as they are."""
        change = self.normalizer.change_from(newer, moments)
        return replace(self, normalizer=newer, network=self.network.absorb_input_change(*change))

    def chunked_inputs(self, states: Any) -> tuple[int, Iterator[tuple[slice, Floats]]]:
        """The number of `states`, in any form that a user may hold them, and their inputs a chunk at a time."""
        batch = as_batch(self.observation_space, states, "state")
        count = len(leaves(self.observation_space, batch)[0][1])
        return count, ((rows, self.inputs(take(batch, rows))) for rows in chunks(count))

    def to_section(self) -> Section:
        return {
            "observation_space": space_to_json(self.observation_space),
            "mean": self.normalizer.mean,
            "variance": self.normalizer.variance,
            "count": self.normalizer.count,
            "clip": self.normalizer.clip,
            "sizes": self.network.sizes,
            "activation": self.network.activation,
            "parameters": self.network.parameters,
        }

    @classmethod
    def from_section(cls, section: Section) -> Self:
        space = space_from_json(section["observation_space"])
        if not section["mean"].shape == section["variance"].shape == (count_features(space),):
            raise ValueError("its normaliser does not fit its space")
        normalizer = Normalizer(section["mean"], section["variance"], section["count"], section["clip"])
        network = MLP(section["sizes"], section["activation"], section["parameters"])
        return cls(space, normalizer, network, **cls._own_fields(section))

    @classmethod
    def _own_fields(cls, section: Section) -> dict[str, Any]:
        return {}
