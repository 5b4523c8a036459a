"""`trajframe collect`."""

import time
from typing import Annotated

import typer

from trajframe.cli import options as o
from trajframe.cli.output import is_speaker, print_json, progress, stopping_politely


def command(
    env: o.Env,
    out: o.Out,
    n_steps: Annotated[
        int | None,
        typer.Option("--steps", parser=o.count, metavar="N", help="At least this many steps. Default: 10,000."),
    ] = None,
    n_episodes: Annotated[
        int | None, typer.Option("--episodes", parser=o.count, metavar="N", help="Exactly this many episodes.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="RUN_OR_FILE|random", help="Who acts. Default: a fresh actor-critic.")
    ] = None,
    seed: o.Seed = 0,
    lanes: o.Lanes = None,
    block_lanes: o.BlockLanes = None,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
    vectorize: Annotated[bool, typer.Option(help="Use the environment's own vectorised form if it has one.")] = True,
    info: Annotated[list[str] | None, typer.Option(metavar="KEY", help="An info key to store; repeatable.")] = None,
    name: o.Name = None,
    group: o.Group = None,
    tags: o.Tags = None,
    workers: o.Workers = None,
    backend: o.Backend = "process",
    address: o.Address = None,
    shared_disk: o.SharedDisk = False,
    json: o.Json = False,
) -> None:
    """Roll out whole episodes and store them as a run."""
    from trajframe.rollout.collection import DEFAULT_STEPS, run_collection

    start = time.perf_counter()
    with stopping_politely(), progress("collect") as update:

        def show(steps_taken: int, episodes_ended: int) -> None:
            done = episodes_ended if n_episodes else steps_taken
            update(done, n_episodes or n_steps or DEFAULT_STEPS, f"{steps_taken:,} steps, {episodes_ended:,} episodes")

        result = run_collection(
            env,
            policy,
            n_steps=n_steps,
            n_episodes=n_episodes,
            seed=seed,
            out=out,
            lanes=lanes,
            block_lanes=block_lanes,
            env_args=o.typed_pairs("--env-arg", env_args),
            max_episode_steps=max_episode_steps,
            vectorize=vectorize,
            info=info or (),
            name=name,
            group=group,
            tags=o.pairs("--tag", tags),
            workers=workers,
            backend=backend,
            address=address,
            shared_disk=shared_disk,
            progress=show,
        )
    seconds = time.perf_counter() - start
    if not is_speaker(backend):
        return
    if json:
        summary = {key: value for key, value in result._asdict().items() if key != "kept"}
        print_json({"run": result.kept.name, "path": result.kept, **summary, "seconds": seconds})
    else:
        print(f"Collected {result.steps:,} steps in {result.episodes:,} episodes of {result.env} in {seconds:.1f} s.")
        print(f"Mean return: {result.mean_return:.5g}")
        print(f"Run: {result.kept}")
