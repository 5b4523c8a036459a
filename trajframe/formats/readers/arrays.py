"""Named arrays as columns, from npz, HDF5 and TensorDict's memory maps: a slice at a time, and without pickle."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.lib import format as npy
from numpy.typing import NDArray

from trajframe.errors import import_extra, note
from trajframe.formats import limits
from trajframe.formats.errors import Origin, SourceError, listed, reading
from trajframe.formats.names import Options, role_of, roles_of
from trajframe.formats.readers.raw import NamedArrays, Raw
from trajframe.store.info import FOOTER_KEY, Footer
from trajframe.table import arrow

# The suffix of the flags that say which of an exported array's rows are not null.
PRESENT = "__present"
_TORCH_TYPES = {f"torch.{np.dtype(code).name}": code for code in "?bBhHiIqQefd"}


def of_arrays(origin: Origin, options: Options, opened: Callable[[], AbstractContextManager[NamedArrays]]) -> Raw:
    with opened() as arrays:
        for name, array in arrays.items():
            limits.check_nesting(len(array.shape), f"{origin}: {name}")
            limits.check_row(math.prod(array.shape[1:]) * array.dtype.itemsize, f"a row of {name} in {origin}")
        return Raw(origin, options, {name: array.shape for name, array in arrays.items()}, open=opened, continues=False)


def as_frame(arrays: Mapping[str, NDArray[Any]], *, exact: bool = False) -> pl.DataFrame:
    """Other tools keep a choice among actions, or a scalar beside them, with the shape (1,)."""
    limits.check_columns(len(arrays), "the table")
    columns = []
    for name, values in arrays.items():
        if name.endswith(PRESENT) and name.removesuffix(PRESENT) in arrays:
            continue
        is_choice = not exact and role_of(name) == "action" and values.shape[1:] == (1,) and values.dtype.kind in "iu"
        column = _series(name, values[:, 0] if is_choice else values)
        if (present := arrays.get(name + PRESENT)) is not None:
            column = pl.Series(name, column.to_arrow().take(arrow.masked(np.arange(len(values)), present.astype(bool))))
        columns.append(column)
    return pl.DataFrame(columns)


def _series(name: str, values: NDArray[Any]) -> pl.Series:
    """A row for each of the array's."""
    if values.dtype.kind in "biuf" and values.dtype.itemsize <= 8 and all(values.shape[1:]):
        return pl.Series(name, arrow.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False)))
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    if values.ndim == 1 and values.dtype.kind in "UMm":
        return pl.Series(name, np.asarray(values)).scatter(np.flatnonzero(np.ma.getmask(values)), None)
    try:
        column = pl.Series(name, values.tolist(), strict=False)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise SourceError(
            f"{name} holds {values.dtype}, which no column can", "Convert it, or leave it out."
        ) from error
    is_opaque = column.dtype == pl.Object
    return pl.Series(name, [None if item is None else str(item) for item in values], pl.String) if is_opaque else column


class _Member:
    def __init__(self, file: IO[bytes], size: int) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_column_major, self.dtype = read_header(file)
        self._file, self._start = file, file.tell()
        self._whole: NDArray[Any] | None = None
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize != size - self._start:
            raise ValueError(f"an array of shape {self.shape} has {size - self._start:,} bytes")

    def __getitem__(self, rows: slice | tuple[()], /) -> NDArray[Any]:
        if self._is_column_major or not self.shape or not isinstance(rows, slice):
            if self._whole is None:
                self._whole = self._read(0, self.shape[::-1]).T
            return np.atleast_1d(self._whole)[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, first: int, shape: tuple[int, ...]) -> NDArray[Any]:
        self._file.seek(self._start + first * self.dtype.itemsize)
        return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


@contextmanager
def _members(path: Path) -> Iterator[dict[str, _Member]]:
    faults = (zipfile.BadZipFile, zlib.error, RuntimeError, SyntaxError, TokenError)
    with reading(path, "npz", *faults), zipfile.ZipFile(path) as archive, ExitStack() as files:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        limits.check_columns(len(entries), path)
        limits.check_expansion(sum(entry.file_size for entry in entries), path)
        yield {
            entry.filename[:-4]: _Member(files.enter_context(archive.open(entry)), entry.file_size) for entry in entries
        }


def read_npz(path: Path, options: Options) -> Raw:
    with _members(path) as members:
        pickled = [name for name, member in members.items() if member.dtype.hasobject]
        footers = members[FOOTER_KEY][:] if FOOTER_KEY in members.keys() - pickled else ()
    roles = roles_of(pickled, options.columns)
    essential = [name for name in pickled if roles[name] in ("state", "action", "reward", *options.columns)]
    if essential or (pickled and len(pickled) == len(members)):
        raise SourceError(
            f"{path}: {listed(essential or pickled)} is pickled, and pickles are never loaded",
            "If you trust the file, "
            "open it with numpy.load(file, allow_pickle=True), and give its arrays or episodes to tj.as_steps.",
        )

    @contextmanager
    def opened() -> Iterator[dict[str, _Member]]:
        with _members(path) as members:
            yield {name: member for name, member in members.items() if name not in (*pickled, FOOTER_KEY)}

    infos = [Footer.decode(str(text), path).info for text in footers]
    return replace(of_arrays(path, options, opened), skipped=(*pickled,), infos={str(info.run): info for info in infos})


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", extra="hdf5", purpose=f"reading {path}")
    with reading(path, "HDF5", KeyError, RuntimeError), h5py.File(path, "r") as file:
        yield file


def hdf5_datasets(group: Any, path: Path) -> dict[str, Any]:
    """Every dataset under `group`, by its path from there. Data in other files is refused, never opened."""
    import h5py

    links: dict[str, object] = {}
    group.visititems_links(links.__setitem__)
    found = {}
    for name, link in links.items():
        limits.check_nesting(name.count("/"), f"{path}: {name[:60]}")
        item = group[name] if isinstance(link, h5py.HardLink) else None
        dataset = item if isinstance(item, h5py.Dataset) else None
        if isinstance(link, h5py.ExternalLink) or (dataset is not None and (dataset.external or dataset.is_virtual)):
            raise SourceError(f"{path}: {name} points into another file, which is not followed", "Copy its data in.")
        if dataset is not None and dataset.shape is not None:
            found[name] = dataset
    limits.check_expansion(sum(dataset.nbytes for dataset in found.values()), path)
    return found


def decoding_text(dataset: Any) -> Any:
    """An HDF5 dataset, which gives `str` if it holds text."""
    import h5py

    return dataset if h5py.check_string_dtype(dataset.dtype) is None else dataset.asstr(errors="replace")


def read_hdf5(path: Path, options: Options) -> Raw:
    with open_hdf5(path) as file:
        found = {name: item for name, item in hdf5_datasets(file, path).items() if not name.startswith("metadata/")}
        odd = [name for name, item in found.items() if item.dtype.kind not in "biuf" and decoding_text(item) is item]
    if odd:
        note(f"{path}: skipped {listed(odd)}, which holds neither numbers nor text. Pickled content is never loaded.")

    @contextmanager
    def opened() -> Iterator[NamedArrays]:
        with open_hdf5(path) as file:
            yield {name: decoding_text(file[name]) for name in found if name not in odd}

    return of_arrays(path, options, opened)


def read_tensordict(folder: Path, options: Options) -> Raw:
    """Each meta.json has the shapes and types of the files beside it.

    A replay buffer also gives its `size` and its writer's `cursor`. One that is stored as [time, lanes] becomes flat.
    """
    arrays: dict[str, NDArray[Any]] = {}
    storage, writer = folder / "storage_metadata.json", folder.parent / "writer/metadata.json"
    with reading(folder, "a saved TensorDict", LookupError, TypeError):
        for file in sorted(folder.rglob("*.memmap")):
            meta = json.loads((file.parent / "meta.json").read_bytes())[file.stem]
            values = np.memmap(file, _TORCH_TYPES[meta["dtype"]], "r", shape=tuple(meta["shape"]))
            arrays[file.relative_to(folder).with_suffix("").as_posix()] = np.atleast_1d(values)
        if storage.is_file():
            filled = json.loads(storage.read_bytes())["len"]
            written = json.loads(writer.read_bytes()) if writer.is_file() else {}
            batch = json.loads((folder / "meta.json").read_bytes()).get("shape", ())
            arrays = _replay_buffer(arrays, batch, filled, written)
    return of_arrays(folder, options, lambda: nullcontext(arrays))


def _replay_buffer(
    arrays: dict[str, NDArray[Any]], batch: Sequence[int], filled: int, writer: Mapping[str, int]
) -> dict[str, NDArray[Any]]:
    """`filled` counts the steps of all lanes, but whole sequences where each slot holds one."""
    cursor, slots, lanes = writer.get("cursor", 0), len(next(iter(arrays.values()))), math.prod(batch[1:])
    written = writer.get("write_count", cursor)
    if lanes > 1 and filled <= slots and filled != written * lanes:
        return {name: values[:filled] for name, values in arrays.items()}
    if batch[1:]:
        arrays = {name: values.reshape(-1, *values.shape[len(batch) :]) for name, values in arrays.items()}
        arrays["lane"] = np.arange(slots * lanes) % lanes
    return arrays | {"size": np.array(filled), "cursor": np.array(lanes * (cursor + written - written % slots))}
