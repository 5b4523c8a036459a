"""`trajframe evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from trajframe.cli import options as o
from trajframe.cli.output import print_json, stopping_politely
from trajframe.errors import counted


def command(
    policy: Annotated[str, typer.Argument(metavar="RUN_OR_FILE", help="A trained run or a checkpoint.")],
    env: Annotated[str | None, typer.Option(metavar="ID", help="Default: the one that it was trained on.")] = None,
    n_episodes: Annotated[int, typer.Option("--episodes", help="How many episodes.")] = 20,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    seed: o.Seed = 0,
    iteration: Annotated[int | None, typer.Option(help="An earlier checkpoint of the run.")] = None,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Record an episode as .mp4 or .gif.")] = None,
    json: o.Json = False,
) -> None:
    """Measure a trained policy's return on fresh episodes."""
    from trajframe.rollout.evaluation import evaluate

    with stopping_politely():
        result = evaluate(
            policy,
            env,
            n_episodes=n_episodes,
            stochastic=stochastic,
            seed=seed,
            iteration=iteration,
            env_args=o.typed_pairs("--env-arg", env_args),
            max_episode_steps=max_episode_steps,
            video=video,
        )
    if json:
        print_json(result)
        return
    spread = "" if result["std_return"] is None else f"standard deviation {result['std_return']:.4g}, "
    kind = "stochastic episode" if stochastic else "deterministic episode"
    print(f"{result['env']}, {counted(result['episodes'], kind)}")
    print(
        f"Mean return: {result['mean_return']:.5g} ({spread}{result['min_return']:.5g} to {result['max_return']:.5g})"
    )
    print(f"Mean length: {result['mean_length']:.1f}")
    if video is not None:
        print(f"Video: {video}")
