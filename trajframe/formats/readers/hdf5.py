"""HDF5 files of flat arrays, as D4RL's are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trajframe.errors import TrajframeError, import_extra, note
from trajframe.formats import limits
from trajframe.formats.layouts.buffers import array_or_buffer_table
from trajframe.formats.layouts.ndarrays import Rows
from trajframe.formats.names import ColumnNames
from trajframe.formats.raw import RawTable, listed, reading


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", extra="hdf5", purpose=f"reading {path}")
    with reading(path, "HDF5", KeyError, RuntimeError), h5py.File(path, "r") as file:
        yield file


def datasets(group: Any, path: Path) -> dict[str, Any]:
    """Every dataset under `group`, by its path from there. Data in other files is refused, never opened."""
    import h5py

    found = {}

    def visit(name: str, link: object) -> None:
        limits.check_nesting(name.count("/"), f"{path}: {name[:60]}")
        item = group[name] if isinstance(link, h5py.HardLink) else None
        if isinstance(link, h5py.ExternalLink) or (
            isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        ):
            raise TrajframeError(f"{path}: {name} points into another file, which is not followed. Copy its data in.")
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            found[name] = item
            limits.check_columns(len(found), path)

    links: list[tuple[str, object]] = []
    group.visititems_links(lambda name, link: links.append((name, link)))
    for name, link in links:
        visit(name, link)
    limits.check_expansion(sum(dataset.nbytes for dataset in found.values()), path)
    return found


def is_text(dataset: Any) -> bool:
    import h5py

    return h5py.check_string_dtype(dataset.dtype) is not None


def read_hdf5(path: Path, columns: ColumnNames) -> RawTable:
    with open_hdf5(path) as file:
        found = datasets(file, path)
        odd = [name for name, item in found.items() if item.dtype.kind not in "biuf" and not is_text(item)]
    if told := [name for name in odd if not name.startswith("metadata/")]:
        note(f"{path}: skipped {listed(told)}, which holds neither numbers nor text. Pickled content is never loaded.")

    @contextmanager
    def opened() -> Iterator[dict[str, Rows]]:
        with open_hdf5(path) as file:
            items = {name: file[name] for name in found if name not in odd and not name.startswith("metadata/")}
            yield {name: item.asstr(errors="replace") if is_text(item) else item for name, item in items.items()}

    return array_or_buffer_table(str(path), opened, columns)
