"""`trajframe estimate`."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result, print_table, progress, stopping_politely
from trajframe.errors import counted, short_number

if TYPE_CHECKING:
    from trajframe.offline.estimation import Progress

EXAMPLE = "trajframe estimate runs/untrained --policy random --method wis"


@passes_on(
    **titled(
        "Policies",
        checkpoints=Option(bool, "Estimate every checkpoint that a --policy run kept.", "--checkpoints"),
        deterministic=Option(
            bool, "The policies take their likeliest action. Default: they sample.", "--deterministic"
        ),
    ),
    **titled(
        "Return",
        gamma=Option(float, "The discount. Default: the runs' own, else 0.99."),
        horizon=Option(
            float, "The steps that a return is summed over, or inf. Default: the time limit.", metavar="STEPS"
        ),
        reward=Option(str, "The column to sum. Default: reward.", metavar="COLUMN"),
    ),
    **titled(
        "Method",
        method=Option(list[str], "How to estimate; repeatable. Default: fqe.", metavar="fqe|is|wis|dr"),
        updates=Option(
            int, "Gradient steps for each network. Default: up to 8,000.", parser=options.count, metavar="N"
        ),
        confidence=Option(float, "The level of the intervals. Default: 0.95."),
    ),
    **options.CHOOSING,
    **options.READING,
    seed=options.SEED,
)
def command(
    source: SourceArgument,
    policy: Annotated[
        list[str], typer.Option(metavar="RUN_OR_FILE", help="A trained run, a checkpoint or random; repeatable.")
    ],
    *,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Estimate other policies' returns from stored steps alone."""
    from trajframe import estimate

    told: list[Progress] = []
    with stopping_politely(), progress("Estimating") as show:

        def update(now: "Progress") -> None:
            told.append(now)
            show(now.done, now.total, f"{now.done} of {now.total}")

        table = estimate(source, policy, progress=update, **keywords)
    if as_json:
        print_json(table.to_dicts())
        return
    rows = [
        [policy, method, *map(short_number, numbers), "yes" if is_reliable else "no"]
        for policy, method, *numbers, is_reliable in table.drop("behavior").rows()
    ]
    print_table([table.drop("behavior").columns, *rows], [False, False, True, True, True, True, False])
    span = (
        "with no time limit" if told[0].horizon == math.inf else f"over at most {counted(int(told[0].horizon), 'step')}"
    )
    print_result(
        "",
        f"Returns are discounted by {told[0].gamma:g}, {span}.",
        f"The stored episodes' own: {short_number(table['behavior'][0])}",
    )
