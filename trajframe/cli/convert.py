"""`trajframe convert`."""

import textwrap
from functools import partial
from typing import Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result
from trajframe.errors import counted

EXAMPLE = "trajframe convert runs/untrained --out steps.csv"


def _list_layouts(is_asked: bool) -> None:
    if is_asked:
        from trajframe.formats.layouts.known import NAMES, statement

        indented = partial(textwrap.fill, width=80, initial_indent="  ", subsequent_indent="  ")
        print_result(*(f"{name}\n{indented(statement(name))}" for name in sorted(NAMES)))
        raise typer.Exit


@passes_on(
    **titled(
        "Output",
        to=Option(str, "The format. Default: by --out's suffix, else parquet.", metavar="parquet|csv|npz|minari"),
    ),
    **options.READING,
    **options.CHOOSING,
    **options.LABELS
    | titled("Labels", name=Option(str, "The run's name. Default: the source's.", "--name", metavar="NAME")),
)
def command(
    source: SourceArgument,
    out: Annotated[str, typer.Option(metavar="PATH", help="A folder of runs; or the file or dataset to export.")],
    list_layouts: Annotated[
        bool, typer.Option("--list-layouts", help="List the known layouts.", callback=_list_layouts, is_eager=True)
    ] = False,
    *,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Store other tools' files as runs, or export to CSV, npz or Minari."""
    from trajframe.jobs.convert import convert, run_conversion

    done = run_conversion(source, out, **(convert.__kwdefaults__ or {}) | keywords)
    if as_json:
        print_json(done._asdict())
    else:
        runs = f" of {len(done.runs):,} runs" if len(done.runs) > 1 else ""
        print_result(f"{done.steps:,} steps in {counted(done.episodes, 'episode')}{runs}: {done.path}")
