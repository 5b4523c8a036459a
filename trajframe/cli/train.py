"""`trajframe train`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from trajframe.cli.settings import run_and_report, with_training_flags


@with_training_flags(without=("bc_iterations", "discriminator_steps", "discriminator_learning_rate"))
def command(
    env: Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium id, or module:Id for your own.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder that holds runs.")] = None,
    resume: Annotated[Path | None, typer.Option(metavar="RUN", help="Continue a run, to --steps in all.")] = None,
    **flags: Any,
) -> None:
    """Train a policy, and store every step that it takes.

    Known tasks have tuned settings, which replace the defaults below; flags override both.
    """
    from trajframe.learn.training import train

    run_and_report("train", partial(train, env, out=out, resume=resume), flags)
