"""A raw chunk's columns in their roles and types. A cell that does not fit its role is refused by line."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeAlias

import polars as pl

from trajframe.formats.errors import BadCell, Place, shown
from trajframe.formats.limits import check_nesting
from trajframe.formats.names import FLAG_ROLES, SPACE_ROLES, RoleColumns, Roles, field_path, role_of
from trajframe.formats.readers.column_types import ColumnTypes, as_text
from trajframe.formats.readers.objects import all_null, nested, null_where
from trajframe.formats.readers.raw import LINE, RawTable
from trajframe.table.schema import COLUMNS

_WHOLE_ROLES = ("step", "iteration", "global_step")
_LABEL_ROLES = ("run", "episode", "lane", "env")
_FLAG_WORDS = dict.fromkeys(("true", "t", "yes", "y"), "1") | dict.fromkeys(("false", "f", "no", "n", ""), "0")

_Locator: TypeAlias = Callable[[int], Place]


def role_column(role: str) -> str:
    """The name of a role's column on the way to the steps table. Those that it does not have are kept from users'."""
    return role if role in COLUMNS else f"__{role}"


def riding_name(name: str, names: Collection[str]) -> str:
    """The name under which a column rides along: its own, unless the steps table needs that."""
    if name and name not in COLUMNS:
        return name
    name = f"source_{name or 'index'}"
    while name in names:
        name += "_"
    return name


@dataclass
class RoleParser:
    """Gives each role's column the same type and shape in every chunk."""

    roles: Roles
    found: ColumnTypes
    exact: bool
    _shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def riders(self) -> list[str]:
        """The columns that ride along. A lane and a probability do so as well as playing their roles."""
        used = {name for role, match in self.roles.items() if role not in ("lane", "prob") for name in match.columns}
        kept = self.found.types.keys() | {name for name in self.found.blank if role_of(name) is None}
        return [name for name in self.found.names if name in kept and name not in used]

    def column(self, role: str, chunk: pl.DataFrame, table: RawTable) -> pl.Series:
        def place(row: int) -> Place:
            return table.place(chunk[LINE][row])

        match = self.roles[role]
        name = match.columns[0]
        if role in SPACE_ROLES:
            column = self._space(role, match, chunk, place)
        elif role in FLAG_ROLES:
            column = _flags(role, _scalar(role, self.found.column(chunk, name), place), place)
        elif role in _LABEL_ROLES:
            column = self._labels(role, name, chunk, place)
        else:
            column = _numbers(role, _scalar(role, self._numeric(role, name, chunk), place), place)
        return column.alias(role_column(role))

    def _numeric(self, role: str, name: str, chunk: pl.DataFrame) -> pl.Series:
        spellings = self.found.spellings.get(name)
        if spellings is not None and spellings.dtype == pl.String:
            text = chunk.get_column(name, default=pl.Series(name, dtype=pl.String).clear(chunk.height))
            if not spellings.decimal_comma and (numbers := spellings.as_numbers(text)) is not None:
                return numbers
            place, cell = spellings.misfit()
            raise BadCell(place, role, name, f"is {shown(cell)}{_hint(cell)}")
        return self.found.column(chunk, name)

    def _labels(self, role: str, name: str, chunk: pl.DataFrame, place: _Locator) -> pl.Series:
        column = _scalar(role, self.found.column(chunk, name), place)
        is_whole = column.dtype.is_numeric() and name not in self.found.fractional and column.dtype != pl.UInt64
        if role in ("episode", "lane") and is_whole:
            column = column.cast(pl.Int64)
        elif name in chunk.columns and chunk.get_column(name).dtype == pl.String:
            column = chunk.get_column(name) if self.exact else as_text(chunk.get_column(name))
        else:
            column = column.cast(pl.String)
        if role != "env" and (row := column.index_of(None)) is not None:
            raise BadCell(place(row), role, name, "is empty")
        return column

    def _space(self, role: str, match: RoleColumns, chunk: pl.DataFrame, place: _Locator) -> pl.Series:
        if match.form == "entries":
            entries = [self._numeric(role, name, chunk) for name in match.columns]
            return _gathered(role, [_scalar(role, entry, place) for entry in entries], place)
        values = [self._shaped(role, self._value(role, name, chunk), name, place) for name in match.columns]
        if match.form == "fields":
            return nested([(field_path(name), value) for name, value in zip(match.columns, values, strict=True)])
        is_choice = role == "action" and values[0].dtype.is_float() and match.columns[0] not in self.found.fractional
        return values[0].cast(pl.Int64) if is_choice and not self.exact else values[0]

    def _value(self, role: str, name: str, chunk: pl.DataFrame) -> pl.Series:
        spellings = self.found.spellings.get(name)
        if spellings is None or spellings.cells.keys() <= {"text", "code"}:
            return self.found.column(chunk, name)
        return self._numeric(role, name, chunk)

    def _shaped(self, role: str, column: pl.Series, name: str, place: _Locator) -> pl.Series:
        """Lists of one length as an Array. `final_state` is to be flat anyway."""
        if role == "final_state" or self.exact:
            return column
        if isinstance(column.dtype, pl.Struct):
            parts = [self._shaped(role, part, f"{name}/{part.name}", place) for part in column.struct.unnest()]
            return null_where(column.is_null(), pl.DataFrame(parts).to_struct(column.name))
        if not isinstance(column.dtype, pl.List):
            return column
        flat = pl.DataFrame({"value": column}).with_row_index().drop_nulls()
        shape: tuple[int, ...] = ()
        while isinstance(flat["value"].dtype, pl.List):
            check_nesting(len(shape) + 1, name)
            lengths, known = flat["value"].list.len(), self._shapes.get(name)
            shape += (known[len(shape)] if known else lengths[0] if len(lengths) else 1,)
            if (row := (lengths.ne_missing(shape[-1]) | (lengths == 0)).index_of(True)) is not None:
                found = f"has {lengths[row]} entries, where the first has {shape[-1]}"
                raise BadCell(place(flat["index"][row]), role, name, found)
            flat = flat.explode("value") if len(flat) else flat.cast({"value": flat["value"].dtype.inner})
        if len(flat):
            self._shapes[name] = shape
        return column.cast(pl.Array(flat["value"].dtype, shape))


def _hint(cell: str) -> str:
    if "..." in cell:
        return ", a list that was shortened as it was printed"
    if cell.strip().lstrip("+-").replace(",", "").replace(".", "").isdigit():
        return ", whose mark could be for decimals or for thousands"
    return ""


def _scalar(role: str, column: pl.Series, place: _Locator) -> pl.Series:
    """A column of shape (T, 1) as one of shape (T,)."""
    while isinstance(column.dtype, pl.Array | pl.List):
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        if (row := (lists.list.len() != 1).index_of(True)) is not None:
            fault = f"has {lists.list.len()[row]} entries, not one"
            raise BadCell(place(row), role, column.name, fault)
        column = lists.list.first()
    if column.dtype.is_nested():
        raise BadCell(place(0), role, column.name, f"is a {column.dtype}, not one value")
    return column


def _flags(role: str, column: pl.Series, place: _Locator) -> pl.Series:
    """An empty flag is false."""
    if column.dtype == pl.Boolean:
        return column.fill_null(False)
    numbers = column
    if not column.dtype.is_numeric():
        words = column.cast(pl.String).str.to_lowercase().replace(_FLAG_WORDS).str.replace(",", ".", literal=True)
        numbers = words.cast(pl.Float64, strict=False)
    if (row := (column.is_not_null() & ~((numbers == 0) | (numbers == 1)).fill_null(False)).index_of(True)) is not None:
        raise BadCell(place(row), role, column.name, f"is {shown(column[row])}, not true, false, 1 or 0")
    return (numbers == 1).fill_null(False)


def _numbers(role: str, column: pl.Series, place: _Locator) -> pl.Series:
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        raise BadCell(place(0), role, column.name, f"is {shown(column[0])}, not a number")
    if role not in _WHOLE_ROLES:
        return column.cast(pl.Float64 if role in ("reward", "prob") else pl.Float32)
    whole = column.cast(pl.Int32 if role == "iteration" else pl.Int64, strict=False)
    if (row := (column.is_not_null() & ((whole != column) | (whole < 0)).fill_null(True)).index_of(True)) is not None:
        raise BadCell(place(row), role, column.name, f"is {shown(column[row])}, not a count")
    return whole


def _gathered(role: str, entries: list[pl.Series], place: _Locator) -> pl.Series:
    """The entries as one Array, which is null where all of them are."""
    frame = pl.DataFrame([entry.alias(str(index)) for index, entry in enumerate(entries)])
    for entry in entries:
        if not (entry.dtype.is_numeric() or entry.dtype == pl.Boolean):
            raise BadCell(place(0), role, entry.name, f"is {shown(entry[0])}, not a number")
    gathered = frame.select(pl.concat_arr(pl.all())).to_series()
    if not any(entry.has_nulls() for entry in entries):
        return gathered
    absent = all_null(frame)
    for entry in entries:
        if (row := (entry.is_null() & ~absent).index_of(True)) is not None:
            raise BadCell(place(row), role, entry.name, "is empty")
    return null_where(absent, gathered)
