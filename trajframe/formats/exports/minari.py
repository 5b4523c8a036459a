"""Steps as a Minari dataset, written by Minari itself with images left lossless."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from trajframe.errors import TrajframeError, import_extra, note, option, warn
from trajframe.formats.errors import listed
from trajframe.formats.exports.contents import Contents, cannot_hold, leaf_columns
from trajframe.formats.names import KEPT_IN_INFOS
from trajframe.formats.readers.minari import UNCLIPPED
from trajframe.store.files import writing
from trajframe.table import arrow
from trajframe.table.flags import flags
from trajframe.table.schema import COLUMNS
from trajframe.table.space_json import space_from_json
from trajframe.table.spaces import NUMERIC, Space, as_batch, leaves, parts, stored_dtype

# More than HDF5 takes for an array beside its values, and than it holds back unwritten.
_ARRAY_BYTES, _SPARE_BYTES = 2**13, 2**22


def export_minari(contents: Contents, path: Path, spec: EnvSpec | None) -> None:
    """`path` is the dataset's folder, and from Minari's root on, the dataset's id."""
    minari = import_extra("minari", extra="minari", purpose="exporting to Minari")
    storages = import_extra("minari.dataset.minari_storage", extra="minari", purpose="exporting to Minari")
    name = f"{(namespace := _namespace(path))}/{path.name}".lstrip("/")
    if not re.fullmatch(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v[0-9]+", name):
        raise TrajframeError(
            f"Minari takes a dataset's id from its folder. End {option('out')} with a name such as {path.stem}-v0."
        )
    for role in ("state", "action", "reward"):
        if role not in contents.schema or role in contents.with_nulls:
            others = f"{option('to', 'npz')} or {option('to', 'csv')}"
            raise TrajframeError(f"Minari needs every step's {role}, and this source lacks some. Export with {others}.")
    state_space, action_space = _space(contents, "state"), _space(contents, "action")
    with writing(path), tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        folder = Path(scratch).absolute() / path.name
        folder.mkdir()
        storage = storages.MinariStorage.new(folder / "data", state_space, action_space, spec, jpeg_encoding=False)
        episodes = _episodes(contents, state_space, action_space, folder / "data" / "main_data.hdf5")
        storage.update_episodes(minari.data_collector.EpisodeBuffer(**episode) for episode in episodes)
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
        folder.rename(path)
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)


def _namespace(path: Path) -> str:
    """The folders between Minari's root and the dataset, if it lies there."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    return "/".join(path.resolve().parent.relative_to(root).parts) if path.resolve().is_relative_to(root) else ""


def _require_room(file: Path, size: int) -> None:
    """HDF5 takes the process down when a write fails, so a plain file first tries whether `file` can grow by `size`."""
    with tempfile.TemporaryFile(dir=file.parent) as trial:
        trial.seek(file.stat().st_size)
        trial.write(bytes(size))


def _space(contents: Contents, name: str) -> Space:
    first, *others = (run.info.observation_space if name == "state" else run.info.action_space for run in contents.runs)
    if first is not None and all(other == first for other in others):
        space = space_from_json(first)
    else:
        extremes = [_extremes(frame[name]) for frame in contents.frames()]
        space = _inferred(contents.schema[name], name, pl.concat(extremes))
        note(f"the source does not say what space {name} is in, so it is exported as {space}.")
    if odd := [leaf for leaf, _ in leaves(space) if not isinstance(leaf, (*NUMERIC, spaces.Text))]:
        raise cannot_hold(f"Minari cannot hold values of {odd[0]}")
    return space


def _extremes(column: pl.Series) -> pl.DataFrame:
    """Two rows: the least and the greatest of each integer part, and of each text's length."""
    sizes = [leaf.str.len_chars() if leaf.dtype == pl.String else leaf for leaf in leaf_columns(column)]
    return pl.DataFrame({size.name: [size.min(), size.max()] for size in sizes if size.dtype.is_integer()})


def _inferred(dtype: pl.DataType, name: str, extremes: pl.DataFrame) -> Space:
    if isinstance(dtype, pl.Struct):
        inner = {field.name: _inferred(field.dtype, f"{name}/{field.name}", extremes) for field in dtype.fields}  # type: ignore[arg-type]
        is_tuple = list(inner) == [str(index) for index in range(len(inner))]
        return spaces.Tuple(inner.values()) if is_tuple else spaces.Dict(list(inner.items()))
    if name in extremes.columns:
        low, high = min(0, *extremes[name]), max(extremes[name])
        return spaces.Text(high, min_length=0) if dtype == pl.String else spaces.Discrete(high - low + 1, start=low)
    if dtype == pl.List:
        raise cannot_hold(f"{name} has no fixed shape, so Minari cannot hold it")
    empty = arrow.to_numpy(pl.Series(dtype=dtype).to_arrow(), name)
    return spaces.Box(*_bounds(empty.dtype), empty.shape[1:], empty.dtype.type)


def _bounds(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def _episodes(contents: Contents, state_space: Space, action_space: Space, file: Path) -> Iterator[dict[str, Any]]:
    left_out: dict[str, None] = {}
    without_final = headless = room = 0
    clips = any(_clip(action_space, _values(action_space, frame["action"])) for frame in contents.frames())
    if clips:
        note(f"actions are clipped to their space, as the environment got them. infos/{UNCLIPPED} has the samples.")
    for frame in contents.frames():
        # The logprobs are those of the actions as they were sampled, which importing puts back.
        infos = _infos(frame.with_columns(pl.col("action").alias(UNCLIPPED)) if clips else frame, contents, left_out)
        ends = frame.with_columns(**flags(frame.schema)).select("terminated", "truncated").fill_null(False)
        start = 0
        for length in frame["episode"].rle().struct.field("len"):
            rows, steps = slice(start, start + length), frame.slice(start, length)
            start += length
            size = 2 * int(frame.estimated_size()) * length // frame.height + _ARRAY_BYTES * frame.width
            if (room := room - size) < 0:
                _require_room(file, size + 2 * (room := _SPARE_BYTES))
            final = steps["final_state"][-1:] if "final_state" in steps.columns else None
            if final is None or final.has_nulls():
                final = steps["state"][-1:]
                without_final += 1
            headless += steps["step"][0] > 0
            actions = _values(action_space, steps["action"])
            _clip(action_space, actions)
            yield {
                "observations": _values(state_space, steps["state"], final),
                "actions": actions,
                "rewards": steps["reward"].to_numpy(),
                "terminations": ends["terminated"][rows].to_numpy(),
                "truncations": ends["truncated"][rows].to_numpy(),
                "infos": {
                    name: np.concatenate([np.zeros_like(values[:1]), values[rows]]) for name, values in infos.items()
                },
            }
    if left_out:
        warn(f"left out {listed(left_out)}: Minari's infos hold only numbers of a fixed shape, with none missing.")
    if without_final:
        warn(f"Minari needs each episode's final state, and {without_final:,} have none. Their last state is repeated.")
    if headless:
        warn(f"{headless:,} episodes lack their first steps, which Minari cannot mark. They will look whole.")


def _clip(space: Space, actions: Any) -> bool:
    """Clip sampled actions in place. Returns whether any lay outside the space."""
    boxes = [(leaf, values) for leaf, values in leaves(space, actions) if isinstance(leaf, spaces.Box)]
    outside = any(((values < box.low) | (values > box.high)).any() for box, values in boxes)
    for box, values in boxes:
        np.clip(values, box.low, box.high, out=values)
    return outside


def _values(space: Space, *columns: pl.Series) -> Any:
    """The columns one after another, in the form that Minari keeps for `space`."""
    if (inner := parts(space)) is not None:
        built = {
            key: _values(part, *(column.struct.unnest().get_column(str(key)) for column in columns))
            for key, part in inner.items()
        }
        return built if isinstance(space, spaces.Dict) else tuple(built.values())
    if isinstance(space, spaces.Text):
        return [text for column in columns for text in column]
    return np.concatenate([as_batch(space, column, column.name) for column in columns]).astype(
        stored_dtype(space), copy=False
    )


def _infos(frame: pl.DataFrame, contents: Contents, left_out: dict[str, None]) -> dict[str, Any]:
    infos = {}
    for column in frame:
        if column.name in KEPT_IN_INFOS:
            infos[column.name] = (column.cast(pl.Float64) if column.name in contents.with_nulls else column).to_numpy()
        elif column.name in contents.with_nulls - set(COLUMNS):
            left_out[column.name] = None
        elif column.name not in COLUMNS:
            for leaf in leaf_columns(column):
                try:
                    infos[leaf.name] = arrow.to_numpy(leaf.to_arrow())
                except TrajframeError:
                    left_out[leaf.name] = None
    return infos
