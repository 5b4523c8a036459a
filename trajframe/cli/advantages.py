"""`trajframe advantages`."""

import sys
import time
from typing import Annotated, Any

import typer

from trajframe.cli import options as o
from trajframe.cli.output import is_speaker, print_json, progress
from trajframe.errors import TrajframeError


def command(
    source: o.Source,
    out: o.Out,
    gamma: Annotated[
        list[str] | None,
        typer.Option(metavar="G", help="The discount; repeat it for several. Default: the run's own, else 0.99."),
    ] = None,
    lam: Annotated[float | None, typer.Option(metavar="L", help="λ. Default: the run's own, else 0.95.")] = None,
    estimator: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="gae, td_error, nstep, vtrace or returns. Default: gae; with --policy, vtrace."
        ),
    ] = None,
    n: Annotated[int, typer.Option("--n", help="The steps of --estimator nstep.")] = 5,
    rho_max: Annotated[float, typer.Option(help="V-trace's cap on the ratio that weighs a TD error.")] = 1.0,
    c_max: Annotated[float, typer.Option(help="V-trace's cap on the ratio in the trace.")] = 1.0,
    reward: Annotated[str, typer.Option(metavar="COLUMN", help="The column to use as the reward.")] = "reward",
    critic: Annotated[
        str | None,
        typer.Option(metavar="RUN_OR_FILE|fit", help="Value the steps anew; fit learns a critic from each run."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="RUN_OR_FILE", help="The policy that V-trace evaluates.")
    ] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Standardise advantage over each whole run.")] = False,
    seed: o.Seed = 0,
    run: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this run; repeatable.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this environment's runs.")] = None,
    columns: o.Columns = None,
    time_limit: o.TimeLimit = None,
    workers: o.Workers = None,
    backend: o.Backend = "process",
    address: o.Address = None,
    json: o.Json = False,
) -> None:
    """Copy runs with advantages and returns added. After an interruption the same command finishes the job."""
    from trajframe.jobs.recompute.job import recompute

    start, summaries = time.perf_counter(), list[dict[str, Any]]()
    try:
        with progress("advantages") as update:
            recompute(
                source,
                out,
                gamma=_discounts(gamma),
                lam=lam,
                estimator=estimator,
                n=n,
                rho_max=rho_max,
                c_max=c_max,
                reward=reward,
                critic=critic,
                policy=policy,
                normalize=normalize,
                seed=seed,
                run=run or None,
                env=env or None,
                columns=o.pairs("--column", columns) or None,
                time_limit=time_limit,
                workers=workers,
                backend=backend,
                address=address,
                progress=lambda activity, done, total: update(done, total, activity),
                report=summaries.append,
            )
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to finish the job.", file=sys.stderr)
        sys.exit(130)
    if not is_speaker(backend):
        return
    if json:
        print_json({"out": out, "runs": summaries, "seconds": time.perf_counter() - start})
        return
    for summary in summaries:
        _print(summary)


def _discounts(entries: list[str] | None) -> float | list[float] | None:
    try:
        discounts = [float(text) for entry in entries or () for text in entry.split(",")]
    except ValueError:
        raise TrajframeError(f"--gamma takes numbers between 0 and 1, not {' '.join(entries or ())!r}.") from None
    return discounts[0] if len(discounts) == 1 else discounts or None


def _print(summary: dict[str, Any]) -> None:
    settings = ", ".join(f"{name} {summary[name]}" for name in ("gamma", "lam", "n") if name in summary)
    settings += ", normalised" if summary["normalize"] else ""
    print(f"Added {', '.join(summary['columns'])} to {summary['steps']:,} steps ({summary['estimator']}, {settings}).")
    if summary["files_kept"]:
        print(f"Already done: {summary['files_kept']:,} of {summary['files']:,} files.")
    if summary["fitted_critic"]:
        print(f"Critic: {summary['fitted_critic']}")
    print(f"Run: {summary['path']}")
