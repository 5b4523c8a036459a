"""Options that several commands share."""

import ast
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
