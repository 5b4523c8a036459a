"""`column_stats`: the figures for each entry of a column that normalising needs, from one pass in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.analysis.inputs import Opened, StepsOrSource, opened
from trajframe.analysis.reshape import rows_within, shared_labels, with_arrays
from trajframe.errors import TrajframeError, counted, note, phrase, require_between, warn
from trajframe.formats.sources import is_source
from trajframe.in_memory import open_table
from trajframe.store.parts import located
from trajframe.store.remote import StorageOptions
from trajframe.table import arrow
from trajframe.table.boundaries import require_columns
from trajframe.table.chunks import collect_batches
from trajframe.table.flags import holds_numbers

_DEFAULT_COLUMNS = ("state", "action")
_PIECE_BYTES = 32 * 2**20
# The quantiles of an array that is larger than this come from a sample of its rows.
QUANTILE_BYTES = 128 * 2**20


def column_stats(
    source: StepsOrSource,
    columns: str | Sequence[str] = _DEFAULT_COLUMNS,
    *,
    quantiles: Sequence[float] = (0.01, 0.5, 0.99),
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """A row for each numeric entry of `columns`: its `count`, `mean`, `std`, `min`, `max` and quantiles.

    The rows are in the order of the flattened state or action, and `entry` is named as by `unnest_state`. `std`
    divides by `count`, as NumPy's does. Nulls are left out, and so are NaN and infinity, with a warning.

    The source is read a piece at a time. Quantiles are exact for a column of up to 128 MB, and beyond that come from a
    random sample of that size. The other figures are always exact.

    quantiles: each gives a column, such as `q01` for 0.01 and `q97.5` for 0.975.

    >>> steps = pl.DataFrame({"state": [[0.0, 10.0], [2.0, 30.0]], "action": [0, 1]})
    >>> tj.column_stats(steps).select("entry", "mean", "std", "q50").rows()
    [('state_0', 1.0, 1.0, 1.0), ('state_1', 20.0, 10.0, 20.0), ('action', 0.5, 0.5, 0.5)]
    """
    names = list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
    levels = {_label(level): level for level in (require_between("quantiles", each, 0, 1) for each in quantiles)}
    given = opened(located(source, storage_options), None, None) if is_source(source) else source
    runs = given.runs if isinstance(given, Opened) else []
    tables = [run.steps for run in runs] or [open_table(given, needs=names).lazy()]
    found = []
    for name in names:
        having = [table for table in tables if table.collect_schema().get(name, pl.Null) != pl.Null]
        parts = [part.figures(name, levels) for part in _accumulate(having, name)]
        if not parts and columns is not _DEFAULT_COLUMNS:
            require_columns({each: None for table in tables for each in table.collect_schema()}, [name], "column_stats")
            raise TrajframeError(f"{name} holds no numbers.")
        labels = shared_labels(runs, name, having[0].collect_schema()[name]) if parts else {}
        found += [part.with_columns(pl.col("entry").replace(labels)) for part in parts]
    if not found:
        raise TrajframeError(f"the steps have no numbers in {' or '.join(names) or 'an empty list of columns'}.")
    return pl.concat(found)


def _label(level: float) -> str:
    return f"q{'0' if level < 0.1 else ''}{round(100 * level, 10):.10g}"


def _accumulate(tables: list[pl.LazyFrame], name: str) -> list["_ArrayFigures"]:
    """The figures of each array in the column: of its one, or of each numeric part of a Dict."""
    tables = [with_arrays(table.select(name), name) for table in tables]
    rows = sum(table.select(pl.len()).collect().item() for table in tables)
    parts: dict[str, _ArrayFigures] = {}
    for table in tables:
        for piece in collect_batches(table, rows_within(_PIECE_BYTES, table.collect_schema())):
            for label, values in _arrays(piece.to_series(), name):
                part = parts.get(label) or parts.setdefault(label, _ArrayFigures(label, values, rows))
                if values.shape[1:] != part.shape or (label == name) != (name in parts):
                    choose = phrase(python="tj.scan(source, env=...)", shell="--env")
                    raise TrajframeError(f"{name} differs in shape between runs. Choose one environment with {choose}.")
                part.add(values.reshape(len(values), -1))
    return list(parts.values())


def _arrays(column: pl.Series, label: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """The rows that are not null, of the column or of each numeric field in it."""
    if isinstance(column.dtype, pl.Struct):
        for field in column.struct.unnest():
            yield from _arrays(field, f"{label}_{field.name}")
        return
    inner: Any = column.dtype
    while isinstance(inner, pl.Array | pl.List):
        inner = inner.inner
    if holds_numbers(inner) and len(present := column.drop_nulls()):
        yield label, arrow.to_numpy((present.cast(pl.Float64) if inner.is_decimal() else present).to_arrow(), label)


class _ArrayFigures:
    """Running figures for each entry of an array that has up to `rows` rows, the first of which are `like`."""

    def __init__(self, label: str, like: NDArray[Any], rows: int) -> None:
        self._label, self.shape, size = label, like.shape[1:], like[0].size
        self._count, self._not_finite = np.zeros(size, np.int64), 0
        self._mean, self._squares = np.zeros(size), np.zeros(size)
        self._min, self._max = np.full(size, np.nan), np.full(size, np.nan)
        self._share = QUANTILE_BYTES / max(rows * like[0].nbytes, 1)
        self._random = np.random.default_rng(0)
        self._sample: list[NDArray[Any]] = []

    def add(self, values: NDArray[Any]) -> None:
        """Merge in the moments of these rows, as in Chan et al. 1979, which loses no precision to a large mean."""
        is_finite = np.isfinite(values)
        if not is_finite.all():
            values = np.where(is_finite, values, np.nan)
            self._not_finite += int((~is_finite).sum())
        self._sample.append(values[self._random.random(len(values)) < self._share])
        self._min, self._max = np.fmin(self._min, np.fmin.reduce(values)), np.fmax(self._max, np.fmax.reduce(values))
        count = is_finite.sum(axis=0)
        mean = values.sum(axis=0, dtype=np.float64, where=is_finite) / np.maximum(count, 1)
        squares = np.square(values - mean).sum(axis=0, where=is_finite)
        shift, weight = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += squares + shift**2 * self._count * weight
        self._mean += shift * weight
        self._count += count

    def figures(self, column: str, levels: dict[str, float]) -> pl.DataFrame:
        if self._not_finite:
            warn(f"{self._label} has {counted(self._not_finite, 'value')} of NaN or infinity, which are left out.")
        known = np.where(self._count > 0, 1, np.nan)
        numbers = {
            "mean": self._mean * known,
            "std": np.sqrt(self._squares / np.maximum(self._count, 1)) * known,
            "min": self._min,
            "max": self._max,
            **dict(zip(levels, self._quantiles(list(levels.values())), strict=True)),
        }
        entries = ["_".join([self._label, *map(str, place)]) for place in np.ndindex(self.shape)]
        return pl.DataFrame({"column": column, "entry": entries, "count": self._count, **numbers}).fill_nan(None)

    def _quantiles(self, levels: list[float]) -> NDArray[np.float64]:
        """A row for each level. The entries go a few at a time, since NumPy works on a copy in float64."""
        found = np.full((len(levels), len(self._count)), np.nan)
        rows = sum(map(len, self._sample))
        if not (levels and rows):
            return found
        if self._share < 1:
            note(f"the quantiles of {self._label} come from a random sample of {counted(rows, 'row')}.")
        quantile = np.nanquantile if self._not_finite else np.quantile
        seen, width = np.flatnonzero(self._count), max(_PIECE_BYTES // (8 * rows), 1)
        for entries in (seen[start : start + width] for start in range(0, len(seen), width)):
            values = np.concatenate([piece[:, entries] for piece in self._sample], dtype=np.float64)
            found[:, entries] = quantile(values, levels, axis=0)
        return found
