"""The snapshots of a file's episodes' resets, which it keeps in its metadata for `replay`.

They are lines of an episode's number, a tab and its snapshot, compressed with zlib and spelt in Base64.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from trajframe.errors import TrajframeError
from trajframe.store.files import AnyPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import StoredRun, open_parquet, reading

RESETS_KEY = "trajframe.resets"
# What a snapshot's "task" may say in place of its run's footer.
TASK_FIELDS = ("env", "env_args", "max_episode_steps")
# Far above what a file of one-step episodes holds.
_MOST_BYTES = 2**30


def encode_resets(snapshots: Mapping[int, bytes]) -> str:
    lines = b"".join(b"\n%d\t%b" % entry for entry in snapshots.items())
    return base64.b64encode(zlib.compress(lines, 1)).decode()


def read_resets(path: AnyPath) -> bytes | None:
    """A file's snapshots, still encoded."""
    with open_parquet(path) as file:
        encoded: bytes | None = (file.metadata.metadata or {}).get(RESETS_KEY.encode())
    return encoded


def run_snapshots(run: StoredRun | None) -> Iterator[dict[int, bytes]]:
    """Each file's snapshots, by episode."""
    for part in run.parts if run else ():
        with reading(part.path):
            if encoded := read_resets(part.path):
                yield _decoded(encoded)


def all_snapshots(run: StoredRun | None) -> dict[int, bytes]:
    return {number: snapshot for file in run_snapshots(run) for number, snapshot in file.items()}


def _decoded(encoded: bytes) -> dict[int, bytes]:
    """Raises ValueError if `encoded` is damaged."""
    decompressor = zlib.decompressobj()
    try:
        lines = decompressor.decompress(base64.b64decode(encoded), _MOST_BYTES)
    except zlib.error as error:
        raise ValueError(f"its {RESETS_KEY} cannot be read: {error}") from error
    if not decompressor.eof:
        raise ValueError(f"its {RESETS_KEY} is cut short")
    return {int(number): snapshot for number, snapshot in (line.split(b"\t", 1) for line in lines.splitlines()[1:])}


def snapshots_in(steps: pa.Table, snapshots: Mapping[int, bytes]) -> dict[int, bytes]:
    """Those of `snapshots` whose episodes have rows in `steps`."""
    numbers = steps["episode"].unique().to_pylist() if snapshots else []
    return {number: snapshots[number] for number in numbers if number in snapshots}


def info_for(snapshot: bytes | None, info: RunInfo) -> RunInfo:
    """A run's `info` as it holds for the episode of `snapshot`, which differs in a merge of unlike runs."""
    try:
        task = json.loads(snapshot or "{}").get("task", {})
        return replace(info, **{name: task[name] for name in TASK_FIELDS if name in task})
    except (ValueError, TypeError, AttributeError) as error:
        raise TrajframeError(f"the {RESETS_KEY} of {info.run} is damaged: {error}. Restore its files.") from error
