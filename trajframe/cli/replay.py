"""`trajframe replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result, stopping_politely
from trajframe.errors import counted

EXAMPLE = "trajframe replay runs/trained --episode worst"
_FACTS = ("run", "env", "episode", "steps", "episode_return", "method", "max_state_error", "parts_at", "video")


@passes_on(
    **titled(
        "Replay",
        run=Option(str, "The run, if there are several.", metavar="NAME"),
        env=Option(str, "The environment. Default: the run's own. For your own environment, module:Id.", metavar="ID"),
        video=Option(Path, "Write the episode as .mp4 or .gif.", metavar="FILE"),
    ),
    **options.READING,
)
def command(
    source: SourceArgument,
    episode: Annotated[str, typer.Option(metavar="N|best|worst", help="The episode's number, or its rank by return.")],
    *,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Show a stored episode again. Exits with 1 if its states part from the stored ones."""
    from trajframe import replay

    with stopping_politely():
        shown = replay(source, episode=episode, **keywords)
    if as_json:
        print_json({name: getattr(shown, name) for name in _FACTS})
    else:
        earned = "" if shown.episode_return is None else f", return {shown.episode_return:.5g}"
        print_result(f"{shown.run}, episode {shown.episode}: {counted(shown.steps, 'step')}{earned}")
        if shown.method == "images":
            print_result("The frames are the stored images.")
        elif shown.parts_at is None:
            print_result(f"Every state agrees with the stored one. The largest error is {shown.max_state_error:.2g}.")
        print_result(f"Video: {shown.video}" if shown.video else "To watch it, add --video FILE.mp4.")
    if shown.parts_at is not None:
        raise typer.Exit(1)
