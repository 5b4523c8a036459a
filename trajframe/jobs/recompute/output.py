"""Where `recompute` may write, and what an earlier attempt left there."""

import glob
import os
import shutil
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from trajframe.errors import TrajframeError
from trajframe.store.files import TRAIN_FOLDER, StrPath, atomic_file, check_run_name, claim_run_folder, writing
from trajframe.store.metrics_log import metrics_path
from trajframe.store.parts import Source, expand, open_part

COMMAND = "advantages"
# Where Critic.load looks in a run's folder.
FITTED_CRITIC = Path(TRAIN_FOLDER, "checkpoint.npz")

Entry = dict[str, Any]


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def run_folder(source: Source, out: StrPath, run: str) -> Path:
    """`out/run`, unless that is in the source or holds it, by whatever links."""
    folder = Path(out).expanduser().absolute() / check_run_name(run)
    real = folder.resolve()
    inputs = [path.resolve() for path in expand(source)]
    entries = [source] if isinstance(source, str | os.PathLike) else source
    if any(real.is_relative_to(path) or path.is_relative_to(real) for path in inputs) or any(
        _would_match(Path(entry).expanduser(), real) for entry in entries
    ):
        raise TrajframeError(f"the output {folder} is inside the input, which is never changed. Choose another --out.")
    return folder


def _would_match(pattern: Path, folder: Path) -> bool:
    """Whether the files that are to be written in `folder` would become part of a glob."""
    if pattern.exists() or not glob.has_magic(str(pattern)):
        return False
    wanted, parts = pattern.resolve().parts, part_path(folder, 0).parts
    fixed = wanted[: wanted.index("**")] if "**" in wanted else wanted
    return len(fixed) <= len(parts) and all(map(fnmatch, parts, fixed))


def earlier_attempt(folder: Path, entry: Entry) -> Entry | None:
    """The footer's record of an earlier job in `folder`, if any. One with other settings than `entry` is refused."""
    if not folder.is_dir():
        return None
    earlier = None
    if files := sorted(folder.glob("*.parquet")):
        footer = open_part(files[0]).footer
        earlier = footer.info.history[-1] if footer and footer.info.history else {}
    elif (folder / FITTED_CRITIC).exists():
        from trajframe.nets.checkpoint import load_checkpoint

        earlier = load_checkpoint(folder / FITTED_CRITIC, lambda sections: sections.get(COMMAND, {}))
    elif any(path.name[0] != "." and path.name != TRAIN_FOLDER for path in folder.iterdir()):
        earlier = {}
    if earlier is None:
        return None
    if not isinstance(earlier, dict) or earlier.get("command") != COMMAND:
        raise TrajframeError(f"{folder} already exists, and this command did not make it. Choose another --out.")
    if changed := [name for name in entry if name != "source" and earlier.get(name) != entry[name]]:
        before, now = (", ".join(f"{name} {record.get(name)}" for name in changed) for record in (earlier, entry))
        raise TrajframeError(f"{folder} was computed with {before}, not {now}. Choose another --out, or delete it.")
    if earlier.get("source") != entry["source"]:
        raise TrajframeError(
            f"{folder} was computed from another run of that name, or the run has changed since. "
            "Choose another --out, or delete it."
        )
    return earlier


def open_folder(folder: Path) -> None:
    if not folder.is_dir():
        claim_run_folder(folder.parent, folder.name)


def close_folder(folder: Path, source: Path | None) -> None:
    """Copy the training log from the run's `source` folder, and remove what a killed attempt left half written."""
    if source is not None and metrics_path(source).is_file() and not metrics_path(folder).exists():
        with writing(folder):
            metrics_path(folder).parent.mkdir(exist_ok=True)
        with atomic_file(metrics_path(folder)) as temporary:
            shutil.copyfile(metrics_path(source), temporary)
    for leftover in folder.rglob(".*.tmp"):
        with suppress(OSError):
            leftover.unlink()
