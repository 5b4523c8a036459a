"""`trajframe plot`."""

from pathlib import Path
from typing import Annotated

import typer

from trajframe.cli.describe import Envs, Runs
from trajframe.cli.options import Columns, Json, Source, TimeLimit, pairs
from trajframe.cli.output import print_json

_CHARTS = "learning-curve (the default for an image), diagnostics, returns, value, visitation or episode."


def command(
    source: Source,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png or .svg for one chart; a .html for all of them.")],
    chart: Annotated[str | None, typer.Option(metavar="NAME", help=_CHARTS)] = None,
    by: Annotated[str, typer.Option(metavar="KEY", help="What runs are grouped by: run, algo, a tag, ...")] = "group",
    run: Runs = None,
    env: Envs = None,
    episode: Annotated[int | None, typer.Option(help="The episode to draw. Default: the latest complete one.")] = None,
    columns: Columns = None,
    time_limit: TimeLimit = None,
    json: Json = False,
) -> None:
    """Draw a chart, or write a report that opens offline."""
    from trajframe.plot import save

    named = pairs("--column", columns)
    path = save(
        source, out, chart=chart, by=by, run=run, env=env, episode=episode, columns=named, time_limit=time_limit
    )
    if json:
        print_json({"out": path})
    else:
        print(path)
