"""trajframe convert"""

from pathlib import Path
from typing import Annotated

import typer

from trajframe.cli import options
from trajframe.cli.output import print_json


def command(
    source: options.Source,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A folder of runs; or the file or dataset to export.")],
    to: Annotated[
        str | None, typer.Option(metavar="parquet|csv|npz|minari", help="Default: by --out's suffix, else parquet.")
    ] = None,
    columns: options.Columns = None,
    time_limit: options.TimeLimit = None,
    run: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this run; repeatable.")] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this environment's runs; repeatable.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: the source's.")] = None,
    group: options.Group = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """Store other tools' files as runs, or export to CSV, npz or Minari."""
    from trajframe.jobs.convert import run_conversion

    done = run_conversion(
        source,
        out,
        to=to,
        columns=options.pairs("--column", columns),
        time_limit=time_limit,
        run=run or None,
        env=env or None,
        name=name,
        group=group,
        tags=options.pairs("--tag", tags),
    )
    if as_json:
        print_json(done._asdict())
    else:
        runs = f" of {len(done.runs):,} runs" if len(done.runs) > 1 else ""
        print(f"{done.steps:,} steps in {done.episodes:,} episodes{runs}: {done.path}")
