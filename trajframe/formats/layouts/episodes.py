"""A row, a JSON line or an item of a list for each episode, with lists that run over its steps. A reward follows the
action at its index, a state beyond the last action is the final one, and a single flag belongs to the last step.
"""

from dataclasses import replace

import polars as pl

from trajframe.formats.layouts.base import Rows, by_episode, flat
from trajframe.formats.readers.column_types import find_types
from trajframe.formats.readers.raw import Raw
from trajframe.table.named_arrays import named_arrays


def recognises(raw: Raw) -> bool:
    """Readers unroll what is plainly episodes. In a table, lists may as well run over lanes, so the caller must say."""
    return raw.options.layout == "episodes"


def arrange(raw: Raw) -> Rows:
    table, roles = find_types(flat(raw)), raw.by_role()
    if not table.schema.get(roles.get("reward") or roles.get("action", ""), pl.Null()).is_nested() or raw.is_unrolled:
        return Rows(table.raw)
    frames = (pl.DataFrame(table.columns(chunk, table.schema, table.schema)) for chunk in table.chunks())
    held = [named_arrays(row) for frame in frames for row in frame.iter_rows(named=True)]
    return Rows(by_episode(replace(raw, unit="row", continues=False), lambda _: enumerate(map(dict, held))))
