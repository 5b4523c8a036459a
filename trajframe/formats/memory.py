"""Tables in memory as steps tables."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, one_note, option, warn
from trajframe.formats.assembly.steps import Assembly, match_table
from trajframe.formats.layouts import time_major
from trajframe.formats.layouts.chunks import are_chunks, join_chunks
from trajframe.formats.layouts.known import arranged
from trajframe.formats.layouts.time_major import is_sb3_buffer, sb3_arrays
from trajframe.formats.names import ColumnNames, Options
from trajframe.formats.readers.arrays import of_arrays
from trajframe.formats.readers.columnar import from_arrow
from trajframe.formats.readers.objects import from_pandas, from_polars, from_values
from trajframe.formats.readers.raw import Raw, numbered
from trajframe.formats.readers.records import Arrays, are_episodes, episode_frames
from trajframe.formats.spool import Spool, joined
from trajframe.store.files import PATH_TYPES
from trajframe.table.copies import host
from trajframe.table.flags import FLAGS
from trajframe.table.named_arrays import as_mapping, named_arrays

_ORIGIN = "the table"


def as_steps(
    table: Any,
    *,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    run: str = "run",
    autoreset: str | None = None,
    layout: str | None = None,
) -> pl.DataFrame:
    """`table` as a steps table, with each episode's rows together and in order. Other columns ride along.

    table: a polars, pandas or Arrow table; a dict of arrays in any known layout; a TensorDict; a Stable-Baselines3
        rollout buffer; or a list of steps, of episodes, or of [T, N] chunks whose episodes span them.
    columns, time_limit, layout: as in `tj.scan`.
    run: the run's name, if no column gives it.
    autoreset: "next_step" takes the row after each end in a [T, N] buffer for the reset that it is, and keeps only
        its state, as the final one.

    >>> episode = {"obs": np.zeros((4, 2)), "actions": [0, 1, 0], "rewards": [1, 1, 1], "terminated": True}
    >>> tj.as_steps([episode, episode])["step"].to_list()
    [0, 1, 2, 0, 1, 2]
    """
    with one_note():
        raws = _raws(table, Options.checked(columns, time_limit, layout, autoreset))
        steps = Assembly([match_table(*arranged(raw, Spool(math.inf))) for raw in raws], name=run, origin=_ORIGIN)
    return joined(steps.batches(), _ORIGIN)


def as_polars(table: Any) -> Any:
    """A pandas or Arrow table as a polars one. Anything else is returned as it is."""
    if type(table).__module__.partition(".")[0] == "pandas" and hasattr(table, "columns"):
        return from_pandas(table)
    return from_arrow(pa.table(table), _ORIGIN) if hasattr(table, "__arrow_c_stream__") else table


def _raws(table: Any, options: Options) -> list[Raw]:
    table = sb3_arrays(table) if is_sb3_buffer(table) else as_mapping(table)
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    if isinstance(table, Mapping) and not all(isinstance(column, pl.Series) for column in table.values()):
        return [_of_mapping(table, options, _ORIGIN)]
    if isinstance(table, Iterator) and not hasattr(table, "__arrow_c_stream__"):
        table = list(table)
    if isinstance(table, list | tuple | deque) and (chunks := _chunks([*map(as_mapping, table)], options)):
        return [*join_chunks(chunks).values()]
    rows = _frame(table, options)
    return [Raw(_ORIGIN, options, chunks=lambda: numbered([rows]), is_unrolled=isinstance(table, list | tuple))]


def _of_mapping(table: Mapping[Any, Any], options: Options, origin: str) -> Raw:
    arrays = named_arrays(table)
    return of_arrays(origin, options, lambda: nullcontext(arrays))


def _chunks(items: list[Any], options: Options) -> list[Raw]:
    """The items, if they are [T, N] chunks. Those of one lane may as well be episodes, unless a flag ends one early."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return []
    if not time_major.recognises(first := _of_mapping(items[0], options, "chunk 0")):
        return []
    raws = [first, *(_of_mapping(item, options, f"chunk {number}") for number, item in enumerate(items[1:], 1))]
    if not are_chunks(raws):
        return []
    ends = [raw.whole(name) for raw in raws for role, name in raw.by_role().items() if role in FLAGS]
    is_said = options.autoreset or options.layout
    if is_said or time_major.ticks_and_lanes(first)[1] > 1 or any(flags[:-1].any() for flags in ends):
        return raws
    if ends and sum(flags[-1:].any() for flags in ends) < len(raws) - 1:
        warn(
            f"each item is read as an episode, though no flag ends it. If so, give {option('layout', 'episodes')}. If "
            f"they are [T, 1] chunks of one lane, give {option('layout', 'continued')}."
        )
    return []


def _frame(table: Any, options: Options) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame | pl.LazyFrame | Mapping):
        return from_polars(pl.DataFrame(table) if isinstance(table, Mapping) else table.lazy().collect())
    if isinstance(table := as_polars(table), pl.DataFrame):
        return table
    if hasattr(table, "__iter__") and not isinstance(table, str | bytes | np.ndarray):
        return _from_items([as_mapping(item) for item in table], options)
    remedy = "Read a file with tj.read" if isinstance(table, PATH_TYPES) else "Convert it to one"
    raise TrajframeError(
        f"as_steps takes a table, a dict of arrays or a list of episodes, not {type(table).__name__}. {remedy}."
    )


def _from_items(items: list[Any], options: Options) -> pl.DataFrame:
    """A list of steps, or of episodes: each a table, a dict of arrays or a list of steps."""
    are_dicts = all(isinstance(item, Mapping) for item in items)
    if are_dicts and _are_steps(items, options):
        records = [_with_flat_infos(record) for record in items]
        names = dict.fromkeys(name for record in records for name in record)
        return pl.DataFrame([from_values(str(name), [record.get(name) for record in records]) for name in names])
    frames: list[pl.DataFrame] = []
    for is_dict, alike in groupby(enumerate(items), lambda pair: isinstance(pair[1], Mapping)):
        if is_dict:
            frames += episode_frames(((f"episode {n}", _episode(n, item, options)) for n, item in alike), options)
        else:
            frames += (_episode_table(number, item, options) for number, item in alike)
    try:
        return pl.concat([rows for rows in frames if rows.height] or [pl.DataFrame()], how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        raise TrajframeError(f"the episodes disagree on a column's shape or type: {error}".splitlines()[0]) from error


def _are_steps(records: list[Mapping[Any, Any]], options: Options) -> bool:
    if rewards := [record[name] for record in records if (name := options.by_role(record).get("reward"))]:
        return options.layout != "episodes" and all(np.ndim(host(reward)) == 0 for reward in rewards)
    is_rlds = any(isinstance(record.get("steps"), list | Mapping) for record in records)
    return not (is_rlds or are_episodes(records, options, _ORIGIN))


def _episode(number: int, record: Mapping[Any, Any], options: Options) -> Arrays:
    arrays = {name.removeprefix("steps/"): array for name, array in named_arrays(record).items()}
    if arrays.keys() >= {"acts", "terminal"}:  # imitation's, which is true at a time limit too
        arrays["done"] = arrays.pop("terminal")
    return arrays if options.has("episode", arrays) else arrays | {"episode": np.array(number)}


def _episode_table(number: int, item: Any, options: Options) -> pl.DataFrame:
    if isinstance(item, np.ndarray | str) or not (hasattr(item, "__iter__") or hasattr(item, "columns")):
        raise TrajframeError(
            f"the list holds {type(item).__name__}, with no name. Make each step or episode a dict, as in "
            '{"state": …, "action": …, "reward": …}.'
        )
    rows = _frame(item, replace(options, layout="generic"))
    return (
        rows
        if options.has("episode", rows.columns) or rows.is_empty()
        else rows.with_columns(episode=pl.lit(number, pl.Int64))
    )


def _with_flat_infos(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each key of a step's info as a column, so that info/TimeLimit.truncated is found."""
    infos = {name: value for name, value in record.items() if name in ("info", "infos") and isinstance(value, Mapping)}
    flat = {f"{name}/{key}": value for name, info in infos.items() for key, value in info.items()}
    return {name: value for name, value in record.items() if name not in infos} | flat
