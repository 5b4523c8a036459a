"""A raw chunk's columns in their roles and types. A cell that does not fit its role is refused by line."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import polars as pl

from trajframe.errors import TrajframeError
from trajframe.formats.limits import check_nesting
from trajframe.formats.names import FLAG_ROLES, SPACE_ROLES, Layout, Match, field_path, role_of
from trajframe.formats.raw import LINE, RawTable, shown
from trajframe.formats.readers.cells import as_text
from trajframe.formats.survey import Survey
from trajframe.table.schema import COLUMNS

_WHOLE_ROLES = ("step", "iteration", "global_step")
_LABEL_ROLES = ("run", "episode", "lane", "env")
_FLAG_WORDS = dict.fromkeys(("true", "t", "yes", "y"), "1") | dict.fromkeys(("false", "f", "no", "n", ""), "0")

Place = Callable[[int], str]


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
class Roles:
    layout: Layout
    survey: Survey
    exact: bool
    _shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def riders(self) -> list[str]:
        """The columns that ride along. A lane and a probability do so as well as playing their roles."""
        used = {name for role, match in self.layout.items() if role not in ("lane", "prob") for name in match.columns}
        kept = self.survey.types.keys() | {name for name in self.survey.blank if role_of(name) is None}
        return [name for name in self.survey.names if name in kept and name not in used]

    def column(self, role: str, chunk: pl.DataFrame, table: RawTable) -> pl.Series:
        def place(row: int) -> str:
            return table.place(chunk[LINE][row])

        match = self.layout[role]
        name = match.columns[0]
        if role in SPACE_ROLES:
            column = self._space(role, match, chunk, place)
        elif role in FLAG_ROLES:
            column = _flags(role, _scalar(role, self.survey.column(chunk, name), place), place)
        elif role in _LABEL_ROLES:
            column = self._labels(role, name, chunk, place)
        else:
            column = _numbers(role, _scalar(role, self._numeric(role, name, chunk), place), place)
        return column.alias(role_column(role))

    def _numeric(self, role: str, name: str, chunk: pl.DataFrame) -> pl.Series:
        spellings = self.survey.spellings.get(name)
        if spellings is not None and spellings.dtype == pl.String:
            text = chunk.get_column(name, default=pl.Series(name, dtype=pl.String).clear(chunk.height))
            if not spellings.decimal_comma and (numbers := spellings.as_numbers(text)) is not None:
                return numbers
            place, cell = spellings.misfit()
            raise refusal(place, role, name, f"is {shown(cell)}{_hint(cell)}")
        return self.survey.column(chunk, name)

    def _labels(self, role: str, name: str, chunk: pl.DataFrame, place: Place) -> pl.Series:
        column = _scalar(role, self.survey.column(chunk, name), place)
        is_whole = column.dtype.is_numeric() and name not in self.survey.fractional and column.dtype != pl.UInt64
        if role in ("episode", "lane") and is_whole:
            column = column.cast(pl.Int64)
        elif name in chunk.columns and chunk.get_column(name).dtype == pl.String:
            column = chunk.get_column(name) if self.exact else as_text(chunk.get_column(name))
        else:
            column = column.cast(pl.String)
        if role != "env" and column.has_nulls():
            raise refusal(place(first(column.is_null())), role, name, "is empty")
        return column

    def _space(self, role: str, match: Match, chunk: pl.DataFrame, place: Place) -> pl.Series:
        if match.form == "entries":
            entries = [self._numeric(role, name, chunk) for name in match.columns]
            return _gathered(role, [_scalar(role, entry, place) for entry in entries], place)
        values = [self._shaped(role, self._value(role, name, chunk), name, place) for name in match.columns]
        if match.form == "fields":
            return nested([(field_path(name), value) for name, value in zip(match.columns, values, strict=True)])
        is_choice = role == "action" and values[0].dtype.is_float() and match.columns[0] not in self.survey.fractional
        return values[0].cast(pl.Int64) if is_choice and not self.exact else values[0]

    def _value(self, role: str, name: str, chunk: pl.DataFrame) -> pl.Series:
        spellings = self.survey.spellings.get(name)
        if spellings is None or spellings.cells.keys() <= {"text", "code"}:
            return self.survey.column(chunk, name)
        return self._numeric(role, name, chunk)

    def _shaped(self, role: str, column: pl.Series, name: str, place: Place) -> pl.Series:
        """Lists of one length as an Array. `final_state` is to be flat anyway."""
        if role == "final_state" or self.exact:
            return column
        if isinstance(column.dtype, pl.Struct):
            parts = [self._shaped(role, part, f"{name}/{part.name}", place) for part in column.struct.unnest()]
            return _null_where(column.is_null(), pl.DataFrame(parts).to_struct(column.name))
        if not isinstance(column.dtype, pl.List):
            return column
        flat = pl.DataFrame({"value": column}).with_row_index().drop_nulls()
        shape: tuple[int, ...] = ()
        while isinstance(flat["value"].dtype, pl.List):
            check_nesting(len(shape) + 1, name)
            lengths, known = flat["value"].list.len(), self._shapes.get(name)
            shape += (known[len(shape)] if known else lengths[0] if len(lengths) else 1,)
            if (odd := lengths.ne_missing(shape[-1]) | (lengths == 0)).any():
                found = f"has {lengths[first(odd)]} entries, where the first has {shape[-1]}"
                raise refusal(place(flat["index"][first(odd)]), role, name, found)
            flat = flat.explode("value") if len(flat) else flat.cast({"value": flat["value"].dtype.inner})
        if len(flat):
            self._shapes[name] = shape
        return column.cast(pl.Array(flat["value"].dtype, shape))


def first(mask: pl.Series) -> int:
    return int(mask.arg_true()[0])


def refusal(place: str, role: str, name: str, fault: str) -> TrajframeError:
    or_none = "" if role == "reward" else f" (or none, with --column {role}=)"
    return TrajframeError(
        f"{place}: {name} {fault}. Fix the cell, or choose another column with --column {role}=NAME{or_none}."
    )


def _hint(cell: str) -> str:
    if "..." in cell:
        return ", a list that was shortened as it was printed"
    if cell.strip().lstrip("+-").replace(",", "").replace(".", "").isdigit():
        return ", whose mark could be for decimals or for thousands"
    return ""


def _scalar(role: str, column: pl.Series, place: Place) -> pl.Series:
    """A column of shape (T, 1) as one of shape (T,)."""
    while isinstance(column.dtype, pl.Array | pl.List):
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        if (odd := lists.list.len() != 1).any():
            fault = f"has {lists.list.len()[first(odd)]} entries, not one"
            raise refusal(place(first(odd)), role, column.name, fault)
        column = lists.list.first()
    if column.dtype.is_nested():
        raise refusal(place(0), role, column.name, f"is a {column.dtype}, not one value")
    return column


def _flags(role: str, column: pl.Series, place: Place) -> pl.Series:
    """An empty flag is false."""
    if column.dtype == pl.Boolean:
        return column.fill_null(False)
    numbers = column
    if not column.dtype.is_numeric():
        words = column.cast(pl.String).str.to_lowercase().replace(_FLAG_WORDS).str.replace(",", ".", literal=True)
        numbers = words.cast(pl.Float64, strict=False)
    if (odd := column.is_not_null() & ~((numbers == 0) | (numbers == 1)).fill_null(False)).any():
        raise refusal(place(first(odd)), role, column.name, f"is {shown(column[first(odd)])}, not true, false, 1 or 0")
    return (numbers == 1).fill_null(False)


def _numbers(role: str, column: pl.Series, place: Place) -> pl.Series:
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        raise refusal(place(0), role, column.name, f"is {shown(column[0])}, not a number")
    if role not in _WHOLE_ROLES:
        return column.cast(pl.Float64 if role in ("reward", "prob") else pl.Float32)
    whole = column.cast(pl.Int32 if role == "iteration" else pl.Int64, strict=False)
    if (odd := column.is_not_null() & ((whole != column) | (whole < 0)).fill_null(True)).any():
        raise refusal(place(first(odd)), role, column.name, f"is {shown(column[first(odd)])}, not a count")
    return whole


def _gathered(role: str, entries: list[pl.Series], place: Place) -> pl.Series:
    """The entries as one Array, which is null where all of them are."""
    frame = pl.DataFrame([entry.alias(str(index)) for index, entry in enumerate(entries)])
    for entry in entries:
        if not (entry.dtype.is_numeric() or entry.dtype == pl.Boolean):
            raise refusal(place(0), role, entry.name, f"is {shown(entry[0])}, not a number")
    gathered = frame.select(pl.concat_arr(pl.all())).to_series()
    if not any(entry.has_nulls() for entry in entries):
        return gathered
    absent = _all_null(frame)
    for entry in entries:
        if (odd := entry.is_null() & ~absent).any():
            raise refusal(place(first(odd)), role, entry.name, "is empty")
    return _null_where(absent, gathered)


def nested(fields: list[tuple[list[str], pl.Series]]) -> pl.Series:
    """A Struct of the values at these paths, which is null where all of them are."""
    if not fields[0][0]:
        return fields[0][1]
    parts = [
        nested([(path[1:], value) for path, value in fields if path[:1] == [key]]).alias(key)
        for key in dict.fromkeys(path[0] for path, _ in fields if path)
    ]
    return _null_where(_all_null(pl.DataFrame(parts)), pl.DataFrame(parts).to_struct())


def _all_null(frame: pl.DataFrame) -> pl.Series:
    return frame.select(pl.all_horizontal(pl.all().is_null())).to_series()


def _null_where(absent: pl.Series, column: pl.Series) -> pl.Series:
    return column.gather(pl.int_range(len(column), eager=True).set(absent, None)) if absent.any() else column
