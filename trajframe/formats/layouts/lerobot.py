"""LeRobot v2.1 and v3: a folder with meta/info.json, or frames with episode_index, frame_index and task_index.
A frame is a step, and next.reward, if there is one, follows its action. The ids end episodes; next.done and
next.truncated count on an episode's last frame alone. Tasks become the text column task. Videos are not read.
"""

import io
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import polars as pl

from trajframe.formats.errors import reading
from trajframe.formats.layouts.base import Rows, flat
from trajframe.formats.readers.raw import Raw
from trajframe.table.flags import FLAGS

_ROLES = {"state": "observation.state", "action": "action", "step": "frame_index"} | {
    role: f"next.{role}" for role in ("reward", *FLAGS)
}


def dataset_root(path: Path) -> Path | None:
    """The dataset that this file is part of: of its frames, its metadata or its videos."""
    inner = (folder for folder in path.parents[:4] if folder.name in ("data", "meta"))
    return next(
        (f.parent for f in inner if any((f.parent / "meta").glob("tasks.*")) and (f.parent / "data").is_dir()), None
    )


def recognises(raw: Raw) -> bool:
    is_likely = raw.options.layout or dataset_root(Path(raw.origin)) or raw.has("task_index") or raw.has("next.reward")
    return raw.has("episode_index", "frame_index") and bool(is_likely)


def arrange(raw: Raw) -> Rows:
    table, root = replace(flat(raw), kept=("index",)), dataset_root(Path(raw.origin))
    if root and raw.has("task_index") and not raw.has("task") and (chunks := table.chunks):
        file = min((root / "meta").glob("tasks.*"))
        task = pl.col("task_index").replace_strict(
            _tasks(file, file.stat().st_mtime_ns), default=None, return_dtype=pl.String
        )
        table = replace(table, chunks=lambda: (chunk.with_columns(task=task) for chunk in chunks()))
    return Rows(table, _ROLES, whole_episodes=True, home=root)


@lru_cache(maxsize=1)
def _tasks(file: Path, modified: int) -> dict[int, str]:
    """In v3 the text is a pandas index, which may have no name."""
    with reading(file, "LeRobot's tasks", pl.exceptions.PolarsError):
        tasks = (pl.read_parquet if file.suffix == ".parquet" else pl.read_ndjson)(io.BytesIO(file.read_bytes()))
        return dict(tasks.select("task_index", pl.selectors.string().pipe(pl.coalesce)).iter_rows())
