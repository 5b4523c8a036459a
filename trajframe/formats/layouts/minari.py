"""Minari's datasets, in its HDF5, Arrow and Parquet storage. No environment that they name is ever made."""

import io
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, import_extra, note, warn
from trajframe.formats import limits
from trajframe.formats.errors import SourceError, reading
from trajframe.formats.layouts.roles import riding_name
from trajframe.formats.readers.arrays import decoding_text, hdf5_datasets, open_hdf5
from trajframe.formats.readers.columnar import record_batches
from trajframe.store.info import RunInfo
from trajframe.store.parts import natural_key
from trajframe.table import arrow
from trajframe.table.schema import with_all_columns
from trajframe.table.space_json import space_from_json, space_to_json
from trajframe.table.spaces import Space, flatten_states, parts, stored_dtype

# Arrays by their paths, such as observations/0/position.
_EpisodeArrays: TypeAlias = dict[str, NDArray[Any]]

# Columns of the steps table that an export keeps among the infos. NaN stands for null.
KEPT_IN_INFOS = ("logprob", "value", "final_value", "iteration", "global_step")
_FAULTS = (LookupError, TypeError, AttributeError, RecursionError)


class MinariLayout:
    """The dataset whose `data` folder is `folder`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._left_out = folder, set[str]()
        with reading(folder / "metadata.json", "Minari's metadata", *_FAULTS):
            limits.check_row((folder / "metadata.json").stat().st_size, folder / "metadata.json")
            metadata = json.loads((folder / "metadata.json").read_bytes())
            self._is_hdf5 = metadata.get("data_format", "hdf5") == "hdf5"
            self.info = _info(metadata, name)
        described = (self.info.observation_space, self.info.action_space)
        self._state_space, self._action_space = (space_from_json(each) if each else None for each in described)

    def batches(self) -> Iterator[pa.Table]:
        waiting, size = [], 0
        with reading(self._folder, "a Minari dataset", *_FAULTS):
            for number, episode in _hdf5_episodes(self._folder) if self._is_hdf5 else _arrow_episodes(self._folder):
                if len(episode["rewards"]):
                    waiting.append(self._steps(number, episode))
                    size += waiting[-1].nbytes
                if size >= limits.CHUNK_BYTES:
                    yield self._joined(waiting)
                    waiting, size = [], 0
            if waiting:
                yield self._joined(waiting)

    def _joined(self, episodes: list[pa.Table]) -> pa.Table:
        steps = pa.concat_tables(episodes, promote_options="permissive").combine_chunks()
        return with_all_columns(steps, run=str(self.info.run), env=self.info.env)

    def _steps(self, number: int, episode: _EpisodeArrays) -> pa.Table:
        length = len(episode["rewards"])
        states = _column(self._state_space, episode, "observations")
        if len(states) != length + 1:
            raise ValueError(f"episode {number} has {len(states):,} observations for {length:,} rewards")
        terminated, truncated = (episode[name].reshape(length).astype(bool) for name in ("terminations", "truncations"))
        if (early := (terminated | truncated)[:-1]).any():
            self._leave_out("the end flags that stand before an episode's last step", tell=warn)
            terminated[:-1][early] = truncated[:-1][early] = False
        numbers = {
            "episode": np.full(length, number),
            "step": np.arange(length, dtype=np.int32),
            "reward": episode["rewards"].reshape(length).astype(np.float64),
            "done": terminated | truncated,
            "terminated": terminated,
            "truncated": truncated,
        }
        columns = {name: arrow.from_numpy(values) for name, values in numbers.items()} | {
            "state": states[:length],
            "action": _column(self._action_space, episode, "actions")[:length],
            "final_state": arrow.scatter(flatten_states(states[length:]), np.array([length - 1]), length),
        }
        return pa.table(columns | self._infos(episode, length))

    def _infos(self, episode: _EpisodeArrays, length: int) -> dict[str, pa.Array]:
        """A step's info is the one that it returned; the reset's is dropped."""
        columns = {}
        for path, values in episode.items():
            if (name := path.removeprefix("infos/")) == path:
                continue
            is_usable = values.dtype.kind in "biuf" or (values.ndim == 1 and all(isinstance(x, str) for x in values))
            if not is_usable or not values.size or len(values) not in (length, length + 1):
                self._leave_out(path)
            elif name in KEPT_IN_INFOS and values.dtype.kind in "iuf" and values.size == len(values):
                values = values.reshape(-1)[-length:]
                columns[name] = arrow.masked(values, ~np.isnan(values))
            else:
                columns[riding_name(name, ())] = _plain_column(values[-length:])
        return columns

    def _leave_out(self, what: str, tell: Callable[[str], None] = note) -> None:
        if what not in self._left_out:
            self._left_out.add(what)
            tell(f"{self._folder}: left out {what}, which no column of steps can hold.")


def _info(metadata: dict[str, Any], name: str) -> RunInfo:
    spec = json.loads(metadata.get("env_spec") or "{}")
    state, action = (metadata.get(key) for key in ("observation_space", "action_space"))
    return RunInfo(
        run=name,
        env=str(spec["id"]) if spec.get("id") else None,
        env_args=dict(spec.get("kwargs") or {}),
        max_episode_steps=spec.get("max_episode_steps"),
        observation_space=state and _space(json.loads(state)),
        action_space=action and _space(json.loads(action)),
        algo=str(metadata["algorithm_name"]) if metadata.get("algorithm_name") else None,
        settings={"dataset_id": metadata.get("dataset_id")},
    )


def _space(space: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Minari's description of a space as ours."""
    limits.check_nesting(depth, "the dataset's space")
    match space["type"]:
        case "Dict":
            inner = [[key, _space(part, depth + 1)] for key, part in space["subspaces"].items()]
            return {"type": "Dict", "spaces": inner}
        case "Tuple":
            return {"type": "Tuple", "spaces": [_space(part, depth + 1) for part in space["subspaces"]]}
        case "MultiBinary":
            space = {"type": "MultiBinary", "shape": np.atleast_1d(space["n"]).tolist()}
    limits.check_row(math.prod(space.get("shape", ())), "a value of the dataset's space")
    return space_to_json(space_from_json(space))


def _column(space: Space | None, episode: _EpisodeArrays, path: str) -> pa.Array:
    """The values at `path`. Without a space they are taken as they are stored."""
    if path not in episode:
        found = {name[len(path) + 1 :].partition("/")[0]: None for name in episode if name.startswith(f"{path}/")}
        inner: dict[Any, Any] = (space is not None and parts(space)) or found or {"": episode[path]}
        fields = [_column(part, episode, f"{path}/{key}") for key, part in inner.items()]
        shortest = min(map(len, fields))  # JPEG images are not padded as other actions are
        return pa.StructArray.from_arrays([field[:shortest] for field in fields], [str(key) for key in inner])
    values = episode[path]
    if space is None or isinstance(space, spaces.Text):
        return _plain_column(values)
    shape = space.shape or ()
    if len(shape) > 1 and (values.dtype == object or (values.ndim == 2 and values.shape[1] != math.prod(shape))):
        values = np.stack([_decoded(bytes(image), shape) for image in values])
    return arrow.from_numpy(values.reshape(len(values), *shape).astype(stored_dtype(space), copy=False))


def _plain_column(values: NDArray[Any]) -> pa.Array:
    return arrow.from_numpy(values) if values.dtype.kind in "biuf" else pa.array(values.tolist(), pa.string())


def _decoded(jpeg: bytes, shape: tuple[int, ...]) -> NDArray[Any]:
    images = import_extra("PIL.Image", extra="minari", purpose="reading Minari's JPEG images")
    with images.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        if image.size != (shape[1], shape[0]):
            raise ValueError(f"an image is {image.size[1]} × {image.size[0]}, but its space has the shape {shape}")
        return np.asarray(image)


def _hdf5_episodes(folder: Path) -> Iterator[tuple[int, _EpisodeArrays]]:
    path = folder / "main_data.hdf5"
    with open_hdf5(path) as file:
        for number in sorted(int(name.removeprefix("episode_")) for name in file if name.startswith("episode_")):
            if type(file.get(f"episode_{number}", getlink=True)).__name__ != "HardLink":
                raise SourceError(f"{path}: episode_{number} is a link, which is not followed", "Copy its data in.")
            items = hdf5_datasets(file[f"episode_{number}"], path).items()
            arrays = {name: decoding_text(item)[()] for name, item in items}
            yield number, {name.replace("/_index_", "/"): np.atleast_1d(values) for name, values in arrays.items()}


def _arrow_episodes(folder: Path) -> Iterator[tuple[int, _EpisodeArrays]]:
    """Each has a last row that is padding but for its observation and infos."""
    for inner in sorted((path for path in folder.iterdir() if path.name.isdecimal()), key=natural_key):
        files = sorted((path for path in inner.iterdir() if path.suffix in (".arrow", ".parquet")), key=natural_key)
        table = _in_order([piece for file in files for piece in _pieces(file)], inner)
        episode: _EpisodeArrays = {}
        for field, column in zip(table.schema, table.columns, strict=True):
            episode |= _arrays(field, column.combine_chunks(), field.name)
        yield (
            int(inner.name),
            episode | {name: episode[name][:-1] for name in ("rewards", "terminations", "truncations")},
        )


def _pieces(path: Path) -> list[pa.Table]:
    if path.suffix == ".arrow":
        return [pa.Table.from_batches([batch]) for batch in record_batches(path)]
    with pq.ParquetFile(path, arrow_extensions_enabled=False, page_checksum_verification=True) as file:
        return [file.read_row_group(index) for index in range(file.num_row_groups)]


def _in_order(pieces: list[pa.Table], folder: Path) -> pa.Table:
    """Minari's threads write a long episode's pieces in any order. Only the last, the short one, can be told."""
    ordered = sorted(pieces, key=lambda piece: -piece.num_rows)
    if len(ordered) > 1 + (ordered[-1].num_rows < ordered[0].num_rows):
        warn(
            f"{folder}: Minari stored this long episode in {len(pieces)} pieces, and does not keep their order. "
            f"Check that its states run on every {ordered[0].num_rows:,} steps, or save the dataset as HDF5."
        )
    return pa.concat_tables(ordered)


def _arrays(field: pa.Field, column: pa.Array, path: str) -> _EpisodeArrays:
    limits.check_nesting(path.count("/"), path[:60])
    if pa.types.is_struct(column.type):
        inner = (
            _arrays(part, values, f"{path}/{part.name}")
            for part, values in zip(column.type, column.flatten(), strict=True)
        )
        return {name: values for arrays in inner for name, values in arrays.items()}
    try:
        values = arrow.to_numpy(column)
    except TrajframeError:
        return {path: np.fromiter(column.to_pylist(), object, len(column))}
    shape = (field.metadata or {}).get(b"shape")
    return {path: values if shape is None else values.reshape(len(values), *(int(n) for n in shape.split(b",") if n))}
