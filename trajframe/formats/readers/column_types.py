"""The type of each of a raw table's columns, and text cells as the numbers, flags and lists that they spell.

A column's type is settled by all of its cells, so every chunk is looked at before any is parsed.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from trajframe.errors import note
from trajframe.formats.errors import Origin, Place, SourceError
from trajframe.formats.limits import check_columns, check_nesting
from trajframe.formats.names import SPACE_ROLES, role_of
from trajframe.formats.readers.raw import LINE, RawTable

# Text that a spreadsheet would run, or that would be read back as something else, is exported behind an apostrophe.
NEEDS_GUARD = (
    r"(?is)^'*(?:[=+\-−@\s\[(]|(?:[0-9.,][0-9.,\s']*(?:e[+-]?[0-9]+)?|true|false|nan|inf|infinity)?$"
    r"|(?:np\.\w+|array|tensor)\(|.*\s$)"
)

_WRAPPER = r"(?:np\.\w+|array|tensor)\(((?:[^()=]|\([^()]*\))*?)(?:,\s*\w+=[^()]*)?\)"
# With two different marks, as in 1,234.5, there is no doubt which is the decimal one.
_GROUPED = r"^[+-]?[0-9]{1,3}(?:(?:[,\s'][0-9]{3})+\.|(?:[.\s'][0-9]{3})+,)[0-9]+$"
_SPELLINGS = {
    "code": r"^[+-]?(?:0[0-9]+|[0-9]{19,})$",  # 007, or an id that neither an integer nor a float would keep
    "integer": r"^[+-]?[0-9]+$",
    "1.234": r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$",
    "1,234": r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$",
    "point": r"(?i)^[+-]?(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?$",
    "comma": r"(?i)^[+-]?[0-9]*,[0-9]+(?:e[+-]?[0-9]+)?$",
    "float": r"(?i)^[+-]?(?:[0-9]+e[+-]?[0-9]+|nan|inf|infinity)$",
    "flag": r"(?i)^(?:true|false)$",
    "list": r"(?s)^(?:\[.*\]|\(\)|\(.*[,\s].*\))$",  # but not (2.5), which a spreadsheet writes for −2.5
}
_POINT_NUMBERS = {"integer", "float", "point", "1.234"}
_COMMA_NUMBERS = {"integer", "float", "comma", "1,234"}
_INDEX_NAMES = re.compile(r"|Unnamed: 0(\.[0-9]+)?|__index_level_[0-9]+__|index")
_UNNAMED = re.compile(r"|column_[0-9]+|Unnamed: [0-9]+")
# How RLlib's packed values begin: base64 of an LZ4 frame, or of a pickle.
_PICKLE = re.compile(r"(BCJNG|gA[JNSUW])[A-Za-z0-9+/=\s]{20}")


class Example(NamedTuple):
    place: Place
    cell: str


@dataclass
class Spellings:
    """The first cell of each kind in a column, and the same for the entries of its lists."""

    cells: dict[str, Example] = field(default_factory=dict)
    entries: dict[str, Example] = field(default_factory=dict)
    shapes: dict[tuple[int, ...], Example] = field(default_factory=dict)
    decimal_comma: bool = False

    def add(self, column: pl.Series, lines: pl.Series, table: RawTable) -> None:
        def example(row: int) -> Example:
            return Example(table.place(lines[row]), column[row])

        cells = _cleaned(column)
        kinds = _first_of_each_kind(cells)
        for kind, row in kinds.items():
            self.cells.setdefault(kind, example(row))
        if "list" not in kinds:
            return
        lists = _split(cells)
        sizes = pl.DataFrame({"size": lists.list.len(), "brackets": cells.str.count_matches(r"[\[(]")})
        for row in sizes.with_row_index().drop_nulls().unique(["size", "brackets"], keep="first")["index"].sort()[:3]:
            self.shapes.setdefault(_shape(cells[row], sizes["size"][row], example(row)), example(row))
        flat = pl.DataFrame({"entry": lists}).with_row_index().filter(lists.list.len() > 0).explode("entry")
        for kind, row in _first_of_each_kind(flat["entry"].str.strip_chars()).items():
            self.entries.setdefault(kind, example(flat["index"][row]))

    def merge(self, other: "Spellings") -> None:
        self.cells = self.cells | other.cells | self.cells
        self.entries = self.entries | other.entries | self.entries
        self.shapes = self.shapes | other.shapes | self.shapes
        self.decimal_comma |= other.decimal_comma

    @property
    def dtype(self) -> pl.DataType:
        """String where the cells have no other type in common."""
        if self.cells.keys() != {"list"}:
            return _scalar_type(set(self.cells), self.decimal_comma)
        entry = _scalar_type(set(self.entries), decimal_comma=False)
        shape, *others = self.shapes
        if entry == pl.String or (others and any(len(shape) > 1 for shape in self.shapes)):
            return pl.String()
        return pl.List(entry) if others or not math.prod(shape) else pl.Array(entry, shape)

    def as_numbers(self, column: pl.Series) -> pl.Series | None:
        """Codes such as 007 as numbers, for a role that must have them. None if any cell is no number."""
        return _cleaned(column).cast(pl.Float64) if self.cells.keys() <= {"code", *_POINT_NUMBERS} else None

    def misfit(self) -> Example:
        """A cell that keeps this column from being numbers."""
        for examples in (self.cells, self.entries):
            numbers = _COMMA_NUMBERS if self.decimal_comma and examples is self.cells else _POINT_NUMBERS
            if odd := [example for kind, example in examples.items() if kind not in numbers and kind != "list"]:
                return odd[0]
        return [*self.shapes.values()][1] if len(self.shapes) > 1 else [*self.cells.values()][-1]

    def parse(self, column: pl.Series) -> pl.Series:
        dtype = self.dtype
        if dtype == pl.String:
            return as_text(column)
        cells = _cleaned(column)
        if not isinstance(dtype, pl.List | pl.Array):
            return _scalars(cells.str.replace(",", ".", literal=True) if self.decimal_comma else cells, dtype)
        entry = pl.element().str.strip_chars()
        inner = _scalar_type(set(self.entries), decimal_comma=False)
        lists = _split(cells).list.eval(
            entry.str.to_lowercase() == "true" if inner == pl.Boolean else entry.cast(inner)
        )
        if isinstance(dtype, pl.List):
            return lists
        flat = lists.list.to_array(math.prod(dtype.shape))
        if len(dtype.shape) == 1:
            return flat
        return flat.reshape((len(flat), *dtype.shape)).zip_with(flat.is_not_null(), pl.Series([None], dtype=dtype))


@dataclass
class ColumnTypes:
    """`types` has each column that holds a value. Those that are text to be parsed are in `spellings` too.

    `blank` has the type of each column that was wholly null in some chunk, and `names` the order of them all.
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

    def add(self, column: pl.Series, lines: pl.Series, table: RawTable, wanted: Collection[str]) -> None:
        """Where a format has types, text is taken at its word, except in a column that is to play a role."""
        name = column.name
        self._widen(name, column.dtype, table.origin)
        is_parsed = table.unit == "line" or name in wanted or role_of(name) not in (None, "run", "env")
        if column.dtype == pl.String and is_parsed and not table.exact:
            self.spellings.setdefault(name, Spellings()).add(column, lines, table)
        if name not in self.fractional and (column.dtype.is_float() or name in self.spellings):
            if column.dtype == pl.String and column.cast(pl.Float64, strict=False).null_count() > column.null_count():
                column = _trimmed(column).str.replace(",", ".", literal=True)
            numbers = column.drop_nulls().cast(pl.Float64, strict=False)
            if not (numbers.cast(pl.Int64, strict=False) == numbers).fill_null(False).all():
                self.fractional.add(name)

    def merge(self, other: "ColumnTypes", origin: Origin) -> None:
        for name, dtype in other.types.items():
            self._widen(name, dtype, origin)
        for name, spellings in other.spellings.items():
            self.spellings.setdefault(name, Spellings()).merge(spellings)
        self.fractional |= other.fractional
        self.names |= other.names
        self.blank |= other.blank
        self.rows += other.rows

    def _widen(self, name: str, dtype: pl.DataType, origin: Origin) -> None:
        known = self.types.setdefault(name, dtype)
        if known == dtype:
            return
        try:
            if pl.String in (known, dtype):
                raise pl.exceptions.SchemaError
            both = [pl.DataFrame(schema={"column": kind}) for kind in (known, dtype)]
            self.types[name] = pl.concat(both, how="vertical_relaxed").dtypes[0]
        except pl.exceptions.PolarsError:
            raise SourceError(
                f"{origin}: {name} is {dtype}, but it was {known} before", "Give it one type, or read the files apart."
            ) from None


def find_types(table: RawTable, wanted: Collection[str]) -> ColumnTypes:
    """Pickles are left out, and so is a column that only numbers the rows, unless it is `wanted`."""
    found, pickled, kept = ColumnTypes(), set(), set(wanted)
    for chunk in table.chunks():
        found.names |= dict.fromkeys(name for name in chunk.columns if name != LINE)
        check_columns(len(found.names), table.origin)
        for column in chunk.drop(LINE):
            if column.null_count() == len(column):
                if not _UNNAMED.fullmatch(column.name):
                    found.blank[column.name] = column.dtype
            elif column.name in pickled or _is_pickled(column):
                pickled.add(column.name)
            else:
                if column.name == "index" and not _counts_from(found.rows, column):
                    kept.add(column.name)
                found.add(column, chunk[LINE], table, wanted)
        found.rows += chunk.height
    if pickled:
        note(f"{table.origin}: skipped {', '.join(sorted(pickled))}, as pickled content is never loaded.")
    _settle_decimal_mark(found.spellings.values(), table)
    empty = {name for name, spellings in found.spellings.items() if not spellings.cells}
    indexes = {name for name in found.types.keys() - kept if _INDEX_NAMES.fullmatch(name)}
    indexes = {name for name in indexes if found.dtype(name).is_numeric() and not table.exact}
    found.types = {name: found.types[name] for name in found.names if name in found.types}
    for name in pickled | empty | indexes:
        for facts in (found.types, found.blank, found.spellings):
            facts.pop(name, None)
    return found


def _is_pickled(column: pl.Series) -> bool:
    if column.dtype == pl.Binary:
        return role_of(column.name) in SPACE_ROLES
    return column.dtype == pl.String and bool(_PICKLE.match(column.drop_nulls()[0]))


def _counts_from(first: int, column: pl.Series) -> bool:
    if column.dtype.is_nested():
        return False
    return column.cast(pl.Int64, strict=False).equals(pl.int_range(first, first + len(column), eager=True))


def _settle_decimal_mark(columns: Collection[Spellings], table: RawTable) -> None:
    """1,234 is a fraction only beside semicolons or a cell such as 0,5; and then 1.234 is not surely one."""
    kinds = {kind for column in columns for kind in column.cells}
    uses_commas = "comma" in kinds or (table.decimal_comma and "1,234" in kinds and "point" not in kinds)
    for column in columns:
        column.decimal_comma = (
            uses_commas and "point" not in column.cells and ("point" not in kinds or "comma" in column.cells)
        )


def as_text(column: pl.Series) -> pl.Series:
    guarded = column.str.starts_with("'") & column.str.contains(NEEDS_GUARD)
    return column.str.slice(1).zip_with(guarded.fill_null(False), _trimmed(column))


def _trimmed(column: pl.Series) -> pl.Series:
    return column.str.strip_chars().replace("", None)


def _cleaned(column: pl.Series) -> pl.Series:
    """Without padding, typographic minus signs, thousands marks, or the np.float32(…) around a printed value."""
    if not column.str.contains(r"[^0-9A-Za-z.+-]|^$").any():
        return column
    cells = _trimmed(column)
    if cells.str.contains(r"[−(]").any():
        cells = cells.str.replace_all("−", "-", literal=True).str.replace_all(_WRAPPER, "$1")
    if (is_grouped := cells.str.contains(_GROUPED)).any():
        whole = cells.str.extract(r"^(.*)[.,]").str.replace_all(r"[.,\s']", "")
        cells = (whole + cells.str.extract(r"([.,][0-9]+)$")).zip_with(is_grouped.fill_null(False), cells)
    return cells


def _first_of_each_kind(cells: pl.Series) -> dict[str, int]:
    found = {}
    left = pl.DataFrame({"cell": cells}).with_row_index().drop_nulls()
    for kind, pattern in _SPELLINGS.items():
        if (fits := left["cell"].str.contains(pattern)).any():
            found[kind] = left["index"][int(fits.arg_max() or 0)]
            if (left := left.filter(~fits)).is_empty():
                break
    if not left.is_empty():
        found["text"] = left["index"][0]
    if "code" in found and _are_long_integers(cells):
        found["integer"] = found.pop("code")
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _are_long_integers(cells: pl.Series) -> bool:
    fit = cells.cast(pl.Int64, strict=False).null_count() == cells.null_count()
    return fit and not cells.str.contains(r"^[+-]?0[0-9]").any()


def _scalar_type(kinds: set[str], decimal_comma: bool) -> pl.DataType:
    if kinds == {"integer"}:
        return pl.Int64()
    if kinds <= (_COMMA_NUMBERS if decimal_comma else _POINT_NUMBERS):
        return pl.Float64()
    return pl.Boolean() if kinds == {"flag"} else pl.String()


def _scalars(cells: pl.Series, dtype: pl.DataType) -> pl.Series:
    return cells.str.to_lowercase() == "true" if dtype == pl.Boolean else cells.cast(dtype)


def _split(cells: pl.Series) -> pl.Series:
    """Each list's entries, flat. Commas part them where there are any, and else spaces or semicolons do."""
    inside = cells.str.replace_all(r"[\[\]()]", " ").str.strip_chars().str.strip_suffix(",")
    has_commas = inside.str.contains(",", literal=True).fill_null(True)
    if not has_commas.all():
        inside = inside.zip_with(has_commas, inside.str.replace_all(r"[\s;]+", ","))
    text = pl.first()
    return inside.to_frame().select(text.str.split(",").list.head(text.str.len_bytes())).to_series()


def _shape(cell: str, size: int, example: Example) -> tuple[int, ...]:
    """(2, 3) for [[1, 2, 3], [4, 5, 6]]; flat if the brackets are not so regular."""
    opened, depth = [1], 0
    for bracket in re.findall(r"[\[\]()]", cell)[1:-1]:
        depth += 1 if bracket in "[(" else -1
        if bracket in "[(" and depth > 0:
            check_nesting(depth + 1, f"{example.place}: a list")
            opened += [0] * (depth + 1 - len(opened))
            opened[depth] += 1
    counts = [*opened, size]
    shape = tuple(inner // outer for outer, inner in pairwise(counts))
    return shape if math.prod(shape) == size else (size,)
