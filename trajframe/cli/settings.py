"""What `train` and `imitate` share: a flag for each training setting, the progress line and the summary."""

import inspect
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from trajframe.cli import options as o
from trajframe.cli.output import is_speaker, print_json, progress, stopping_politely
from trajframe.learn.settings import Settings, Sizes

Command = TypeVar("Command", bound=Callable[..., None])

_FLAGS = {"n_steps": "--steps", "n_iterations": "--iterations"}
_REQUEST: dict[str, tuple[Any, Any]] = {
    "seed": (
        Annotated[int | None, typer.Option(help="The same seed and arguments give the same run. Default: 0.")],
        None,
    ),
    "name": (o.Name, None),
    "group": (o.Group, None),
    "tags": (o.Tags, None),
    "env_args": (o.EnvArgs, None),
    "max_episode_steps": (o.MaxEpisodeSteps, None),
    "workers": (o.Workers, None),
    "backend": (o.Backend, "process"),
    "address": (o.Address, None),
    "shared_disk": (o.SharedDisk, False),
    "json": (o.Json, False),
    "tuned": (Annotated[bool, typer.Option(help="Use a known task's tuned settings in place of the defaults.")], True),
}


def _option(name: str, kind: Any, default: Any, description: str) -> Any:
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    text = description if default is None else f"{description} Default: {shown}."
    if kind in (int, int | None):
        flags = [_FLAGS[name]] if name in _FLAGS else []
        return Annotated[int | None, typer.Option(*flags, help=text, parser=o.count, metavar="N")]
    return Annotated[(str if kind in (Sizes, Sizes | None) else kind) | None, typer.Option(help=text)]


def with_training_flags(*, without: tuple[str, ...]) -> Callable[[Command], Command]:
    """Fill a command's `**flags`. A setting's flag is None unless given, so that a tuned setting can take its place."""

    def decorate(command: Command) -> Command:
        flags = _REQUEST | {
            entry.name: (_option(entry.name, entry.type, entry.default, entry.metadata["help"]), None)
            for entry in fields(Settings)
            if entry.name not in without
        }
        own = list(inspect.signature(command).parameters.values())[:-1]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in flags.items()
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def run_and_report(label: str, job: Callable[..., Path], flags: dict[str, Any]) -> None:
    from trajframe.store.metrics_log import read_metrics

    start, as_json = time.perf_counter(), flags.pop("json")
    flags |= {
        "tags": o.pairs("--tag", flags.pop("tags")),
        "env_args": o.typed_pairs("--env-arg", flags.pop("env_args")),
    }
    with stopping_politely(), progress(label) as update:
        run = job(**flags, progress=lambda metrics, share: update(share, 1, _line(metrics)))
    if not is_speaker(flags["backend"]):
        return
    rows, seconds = read_metrics(run), time.perf_counter() - start
    last = rows[-1] if rows else {"global_step": 0, "recent_return": None}
    recent, episodes, target = last["recent_return"], sum(row["episodes"] for row in rows), flags["target_return"]
    reached = None if target is None else episodes >= 100 and recent is not None and recent >= target
    if as_json:
        totals = {"steps": last["global_step"], "iterations": len(rows), "episodes": episodes, "seconds": seconds}
        print_json({"run": run.name, "path": run, **totals, "mean_return": recent, "reached_target": reached})
        return
    print(f"Trained for {last['global_step']:,} steps in {len(rows):,} iterations ({seconds:.1f} s).")
    if recent is not None:
        verdict = "" if target is None else f" (target {target:g} {'reached' if reached else 'not reached'})"
        print(f"Mean return of the last {min(episodes, 100)} episodes: {recent:.5g}{verdict}")
    print(f"Run: {run}")


def _line(metrics: dict[str, Any]) -> str:
    recent = "-" if metrics["recent_return"] is None else f"{metrics['recent_return']:.5g}"
    return f"{metrics['global_step']:,} steps, return {recent}, KL {metrics.get('kl', 0):.4f}"
