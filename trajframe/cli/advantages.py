"""`trajframe advantages`."""

import time
from typing import Any

from trajframe.cli import options
from trajframe.cli.options import Option, RequiredOut, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result, progress, should_print, stopping_politely
from trajframe.errors import TrajframeError, option
from trajframe.jobs.recompute.known import ESTIMATORS

EXAMPLE = "trajframe advantages runs/trained --gamma 0.99 --lam 0.9 --out advantages"


def _discounts(keyword: str, entries: list[str]) -> float | list[float]:
    try:
        discounts = [float(text) for entry in entries for text in entry.split(",")]
    except ValueError:
        raise TrajframeError(f"{option(keyword)} takes numbers between 0 and 1, not {' '.join(entries)!r}.") from None
    return discounts[0] if len(discounts) == 1 else discounts


@passes_on(
    **titled(
        "Estimator",
        estimator=Option(str, f"One of {', '.join(ESTIMATORS)}. Default: gae; with --policy, vtrace.", metavar="NAME"),
        gamma=Option(
            list[str],
            "The discount; repeat it for several. Default: the run's own, else 0.99.",
            metavar="NUMBER",
            convert=_discounts,
        ),
        lam=Option(float, "GAE's λ. Default: the run's own, else 0.95."),
        n=Option(int, "The steps of --estimator nstep. Default: 5.", "--n"),
        reward=Option(
            str,
            "The column to use as the reward. Default: reward. A run whose values belong to another column uses that.",
            metavar="COLUMN",
        ),
        normalize=Option(bool, "Standardise advantage over each whole run.", "--normalize"),
    ),
    **titled(
        "Another critic or policy",
        critic=Option(str, "Value the steps anew; fit learns a critic from each run.", metavar="RUN_OR_FILE|fit"),
        policy=Option(str, "The policy that the V-trace targets are for.", metavar="RUN_OR_FILE"),
        rho_max=Option(float, "V-trace's cap on the ratio that weighs a TD error. Default: 1.0."),
        c_max=Option(float, "V-trace's cap on the ratio in the trace. Default: 1.0."),
    ),
    **options.CHOOSING,
    **options.READING,
    **options.WORKERS,
    seed=options.SEED,
)
def command(source: SourceArgument, out: RequiredOut, *, as_json: bool, **keywords: Any) -> None:
    """Copy runs with advantages and returns added. After an interruption the same command finishes the job."""
    from trajframe import recompute

    start, summaries = time.perf_counter(), list[dict[str, Any]]()
    with stopping_politely("Run the same command to finish the job."), progress("advantages") as update:
        recompute(
            source,
            out,
            progress=lambda activity, done, total: update(done, total, activity),
            report=summaries.append,
            **keywords,
        )
    if not should_print(keywords.get("backend")):
        return
    if as_json:
        print_json({"out": out, "runs": summaries, "seconds": time.perf_counter() - start})
        return
    for summary in summaries:
        _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    settings = [summary["estimator"], *(f"{name} {summary[name]}" for name in ("gamma", "lam", "n") if name in summary)]
    settings += ["normalised"] if summary["normalize"] else []
    print_result(f"Added {', '.join(summary['columns'])} to {summary['steps']:,} steps ({', '.join(settings)}).")
    if summary["files_kept"]:
        print_result(f"Already done: {summary['files_kept']:,} of {summary['files']:,} files.")
    if summary["fitted_critic"]:
        print_result(f"Critic: {summary['fitted_critic']}")
    print_result(f"Run: {summary['path']}")
