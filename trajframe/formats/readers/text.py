"""Opening text in whichever encoding it was saved, and reading it in blocks of whole lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from trajframe.errors import note
from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, reading

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with (
        reading(path, "text", zlib.error),
        gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file,
    ):
        yield file  # type: ignore[misc]


def find_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        head = file.read(4096)
        if marked := [encoding for mark, encoding in _MARKS.items() if head.startswith(mark)]:
            return marked[0]
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 > 10 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        if sum(byte < 9 or 14 <= byte < 27 for byte in head) > 2 + len(head) / 100:
            raise NotSteps(f"{path} is not text", "Give a table, or a file in one of the formats that trajframe reads.")
        decoder, size = codecs.getincrementaldecoder("utf-8")(), 0
        try:
            while head:
                limits.check_expansion(size := size + len(decoder.decode(head)), path)
                head = file.read(2**20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            note(f"{path} is not UTF-8, and is read as Windows-1252. If its text looks wrong, save it as UTF-8.")
            return "cp1252"
    return "utf-8"


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding, newline="")


def each_line(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(limits.MAX_ROW_BYTES + 1):
        limits.check_row(len(line), f"a line of {path}")
        yield line


def read_block(file: TextIO, path: Path) -> str:
    return file.read(limits.CHUNK_BYTES) + next(each_line(file, path), "")


def is_remark(line: str) -> bool:
    """A comment, or the fence around text that was copied from a page."""
    return line.lstrip().startswith(("#", "//", "```"))
