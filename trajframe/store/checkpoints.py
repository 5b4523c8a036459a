"""Checkpoint files: named sections of numbers and JSON in one .npz, with nothing pickled."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, phrase, require_whole
from trajframe.store.files import TRAIN_FOLDER, AnyPath, PathError, StrPath, atomic_file, user_path, writing
from trajframe.store.info import require_known_format
from trajframe.store.remote import RemoteError
from trajframe.table.schema import FORMAT_VERSION
from trajframe.table.strict_json import jsonable

LATEST = "checkpoint.npz"
Section = dict[str, Any]
Loaded = TypeVar("Loaded")


class DamagedCheckpoint(PathError):
    def __init__(self, path: AnyPath, error: Exception) -> None:
        cause = f"it has no {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        problem = f"cannot load {path}: it is damaged or not the checkpoint needed ({cause})"
        super().__init__(path, problem, "Restore it, or use another")


def checkpoint_name(iteration: int) -> str:
    return f"checkpoint-{iteration:06d}.npz"


def checkpoint_path(run: AnyPath, name: str = LATEST) -> AnyPath:
    """Where the run in the folder `run` keeps the checkpoint called `name`."""
    return run / TRAIN_FOLDER / name


def run_of_checkpoint(checkpoint: AnyPath) -> AnyPath | None:
    """The folder of the run that keeps this file, or None if the file lies outside any run."""
    return checkpoint.parent.parent if checkpoint.parent.name == TRAIN_FOLDER else None


def save_checkpoint(path: StrPath, sections: Mapping[str, Section], *, replace: bool = False) -> AnyPath:
    """Arrays are stored as `section.key`; all else goes into the JSON `header`."""
    path = user_path(path)
    header: dict[str, Any] = {"format": FORMAT_VERSION}
    arrays: dict[str, Any] = {}
    for name, section in sections.items():
        arrays |= {f"{name}.{key}": value for key, value in section.items() if isinstance(value, np.ndarray)}
        header[name] = jsonable({key: value for key, value in section.items() if not isinstance(value, np.ndarray)})
    if path.exists() and not replace:
        raise TrajframeError(f"{path} already exists. Choose another name.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, replace=replace) as temporary, temporary.open("wb") as file:
        np.savez(file, header=np.array(json.dumps(header)), **arrays)
    return path


def find_checkpoint(run_or_file: StrPath, iteration: int | None = None) -> AnyPath:
    """A checkpoint file, a trained run, or a folder that holds exactly one trained run."""
    path = user_path(run_or_file)
    if not path.exists():
        raise TrajframeError(f"nothing is at {str(path)!r}. Give a trained run's folder or a checkpoint file.")
    if path.is_file():
        if iteration is not None:
            raise TrajframeError(f"{path} is one checkpoint. To choose an iteration, give the run's folder.")
        return path
    found = [file for file in (checkpoint_path(path), path / LATEST) if file.exists()]
    found = found or sorted(path.glob(f"*/{TRAIN_FOLDER}/{LATEST}"))
    if not found:
        raise TrajframeError(f"{path} holds no trained policy. Training leaves one; collecting does not.")
    if len(found) > 1:
        runs = ", ".join(str(file.parent.parent) for file in found[:10])
        raise TrajframeError(f"{path} holds {len(found)} trained runs. Name one: {runs}")
    if iteration is None:
        return found[0]
    wanted = found[0].with_name(checkpoint_name(require_whole("iteration", iteration, least=0)))
    if not wanted.exists():
        kept = ", ".join(map(str, list(kept_checkpoints(wanted))[:30])) or "only the latest"
        remedy = phrase(python="checkpoint_every= in tj.train", shell="`trajframe train --checkpoint-every`")
        raise TrajframeError(f"{path} has no checkpoint of iteration {iteration} (it kept {kept}). See {remedy}.")
    return wanted


def kept_checkpoints(checkpoint: AnyPath) -> dict[int, AnyPath]:
    """The numbered checkpoints in the same folder as `checkpoint`, by iteration, in order."""
    numbers = (file.stem.removeprefix("checkpoint-") for file in checkpoint.parent.glob("checkpoint-*.npz"))
    iterations = sorted(int(number) for number in numbers if number.isdecimal())
    return {iteration: checkpoint.with_name(checkpoint_name(iteration)) for iteration in iterations}


def load_checkpoint(path: AnyPath, build: Callable[[dict[str, Section]], Loaded]) -> Loaded:
    """`build` of a file's sections. Whatever is missing or malformed is reported as damage to the file."""
    try:
        arrays = _read_arrays(path)
    except RemoteError:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser each have errors of their own
        raise DamagedCheckpoint(path, error) from error
    try:
        sections = json.loads(arrays["header"].item())
        require_known_format(sections.pop("format"), path)
        for key, array in arrays.items():
            name, dot, entry = key.partition(".")
            if dot:
                if not np.isfinite(array).all():
                    raise ValueError(f"{key} is not finite")
                sections[name][entry] = array
        return build(sections)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(path, error) from error


def _read_arrays(path: AnyPath) -> dict[str, NDArray[Any]]:
    # Reading a member whole verifies its checksum, which np.load would miss if a damaged header made it stop short.
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)
            for name in archive.namelist()
        }
