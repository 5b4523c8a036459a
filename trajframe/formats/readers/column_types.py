"""The type of each of a raw table's columns, and text cells as the numbers, flags and lists that they spell.

A column's type is settled by all of its cells, so every chunk is looked at before any text is converted.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from trajframe.formats.errors import Place, SourceError
from trajframe.formats.limits import check_columns, check_nesting
from trajframe.formats.names import LABEL_ROLES, SPACE_ROLES, role_of, roles_of
from trajframe.formats.readers.raw import LINE, Raw
from trajframe.table.flags import strict_flags

# Text that a spreadsheet would run, or that would be read back as something else, is exported behind an apostrophe.
NEEDS_GUARD = (
    r"(?is)^'*(?:[=+\-−@#\s\[(]|(?:[0-9.,][0-9.,\s']*(?:e[+-]?[0-9]+)?|true|false|nan|inf|infinity)?$"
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
    "text": r"""(?s)^[\[(].*['"][^\W\d].*[\])]$""",  # a list with words in it, such as (2, 'left')
    "list": r"(?s)^(?:\[.*\]|\(\)|\(.*[,\s].*\))$",  # but not (2.5), which a spreadsheet writes for −2.5
}
_FLAG_WORDS = dict.fromkeys(("true", "t", "yes", "y"), "1") | dict.fromkeys(("false", "f", "no", "n", ""), "0")
_POINT_NUMBERS = {"integer", "float", "point", "1.234"}
_COMMA_NUMBERS = {"integer", "float", "comma", "1,234"}
_INDEX_NAMES = re.compile(r"|Unnamed: 0(\.[0-9]+)?|__index_level_[0-9]+__|index")
_WORD = re.compile(r"(?i)\W*(?!(n/?a|null)\W*$)[^\W\d]")
_UNNAMED = re.compile(r"|column_[0-9]+|Unnamed: [0-9]+")
# How RLlib's packed values begin: base64 of an LZ4 frame, or of a pickle.
_PICKLE = re.compile(r"(BCJNG|gA[JNSUW])[A-Za-z0-9+/=\s]{20}")
# A call to polars costs as much as some thousands of cells do, so short columns are handled this many cells at once.
_STACKED_CELLS = 2**16
_Cells = TypeVar("_Cells", pl.Series, pl.Expr)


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

    def add(self, column: pl.Series, cells: pl.Series, kinds: Mapping[str, int], lines: pl.Series, table: Raw) -> None:
        """`cells` are the column's, cleaned, and `kinds` has the row of the first of each kind."""

        def example(row: int) -> Example:
            return Example(table.place(lines[row]), column[row])

        for kind, row in kinds.items():
            self.cells.setdefault(kind, example(row))
        if "list" not in kinds:
            return
        lists = _split(cells)
        sizes = pl.DataFrame({"size": lists.list.len(), "brackets": cells.str.count_matches(r"[\[(]")})
        for row in sizes.with_row_index().drop_nulls().unique(["size", "brackets"], keep="first")["index"].sort()[:3]:
            self.shapes.setdefault(_shape(cells[row], sizes["size"][row], example(row)), example(row))
        flat = pl.DataFrame({"entry": lists}).with_row_index().filter(lists.list.len() > 0).explode("entry")
        for kind, row in _first_of_each_kind(flat["entry"].str.strip_chars(), 1)[0].items():
            self.entries.setdefault(kind, example(flat["index"][row]))

    @property
    def _numbers(self) -> set[str]:
        return _COMMA_NUMBERS if self.decimal_comma else _POINT_NUMBERS

    @property
    def dtype(self) -> pl.DataType:
        """String where the cells have no other type in common."""
        if self.cells.keys() != {"list"}:
            return _scalar_type(self.cells, self._numbers)
        entry = _scalar_type(self.entries)
        shape, *others = self.shapes
        if entry == pl.String or (others and any(len(shape) > 1 for shape in self.shapes)):
            return pl.String()
        return pl.List(entry) if others or not math.prod(shape) else pl.Array(entry, shape)

    def misfit(self) -> Example | None:
        """A cell that keeps this column from being numbers, if others are. Codes such as 007 can be either."""
        if self.dtype != pl.String or any(self.cells.keys() - {"code"} <= kinds for kinds in ({"text"}, self._numbers)):
            return None
        for examples in (self.cells, self.entries):
            numbers = self._numbers if examples is self.cells else _POINT_NUMBERS
            if odd := [example for kind, example in examples.items() if kind not in numbers and kind != "list"]:
                return odd[0]
        return [*self.shapes.values()][1] if len(self.shapes) > 1 else [*self.cells.values()][-1]

    def parse(self, column: pl.Series) -> pl.Series:
        dtype = self.dtype
        cells = _cleaned(column)
        if not isinstance(dtype, pl.List | pl.Array):
            return _scalars(cells.str.replace(",", ".", literal=True) if self.decimal_comma else cells, dtype)
        lists = _split(cells).list.eval(_scalars(pl.element().str.strip_chars(), _scalar_type(self.entries)))
        if isinstance(dtype, pl.List):
            return lists
        flat = lists.list.to_array(math.prod(dtype.shape))
        if len(dtype.shape) == 1:
            return flat
        return flat.reshape((len(flat), *dtype.shape)).zip_with(flat.is_not_null(), pl.Series([None], dtype=dtype))


@dataclass
class TypedTable:
    """A raw table with one type for each column. Those that came as text, in any chunk, have `spellings`.

    `schema` lacks the `pickled` columns, an index that only numbers the rows, and `blank` ones that would have a role.
    """

    raw: Raw
    schema: dict[str, pl.DataType]
    spellings: dict[str, Spellings]
    blank: set[str]
    pickled: list[str]
    rows: int

    def column(self, chunk: pl.DataFrame, name: str) -> pl.Series:
        return self.columns(chunk, [name], self.schema)[0]

    def columns(self, chunk: pl.DataFrame, names: Collection[str], types: Mapping[str, pl.DataType]) -> list[pl.Series]:
        """These columns of a chunk, as `types`. Those that it lacks are null."""
        found: dict[str, pl.Series] = {}
        alike: dict[tuple[pl.DataType, bool] | None, list[pl.Series]] = {}
        for name in names:
            column: pl.Series | None = chunk.get_column(name, default=None)
            if column is None or column.null_count() == len(column) or name not in self.schema:
                column = pl.Series(name, dtype=types[name]).clear(chunk.height)
            elif column.dtype == pl.String and (spelt := self.spellings.get(name)):
                parsing = None if types[name] == pl.String else (spelt.dtype, spelt.decimal_comma)
                alike.setdefault(parsing, []).append(column)
            found[name] = column
        for parsing, texts in alike.items():
            parse = self.spellings[texts[0].name].parse if parsing else as_text
            found |= {
                text.name: own.alias(text.name) for text, own in zip(texts, _cell_by_cell(parse, texts), strict=True)
            }
        return [found[name] if found[name].dtype == types[name] else found[name].cast(types[name]) for name in names]

    def chunks(self) -> Iterator[pl.DataFrame]:
        return (chunk for chunk in (self.raw.chunks or tuple)() if chunk.height)

    def has_words(self, name: str) -> bool:
        """Whether the column is text that is no way of writing numbers, as 007, (2.5) and 3 kg are."""
        if name not in self.spellings:
            return self.schema.get(name) == pl.String
        text = self.spellings[name].cells.get("text")
        return text is not None and bool(_WORD.match(text.cell))

    def is_whole(self, name: str) -> bool:
        """Whether the column holds only whole numbers."""
        if self.schema[name].is_float():
            columns = (self.column(chunk, name) for chunk in self.chunks())
            return all(column.cast(pl.Int64, strict=False).eq_missing(column).all() for column in columns)
        return self.schema[name].is_integer() and self.schema[name] != pl.UInt64


def find_types(table: Raw) -> TypedTable:
    """Where a format has types, text is taken at its word, except in a column that is to play a role."""
    found = TypedTable(table, {}, {}, set(), list(table.skipped), 0)
    wanted, types = {*table.options.given_names(), *table.kept}, dict[str, set[pl.DataType]]()
    for chunk in found.chunks():
        columns = [column for column in chunk if column.name != LINE]
        found.schema |= {column.name: column.dtype for column in columns}
        check_columns(len(found.schema), table.origin)
        roles, texts = roles_of(chunk.columns, table.options.columns), []
        for column in (column for column in columns if column.null_count() < len(column)):
            is_parsed = table.unit == "line" or column.name in wanted or roles[column.name] not in (None, "run", "env")
            if column.name in found.pickled or _is_pickled(column):
                found.pickled.append(column.name)
            elif column.dtype == pl.String and is_parsed and not table.infos:
                texts.append(column)
            else:
                types.setdefault(column.name, set()).add(column.dtype)
            if column.name == "index" and not _counts_from(found.rows, column):
                wanted.add(column.name)
        lines = chunk[LINE]
        for own, stack in _stacks(texts):
            cells = _cleaned(stack)
            for text, clean, kinds in zip(
                own, _unstacked(cells, own), _first_of_each_kind(cells, len(own)), strict=True
            ):
                found.spellings.setdefault(text.name, Spellings()).add(text, clean, kinds, lines, table)
        found.rows += chunk.height
    _settle_decimal_mark(found.spellings.values(), table)
    for name, role in roles_of(list(found.schema), table.options.columns).items():
        spelt = {found.spellings[name].dtype} if name in found.spellings and found.spellings[name].cells else set()
        dtypes = types.get(name, set()) | spelt
        found.schema[name] = common_type(dtypes or [found.schema[name]], f"{table.origin}: {name}")
        if spelt and role in LABEL_ROLES and (role == "run" or not found.is_whole(name)):
            found.schema[name] = pl.String()  # 1.1 and 1.10 are two labels
        is_index = _INDEX_NAMES.fullmatch(name) and found.schema[name].is_numeric() and not table.infos
        is_idle = not dtypes and (role or _UNNAMED.fullmatch(name))
        if name in found.pickled or (is_index and name not in wanted) or is_idle:
            del found.schema[name]
        elif not dtypes:
            found.blank.add(name)
    return found


def common_type(types: Collection[pl.DataType], what: str) -> pl.DataType:
    """One that holds the values of them all. Arrays of different sizes become Lists."""
    if len(types) == 1:
        return next(iter(types))
    if len({getattr(dtype, "shape", None) for dtype in types}) > 1:
        types = [pl.List(dtype.inner) if isinstance(dtype, pl.Array) else dtype for dtype in types]
    if len({dtype.is_nested() for dtype in types if dtype != pl.Null}) < 2:
        with suppress(pl.exceptions.PolarsError):
            return pl.concat([pl.DataFrame(schema={"": dtype}) for dtype in types], how="vertical_relaxed").dtypes[0]
    raise SourceError(
        f"{what} is {' and '.join(sorted(map(str, types)))}", "Give it one type, or read the files apart."
    )


def plain_types(columns: Sequence[pl.Series], roles: Iterable[str | None]) -> Iterator[pl.DataType]:
    """The types in which polars is to parse the rest of the columns that begin with these cells."""
    codes = _cell_by_cell(lambda cells: cells.str.contains(_SPELLINGS["code"]), columns)
    for cells, role, is_code in zip(columns, roles, codes, strict=True):
        is_text = role == "run" or cells.null_count() == len(cells) or is_code.any()
        yield pl.String() if is_text else _plain_type(cells, role)


def _plain_type(cells: pl.Series, role: str | None) -> pl.DataType:
    for dtype in (pl.Int64(),) if role in LABEL_ROLES else (pl.Int64(), pl.Float64()):
        if cells.cast(dtype, strict=False).null_count() == cells.null_count():
            return dtype
    return pl.Boolean() if cells.str.contains(_SPELLINGS["flag"]).all() else pl.String()


def _stacks(columns: Sequence[pl.Series]) -> Iterator[tuple[Sequence[pl.Series], pl.Series]]:
    """A chunk's text columns in groups, each beside its cells, a column after another. A long column is alone."""
    count = 1 + _STACKED_CELLS // len(columns[0]) if columns else 1
    for start in range(0, len(columns), count):
        yield (own := columns[start : start + count]), pl.concat(own, rechunk=len(own) > 1)


def _unstacked(stack: pl.Series, columns: Sequence[pl.Series]) -> list[pl.Series]:
    if len(columns) > 1 and stack.dtype.is_nested():  # polars 1.35 gives Arrow a wrong offset for a sliced Array
        return [stack.gather(rows) for rows in np.arange(len(stack)).reshape(len(columns), -1)]
    return [stack.slice(index * len(own), len(own)) for index, own in enumerate(columns)]


def _cell_by_cell(convert: Callable[[pl.Series], pl.Series], columns: Sequence[pl.Series]) -> list[pl.Series]:
    """`convert` of each of a chunk's text columns. What it makes of a cell must not depend on the others."""
    return [column for own, stack in _stacks(columns) for column in _unstacked(convert(stack), own)]


def _is_pickled(column: pl.Series) -> bool:
    if column.dtype == pl.Binary:
        return role_of(column.name) in SPACE_ROLES
    return column.dtype == pl.String and bool(_PICKLE.match(column[0] or column.drop_nulls()[0]))


def _counts_from(first: int, column: pl.Series) -> bool:
    if column.dtype.is_nested():
        return False
    return column.cast(pl.Int64, strict=False).equals(pl.int_range(first, first + len(column), eager=True))


def _settle_decimal_mark(columns: Collection[Spellings], table: Raw) -> None:
    """1,234 is a fraction only beside semicolons or a cell such as 0,5; and then 1.234 is not surely one."""
    kinds = {kind for column in columns for kind in column.cells}
    uses_commas = "comma" in kinds or (table.decimal_comma and "1,234" in kinds and "point" not in kinds)
    for column in columns:
        column.decimal_comma = (
            uses_commas and "point" not in column.cells and ("point" not in kinds or "comma" in column.cells)
        )


def as_flags(column: pl.Series) -> pl.Series:
    """True and false, in any spelling. An empty flag is false, and what is no flag is null."""
    if isinstance(column.dtype, pl.Array) and column.dtype.shape == (1,):
        column = column.arr.first()
    if column.dtype == pl.Boolean:
        return column.fill_null(False) if column.has_nulls() else column
    if column.dtype == pl.String:
        words = column.str.to_lowercase().replace(_FLAG_WORDS).str.replace(",", ".", literal=True)
        column = words.fill_null("0").cast(pl.Float64, strict=False).fill_null(math.inf)
    elif not column.dtype.is_numeric():
        return pl.Series(column.name, dtype=pl.Boolean).clear(len(column))
    return strict_flags(column)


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


def _first_of_each_kind(cells: pl.Series, columns: int) -> list[dict[str, int]]:
    """For each of the `columns` that are stacked in `cells`, the row of its first cell of each kind, in their order."""
    found, height = [dict[str, int]() for _ in range(columns)], len(cells) // columns
    left = pl.DataFrame({"cell": cells}).with_row_index().drop_nulls()
    for kind, pattern in (*_SPELLINGS.items(), ("text", "")):
        if (fits := left["cell"].str.contains(pattern)).any():
            owners, rows = np.divmod(left["index"].filter(fits).to_numpy(), height)
            for first in (0, *np.flatnonzero(np.diff(owners)) + 1):
                found[owners[first]].setdefault(kind, int(rows[first]))
            if (left := left.filter(~fits)).is_empty():
                break
    for index, kinds in enumerate(found):
        if "code" in kinds and _are_long_integers(cells.slice(index * height, height)):
            kinds["integer"] = kinds.pop("code")
    return [dict(sorted(kinds.items(), key=lambda item: item[1])) for kinds in found]


def _are_long_integers(cells: pl.Series) -> bool:
    fit = cells.cast(pl.Int64, strict=False).null_count() == cells.null_count()
    return fit and not cells.str.contains(r"^[+-]?0[0-9]").any()


def _scalar_type(found: Iterable[str], numbers: set[str] = _POINT_NUMBERS) -> pl.DataType:
    if (kinds := set(found)) == {"integer"}:
        return pl.Int64()
    if kinds <= numbers:
        return pl.Float64()
    return pl.Boolean() if kinds == {"flag"} else pl.String()


def _scalars(cells: _Cells, dtype: pl.DataType) -> _Cells:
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
