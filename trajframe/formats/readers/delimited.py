"""CSV and TSV, as people and their programs save them."""

import _csv
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.csv

from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, Place, SourceError
from trajframe.formats.names import ColumnNames, role_of
from trajframe.formats.readers.column_types import as_text
from trajframe.formats.readers.raw import LINE, RawTable
from trajframe.formats.readers.text import each_line, find_encoding, is_remark, open_text, read_block

SEPARATORS = (",", "\t", ";", "|", " ")
HEADER_WITHIN = 100


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]


def read_delimited(path: Path, columns: ColumnNames) -> RawTable:
    encoding = find_encoding(path)
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    with open_text(path, encoding) as file:
        given = {part.strip().casefold() for name in columns.values() for part in str(name).split(",")}
        header = _find_header(each_line(file, path), given, path)
    limits.check_columns(len(header.cells), path)
    names = _names(header, path)

    def chunks() -> Iterator[pl.DataFrame]:
        with open_text(path, encoding) as file:
            line = 1 + sum(1 for _ in islice(each_line(file, path), header.line))
            while block := read_block(file, path):
                rows, line = _quickly(block, line, header) or _carefully(
                    block, each_line(file, path), line, header, path
                )
                yield _without_fillers(rows, header).rename(dict(zip(rows.columns, [*names, LINE], strict=True)))

    return RawTable(path, chunks, unit="line", decimal_comma=header.separator == ";")


def _rows(lines: Iterable[str], separator: str, *, strict: bool = False) -> "_csv.Reader":
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(lines: Iterable[str], given: set[str], path: Path) -> Header:
    """The line, among the first, and the separator that give the most names that are known."""
    best, best_score = None, (-1, False, 0)
    size = 0
    for number, line in enumerate(islice(lines, HEADER_WITHIN), 1):
        text = line.lstrip("#\ufeff")
        for separator in SEPARATORS if text.strip() else ():
            if best_score[0] > 1 and (separator == " " or not re.search(r"[a-df-zA-DF-Z]", text)):
                continue
            cells = [cell.strip() for cell in next(_rows([text], separator), [])[: limits.MAX_COLUMNS + 1]]
            known = {role_of(cell) or cell for cell in cells if role_of(cell) or cell.casefold() in given}
            is_prose = separator == " " and (len(known) < 2 or any(mark in text for mark in ",;\t:"))
            score = (len(known), separator != " ", len(cells))
            if not is_prose and score > best_score:
                best, best_score = Header(number, separator, cells), score
        if (size := size + len(line)) > limits.CHUNK_BYTES:
            break
    if best is None:
        raise NotSteps(f"{path} is empty")
    if not best_score[0] and all(re.fullmatch(r"[-+.,\deE]*", cell) for cell in best.cells):
        raise NotSteps(
            f"{path} has no header", "Add a first line that names the columns, such as state,action,reward,done."
        )
    return best


def _names(header: Header, path: Path) -> list[str]:
    names = [name or "" for name in as_text(pl.Series(header.cells, dtype=pl.String))]
    names = [name or ("" if index == 0 else f"column_{index + 1}") for index, name in enumerate(names)]
    if repeated := [name for name, count in Counter([*names, LINE]).items() if count > 1]:
        place = Place(path, "line", header.line)
        raise SourceError(f"two columns are named {repeated[0]!r}", "Rename or delete one.", place)
    return names


def _quickly(block: str, line: int, header: Header) -> tuple[pl.DataFrame, int] | None:
    """The rows of a block in which each line is one, and the number of the line after it. None for any other block."""
    if header.separator == " " or block.count('"') % 2 or f'{header.separator} "' in block or "#" in block:
        return None
    names, data = [str(index) for index in range(len(header.cells))], block.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowException:
        return None
    lines = data.count(b"\n") + (block[-1] != "\n")
    if table.num_rows != lines:
        return None
    return pl.DataFrame(table).with_columns(pl.int_range(line, line + lines).alias(LINE)), line + lines


def _carefully(block: str, rest: Iterator[str], line: int, header: Header, path: Path) -> tuple[pl.DataFrame, int]:
    """As `_quickly`, for any block. A cell that the block leaves open is finished from `rest`."""
    lines = io.StringIO(block, newline="").readlines()
    reader, rows, numbers = _rows(chain(lines, rest), header.separator, strict=True), [], []
    while (taken := reader.line_num) < len(lines):
        place = Place(path, "line", line + taken)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise SourceError(
                f"a quotation mark is out of place or never closed ({error})", "Fix the line.", place
            ) from error
        if len(cells) != len(header.cells) or lines[taken].startswith("# "):
            if is_remark(lines[taken]) or not "".join(cells).strip():
                continue
            cells = _fitted(cells, header, place)
        rows.append(cells)
        numbers.append(line + taken)
    frame = pl.DataFrame(rows, {str(index): pl.String for index in range(len(header.cells))}, orient="row")
    return frame.with_columns(pl.all().replace("", None), pl.Series(LINE, numbers, pl.Int64)), line + reader.line_num


def _fitted(cells: list[str], header: Header, place: Place) -> list[str]:
    """A row as long as the header: a list that lacks its quotes is one cell, and empty cells at the end are none."""
    pieces: list[list[str]] = []
    depth, width = 0, len(header.cells)
    for cell in cells:
        if depth <= 0:
            pieces.append([])
        pieces[-1].append(cell)
        depth = max(depth, 0) + cell.count("[") + cell.count("(") - cell.count("]") - cell.count(")")
    fitted = [header.separator.join(piece) for piece in pieces] if len(cells) > width else cells
    named = max(index + 1 for index, name in enumerate(header.cells) if name)
    if len(fitted) < named or "".join(fitted[width:]).strip():
        problem = f"{place} has {len(cells):,} cells, but the header on line {header.line} has {width:,}"
        quote = f"Put quotes around a cell with {header.separator!r} in it."
        raise SourceError(problem, "Complete or delete it." if len(cells) < width else quote)
    return (fitted + [""] * width)[:width]


def _without_fillers(rows: pl.DataFrame, header: Header) -> pl.DataFrame:
    """Without empty rows, and the repeats of the header that joining files leaves."""
    cells = {
        str(index): pl.col(str(index)).str.strip_chars(" \t\ufeff").fill_null("") for index in range(len(header.cells))
    }
    suspects = rows.filter(cells["0"].is_in(["", header.cells[0]]))
    if suspects.is_empty():
        return rows
    is_empty = pl.all_horizontal(cell == "" for cell in cells.values())
    is_header = pl.all_horizontal(cell == name for cell, name in zip(cells.values(), header.cells, strict=True))
    return rows.filter(~pl.col(LINE).is_in(suspects.filter(is_empty | is_header)[LINE].implode()))
