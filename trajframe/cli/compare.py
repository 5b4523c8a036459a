"""`trajframe compare`."""

from pathlib import Path
from typing import Any

from trajframe.cli import options
from trajframe.cli.options import Option, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result, print_table
from trajframe.errors import TrajframeError, option

EXAMPLE = "trajframe compare runs --by run --unit episode --last 20 --out scores.md"


def _scales(keyword: str, entries: list[str]) -> object:
    if entries == ["range"]:
        return "range"
    scales = {env: ends.split(",") for env, _, ends in (entry.rpartition("=") for entry in entries)}
    if "" in scales:
        raise TrajframeError(f"{option(keyword)} takes range, or ENV=LOW,HIGH for each environment.")
    return scales


@passes_on(
    **titled(
        "Groups",
        by=Option(list[str], "What runs are grouped by: algo, a tag, ...; repeatable. Default: group.", metavar="KEY"),
        baseline=Option(str, "The group to beat. Default: the first.", metavar="NAME"),
        pair_by=Option(str, "Add differences from the baseline, paired by reset_seed, seed, ...", metavar="KEY"),
    ),
    **titled(
        "Scores",
        unit=Option(
            str, "What counts as one score. Use episode for fixed policies. Default: run.", metavar="run|episode"
        ),
        score=Option(
            str, "A column such as length, or max(NAME), sum(NAME), ... Default: episode_return.", metavar="COLUMN"
        ),
        last=Option(int, "How many of a run's last episodes count. Default: 100."),
        at_step=Option(
            int, "Score the runs as they stood then. Default: their end.", parser=options.count, metavar="N"
        ),
        normalize=Option(
            list[str], "The returns that score 0 and 1; repeatable.", metavar="range|ENV=LOW,HIGH", convert=_scales
        ),
    ),
    **titled(
        "Intervals",
        confidence=Option(float, "The level of the intervals. Default: 0.95."),
        interval=Option(str, "percentile is the bootstrap of Agarwal et al. Default: auto.", metavar="auto|percentile"),
        resamples=Option(
            int, "How many resamples the bootstrap draws. Default: 10000.", parser=options.count, metavar="N"
        ),
        seed=options.SEED,
    ),
    **titled(
        "Table",
        std=Option(bool, "Show the mean ± the standard deviation.", "--std"),
        out=Option(Path, "Also write the table as .csv, .md or .tex.", metavar="FILE"),
    ),
    **options.CHOOSING,
    **options.READING,
)
def command(source: SourceArgument, *, as_json: bool, **keywords: Any) -> None:
    """Compare groups of runs: their scores with intervals, and the chance that one beats another."""
    from trajframe import compare
    from trajframe.analysis.tables import are_numbers, readable

    table = compare(source, **keywords)
    if as_json:
        print_json(table.to_dicts())
        return
    print_table(readable(table), are_numbers(table))
    if table["iqm_low"].count():
        level, unit = 100 * keywords.get("confidence", 0.95), "episode" if "episodes" in table.columns else "run"
        kind = "percentile bootstrap" if keywords.get("interval") == "percentile" else "confidence"
        scores = f" The score is {keywords['score']}." if "score" in keywords else ""
        print_result("", f"In brackets: {level:g}% {kind} intervals over {unit}s.{scores}")
    if "out" in keywords:
        print_result(f"Table: {keywords['out']}")
