"""`trajframe suite`."""

import re
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from trajframe.cli import options as o
from trajframe.cli.output import print_json, stopping_politely
from trajframe.errors import TrajframeError


def command(
    suite: Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="trpo-gae, tuned, or a file of command lines.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder that holds runs.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Choose experiments; repeatable.")] = None,
    seeds: Annotated[str | None, typer.Option(metavar="N|A,B|A-B", help="A count from 0, a list or a range.")] = None,
    jobs: Annotated[int, typer.Option(help="Runs at a time.")] = 1,
    n_iter: Annotated[int | None, typer.Option(help="Iterations of each run, in place of the suite's.")] = None,
    batch_steps: Annotated[int | None, typer.Option(help="Steps in a batch, in place of the suite's.")] = None,
    store_every: Annotated[int | None, typer.Option(help="Store every Nth episode; 0 for none.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and start none.")] = False,
    json: o.Json = False,
) -> None:
    """Train a suite of experiments. Run it again to finish what is left. Exits with 1 if any run failed."""
    from trajframe.jobs.suite.running import run_suite

    with stopping_politely():
        results = run_suite(
            suite,
            out,
            only=only,
            seeds=_seeds(seeds),
            jobs=jobs,
            n_iter=n_iter,
            batch_steps=batch_steps,
            store_every=store_every,
            dry_run=dry_run,
            progress=lambda row, done, total: print(f"{done}/{total} {row['run']}: {row['status']}", file=sys.stderr),
        ).to_dicts()
    if json:
        print_json(results)
    else:
        _print_table(results)
    if any(row["status"] == "failed" for row in results):
        raise typer.Exit(1)


def _seeds(text: str | None) -> int | Iterable[int] | None:
    if text is None:
        return None
    if re.fullmatch(r"\d{1,30}", text) and int(text):
        return int(text)
    entries = [re.fullmatch(r"(\d{1,30})(?:-(\d{1,30}))?", entry) for entry in text.replace(",", " ").split()]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in entries if each]
    if not (any(ranges) and all(entries)):
        raise TrajframeError(
            f"--seeds takes a count such as 3, a list such as 0,1,2 or a range such as 5-9, not {text!r}."
        )
    return chain(*ranges)


def _print_table(results: list[dict[str, Any]]) -> None:
    formats = {"run": "", "env": "", "status": "", "steps": ",", "mean_return": ".5g", "seconds": ".0f"}
    columns = []
    for name, form in formats.items():
        if any(row[name] is not None for row in results):
            cells = [name, *("-" if row[name] is None else format(row[name], form) for row in results)]
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if form else cell.ljust(width) for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())
    for row in results:
        if row["error"]:
            print(f"\n{row['run']} failed: {row['error']}")
