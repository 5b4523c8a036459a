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

_ROLES = {"state": "observation.state", "action": "action", "step": "frame_index"}
_ROLES |= {role: f"next.{role}" for role in ("reward", *FLAGS)}


def dataset_root(path: Path) -> Path | None:
    """The dataset whose frames or metadata this file holds."""
    for root in (folder.parent for folder in path.parents[:4] if folder.name in ("data", "meta")):
        if (root / "data").is_dir() and ((root / "meta/info.json").is_file() or _task_file(root)):
            return root
    return None


def recognises(raw: Raw) -> bool:
    is_likely = raw.options.layout or raw.has("task_index") or raw.has("next.reward") or dataset_root(Path(raw.origin))
    return raw.has("episode_index", "frame_index") and bool(is_likely)


def arrange(raw: Raw) -> Rows:
    table, root = replace(flat(raw), kept=("index",)), dataset_root(Path(raw.origin))
    if root and (file := _task_file(root)) and raw.has("task_index") and not raw.has("task") and (read := table.chunks):
        tasks = _tasks(file, file.stat().st_mtime_ns)
        task = pl.col("task_index").replace_strict(tasks["task_index"], tasks["task"], default=None)
        table = replace(table, chunks=lambda: (chunk.with_columns(task=task) for chunk in read()))
    return Rows(table, _ROLES, whole_episodes=True, home=root)


def _task_file(root: Path) -> Path | None:
    return next((file for file in (root / "meta/tasks.parquet", root / "meta/tasks.jsonl") if file.is_file()), None)


@lru_cache(maxsize=1)
def _tasks(file: Path, modified: int) -> pl.DataFrame:
    """In v3 the text is a pandas index, which may have no name."""
    with reading(file, "LeRobot's tasks", pl.exceptions.PolarsError):
        tasks = (pl.read_parquet if file.suffix == ".parquet" else pl.read_ndjson)(io.BytesIO(file.read_bytes()))
        return tasks.select("task_index", task=pl.coalesce(pl.selectors.string()))
