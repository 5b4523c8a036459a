"""`trajframe collect`."""

import time
from typing import Any

from trajframe.cli import options
from trajframe.cli.loading import without_garbage_collection
from trajframe.cli.options import Option, RequiredEnv, RequiredOut, count, passes_on, titled
from trajframe.cli.output import print_json, print_result, progress, should_print, stopping_politely
from trajframe.errors import counted

EXAMPLE = "trajframe collect --env CartPole-v1 --out runs --name untrained"


@passes_on(
    **titled(
        "How much",
        n_steps=Option(int, "At least this many steps. Default: 10,000.", "--steps", metavar="N", parser=count),
        n_episodes=Option(int, "Exactly this many episodes.", "--episodes", metavar="N", parser=count),
        reset_seeds=options.RESET_SEEDS,
    ),
    **titled(
        "Policy",
        policy=Option(str, "Who acts. Default: a fresh actor-critic.", metavar="RUN_OR_FILE|random"),
        iteration=Option(int, "An earlier checkpoint of the run that --policy names."),
    ),
    **options.MAKING,
    **titled(
        "Lanes",
        lanes=Option(int, "Environments stepped side by side."),
        block_lanes=Option(int, "Lanes in a block. A worker takes whole blocks."),
        vectorize=Option(bool, "Use the environment's own vectorised form if it has one. Default: True."),
    ),
    **options.STORING,
    **options.LABELS,
    **options.NAMES,
    **options.STORING_WORKERS,
    seed=options.SEED,
)
def command(env: RequiredEnv, out: RequiredOut, *, as_json: bool, **keywords: Any) -> None:
    """Roll out whole episodes and store them as a run."""
    with without_garbage_collection():
        from trajframe.rollout.collection import DEFAULT_STEPS, run_collection

    start = time.perf_counter()
    with stopping_politely(), progress("collect") as update:

        def show(steps: int, episodes: int) -> None:
            detail = f"{steps:,} steps, {episodes:,} episodes"
            if wanted := keywords.get("n_episodes") or len(keywords.get("reset_seeds", ())):
                update(episodes, wanted, detail)
            else:
                update(steps, keywords.get("n_steps", DEFAULT_STEPS), detail)

        result = run_collection(env, out=out, progress=show, **keywords)
    seconds = time.perf_counter() - start
    if not should_print(keywords.get("backend")):
        return
    if as_json:
        summary = {key: value for key, value in result._asdict().items() if key != "kept"}
        print_json({"run": result.kept.name, "path": result.kept, **summary, "seconds": seconds})
    else:
        episodes = counted(result.episodes, "episode")
        print_result(
            f"Collected {result.steps:,} steps in {episodes} of {result.env} in {seconds:.1f} s.",
            f"Mean return: {result.mean_return:.5g}",
            f"Run: {result.kept}",
        )
