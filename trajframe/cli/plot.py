"""`trajframe plot`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result

EXAMPLE = "trajframe plot runs --out report.html"
_CHARTS = "learning-curve (the default for an image), diagnostics, returns, value, visitation or episode."


@passes_on(
    **titled(
        "What is drawn",
        chart=Option(str, _CHARTS, metavar="NAME"),
        by=Option(str, "What runs are grouped by: run, algo, a tag, ... Default: group.", metavar="KEY"),
        episode=Option(int, "The episode to draw. Default: the latest complete one."),
        metrics=Option(list[str], "A metric for the diagnostics chart; repeatable.", "--metric", metavar="NAME"),
        last=Option(int, "How many of a run's last episodes the report compares. Default: 100."),
    ),
    **titled(
        "Appearance",
        width=Option(int, "The width of each panel.", metavar="PIXELS"),
        height=Option(int, "The height of each panel, or of a stack of them.", metavar="PIXELS"),
        heading=Option(bool, "Whether a chart has its title and remarks. Default: True.", "--heading/--no-heading"),
    ),
    **options.CHOOSING,
    **options.READING,
)
def command(
    source: SourceArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf for one chart; .html for the report.")
    ],
    *,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Draw a chart, or write a report that opens offline."""
    from trajframe.plot import save

    path = save(source, out, **keywords)
    if as_json:
        print_json({"out": path})
    else:
        print_result(path)
