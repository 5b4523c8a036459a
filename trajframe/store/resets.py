"""The snapshots of a file's episodes' resets, which it keeps in its metadata for `replay`.

They are lines of an episode's number, a tab and its snapshot, compressed with zlib and spelt in Base64.
"""

import base64
import zlib
from collections.abc import Mapping

from trajframe.store.files import AnyPath
from trajframe.store.parts import open_parquet

RESETS_KEY = "trajframe.resets"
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


def find_reset(encoded: bytes, episode: int) -> bytes | None:
    """One episode's snapshot. Raises ValueError if `encoded` is damaged."""
    decompressor = zlib.decompressobj()
    try:
        lines = decompressor.decompress(base64.b64decode(encoded), _MOST_BYTES)
    except zlib.error as error:
        raise ValueError(f"its {RESETS_KEY} cannot be read: {error}") from error
    if not decompressor.eof:
        raise ValueError(f"its {RESETS_KEY} is cut short")
    _, found, rest = lines.partition(b"\n%d\t" % episode)
    return rest.partition(b"\n")[0] if found else None
