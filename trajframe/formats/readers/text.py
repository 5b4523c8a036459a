"""Reading a text file as UTF-8, in lines or in blocks of whole lines."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from trajframe.formats import limits
from trajframe.formats.errors import reading

# Judging text by its looks takes some valid UTF-8 for Windows-1252.
_WHATEVER_IT_LOOKS_LIKE: dict[str, Any] = {"steps": 1, "chunk_size": 8, "threshold": 99, "language_threshold": 99}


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
        encoding = _encoding(sample)
        file.seek(0)
        yield Text(path, file if encoding == "utf-8" else io.TextIOWrapper(file, encoding, newline=""))


def _encoding(sample: bytes) -> str:
    """Unicode or Windows-1252. The sample may stop within a character of UTF-16 or UTF-32, which zeros complete."""
    unicode, whole = json.detect_encoding(sample), sample + bytes(-len(sample) % 4)
    choices = [unicode.removesuffix("-sig"), "cp1252"]
    best = from_bytes(whole, cp_isolation=choices, **_WHATEVER_IT_LOOKS_LIKE).best()
    return "cp1252" if best and best.encoding == "cp1252" else unicode
