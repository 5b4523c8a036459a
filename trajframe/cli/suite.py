"""`trajframe suite`."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, passes_on, titled
from trajframe.cli.output import print_json, print_result, print_status, stopping_politely
from trajframe.errors import TrajframeError, option, printable

EXAMPLE = "trajframe suite tuned --seeds 3 --dry-run"


def _seeds(keyword: str, text: str) -> int | Iterable[int]:
    if re.fullmatch(r"\d{1,30}", text) and int(text):
        return int(text)
    entries = [re.fullmatch(r"(\d{1,30})(?:-(\d{1,30}))?", entry) for entry in text.replace(",", " ").split()]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in entries if each]
    if not (any(ranges) and all(entries)):
        raise TrajframeError(
            f"{option(keyword)} takes a count such as 3, a list such as 0,1,2 or a range such as 5-9, not {text!r}."
        )
    return chain(*ranges)


@passes_on(
    **titled(
        "Which runs",
        only=Option(list[str], "Only the experiments whose names match; repeatable.", metavar="GLOB"),
        seeds=Option(
            str,
            "The seeds: a count from 0, a list such as 0,1,2 or a range such as 5-9.",
            "--seeds",
            metavar="SEEDS",
            convert=_seeds,
        ),
        dry_run=Option(bool, "List the runs, and start none.", "--dry-run"),
    ),
    **titled("Running", out=options.OUT, jobs=Option(int, "Runs at a time. Default: 1.")),
    **titled(
        "Training",
        n_iter=Option(int, "Iterations of each run, in place of the suite's."),
        batch_steps=Option(int, "Steps in a batch, in place of the suite's."),
        store_every=Option(int, "Store every Nth episode; 0 for none."),
    ),
)
def command(
    suite: Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="trpo-gae, tuned, or a file of command lines.")],
    *,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Train a suite of experiments. Run it again to finish what is left. Exits with 1 if any run failed."""
    from trajframe import run_suite

    with stopping_politely():
        results = run_suite(suite, progress=_print_progress, **keywords).to_dicts()
    if as_json:
        print_json(results)
    else:
        _print_table(results)
    if any(row["status"] == "failed" for row in results):
        raise typer.Exit(1)


def _print_progress(row: dict[str, Any], done: int, total: int) -> None:
    print_status(f"{done}/{total} {row['run']}: {row['status']}")


def _print_table(results: list[dict[str, Any]]) -> None:
    formats = {"run": "", "env": "", "status": "", "steps": ",", "mean_return": ".5g", "seconds": ".0f"}
    columns = []
    for name, form in formats.items():
        if any(row[name] is not None for row in results):
            cells = [name, *("-" if row[name] is None else printable(format(row[name], form)) for row in results)]
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if form else cell.ljust(width) for cell in cells])
    for line in zip(*columns, strict=True):
        print_result("  ".join(line).rstrip())
    for row in results:
        if row["error"]:
            print_result(f"\n{row['run']} failed: {row['error']}")
