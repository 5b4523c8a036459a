"""`trajframe imitate`."""

from functools import partial
from typing import Any

from trajframe.cli import options
from trajframe.cli.options import Option, RequiredEnv, RequiredOut, SourceArgument, passes_on, titled
from trajframe.cli.train import train_and_report, training_options
from trajframe.learn.known import algorithm_names

EXAMPLE = "trajframe imitate runs/trained --env CartPole-v1 --iterations 3 --out clones"


@passes_on(
    **titled(
        "Imitation",
        method=Option(
            str, "The learner; bc is behaviour cloning. Default: bc.", metavar="|".join(algorithm_names(imitates=True))
        ),
        n_episodes=Option(int, "Use only the first N demonstrations.", "--episodes"),
    ),
    **training_options(without=("algo", "clip", "reuse", "ratio_cap", "min_ess")),
    **options.READING,
)
def command(source: SourceArgument, env: RequiredEnv, out: RequiredOut, *, as_json: bool, **keywords: Any) -> None:
    """Learn a policy from demonstrations. `trajframe train --resume` continues such a run."""
    from trajframe import imitate

    train_and_report("imitate", partial(imitate, source, env, out=out), keywords, as_json=as_json)
