"""The known layouts, in the order in which they are tried."""

from dataclasses import replace
from importlib import import_module
from typing import cast

import polars as pl

from trajframe.errors import TrajframeError, option
from trajframe.formats.errors import NotSteps
from trajframe.formats.layouts.base import Layout, Rows
from trajframe.formats.layouts.conventions import EXTRA_ROWS
from trajframe.formats.readers.raw import Raw
from trajframe.formats.spool import Spool

NAMES = (
    *("summary", "minari", "lerobot", "robomimic", "d3rlpy2", "d3rlpy1", "imitation", "gail", "stable_baselines"),
    *("torchrl", "rllib", "dreamer", "rlds", "dm_env", "ogbench", "padded", "time_major", "episodes", "generic"),
)
_CONTINUES = {"continued": True, "separate": False, None: None}


def layout_named(name: str) -> Layout:
    if name not in NAMES:
        raise TrajframeError(
            f"no layout is named {name!r}. Choose {option('layout')} from {', '.join(NAMES)}. Alone or after a +, it "
            f"also takes continued or separate, and one of {', '.join(EXTRA_ROWS)}."
        )
    return cast(Layout, import_module(f"{__package__}.{name}"))


def statement(name: str) -> str:
    """How a layout is recognised, and what its conventions are."""
    return " ".join(str(layout_named(name).__doc__).split())


def recognised(raw: Raw, spool: Spool) -> tuple[str, Raw]:
    """The layout that the caller named, or else the first that recognises `raw`; and `raw`, ready for it."""
    words = str(raw.options.layout).split("+") if raw.options.layout else []
    extra_row, joining = (next((word for word in words if word in kind), None) for kind in (EXTRA_ROWS, _CONTINUES))
    asked = "+".join(word for word in words if word not in (extra_row, joining)) or None
    raw = replace(raw, options=replace(raw.options, layout=asked, extra_row=extra_row, continues=_CONTINUES[joining]))
    if raw.chunks is not None:
        chunks = raw.chunks if raw.unit == "line" else spool.remember(raw.chunks)
        raw = replace(raw, chunks=chunks, shapes=dict.fromkeys(next(iter(chunks()), pl.DataFrame()).columns, (0,)))
    name = next((name for name in ([asked] if asked else NAMES) if layout_named(name).recognises(raw)), None)
    if name is None:
        raise NotSteps(f"{raw.origin} is not in the {asked} layout", statement(str(asked)))
    if raw.options.autoreset is not None and name != "time_major":
        raise TrajframeError(f"{option('autoreset')} is for a dict of [T, N] arrays. Leave it out for any other table.")
    return name, raw


def arranged(raw: Raw, spool: Spool) -> tuple[str, Rows]:
    """The layout of `raw`, and the rows that it makes of it. The caller's conventions override the layout's."""
    name, raw = recognised(raw, spool)
    rows, options = layout_named(name).arrange(raw), raw.options
    if options.extra_row:
        rows = replace(rows, extra_row=EXTRA_ROWS[options.extra_row], alternatives={})
    elif not options.layout and name in ("generic", "padded", "robomimic"):  # these are no one tool's own
        rows = replace(rows, alternatives={each: f"{name}+{each.name}" for each in EXTRA_ROWS.values()})
    if rows.table.chunks is not None and rows.table.chunks is not raw.chunks:
        rows = replace(rows, table=replace(rows.table, chunks=spool.remember(rows.table.chunks)))
    return name, rows
