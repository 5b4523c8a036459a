"""A raw chunk's columns in their roles and types. A cell that does not fit its role is refused by line."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import polars as pl

from trajframe.formats.errors import BadCell, Place, shown
from trajframe.formats.limits import check_nesting
from trajframe.formats.names import FLAG_ROLES, LABEL_ROLES, SPACE_ROLES, RoleColumns, Roles
from trajframe.formats.readers.column_types import TypedTable, as_flags, common_type
from trajframe.formats.readers.objects import all_null, nested, null_where
from trajframe.formats.readers.raw import LINE
from trajframe.table.flags import ends_episode
from trajframe.table.schema import COLUMNS

_WHOLE_ROLES = ("step", "iteration", "global_step")

_Locator: TypeAlias = Callable[[int], Place]


def role_column(role: str) -> str:
    """The name of a role's column on the way to the steps table. Those that it does not have are kept from users'."""
    return role if role in COLUMNS else f"__{role}"


class RoleParser:
    """Gives each role's column the same type and shape in every chunk of some `tables`."""

    def __init__(self, roles: Roles, tables: Sequence[TypedTable]) -> None:
        self.roles, self._is_exact, self._shapes = roles, bool(tables[0].raw.infos), dict[str, tuple[int, ...]]()
        self._is_whole = cache(lambda name: all(table.is_whole(name) for table in tables))
        self.schema: dict[str, pl.DataType] = {}
        for name in dict.fromkeys(name for table in tables for name in table.schema):
            having = [table for table in tables if name in table.schema]
            types = {table.schema[name] for table in [t for t in having if name not in t.blank] or having}
            self.schema[name] = common_type(types, f"{having[0].raw.origin} and the files beside it: {name}")

    def extra_columns(self) -> list[str]:
        """The columns that are kept beside the format's own: those without a role, a lane and a probability."""
        used = {name for role, match in self.roles.items() if role not in ("lane", "prob") for name in match.columns}
        return [name for name in self.schema if name not in used]

    def meanings(self) -> Roles:
        """The roles, and the flags that `parsed` works out from `not_done` and `final_row`."""
        roles = dict(self.roles)
        if "not_done" in roles:
            roles.setdefault("terminated" if "done" in roles else "done", roles["not_done"])
        if "final_row" in roles and "done" not in roles:
            roles.setdefault("truncated", roles["final_row"])
        return roles

    def parsed(
        self, chunk: pl.DataFrame, table: TypedTable, roles: Collection[str], extra_columns: Mapping[str, str]
    ) -> pl.DataFrame:
        """LINE, the columns of `roles`, and the `extra_columns` under their aliases, without the padding."""
        for role in self.roles.keys() & {"valid", "padding"}:
            chunk = chunk.filter(self._column(role, chunk, table) == (role == "valid"))
        columns = [self._column(role, chunk, table).alias(role_column(role)) for role in roles]
        columns += [own.alias(extra_columns[own.name]) for own in table.columns(chunk, extra_columns, self.schema)]
        rows = pl.DataFrame([chunk[LINE], *columns])
        for role in (role for role in self.meanings() if role not in self.roles):
            if role == "truncated":
                flag = pl.col(role_column("final_row")) & ~ends_episode(rows.schema)
            else:
                flag = ~pl.col(role_column("not_done"))
            rows = rows.with_columns(flag.alias(role))
        return rows

    def _column(self, role: str, chunk: pl.DataFrame, table: TypedTable) -> pl.Series:
        def place(row: int) -> Place:
            return table.raw.place(chunk[LINE][row])

        match = self.roles[role]
        for name in () if role in (*FLAG_ROLES, *LABEL_ROLES) else table.spellings.keys() & match.columns:
            if misfit := table.spellings[name].misfit():
                raise BadCell(misfit.place, role, name, f"is {shown(misfit.cell)}{_hint(misfit.cell)}")
        columns = table.columns(chunk, match.columns, self.schema)
        if role in SPACE_ROLES and match.form != "entries":
            return self._space(role, match, columns, place)
        columns = [_scalar(role, column, place) for column in columns]
        if role in FLAG_ROLES:
            return _flags(role, columns[0], place)
        if role in LABEL_ROLES:
            labels = [self._labels(role, column, place) for column in columns]
            return pl.DataFrame(labels).to_struct() if labels[1:] else labels[0]
        if role in SPACE_ROLES and any(map(table.has_words, match.columns)):
            return nested([([str(index)], column) for index, column in enumerate(columns)])
        columns = [_numeric(role, column, place) for column in columns]
        return _gathered(role, columns, place) if role in SPACE_ROLES else _numbers(role, columns[0], place)

    def _labels(self, role: str, column: pl.Series, place: _Locator) -> pl.Series:
        if role != "env" and column.has_nulls():
            raise BadCell(place(column.is_null().arg_true()[0]), role, column.name, "is empty")
        return column.cast(pl.Int64 if role in ("episode", "lane") and self._is_whole(column.name) else pl.String)

    def _space(self, role: str, match: RoleColumns, columns: list[pl.Series], place: _Locator) -> pl.Series:
        values = [self._shaped(role, column, column.name, place) for column in columns]
        if match.form == "fields":
            paths = (name[len(match.stem) + 1 :].split("/") for name in match.columns)
            return nested(list(zip(paths, values, strict=True)))
        is_choice = role == "action" and not self._is_exact and self._is_whole(match.columns[0])
        return values[0].cast(pl.Int64) if is_choice else values[0]

    def _shaped(self, role: str, column: pl.Series, name: str, place: _Locator) -> pl.Series:
        """Lists of one length as an Array. `final_state` is to be flat anyway."""
        if role == "final_state" or self._is_exact:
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
    if (flags := as_flags(column)).has_nulls():
        row = flags.is_null().arg_true()[0]
        raise BadCell(place(row), role, column.name, f"is {shown(column[row])}, not true, false, 1 or 0")
    return flags


def _numeric(role: str, column: pl.Series, place: _Locator) -> pl.Series:
    """Text that is left by now is codes such as 007, or words."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column
    numbers = column.cast(pl.String, strict=False).cast(pl.Float64, strict=False)
    if (row := (numbers.is_null() & column.is_not_null()).index_of(True)) is not None:
        raise BadCell(place(row), role, column.name, f"is {shown(column[row])}, not a number")
    return numbers


def _numbers(role: str, column: pl.Series, place: _Locator) -> pl.Series:
    if role not in _WHOLE_ROLES:
        return column.cast(pl.Float64 if role in ("reward", "prob") else pl.Float32)
    whole = column.cast(pl.Int32 if role == "iteration" else pl.Int64, strict=False)
    if (faults := whole.ne_missing(column) | (whole < 0)).any():
        row = faults.arg_true()[0]
        raise BadCell(place(row), role, column.name, f"is {shown(column[row])}, not a count")
    return whole


def _gathered(role: str, entries: list[pl.Series], place: _Locator) -> pl.Series:
    """The entries as one Array, which is null where all of them are."""
    dtype = common_type({entry.dtype for entry in entries}, role)
    frame = pl.DataFrame([entry.cast(dtype).alias(str(index)) for index, entry in enumerate(entries)])
    gathered = frame.select(pl.concat_arr(pl.all())).to_series()
    if not any(entry.has_nulls() for entry in entries):
        return gathered
    absent = all_null(frame)
    for entry in entries:
        if (row := (entry.is_null() & ~absent).index_of(True)) is not None:
            raise BadCell(place(row), role, entry.name, "is empty")
    return null_where(absent, gathered)
