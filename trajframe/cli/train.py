"""`trajframe train`."""

import time
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from trajframe.cli import options
from trajframe.cli.loading import without_garbage_collection
from trajframe.cli.options import Option, count, passes_on, titled
from trajframe.cli.output import print_json, print_result, progress, should_print, stopping_politely
from trajframe.errors import counted
from trajframe.learn.settings import Settings, Sizes

EXAMPLE = "trajframe train --env CartPole-v1 --steps 20k --out runs --name trained"
_FLAGS = {"n_steps": ("--steps",), "n_iterations": ("--iterations",)}
_METAVARS = {"algo": "NAME", "activation": "NAME", "hidden": "N,N,...", "critic_hidden": "N,N,..."}
# The help's groups, in order. A setting that is in none is listed under General.
_GROUPS = {
    "When to stop": "n_steps n_iterations target_return",
    "Learning": "algo tuned batch_steps gamma lam anneal entropy_bonus minibatches",
    "TRPO": "max_kl cg_iterations cg_damping fisher_subsample",
    "Reusing batches": "reuse ratio_cap min_ess",
    "PPO and cloning": "epochs learning_rate clip",
    "GAIL": "bc_iterations discriminator_steps discriminator_learning_rate",
    "Networks": "hidden activation initial_std head_gain state_clip",
    "Critic": "critic_hidden critic_epochs critic_learning_rate critic_time gamma_heads",
    "Lanes": "lanes block_lanes vectorize",
    "What is stored": "store_every checkpoint_every",
    "Workers": "data_parallel",
}


def training_options(*, without: tuple[str, ...]) -> dict[str, Option]:
    """The options that `train` and `imitate` share, and one for each setting that the command has a use for."""
    settings = {setting.name: _option_for(setting) for setting in fields(Settings) if setting.name not in without}
    settings["tuned"] = Option(bool, "Use a known task's tuned settings in place of the defaults. Default: True.")
    grouped: dict[str, Option] = {}
    for title, names in _GROUPS.items():
        grouped |= titled(title, **{name: settings.pop(name) for name in names.split() if name in settings})
    shared = options.MAKING | options.STORING | options.STORING_WORKERS | options.LABELS
    return {"seed": options.SEED} | grouped | settings | shared


def _option_for(setting: Field[Any]) -> Option:
    default = ",".join(map(str, setting.default)) if isinstance(setting.default, tuple) else setting.default
    text = setting.metadata["help"] + ("" if default is None else f" Default: {default}.")
    if setting.type in (int, int | None):
        return Option(int, text, *_FLAGS.get(setting.name, ()), metavar="N", parser=count)
    return Option(
        str if setting.type in (Sizes, Sizes | None) else setting.type, text, metavar=_METAVARS.get(setting.name)
    )


@passes_on(
    **titled(
        "The run (give --env and --out, or --resume)",
        env=Option(str, "A Gymnasium id, or module:Id for your own.", metavar="ID"),
        out=options.OUT,
        resume=Option(Path, "Continue a run, to --steps in all.", metavar="RUN"),
    ),
    **training_options(without=("bc_iterations", "discriminator_steps", "discriminator_learning_rate")),
    **options.NAMES,
)
def command(*, as_json: bool, **keywords: Any) -> None:
    """Train a policy, and store every step that it takes.

    Known tasks have tuned settings, which replace the defaults below; flags override both.
    """
    with without_garbage_collection():
        from trajframe import train

    train_and_report("train", train, keywords, as_json=as_json)


def train_and_report(label: str, train: Callable[..., Path], keywords: dict[str, Any], *, as_json: bool) -> None:
    from trajframe.learn.loop import RECENT_EPISODES
    from trajframe.store.metrics_log import read_metrics

    start = time.perf_counter()
    with stopping_politely(), progress(label) as update:
        run = train(**keywords, progress=lambda metrics, share: update(share, 1, _progress_line(metrics)))
    if not should_print(keywords.get("backend")):
        return
    rows, seconds, target = read_metrics(run), time.perf_counter() - start, keywords.get("target_return")
    last = rows[-1] if rows else {"global_step": 0, "recent_return": None}
    recent, episodes = last["recent_return"], sum(row["episodes"] for row in rows)
    reached = None if target is None else episodes >= RECENT_EPISODES and recent is not None and recent >= target
    if as_json:
        totals = {"steps": last["global_step"], "iterations": len(rows), "episodes": episodes, "seconds": seconds}
        print_json({"run": run.name, "path": run, **totals, "mean_return": recent, "reached_target": reached})
        return
    print_result(f"Trained for {last['global_step']:,} steps in {counted(len(rows), 'iteration')} ({seconds:.1f} s).")
    if recent is not None:
        verdict = "" if target is None else f" (target {target:g} {'reached' if reached else 'not reached'})"
        print_result(f"Mean return of the last {min(episodes, RECENT_EPISODES)} episodes: {recent:.5g}{verdict}")
    print_result(f"Run: {run}")


def _progress_line(metrics: dict[str, Any]) -> str:
    recent = "-" if metrics["recent_return"] is None else f"{metrics['recent_return']:.5g}"
    return f"{metrics['global_step']:,} steps, return {recent}, KL {metrics.get('kl', 0):.4f}"
