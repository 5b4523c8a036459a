"""RLlib's rows or JSON batches: eps_id, with rewards after their actions. eps_id ends episodes, which may cross files
and the folders of successive writes. Packed observations are pickles, and are skipped; msgpack episodes are refused.
"""

import re
from pathlib import Path

import polars as pl

from trajframe.formats.errors import SourceError
from trajframe.formats.layouts.base import Rows, flat
from trajframe.formats.readers.raw import LINE, Raw

_WRITE = re.compile(r"run-\w+-[0-9]+")


def recognises(raw: Raw) -> bool:
    return raw.has("eps_id", "rewards") or _is_msgpack(raw)


def arrange(raw: Raw) -> Rows:
    if _is_msgpack(raw):
        raise SourceError(
            f"{raw.origin} holds RLlib's episodes as msgpack, which trajframe does not read",
            "Have RLlib write rows, with config.offline_data(output_write_episodes=False, output_compress_columns=[]).",
        )
    folder = Path(raw.origin).parent
    remedy = "RLlib writes every earlier row again unless output_max_rows_per_file is set. Read only its last folder."
    return Rows(flat(raw), home=folder.parent, remedy=remedy) if _WRITE.fullmatch(folder.name) else Rows(flat(raw))


def _is_msgpack(raw: Raw) -> bool:
    return raw.shapes.keys() == {"item", LINE} and any(
        rows["item"].dtype == pl.Binary for rows in (raw.chunks or tuple)()
    )
