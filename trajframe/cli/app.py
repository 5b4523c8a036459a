"""The `trajframe` command: its subcommands, and how errors and warnings reach the terminal."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import trajframe
from trajframe.cli.loading import LazyCommands
from trajframe.cli.output import print_result, print_status, spell_out_missing_letters
from trajframe.errors import TrajframeError, TrajframeNote, TrajframeWarning, use_flags

COMMANDS = (
    "collect",
    "train",
    "evaluate",
    "estimate",
    "replay",
    "advantages",
    "describe",
    "compare",
    "check",
    "plot",
    "convert",
    "imitate",
    "suite",
)


class _LazyGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = LazyCommands(COMMANDS)  # type: ignore[assignment]


app = typer.Typer(
    cls=_LazyGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        print_result(f"trajframe {trajframe.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The dataframe toolkit for reinforcement-learning experience.

    `trajframe COMMAND --help` ends with an example. Those of collect and train make the runs that the others read.
    """
    assert isinstance(context.command, TyperGroup) and context.invoked_subcommand
    # A command's parameters are named as its function's keywords.
    parameters = context.command.commands[context.invoked_subcommand].params
    use_flags({each.name: each.opts[0] for each in parameters if each.name and each.param_type_name == "option"})


def _show_warnings_as_lines() -> None:
    said: set[str] = set()
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
        if not issubclass(category, TrajframeNote | TrajframeWarning):
            show_others(message, category, filename, lineno)
        elif str(message) not in said:
            said.add(str(message))
            print_status(f"{'note' if issubclass(category, TrajframeNote) else 'warning'}: {message}")

    warnings.showwarning = show  # type: ignore[assignment]


def run(arguments: Sequence[str] | None = None) -> None:
    """Run one command line, and exit with its status."""
    spell_out_missing_letters()
    _show_warnings_as_lines()
    # As under `python -m`, so that `--env module:Id` finds a module in the working folder; last, so that it hides none.
    sys.path.append(os.curdir)
    try:
        app(arguments, prog_name="trajframe")
    except TrajframeError as error:
        print_status(f"error: {error}")
        sys.exit(2)


def main() -> None:
    # Importing numba makes many lasting objects, which the collector would walk over and over, and again at exit.
    gc.set_threshold(50_000)
    # Before macOS 15 only this limits Apple's BLAS, and only if it is set before NumPy is loaded.
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")
    try:
        run()
    finally:
        gc.freeze()
