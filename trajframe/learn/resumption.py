"""Taking up a stored run again: its lock, and where its numbering has got to."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from trajframe.errors import TrajframeError
from trajframe.nets.checkpoint import kept_iterations
from trajframe.store.files import TRAIN_FOLDER, writing
from trajframe.store.metrics_log import read_metrics
from trajframe.store.parts import read_part
from trajframe.table import arrow


class Position(NamedTuple):
    """The first numbers that a run has not used."""

    iteration: int = 0
    global_step: int = 0
    episode: int = 0
    part: int = 0


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Be the run's only writer. The system drops the lock when its holder dies."""
    with writing(run):
        (run / TRAIN_FOLDER).mkdir(exist_ok=True)
        file = (run / TRAIN_FOLDER / ".lock").open("ab")
    with file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise TrajframeError(f"{run} is locked: another process is training it. Stop that one first.") from None
        except OSError:  # some cluster file systems have no locks; files are still never replaced
            pass
        yield


def find_position(run: Path, checkpoint: Position) -> Position:
    """Above whatever the run's files, metrics and checkpoints hold. After a kill they may each be the furthest."""
    seen = [checkpoint, *(Position(number + 1) for number in kept_iterations(run / TRAIN_FOLDER))]
    seen += [Position(row.get("iteration", -1) + 1, row.get("global_step", 0)) for row in read_metrics(run)]
    for path in run.glob("part-*.parquet"):
        if number := re.match(r"part-(\d+)", path.name):
            columns = read_part(path, ["iteration", "global_step", "episode"]).columns
            iteration, step, episode = (int(arrow.to_numpy(column).max(initial=-1)) + 1 for column in columns)
            seen.append(Position(iteration, step, episode, int(number[1]) + 1))
    return Position(*map(max, zip(*seen, strict=True)))
