"""Tables in memory as steps tables."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, option, require_whole
from trajframe.formats.errors import SourceError, column_option
from trajframe.formats.layouts import buffers
from trajframe.formats.layouts.arrays import array_table
from trajframe.formats.layouts.rows import RowLayout, match_table
from trajframe.formats.names import ColumnNames, check_roles, role_of, roles_of
from trajframe.formats.readers.arrays import RawArrays
from trajframe.formats.readers.columnar import from_arrow
from trajframe.formats.readers.objects import from_pandas, from_polars, from_values, named_arrays, on_host
from trajframe.formats.readers.raw import LINE, ChunkCache, RawTable, numbered
from trajframe.table.flags import FLAGS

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

    It may be a polars, pandas or Arrow table; a dict of arrays with a row for each step, or of shape [T, N, …] as in
    a vectorised rollout buffer; a Stable-Baselines3 rollout buffer; or a list of steps or of episodes.

    `columns` names what is not recognised, as in {"reward": "gain"}; `time_limit` tells which ends are time-outs;
    `run` names the run if no column does. With `autoreset="next_step"`, the row after each end in a [T, N] buffer is
    taken for the reset that it is, and only its state is kept, as the final one.
    """
    columns = {} if columns is None else columns
    check_roles(columns)
    time_limit = None if time_limit is None else require_whole("time_limit", time_limit)
    raw = ChunkCache(room=math.inf).keep(_raw_table(table, columns, autoreset))
    rows = RowLayout([match_table(raw, columns)], name=run, origin=_ORIGIN, time_limit=time_limit)
    return pl.concat([pl.DataFrame(batch) for batch in rows.batches()], how="diagonal_relaxed")


def _raw_table(table: Any, columns: ColumnNames, autoreset: str | None) -> RawTable:
    if buffers.is_sb3_buffer(table):
        table = buffers.sb3_arrays(table)
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    if isinstance(table, Mapping) and not all(isinstance(column, pl.Series) for column in table.values()):
        arrays = named_arrays(table)
        if buffers.is_time_major(arrays, columns):
            return buffers.buffer_table(arrays, columns, autoreset, _ORIGIN)
        raw = array_table(RawArrays(_ORIGIN, lambda: nullcontext(arrays)), columns)
    else:
        rows = _frame(table, columns)
        raw = RawTable(_ORIGIN, lambda: numbered([rows]))
    if autoreset is not None:
        raise TrajframeError(f"{option('autoreset')} is for a dict of [T, N] arrays. Leave it out for any other table.")
    return raw


def _frame(table: Any, columns: ColumnNames) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame | pl.LazyFrame | Mapping):
        return from_polars(pl.DataFrame(table) if isinstance(table, Mapping) else table.lazy().collect())
    if type(table).__module__.partition(".")[0] == "pandas" and hasattr(table, "columns"):
        return from_pandas(table)
    if hasattr(table, "__arrow_c_stream__"):
        return from_arrow(pa.table(table), _ORIGIN, set())
    if hasattr(table, "__iter__") and not isinstance(table, str | bytes | np.ndarray):
        return _from_items(list(table), columns)
    remedy = (
        "Read a file with tj.read" if isinstance(table, str) or hasattr(table, "__fspath__") else "Convert it to one"
    )
    raise TrajframeError(
        f"as_steps takes a table, a dict of arrays or a list of episodes, not {type(table).__name__}. {remedy}."
    )


def _from_items(items: list[Any], columns: ColumnNames) -> pl.DataFrame:
    """A list of steps, or of episodes: each a table, a dict of arrays or a list of steps."""
    records = [_as_mapping(item) for item in items]
    if all(isinstance(record, Mapping) and _is_step(record, columns) for record in records):
        records = [_with_flat_infos(record) for record in records]
        names = dict.fromkeys(name for record in records for name in record)
        return pl.DataFrame([from_values(str(name), [record.get(name) for record in records]) for name in names])
    episodes = []
    for number, record in enumerate(records):
        if isinstance(record, np.ndarray | str) or not (hasattr(record, "__iter__") or hasattr(record, "columns")):
            raise TrajframeError(
                f"the list holds {type(record).__name__}, with no name. Make each step or episode a dict, as in "
                '{"state": …, "action": …, "reward": …}.'
            )
        rows = _episode(record, columns, number) if isinstance(record, Mapping) else _frame(record, columns)
        has_ids = "episode" in columns or any(role_of(name) == "episode" for name in rows.columns)
        episodes.append(rows if has_ids or rows.is_empty() else rows.with_columns(episode=pl.lit(number, pl.Int64)))
    try:
        return pl.concat([rows for rows in episodes if rows.height] or episodes, how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        raise TrajframeError(f"the episodes disagree on a column's shape or type: {error}".splitlines()[0]) from error


def _with_flat_infos(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each key of a step's info as a column, so that info/TimeLimit.truncated is found."""
    infos = {name: value for name, value in record.items() if name in ("info", "infos") and isinstance(value, Mapping)}
    flat = {f"{name}/{key}": value for name, info in infos.items() for key, value in info.items()}
    return {name: value for name, value in record.items() if name not in infos} | flat


def _as_mapping(item: Any) -> Any:
    if is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in fields(item)}
    return item._asdict() if hasattr(item, "_asdict") else item


def _is_step(record: Mapping[Any, Any], columns: ColumnNames) -> bool:
    roles = roles_of(record, columns)
    scalars = [name for name in record if roles[name] == "reward"]
    scalars = scalars or [name for name in record if roles[name] in (*FLAGS, "step")]
    return any(np.ndim(on_host(record[name])) == 0 for name in scalars)


def _episode(record: Mapping[Any, Any], columns: ColumnNames, number: int) -> pl.DataFrame:
    """A value that is no array belongs to every step, or to the last if it is a flag."""
    arrays = named_arrays(record)
    roles = roles_of(arrays, columns)
    anchors = [
        arrays[name] for role in ("reward", "action") for name in arrays if roles[name] == role and arrays[name].ndim
    ]
    if not anchors:
        raise SourceError(
            f"episode {number} has no rewards or actions by a known name", f"Give {column_option('reward')}."
        )
    length = len(anchors[0])
    for name, array in arrays.items():
        if array.ndim == 0:
            is_flag = roles[name] in FLAGS
            arrays[name] = (np.arange(length) == length - 1) & bool(array) if is_flag else np.full(length, array)
        elif len(array) == length + 1 and name.startswith("infos/"):
            arrays[name] = array[1:]
    if arrays.keys() >= {"acts", "terminal"}:  # imitation's, which is true at a time limit too
        arrays["done"] = arrays.pop("terminal")
    table = array_table(RawArrays(f"episode {number}", lambda: nullcontext(arrays)), columns)
    chunks = [chunk.drop(LINE) for chunk in table.chunks()]
    if len(chunks) > 1 and (ids := [name for name in chunks[0].columns if roles.get(name) == "episode"]):
        chunks[-1] = chunks[-1].with_columns(pl.lit(chunks[0][name][0]).alias(name) for name in ids)
    return pl.concat(chunks, how="diagonal_relaxed") if chunks else pl.DataFrame()
