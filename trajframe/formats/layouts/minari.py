"""A Minari dataset's folder, in HDF5, Arrow or Parquet storage. Each episode has one more observation than actions, and
a reward follows the action at its index. Infos become columns. No environment that it names is ever made.
"""

from pathlib import Path

from trajframe.formats.layouts.base import Rows
from trajframe.formats.names import KEPT_IN_INFOS, ROLES
from trajframe.formats.readers.raw import Raw

# An info plays no role by its name.
_ROLES = dict.fromkeys(ROLES) | {"state": "observations", "action": "actions"}
_ROLES |= {name: name for name in ("episode", "reward", "terminated", "truncated", *KEPT_IN_INFOS)}


def recognises(raw: Raw) -> bool:
    return isinstance(raw.origin, Path) and (raw.origin / "metadata.json").is_file()


def arrange(raw: Raw) -> Rows:
    folder = Path(raw.origin)
    return Rows(raw, _ROLES, home=folder.parent if folder.name == "data" else folder)
