"""A first pass over a raw table: which columns have values, and of what type."""

import re
from dataclasses import dataclass, field

import polars as pl

from trajframe.errors import TrajframeError, note
from trajframe.formats.limits import check_columns
from trajframe.formats.names import SPACE_ROLES, role_of
from trajframe.formats.raw import LINE, RawTable
from trajframe.formats.readers.cells import Spellings, settle_decimal_mark

_INDEX_NAMES = re.compile(r"|Unnamed: 0(\.[0-9]+)?|__index_level_[0-9]+__|index")
_UNNAMED = re.compile(r"|column_[0-9]+|Unnamed: [0-9]+")
# How RLlib's packed values begin: base64 of an LZ4 frame, or of a pickle.
_PICKLE = re.compile(r"(BCJNG|gA[JNSUW])[A-Za-z0-9+/=\s]{20}")


@dataclass
class Survey:
    """`types` has each column that holds a value. Those that are text to be parsed are in `spellings` too.

    `blank` has the type of each column that was wholly null in some chunk.
    """

    types: dict[str, pl.DataType] = field(default_factory=dict)
    spellings: dict[str, Spellings] = field(default_factory=dict)
    blank: dict[str, pl.DataType] = field(default_factory=dict)
    fractional: set[str] = field(default_factory=set)
    names: dict[str, None] = field(default_factory=dict)
    rows: int = 0

    def dtype(self, name: str) -> pl.DataType:
        if name not in self.types:
            return self.blank[name]
        return self.spellings[name].dtype if name in self.spellings else self.types[name]

    def column(self, chunk: pl.DataFrame, name: str) -> pl.Series:
        """One of a chunk's columns, in the type that it has throughout the table."""
        column: pl.Series | None = chunk.get_column(name, default=None)
        if column is None or column.null_count() == len(column) or name not in self.types:
            return pl.Series(name, dtype=self.dtype(name)).clear(chunk.height)
        if column.dtype == pl.String and name in self.spellings:
            return self.spellings[name].parse(column).alias(name)
        return column.cast(self.dtype(name))

    def add_type(self, name: str, dtype: pl.DataType, label: str) -> None:
        known = self.types.setdefault(name, dtype)
        if known == dtype:
            return
        try:
            if pl.String in (known, dtype):
                raise pl.exceptions.SchemaError
            both = [pl.DataFrame(schema={"column": kind}) for kind in (known, dtype)]
            self.types[name] = pl.concat(both, how="vertical_relaxed").dtypes[0]
        except pl.exceptions.PolarsError:
            raise TrajframeError(
                f"{label}: {name} is {dtype}, but it was {known} before. Give it one type, or read the files apart."
            ) from None

    def merge(self, other: "Survey", label: str) -> None:
        for name, dtype in other.types.items():
            self.add_type(name, dtype, label)
        for name, spellings in other.spellings.items():
            self.spellings.setdefault(name, Spellings()).merge(spellings)
        self.fractional |= other.fractional
        self.names |= other.names
        self.blank |= other.blank
        self.rows += other.rows


def survey_table(table: RawTable, *, wanted: set[str]) -> Survey:
    """Pickles are left out, and so is a column that only numbers the rows, unless it is `wanted`."""
    survey, pickled, uneven = Survey(), set(), set()
    for chunk in table.chunks():
        survey.names |= dict.fromkeys(name for name in chunk.columns if name != LINE)
        check_columns(len(survey.names), table.label)
        for column in chunk.drop(LINE):
            if (is_blank := column.null_count() == len(column)) and not _UNNAMED.fullmatch(column.name):
                survey.blank[column.name] = column.dtype
            if is_blank or column.name in pickled:
                continue
            if _is_pickled(column):
                pickled.add(column.name)
                continue
            if column.name == "index" and not _counts_from(survey.rows, column):
                uneven.add(column.name)
            _add_column(
                survey, column, chunk[LINE], table, parse=table.unit == "line" or _needs_parsing(column, wanted)
            )
        survey.rows += chunk.height
    if pickled:
        note(f"{table.label}: skipped {', '.join(sorted(pickled))}, as pickled content is never loaded.")
    settle_decimal_mark(list(survey.spellings.values()), table)
    empty = {name for name, spellings in survey.spellings.items() if not spellings.cells}
    indexes = {name for name in survey.types if _INDEX_NAMES.fullmatch(name)} - uneven - wanted
    indexes = {name for name in indexes if survey.dtype(name).is_numeric() and not table.exact}
    survey.types = {name: survey.types[name] for name in survey.names if name in survey.types}
    for name in pickled | empty | indexes:
        survey.types.pop(name, None)
        survey.blank.pop(name, None)
        survey.spellings.pop(name, None)
    return survey


def _add_column(survey: Survey, column: pl.Series, lines: pl.Series, table: RawTable, *, parse: bool) -> None:
    name = column.name
    survey.add_type(name, column.dtype, table.label)
    if column.dtype == pl.String and parse and not table.exact:
        survey.spellings.setdefault(name, Spellings()).survey(column, lines, table)
    if name not in survey.fractional and (column.dtype.is_float() or name in survey.spellings):
        if column.dtype == pl.String and column.cast(pl.Float64, strict=False).null_count() > column.null_count():
            column = column.str.strip_chars().replace("", None).str.replace(",", ".", literal=True)
        numbers = column.drop_nulls().cast(pl.Float64, strict=False)
        if not (numbers.cast(pl.Int64, strict=False) == numbers).fill_null(False).all():
            survey.fractional.add(name)


def _needs_parsing(column: pl.Series, wanted: set[str]) -> bool:
    """Where a format has types, text is taken at its word, except in a column that is to play a role."""
    return column.name in wanted or role_of(column.name) not in (None, "run", "env")


def _is_pickled(column: pl.Series) -> bool:
    if column.dtype == pl.Binary:
        return role_of(column.name) in SPACE_ROLES
    return column.dtype == pl.String and bool(_PICKLE.match(column.drop_nulls()[0]))


def _counts_from(first: int, column: pl.Series) -> bool:
    if column.dtype.is_nested():
        return False
    return column.cast(pl.Int64, strict=False).equals(pl.int_range(first, first + len(column), eager=True))
