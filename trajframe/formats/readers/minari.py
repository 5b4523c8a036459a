"""Minari's datasets, in its HDF5, Arrow and Parquet storage."""

import io
import json
import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, import_extra, note, warn
from trajframe.formats import limits
from trajframe.formats.errors import SourceError, reading
from trajframe.formats.names import KEPT_IN_INFOS, Options, extra_name
from trajframe.formats.readers.arrays import PRESENT, decoding_text, hdf5_datasets, open_hdf5
from trajframe.formats.readers.columnar import record_batches
from trajframe.formats.readers.raw import Raw, numbered
from trajframe.formats.readers.records import Arrays, episode_frames
from trajframe.store.info import RunInfo
from trajframe.store.parts import natural_key
from trajframe.table import arrow
from trajframe.table.space_json import space_from_json, space_to_json
from trajframe.table.spaces import Space, parts, stored_dtype

# The info in which an export keeps the actions as they were sampled, if it clipped any.
UNCLIPPED = "unclipped_action"
_FAULTS = (LookupError, TypeError, AttributeError, RecursionError)


def read_minari(folder: Path, options: Options) -> Raw:
    """`folder` is the dataset's `data`."""
    with reading(folder / "metadata.json", "Minari's metadata", *_FAULTS):
        limits.check_row((folder / "metadata.json").stat().st_size, folder / "metadata.json")
        metadata = json.loads((folder / "metadata.json").read_bytes())
        stored, info = (
            _hdf5_episodes if metadata.get("data_format", "hdf5") == "hdf5" else _arrow_episodes,
            _info(metadata),
        )
    described = {"observations": info.observation_space, "actions": info.action_space}
    spaces_of = {name: space_from_json(each) if each else None for name, each in described.items()}

    @cache
    def leave_out(what: str, tell: Callable[[str], None] = note) -> None:
        tell(f"{folder}: left out {what}, which no column of steps can hold.")

    def chunks() -> Iterator[pl.DataFrame]:
        with reading(folder, "a Minari dataset", *_FAULTS):
            episodes = ((f"{folder}, episode {n}", _steps(n, each, spaces_of, leave_out)) for n, each in stored(folder))
            yield from numbered(episode_frames(episodes, options, exact=True))

    return Raw(folder, options, chunks=chunks, continues=False, infos={"": info})


def _steps(number: int, episode: Arrays, spaces_of: dict[str, Space | None], leave_out: Callable[..., None]) -> Arrays:
    length = len(episode["rewards"])
    steps = {"reward": episode["rewards"].reshape(length), "episode": np.array(number)}
    for name, flags in {"terminated": episode["terminations"], "truncated": episode["truncations"]}.items():
        if flags[:-1].any():
            leave_out("the end flags that stand before an episode's last step", warn)
        steps[name] = np.array(flags[-1:].any())
    steps |= _values(spaces_of["observations"], episode, "observations")
    for path, values in _values(spaces_of["actions"], episode, "actions").items():
        sampled = episode.pop(path.replace("actions", f"infos/{UNCLIPPED}", 1), None)
        steps[path] = values[:length] if sampled is None else sampled[-length:]
    for path, values in episode.items():
        if (name := path.removeprefix("infos/")) == path:
            continue
        is_usable = values.dtype.kind in "biuf" or (values.ndim == 1 and all(isinstance(x, str) for x in values))
        if not is_usable or not values.size or len(values) not in (length, length + 1):
            leave_out(path)
        elif name in KEPT_IN_INFOS and values.dtype.kind in "iuf" and values.size == len(values):
            steps[name] = values.reshape(-1)[-length:]  # a step's info is the one that it returned
            steps[name + PRESENT] = ~np.isnan(steps[name])
        else:
            steps.setdefault(extra_name(name, ()), values[-length:])
    return steps


def _info(metadata: dict[str, Any]) -> RunInfo:
    spec = json.loads(metadata.get("env_spec") or "{}")
    state, action = (metadata.get(key) for key in ("observation_space", "action_space"))
    return RunInfo(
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


def _values(space: Space | None, episode: Arrays, path: str) -> Arrays:
    """The arrays at and under `path`, in the shapes of `space`. Without one they are taken as they are stored."""
    if space is None or isinstance(space, spaces.Text):
        return {name: values for name, values in episode.items() if f"{name}/".startswith(f"{path}/")}
    if (inner := parts(space)) is not None:
        return dict(item for key, part in inner.items() for item in _values(part, episode, f"{path}/{key}").items())
    values, shape = episode[path], space.shape or ()
    if len(shape) > 1 and (values.dtype == object or (values.ndim == 2 and values.shape[1] != math.prod(shape))):
        values = np.stack([_decoded(bytes(image), shape) for image in values])
    return {path: values.reshape(len(values), *shape).astype(stored_dtype(space), copy=False)}


def _decoded(jpeg: bytes, shape: tuple[int, ...]) -> NDArray[Any]:
    images = import_extra("PIL.Image", extra="minari", purpose="reading Minari's JPEG images")
    with images.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        if image.size != (shape[1], shape[0]):
            raise ValueError(f"an image is {image.size[1]} × {image.size[0]}, but its space has the shape {shape}")
        return np.asarray(image)


def _hdf5_episodes(folder: Path) -> Iterator[tuple[int, Arrays]]:
    path = folder / "main_data.hdf5"
    with open_hdf5(path) as file:
        for number in sorted(int(name.removeprefix("episode_")) for name in file if name.startswith("episode_")):
            if type(file.get(f"episode_{number}", getlink=True)).__name__ != "HardLink":
                raise SourceError(f"{path}: episode_{number} is a link, which is not followed", "Copy its data in.")
            items = hdf5_datasets(file[f"episode_{number}"], path).items()
            arrays = {name: decoding_text(item)[()] for name, item in items}
            yield number, {name.replace("/_index_", "/"): np.atleast_1d(values) for name, values in arrays.items()}


def _arrow_episodes(folder: Path) -> Iterator[tuple[int, Arrays]]:
    """Each has a last row that is padding but for its observation and infos."""
    for inner in sorted((path for path in folder.iterdir() if path.name.isdecimal()), key=natural_key):
        files = sorted((path for path in inner.iterdir() if path.suffix in (".arrow", ".parquet")), key=natural_key)
        table = _in_order([piece for file in files for piece in _pieces(file)], inner)
        episode: Arrays = {}
        for field, column in zip(table.schema, table.columns, strict=True):
            episode |= _arrays(field, column.combine_chunks(), field.name)
        episode |= {name: episode[name][:-1] for name in ("rewards", "terminations", "truncations")}
        yield int(inner.name), episode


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


def _arrays(field: pa.Field, column: pa.Array, path: str) -> Arrays:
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
