"""The values of flags as people type them, on the command line or in a suite's file."""

import ast
import re
from decimal import Decimal

from trajframe.errors import TrajframeError, option


def whole_number(text: str) -> int:
    """A whole number as people type it: 1000000, 1_000_000, 1,000,000, 1e6, 200k or 1M."""
    digits = re.sub(r",(?=\d{3}(?!\d))", "", str(text))
    factor = {"k": 10**3, "m": 10**6}.get(digits[-1:].lower(), 1)
    try:
        number = Decimal(digits[:-1] if factor > 1 else digits) * factor
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    except ArithmeticError:
        pass
    raise TrajframeError(f"{text!r} is not a whole number such as 50000, 200k or 1e6.")


def pairs(keyword: str, entries: list[str]) -> dict[str, str]:
    """Repeated KEY=VALUE options as a dict of text."""
    parsed = {}
    for entry in entries:
        key, equals, value = entry.partition("=")
        if not key or not equals:
            raise TrajframeError(f"{option(keyword)} takes KEY=VALUE, not {entry!r}.")
        parsed[key] = value
    return parsed


def typed_pairs(keyword: str, entries: list[str]) -> dict[str, object]:
    """Like `pairs`, with numbers, true, false, none, lists and tuples read as such."""
    return {key: literal(text) for key, text in pairs(keyword, entries).items()}


def literal(text: str) -> object:
    words = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf"), "-inf": float("-inf")}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def listed_names(_keyword: str, text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
