"""Reading a text file as UTF-8, in lines or in blocks of whole lines."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import chardet

from trajframe.formats import limits
from trajframe.formats.errors import reading

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@dataclass(frozen=True)
class Text:
    path: Path
    file: IO[Any] | gzip.GzipFile

    def blocks(self, size: int) -> Iterator[bytes]:
        """`size` characters and the rest of their line; so with 0, a line."""
        while block := self.file.read(size) + self.file.readline(limits.MAX_ROW_BYTES + 1):
            limits.check_row(len(block) - size, f"a line of {self.path}")
            limits.check_expansion(getattr(self.file, "buffer", self.file).tell(), self.path)
            yield block.encode() if isinstance(block, str) else block


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    with reading(path, "text", zlib.error), (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        # Plain ASCII says nothing of the encoding, so the sample is the first block that has anything else.
        sample = next((block for block in Text(path, file).blocks(2**17) if not block.isascii() or 0 in block), b"")
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        file.seek(0)
        yield Text(path, file if encoding == "utf-8" else io.TextIOWrapper(file, encoding, newline=""))
