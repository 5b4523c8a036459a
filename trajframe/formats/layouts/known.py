"""The known layouts, in the order in which they are tried."""

from dataclasses import replace
from importlib import import_module
from typing import cast

import polars as pl

from trajframe.errors import TrajframeError, option
from trajframe.formats.errors import NotSteps
from trajframe.formats.layouts.base import Layout, Rows
from trajframe.formats.readers.raw import Raw
from trajframe.formats.spool import Spool

NAMES = (
    *("summary", "minari", "lerobot", "robomimic", "d3rlpy2", "d3rlpy1", "imitation", "gail", "stable_baselines"),
    *("torchrl", "rllib", "dreamer", "rlds", "ogbench", "padded", "time_major", "episodes", "generic"),
)


def layout_named(name: str) -> Layout:
    if name not in NAMES:
        raise TrajframeError(f"no layout is named {name!r}. Choose {option('layout')} from {', '.join(NAMES)}.")
    return cast(Layout, import_module(f"{__package__}.{name}"))


def statement(name: str) -> str:
    """How a layout is recognised, and what its conventions are."""
    return " ".join(str(layout_named(name).__doc__).split())


def arranged(raw: Raw, spool: Spool) -> tuple[str, Rows]:
    """The layout that the caller named, or else the first that recognises `raw`; and the rows that it makes of it."""
    if raw.chunks is not None:
        chunks = raw.chunks if raw.unit == "line" else spool.remember(raw.chunks)
        raw = replace(raw, chunks=chunks, shapes=dict.fromkeys(next(iter(chunks()), pl.DataFrame()).columns, (0,)))
    words = raw.options.layout.split("+") if raw.options.layout else []
    asked = "+".join(word for word in words if word != "continued") or None
    raw = replace(raw, options=replace(raw.options, layout=asked), continues=raw.continues or "continued" in words)
    name = next((name for name in ([asked] if asked else NAMES) if layout_named(name).recognises(raw)), None)
    if name is None:
        raise NotSteps(f"{raw.origin} is not in the {asked} layout", statement(str(asked)))
    if raw.options.autoreset is not None and name != "time_major":
        raise TrajframeError(f"{option('autoreset')} is for a dict of [T, N] arrays. Leave it out for any other table.")
    rows = layout_named(name).arrange(raw)
    if rows.table.chunks is not None and rows.table.chunks is not raw.chunks:
        rows = replace(rows, table=replace(rows.table, chunks=spool.remember(rows.table.chunks)))
    return name, rows
