"""Steps as an npz archive of flat arrays, which NumPy loads without pickle."""

import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.lib import format as npy
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, warn
from trajframe.formats.errors import listed
from trajframe.formats.exports.contents import Contents, cannot_hold, leaf_columns
from trajframe.formats.readers.arrays import PRESENT
from trajframe.store.files import AnyPath, atomic_file
from trajframe.store.info import FOOTER_KEY, Footer
from trajframe.table import arrow


@dataclass
class _Spool:
    """Where in a scratch file an array's pieces lie. An archive takes one array after another; steps come by rows."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offsets: list[int]


def export_npz(contents: Contents, path: AnyPath) -> None:
    """A column with nulls is zero there, and has a companion, <name>__present."""
    spools: dict[str, _Spool] = {}
    unfit: set[str] = set()
    has_nulls: set[str] = set()
    with atomic_file(path) as temporary, tempfile.TemporaryFile(dir=temporary.parent) as scratch:
        for frame in contents.frames():
            for column in _columns(frame):
                if not _spool_column(column, spools, scratch):
                    unfit.add(column.name)
                if column.has_nulls():
                    has_nulls.add(column.name + PRESENT)
        if lost := [name for name in unfit if name.partition("/")[0] in ("state", "action")]:
            raise cannot_hold(f"{lost[0]} has no fixed shape, so npz cannot hold it")
        with zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, spool in spools.items():
                if name.removesuffix(PRESENT) not in unfit and (not name.endswith(PRESENT) or name in has_nulls):
                    _write_member(archive, name, spool, scratch, contents.steps)
            with archive.open(f"{FOOTER_KEY}.npy", "w") as member:
                np.save(member, np.array([Footer(run.info).encode() for run in contents.runs]))
    if unfit:
        warn(f"left out {listed(sorted(unfit))}: npz holds only text, and numbers of a fixed shape.")


def _columns(frame: pl.DataFrame) -> Iterator[pl.Series]:
    """Innermost columns, with each part of `final_state` in the shape of `state`'s."""
    leaves = {leaf.name: leaf for column in frame for leaf in leaf_columns(column)}
    for name, leaf in leaves.items():
        state = leaves.get(name.removeprefix("final_")) if name.partition("/")[0] == "final_state" else None
        if state is not None and isinstance(state.dtype, pl.Array) and isinstance(leaf.dtype, pl.List):
            rows = leaf.is_not_null().arg_true().to_numpy()
            values = arrow.to_numpy(leaf.drop_nulls().to_arrow(), name).reshape(len(rows), *state.dtype.shape)
            leaf = pl.Series(name, arrow.scatter(arrow.from_numpy(values), rows, len(leaf)))
        yield leaf


def _spool_column(column: pl.Series, spools: dict[str, _Spool], scratch: IO[bytes]) -> bool:
    """False if no array can hold it."""
    present = column.is_not_null().to_numpy()
    if isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum):
        values = column.cast(pl.String).fill_null("").to_numpy().astype(str)
    else:
        try:
            found = arrow.to_numpy(column.drop_nulls().to_arrow())
        except TrajframeError:
            return False
        values = np.zeros((len(column), *found.shape[1:]), found.dtype)
        values[present] = found
    for name, array in ((column.name, values), (column.name + PRESENT, present)):
        spool = spools.setdefault(name, _Spool(array.dtype, array.shape[1:], []))
        if array.shape[1:] != spool.shape:
            return False
        spool.dtype = np.promote_types(spool.dtype, array.dtype)
        spool.offsets.append(scratch.tell())
        np.save(scratch, array)
    return True


def _write_member(archive: zipfile.ZipFile, name: str, spool: _Spool, scratch: IO[bytes], steps: int) -> None:
    header = {"descr": npy.dtype_to_descr(spool.dtype), "fortran_order": False, "shape": (steps, *spool.shape)}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        for offset in spool.offsets:
            scratch.seek(offset)
            piece: NDArray[Any] = np.load(scratch)
            member.write(piece.astype(spool.dtype, copy=False).tobytes())
