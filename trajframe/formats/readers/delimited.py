"""CSV and TSV, as people and programs save them. The head shows the dialect and the types; polars does the rest."""

import _csv
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, Place, SourceError, column_option
from trajframe.formats.names import Options, role_of, roles_of
from trajframe.formats.readers.column_types import as_text, plain_types
from trajframe.formats.readers.raw import LINE, Raw
from trajframe.formats.readers.text import Text, open_text
from trajframe.formats.spool import Spool

SEPARATORS = (",", "\t", ";", "|", " ")
HEAD_LINES = 100
_NUMBER = re.compile(r"[-+]?[.,]?\d[-+.,\deE]*")


@dataclass(frozen=True)
class Dialect:
    """`cells` are the header's, which ends on `line`. A file without one has column_1 and so on."""

    line: int
    separator: str
    cells: list[str]
    has_comments: bool = True

    def heads(self, cells: list[str], separator: str) -> bool:
        """Whether `cells` are plainly a row of data under this header, whatever roles their words may sound like."""
        if (separator, len(cells)) != (self.separator, len(self.cells)) or 2 * self.cells.count("") >= len(self.cells):
            return False  # a line that is mostly empty is a title
        numbers = (cell for cell in cells if _NUMBER.fullmatch(cell))
        return any(islice(numbers, self._numbers, None))

    @cached_property
    def _numbers(self) -> int:
        return sum(bool(_NUMBER.fullmatch(cell)) for cell in self.cells)


def read_delimited(path: Path, options: Options, spool: Spool) -> Raw:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    with open_text(path) as text:
        head = b"".join(islice(text.blocks(0), HEAD_LINES)).splitlines(keepends=True)
        dialect = _dialect([line.decode() for line in head[:HEAD_LINES]], options, path)
        names = _names(dialect, path)
        options = options.with_positions_in(names)
        blocks = chain([b"".join(head[dialect.line :])], text.blocks(limits.CHUNK_BYTES))
        chunks = spool.keep(_chunks(blocks, text, dialect, roles_of(names, options.columns)))
    return Raw(path, options, chunks=chunks, unit="line", decimal_comma=dialect.separator == ";")


def _chunks(
    blocks: Iterable[bytes], text: Text, dialect: Dialect, roles: Mapping[str, str | None]
) -> Iterator[pl.DataFrame]:
    types = untyped = pl.Schema({str(index): pl.String for index in range(len(roles))})
    line, rows = dialect.line + 1, pl.DataFrame()
    for block in filter(None, blocks):
        if rows.height and rows.dtypes[:-1] == untyped.dtypes():  # after the head, or a block that belies its types
            types = pl.Schema(zip(untyped, plain_types(rows.get_columns()[:-1], roles.values()), strict=True))
        parsed = _quickly(block, line, dialect, types) or _quickly(block, line, dialect, untyped)
        rows, line = parsed or _carefully(block, line, dialect, text)
        rows = _without_fillers(rows, dialect)
        yield rows.rename(dict(zip(untyped, roles, strict=True)))


def _names(dialect: Dialect, path: Path) -> list[str]:
    limits.check_columns(len(dialect.cells), path)
    cells = as_text(pl.Series(dialect.cells, dtype=pl.String))
    names = [name or ("" if index == 0 else f"column_{index + 1}") for index, name in enumerate(cells)]
    if repeated := [name for name, count in Counter([*names, LINE]).items() if count > 1]:
        place = Place(path, "line", dialect.line)
        raise SourceError(f"two columns are named {repeated[0]!r}", "Rename or delete one.", place)
    return names


def _rows(lines: Iterable[str], separator: str, *, strict: bool = False) -> "_csv.Reader":
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _dialect(head: list[str], options: Options, path: Path) -> Dialect:
    """The line and the separator that give the most names that are known."""
    given = {name.casefold() for name in options.given_names() if not _NUMBER.fullmatch(name)}
    best, best_score = None, (-1, False, 0)
    for number, line in enumerate(head, 1):
        text = line.lstrip("#\ufeff")
        for separator in SEPARATORS if text.strip() else ():
            if best_score[0] > 1 and (separator == " " or not re.search(r"[a-df-zA-DF-Z]", text)):
                continue
            reader = _rows([text, *head[number:]], separator)  # a quoted name may hold a line break
            cells = [cell.strip() for cell in next(reader, [])[: limits.MAX_COLUMNS + 1]]
            if best and best.heads(cells, separator):
                continue
            roles = {cell: role_of(cell[:300]) for cell in cells}  # with the wrong separator, a cell is a whole line
            known = {role or cell for cell, role in roles.items() if role or cell.casefold() in given}
            is_words = len(known) < 2 and not all(map(_NUMBER.fullmatch, cells))
            is_prose = separator == " " and (is_words or any(mark in text for mark in ",;\t:"))
            if not is_prose and (score := (len(known), separator != " " and len(cells) > 1, len(cells))) > best_score:
                best, best_score = Dialect(number + reader.line_num - 1, separator, cells), score
    if best is None:
        raise NotSteps(f"{path} is empty")
    is_pandas = list(filter(None, best.cells)) == [str(index) for index in range(len(best.cells) - (not best.cells[0]))]
    if any(map(_NUMBER.fullmatch, best.cells)) and not is_pandas and (options.has_positions or not best_score[0]):
        if not (options.has_positions or "column_" in "".join(given)):
            example = f"{column_option('reward', '2')} or {column_option('state', '0:2')}"
            raise NotSteps(f"{path} has no header", f"Name its columns by position, from 0, as in {example}.")
        above = next(number for number, line in enumerate([*head, "0"]) if re.search(r"^[^#]*\d", line))
        best = Dialect(above, best.separator, [f"column_{index + 1}" for index in range(len(best.cells))])
    # Where the first column holds text, "# 1" may be a value.
    has_comments = any(re.match(r"""\s*["'[(]*[-+−.]?\d""", line) for line in head[best.line :])
    return replace(best, has_comments=has_comments)


def _quickly(block: bytes, line: int, dialect: Dialect, types: pl.Schema) -> tuple[pl.DataFrame, int] | None:
    """The rows of a block in which each line is one, and the number of the line after it. None for any other block."""
    separator = dialect.separator
    if separator == " " or (b'"' in block and (block.count(b'"') % 2 or f'{separator} "'.encode() in block)):
        return None
    try:
        rows = pl.read_csv(block, has_header=False, schema=types, separator=separator, null_values=[""])
    except pl.exceptions.PolarsError:
        return None
    if rows.height != 1 + np.count_nonzero(np.frombuffer(block, np.uint8)[:-1] == ord("\n")):
        return None
    if rows[:, -1].has_nulls():  # as polars makes of a row that is cut short
        quoted = sum(text.str.count_matches(separator, literal=True).sum() for text in rows if text.dtype == pl.String)
        if block.count(separator.encode()) - quoted != rows.height * (rows.width - 1):
            return None
    return rows.with_columns(pl.Series(LINE, np.arange(line, line + rows.height, dtype=np.int64))), line + rows.height


def _carefully(block: bytes, line: int, dialect: Dialect, text: Text) -> tuple[pl.DataFrame, int]:
    """As `_quickly`, for any block, and all as text. A cell that the block leaves open is finished from the file."""
    lines, rows, numbers = io.StringIO(block.decode(), newline="").readlines(), [], []
    reader = _rows(chain(lines, map(bytes.decode, text.blocks(0))), dialect.separator, strict=True)
    while (taken := reader.line_num) < len(lines):
        place = Place(text.path, "line", line + taken)
        try:
            cells = next(reader)
        except csv.Error as error:
            problem = f"a quotation mark is out of place or never closed ({error})"
            raise SourceError(problem, "Fix the line.", place) from error
        if len(cells) != len(dialect.cells) or (dialect.separator == " " and cells[0] == "#"):
            if lines[taken].lstrip().startswith(("#", "//", "```")) or not "".join(cells).strip():
                continue
            cells = _fitted(cells, dialect, place)
        rows.append(cells)
        numbers.append(line + taken)
    frame = pl.DataFrame(rows, {str(index): pl.String for index in range(len(dialect.cells))}, orient="row")
    return frame.with_columns(pl.all().replace("", None), pl.Series(LINE, numbers, pl.Int64)), line + reader.line_num


def _fitted(cells: list[str], dialect: Dialect, place: Place) -> list[str]:
    """A row as long as the header: a list that lacks its quotes is one cell, and empty cells at the end are none."""
    pieces: list[list[str]] = []
    depth, width = 0, len(dialect.cells)
    for cell in cells:
        if depth <= 0:
            pieces.append([])
        pieces[-1].append(cell)
        depth = max(depth, 0) + cell.count("[") + cell.count("(") - cell.count("]") - cell.count(")")
    fitted = [dialect.separator.join(piece) for piece in pieces] if len(cells) > width else cells
    named = max(index + 1 for index, name in enumerate(dialect.cells) if name)
    if len(fitted) < named or "".join(fitted[width:]).strip():
        quote = f"Put quotes around a cell with {dialect.separator!r} in it."
        problem = f"{place} has {len(cells):,} cells, but the table has {width:,} columns"
        raise SourceError(problem, "Complete or delete it." if len(cells) < width else quote)
    return (fitted + [""] * width)[:width]


def _without_fillers(rows: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """Without comments, empty rows, and the repeats of the header that joining files leaves."""
    if rows["0"].dtype != pl.String and not rows["0"].has_nulls():
        return rows

    def cell(index: int) -> pl.Expr:
        return pl.col(str(index)).cast(pl.String).str.strip_chars(" \t\ufeff").fill_null("")

    is_comment = cell(0).str.starts_with("# ") & dialect.has_comments
    if (suspects := rows.filter(cell(0).is_in(["", dialect.cells[0]]) | is_comment)).is_empty():
        return rows
    is_empty = pl.all_horizontal(cell(index) == "" for index in range(len(dialect.cells)))
    is_header = pl.all_horizontal(cell(index) == name for index, name in enumerate(dialect.cells))
    return rows.filter(~pl.col(LINE).is_in(suspects.filter(is_comment | is_empty | is_header)[LINE].implode()))
