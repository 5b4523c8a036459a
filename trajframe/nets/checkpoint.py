"""Moved to store/checkpoints.py."""

from pathlib import Path

from trajframe.store.checkpoints import *  # noqa: F403
from trajframe.store.checkpoints import LATEST, kept_checkpoints


def kept_iterations(train_folder: Path) -> list[int]:
    return list(kept_checkpoints(train_folder / LATEST))
