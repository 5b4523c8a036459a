"""Options that several commands share."""

import ast
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from trajframe.errors import TrajframeError

Source = Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Folders, files or globs of rollouts.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder that holds runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Seed = Annotated[int, typer.Option(help="The same seed and arguments give the same result.")]
Name = Annotated[str | None, typer.Option(help="The run's name. Default: <env>-s<seed>-<random hex>.")]
Group = Annotated[str | None, typer.Option(help="A label for runs that differ only by seed.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A label for the run; repeatable.")]
Workers = Annotated[int | None, typer.Option(help="Worker count. Default: the cores, where that pays.")]
Backend = Annotated[str, typer.Option(metavar="process|ray|mpi", help="What runs the workers.")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster to join.")]
SharedDisk = Annotated[bool, typer.Option("--shared-disk", help="Workers write their own files into --out.")]
Env = Annotated[str, typer.Option(metavar="ID", help="A Gymnasium id, or module:Id for your own environment.")]
EnvArgs = Annotated[
    list[str] | None, typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for gymnasium.make; repeatable.")
]
MaxEpisodeSteps = Annotated[int | None, typer.Option(help="The time limit. Default: the environment's, else 10,000.")]
Lanes = Annotated[int | None, typer.Option(help="Environments stepped side by side.")]
BlockLanes = Annotated[int | None, typer.Option(help="Lanes in a block. A worker takes whole blocks.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="STANDARD=THEIRS", help="Which of a file's columns is which; repeatable."),
]
TimeLimit = Annotated[int | None, typer.Option(help="In a file that does not say: episodes this long were truncated.")]


def count(text: str) -> int:
    """A whole number as people type it: 1000000, 1_000_000, 1,000,000, 1e6, 200k or 1M."""
    digits = re.sub(r",(?=\d{3}(?!\d))", "", str(text))
    factor = {"k": 10**3, "m": 10**6}.get(digits[-1:].lower(), 1)
    try:
        number = Decimal(digits[:-1] if factor > 1 else digits) * factor
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    except ArithmeticError:
        pass
    raise typer.BadParameter(f"{text!r} is not a whole number such as 50000, 200k or 1e6.")


def pairs(option: str, entries: list[str] | None) -> dict[str, str]:
    """Repeated KEY=VALUE options as a dict of text."""
    parsed = {}
    for entry in entries or ():
        key, equals, value = entry.partition("=")
        if not key or not equals:
            raise TrajframeError(f"{option} takes KEY=VALUE, not {entry!r}.")
        parsed[key] = value
    return parsed


def typed_pairs(option: str, entries: list[str] | None) -> dict[str, Any]:
    """Like `pairs`, with numbers, true, false, none, lists and tuples read as such."""
    return {key: _literal(text) for key, text in pairs(option, entries).items()}


def _literal(text: str) -> Any:
    words = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf"), "-inf": float("-inf")}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
