"""`trajframe imitate`."""

from functools import partial
from typing import Annotated, Any

import typer

from trajframe.cli import options as o
from trajframe.cli.settings import run_and_report, with_training_flags


@with_training_flags(without=("algo", "clip", "reuse", "ratio_cap", "min_ess"))
def command(
    source: o.Source,
    env: o.Env,
    out: o.Out,
    method: Annotated[str, typer.Option(metavar="bc|gail", help="Behaviour cloning, or GAIL.")] = "bc",
    n_episodes: Annotated[int | None, typer.Option("--episodes", help="Use only the first N demonstrations.")] = None,
    columns: o.Columns = None,
    **flags: Any,
) -> None:
    """Learn a policy from demonstrations. `trajframe train --resume` continues such a run."""
    from trajframe.learn.imitation import imitate

    named = o.pairs("--column", columns) or None
    job = partial(imitate, source, env, out=out, method=method, n_episodes=n_episodes, columns=named)
    run_and_report("imitate", job, flags)
