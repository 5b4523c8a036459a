"""Steps as NumPy arrays, and states as a column for each entry."""

import math
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, NamedTuple, overload

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.formats.sources import Run, is_source, open_runs
from trajframe.store.entry_names import choice_names, entry_names
from trajframe.store.files import PATH_TYPES
from trajframe.store.info import RunInfo
from trajframe.store.parts import Source
from trajframe.store.reading import union
from trajframe.table import arrow
from trajframe.table.boundaries import Frame, Table, require_columns, require_table


class Entry(NamedTuple):
    """One scalar of a nested column."""

    name: str
    value: pl.Expr
    dtype: pl.DataType


def entries(column: pl.Expr, dtype: Any, name: str, *, most: float = math.inf) -> Iterator[Entry]:
    """Every entry of Arrays and Structs, in order, or of each Array at `most` so many, evenly spaced.

    A List, whose length the type does not tell, counts as one entry.
    """
    if isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            yield from entries(column.struct.field(field.name), field.dtype, f"{name}_{field.name}", most=most)
    elif isinstance(dtype, pl.Array):
        inner, size = dtype.inner, math.prod(dtype.shape)
        while isinstance(inner, pl.Array):
            inner = inner.inner
        for flat in np.linspace(0, size - 1, int(min(size, most))).round().astype(int):
            entry, place = column, np.unravel_index(flat, dtype.shape)
            for index in place:
                entry = entry.arr.get(int(index))
            yield from entries(entry, inner, "_".join([name, *map(str, place)]), most=most)
    else:
        yield Entry(name, column, dtype)


def count_entries(dtype: Any) -> int:
    if isinstance(dtype, pl.Struct):
        return sum(count_entries(field.dtype) for field in dtype.fields)
    return dtype.size * count_entries(dtype.inner) if isinstance(dtype, pl.Array) else 1


def rows_within(budget: int, schema: pl.Schema) -> int:
    """Roughly how many rows fit in `budget` bytes."""
    return max(budget // (8 * max(sum(map(count_entries, schema.dtypes())), 1)), 1)


def with_arrays(steps: Frame, column: str) -> Frame:
    """`steps` with the Lists in `column` as Arrays, if each has one length throughout."""
    dtype = steps.collect_schema()[column]
    fixed = _fixed_type(steps.lazy(), pl.col(column), dtype)
    return steps if fixed == dtype else steps.with_columns(pl.col(column).cast(fixed))


def _fixed_type(steps: pl.LazyFrame, column: pl.Expr, dtype: Any) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({f.name: _fixed_type(steps, column.struct.field(f.name), f.dtype) for f in dtype.fields})
    if not isinstance(dtype, pl.List):
        return dtype
    lengths = steps.select(column.list.len().drop_nulls().unique()).collect().to_series()
    if len(lengths) != 1 or not lengths[0]:
        return dtype
    return pl.Array(_fixed_type(steps, column.drop_nulls().explode(), dtype.inner), lengths[0])


def entry_labels(info: RunInfo, column: str, dtype: Any, *, known_tasks: bool = False) -> dict[str, str]:
    """The run's name for each entry of `column` that has one, by `Entry.name`. See `entry_names`."""
    return entry_names(info, column, _arrow_type(dtype), known_tasks=known_tasks)


def choice_labels(info: RunInfo, column: str, dtype: Any) -> dict[int, str]:
    """The run's name for each value of a Discrete `column`, if it has names for them."""
    return choice_names(info, column, _arrow_type(dtype))


def _arrow_type(dtype: Any) -> pa.DataType:
    return pl.Series(dtype=dtype).to_arrow().type


@overload
def unnest_state(steps: Frame, names: Sequence[str] | PathLike[str] | None = None, *, column: str = ...) -> Frame: ...
@overload
def unnest_state(
    steps: Source, names: Sequence[str] | PathLike[str] | None = None, *, column: str = ...
) -> pl.DataFrame: ...
def unnest_state(
    steps: Table | Source, names: Sequence[str] | PathLike[str] | None = None, *, column: str = "state"
) -> Table:
    """Replace `state`, or another `column`, by a column for each entry. The rows and their order stay.

    The columns are called `names`, or else state_0, state_1_2 (in a matrix) and state_goal_0 (in a Dict). A plain
    number keeps its name.

    A run's stored `state_names` and `action_names` are in its footers, which a table does not have. To use them, give
    the run's folder as `steps`, which is then read, or give its `Path` as `names`.

    >>> steps = pl.DataFrame({"state": [[0.5, 2.0]], "reward": [1]})
    >>> tj.unnest_state(steps, ["position", "speed"]).to_dicts()
    [{'position': 0.5, 'speed': 2.0, 'reward': 1}]
    >>> _ = tj.collect("MountainCar-v0", n_episodes=1, out="runs", state_names=["position", "speed"])
    >>> tj.unnest_state("runs").columns[3:5]
    ['position', 'speed']
    """
    runs = []
    if not isinstance(steps, Table):
        if not is_source(steps):
            require_table(steps, "unnest_state")
        runs = open_runs(steps)
        steps = union([(str(run.info.run), run.steps) for run in runs]).collect()
    if not isinstance(names, str) and isinstance(names, PATH_TYPES):
        runs, names = open_runs(names), None
    require_columns(steps.collect_schema(), [column], "unnest_state")
    steps = with_arrays(steps, column)  # type: ignore[type-var]
    schema = steps.collect_schema()
    found = list(entries(pl.col(column), schema[column], column))
    if isinstance(schema[column], pl.List) and steps.lazy().drop_nulls(column).head(1).collect().height:
        raise TrajframeError(f"the lists in {column} differ in length. Choose rows of one environment first.")
    if names is None:
        stored = shared_labels(runs, column, schema[column])
        names = [stored.get(entry.name, entry.name) for entry in found]
    labels = [names] if isinstance(names, str) else list(names)
    if len(labels) != len(found):
        raise TrajframeError(f"{column} has {len(found)} entries, and {len(labels)} names were given. Give one each.")
    taken = set(schema) - {column}
    for label in labels:
        if label in taken:
            raise TrajframeError(f"two columns would be called {label!r}. Choose other names with names=[...].")
        taken.add(label)
    unnested = [entry.value.alias(label) for entry, label in zip(found, labels, strict=True)]
    place = schema.names().index(column)
    return steps.select(*map(pl.nth, range(place)), *unnested, *map(pl.nth, range(place + 1, len(schema))))


def shared_labels(runs: Sequence[Run], column: str, dtype: Any) -> dict[str, str]:
    """The names that the runs store for `column`. A run that stores none goes with the others."""
    named = [(run.info.run, labels) for run in runs if (labels := entry_labels(run.info, column, dtype))]
    for run, labels in named:
        if labels != named[0][1]:
            raise TrajframeError(
                f"the runs {named[0][0]!r} and {run!r} have different names for the entries of {column}. "
                "Unnest them separately, or give names=[...]."
            )
    return named[0][1] if named else {}


def to_numpy(steps: Table) -> dict[str, Any]:
    """A fresh, writable array for each column, with a row for each step and never of dtype `object`.

    A Struct gives a dict of arrays, and `final_state` takes the shape of `state`. A null is NaN among floats; any other
    column with nulls keeps its dtype as a masked array. On a DataFrame it also works in a DataLoader's forked worker.

    >>> columns = tj.to_numpy(pl.DataFrame({"state": np.zeros((3, 4), np.float32), "reward": [1.0, None, 2.0]}))
    >>> columns["state"].shape, columns["reward"].tolist()
    ((3, 4), [1.0, nan, 2.0])
    """
    require_table(steps, "to_numpy")
    table = steps if isinstance(steps, pl.DataFrame) else steps.collect()
    like = {"final_state": table.schema.get("state")}
    return {each.name: _convert(exported(each), each.dtype, each.name, like.get(each.name)) for each in table}


def exported(column: pl.Series) -> pa.Array:
    """The column in Arrow. Most of polars' methods wait for its threads, which a forked process lacks. These do not."""
    if column.dtype in (pl.Object, pl.Int128):
        raise _no_dtype(column.name, column.dtype)
    if column.dtype.is_nested() and pl.__version__.startswith("1."):
        # polars 1 gives a slice of Structs or Arrays that have nulls the wrong offset. Joining two chunks copies it.
        return column[:1].append(column).rechunk().to_arrow()[1:]
    return column.to_arrow()


def _convert(array: pa.Array, dtype: Any, name: str, like: Any) -> Any:
    """`like` is the type whose shape the flat Lists of `array` have."""
    if isinstance(dtype, pl.Struct):
        likes = like.to_schema() if isinstance(like, pl.Struct) else {}
        parts = zip(dtype.fields, array.flatten(), strict=True)
        return {f.name: _convert(part, f.dtype, f"{name}.{f.name}", likes.get(f.name)) for f, part in parts}
    if dtype == pl.Null:
        return np.full(len(array), np.nan, np.float32)
    values = _nested(array, dtype, name, like) if dtype.is_nested() else _scalars(array, dtype, name)
    return _with_gaps(values, arrow.to_numpy(array.is_valid())) if array.null_count else values


def _nested(array: pa.Array, dtype: Any, name: str, like: Any) -> Any:
    """The rows that are not null."""
    if isinstance(dtype, pl.Array):
        width = dtype.size
    elif len(lengths := np.unique(arrow.to_numpy(array.value_lengths().drop_null()))) > 1:
        raise TrajframeError(
            f"{name} holds lists of {lengths[0]} to {lengths[-1]} entries, which no array can. "
            "Drop the column, or pad its lists."
        )
    else:
        width = int(lengths[0]) if len(lengths) else count_entries(like) if isinstance(like, pl.Array) else 0
    is_flattened = isinstance(dtype, pl.List) and not dtype.inner.is_nested()
    has_shape = is_flattened and isinstance(like, pl.Array) and math.prod(like.shape) == width
    inner = _convert(array.flatten(), dtype.inner, name, None if is_flattened else like)
    return _folded(inner, (len(array) - array.null_count, *(like.shape if has_shape else (width,))))


def _folded(values: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(values, dict):
        return {key: _folded(part, shape) for key, part in values.items()}
    return values.reshape(*shape, *values.shape[1:])


def _scalars(array: pa.Array, dtype: Any, name: str) -> NDArray[Any]:
    """The entries that are not null."""
    array = array.drop_null() if array.null_count else array
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        coded = array.cast(pa.large_string()).dictionary_encode()
        return np.array(coded.dictionary.to_pylist(), np.str_).take(arrow.to_numpy(coded.indices))
    if dtype.is_numeric() or dtype == pl.Boolean:
        return arrow.to_numpy(array.cast(pa.string()).cast(pa.float64()) if dtype.is_decimal() else array).copy()
    if dtype not in (pl.Date, pl.Datetime, pl.Duration):
        raise _no_dtype(name, dtype)
    return np.array(array.to_numpy(zero_copy_only=False))


def _no_dtype(name: str, dtype: Any) -> TrajframeError:
    return TrajframeError(f"{name} holds {dtype}, which NumPy has no dtype for. Cast the column or drop it.")


def _with_gaps(values: Any, present: NDArray[np.bool_]) -> Any:
    """`values` at the `present` rows, and NaN or a mask at the others."""
    if isinstance(values, dict):
        return {key: _with_gaps(part, present) for key, part in values.items()}
    shape = (len(present), *values.shape[1:])
    if values.dtype.kind == "f":
        spread = np.full(shape, np.nan, values.dtype)
    else:
        spread = np.ma.MaskedArray(np.zeros(shape, values.dtype), mask=True)
    spread[present] = values
    return spread


def numeric_parts(column: pl.Series) -> list[NDArray[Any]] | None:
    """A matrix with a row for each entry of `column`, or one for each field of a Struct.

    None unless it is all numbers, of one shape and without nulls.
    """
    if isinstance(column.dtype, pl.Struct):
        fields = [numeric_parts(field) for field in column.struct.unnest()]
        return None if any(found is None for found in fields) else [part for found in fields for part in found or ()]
    try:
        values = arrow.to_numpy(column.to_arrow())
    except TrajframeError:
        return None
    return [values.reshape(len(values), math.prod(values.shape[1:]))]
