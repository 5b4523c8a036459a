"""Limits on other tools' files. Each is far above what real ones need, and is checked before the memory is taken."""

from pathlib import Path

from trajframe.formats.errors import SourceError
from trajframe.table.schema import MAX_NESTING as MAX_NESTING

MAX_COLUMNS = 50_000
MAX_ROW_BYTES = 256 * 2**20
MAX_EXPANSION = 1000
CHUNK_BYTES = 8 * 2**20


def check_columns(count: int, where: object) -> None:
    if count > MAX_COLUMNS:
        raise SourceError(f"{where} has more than {MAX_COLUMNS:,} columns", "Keep wide values as lists or arrays.")


def check_nesting(depth: int, where: object) -> None:
    if depth > MAX_NESTING:
        raise SourceError(f"{where} is nested more than {MAX_NESTING} deep", "Flatten it, or leave it out.")


def check_row(size: int, where: object) -> None:
    if size > MAX_ROW_BYTES:
        raise SourceError(f"{where} takes more than {MAX_ROW_BYTES // 2**20} MB", "Split it, or leave it out.")


def check_expansion(size: int, path: Path) -> None:
    if size > max(2**30, MAX_EXPANSION * path.stat().st_size):
        raise SourceError(
            f"{path} claims to hold {size / 2**30:,.1f} GB, over {MAX_EXPANSION:,} times its own size",
            "If that is right, save it again with less compression.",
        )
