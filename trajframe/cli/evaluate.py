"""`trajframe evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, passes_on, titled
from trajframe.cli.output import print_json, print_result, stopping_politely
from trajframe.errors import counted

EXAMPLE = "trajframe evaluate runs/trained --episodes 50"


@passes_on(
    **titled(
        "Policy",
        iteration=Option(int, "An earlier checkpoint of the run."),
        stochastic=Option(bool, "Sample actions, as in training.", "--stochastic"),
    ),
    **titled(
        "Episodes",
        n_episodes=Option(int, "How many episodes. Default: 20.", "--episodes"),
        reset_seeds=options.RESET_SEEDS,
        video=Option(Path, "Record an episode as .mp4 or .gif.", metavar="FILE"),
    ),
    **titled(
        "Environment",
        env=Option(str, "The environment. Default: the one that the policy was trained on.", metavar="ID"),
    ),
    **options.MAKING,
    seed=options.SEED,
)
def command(
    policy: Annotated[str, typer.Argument(metavar="RUN_OR_FILE", help="A trained run or a checkpoint.")],
    *,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Measure a trained policy's return on fresh episodes."""
    from trajframe import evaluate

    with stopping_politely():
        result = evaluate(policy, **keywords)
    if as_json:
        print_json(result)
        return
    spread = "" if result["std_return"] is None else f"standard deviation {result['std_return']:.4g}, "
    kind = "stochastic episode" if result["stochastic"] else "deterministic episode"
    print_result(
        f"{result['env']}, {counted(result['episodes'], kind)}",
        f"Mean return: {result['mean_return']:.5g} ({spread}{result['min_return']:.5g} to {result['max_return']:.5g})",
        f"No interval, since {result['why_no_interval']}."
        if result["mean_low"] is None
        else f"95% interval of the mean: {result['mean_low']:.5g} to {result['mean_high']:.5g}",
        f"Mean length: {result['mean_length']:.1f}",
    )
    if result["run"] is not None:
        print_result(
            f"Run: {result['run']}" + (f", iteration {keywords['iteration']}" if "iteration" in keywords else "")
        )
    if "video" in keywords:
        print_result(f"Video: {keywords['video']}")
