"""`trajframe imitate`."""

from functools import partial
from typing import Any

from trajframe.cli import options
from trajframe.cli.options import Option, RequiredEnv, RequiredOut, SourceArgument, passes_on
from trajframe.cli.train import train_and_report, training_options
from trajframe.learn.known import algorithm_names


@passes_on(
    method=Option(
        str, "The learner; bc is behaviour cloning. Default: bc.", metavar="|".join(algorithm_names(imitates=True))
    ),
    n_episodes=Option(int, "Use only the first N demonstrations.", "--episodes"),
    **options.READING,
    **training_options(without=("algo", "clip", "reuse", "ratio_cap", "min_ess")),
)
def command(source: SourceArgument, env: RequiredEnv, out: RequiredOut, *, as_json: bool, **keywords: Any) -> None:
    """Learn a policy from demonstrations. `trajframe train --resume` continues such a run."""
    from trajframe import imitate

    train_and_report("imitate", partial(imitate, source, env, out=out), keywords, as_json=as_json)
