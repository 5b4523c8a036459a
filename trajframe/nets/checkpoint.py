"""Checkpoint files: named sections of numbers and JSON in one .npz, with nothing pickled."""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trajframe.errors import TrajframeError, require_whole
from trajframe.store.files import TRAIN_FOLDER, StrPath, atomic_file, writing
from trajframe.store.info import require_known_format
from trajframe.table.schema import FORMAT_VERSION
from trajframe.table.strict_json import jsonable

LATEST = "checkpoint.npz"
Section = dict[str, Any]
Loaded = TypeVar("Loaded")


def checkpoint_name(iteration: int) -> str:
    return f"checkpoint-{iteration:06d}.npz"


def save_checkpoint(path: StrPath, sections: Mapping[str, Section], *, replace: bool = False) -> Path:
    """Arrays are stored as `section.key`; all else goes into the JSON `header`."""
    path = Path(path).expanduser()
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


def find_checkpoint(run_or_file: StrPath, iteration: int | None = None) -> Path:
    """A checkpoint file, a trained run, or a folder that holds exactly one trained run."""
    path = Path(run_or_file).expanduser()
    if not path.exists():
        raise TrajframeError(f"nothing is at {str(path)!r}. Give a trained run's folder or a checkpoint file.")
    if path.is_file():
        if iteration is not None:
            raise TrajframeError(f"{path} is one checkpoint. To choose an iteration, give the run's folder.")
        return path
    found = [file for file in (path / TRAIN_FOLDER / LATEST, path / LATEST) if file.exists()]
    found = found or sorted(path.glob(f"*/{TRAIN_FOLDER}/{LATEST}"))
    if not found:
        raise TrajframeError(f"{path} holds no trained policy. `trajframe train` leaves one; `collect` does not.")
    if len(found) > 1:
        runs = ", ".join(str(file.parent.parent) for file in found[:10])
        raise TrajframeError(f"{path} holds {len(found)} trained runs. Name one: {runs}")
    if iteration is None:
        return found[0]
    wanted = found[0].with_name(checkpoint_name(require_whole("iteration", iteration, least=0)))
    if not wanted.exists():
        kept = ", ".join(map(str, kept_iterations(wanted.parent)[:30])) or "only the latest"
        raise TrajframeError(
            f"{path} has no checkpoint of iteration {iteration} (it kept {kept}). See --checkpoint-every."
        )
    return wanted


def kept_iterations(train_folder: Path) -> list[int]:
    numbers = (file.stem.removeprefix("checkpoint-") for file in train_folder.glob("checkpoint-*.npz"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def load_checkpoint(path: Path, build: Callable[[dict[str, Section]], Loaded]) -> Loaded:
    """`build` of a file's sections. Whatever is missing or malformed is reported as damage to the file."""
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not an .npz file")
        with np.load(path, allow_pickle=False) as archive:
            header = json.loads(archive["header"].item())
            require_known_format(header.pop("format"), path)
            for key in archive.files:
                name, dot, entry = key.partition(".")
                if dot:
                    header[name][entry] = _finite(archive[key], key)
        return build(header)
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise TrajframeError(f"cannot load {path}: it is damaged or not the checkpoint needed ({cause}).") from error


def _finite(array: Any, key: str) -> Any:
    if not np.isfinite(array).all():
        raise ValueError(f"{key} is not finite")
    return array
