"""`run_suite`: many training runs, each in a process of its own, and a table of how they did."""

import fnmatch
import queue
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from trajframe.envs.registry import find_spec
from trajframe.errors import TrajframeError, TrajframeNote, counted, note, option, require_whole
from trajframe.jobs.suite.experiments import Experiment, load_suite
from trajframe.jobs.suite.flags import MOST_RUNS
from trajframe.learn.settings import given_settings
from trajframe.learn.training import train
from trajframe.store.checkpoints import checkpoint_path
from trajframe.store.files import StrPath, local_path, remove_unstarted
from trajframe.store.metrics_log import read_metrics
from trajframe.workers.interrupts import deferred_interrupts, keeping
from trajframe.workers.pool import Lost
from trajframe.workers.processes import Processes, require_process_count
from trajframe.workers.state import WorkerState
from trajframe.workers.threads import on_new_thread

# One run's row of the results.
ResultRow = dict[str, Any]
RESULTS_SCHEMA = pl.Schema(
    {
        "run": pl.String(),
        "env": pl.String(),
        "seed": pl.Int64(),
        "status": pl.String(),
        "iterations": pl.Int64(),
        "steps": pl.Int64(),
        "mean_return": pl.Float64(),
        "seconds": pl.Float64(),
        "error": pl.String(),
    }
)


def run_suite(
    suite: StrPath,
    out: StrPath | None = None,
    *,
    only: str | Sequence[str] | None = None,
    seeds: int | Iterable[int] | None = None,
    jobs: int = 1,
    n_iter: int | None = None,
    batch_steps: int | None = None,
    store_every: int | None = None,
    dry_run: bool = False,
    progress: Callable[[ResultRow, int, int], None] | None = None,
) -> pl.DataFrame:
    """Train each experiment of a built-in suite ("trpo-gae", "tuned") or of a file of command lines, `jobs` at a time.

    A line of the file is `trajframe train` with any of its flags. Braces sweep a setting, as in `--lam {0.9,0.95}`.

    The runs go in `out`. `only` chooses experiments by glob, on their names or environments. `seeds` is a list, or a
    count from 0. `n_iter`, `batch_steps` and `store_every` override the suite's own. `progress(row, done, total)` is
    called as each run ends.

    A finished run is skipped, an unfinished one is resumed, and a failure does not stop the rest. The result has a row
    for each run. Its `status` is "finished", "skipped", "failed", or "planned" for a `dry_run`. Its `mean_return` is
    that of the last 100 training episodes.

    >>> from pathlib import Path
    >>> _ = Path("suite.txt").write_text("trajframe train --env CartPole-v1 --steps 40k --lam {0.9,0.95}")
    >>> tj.run_suite("suite.txt", dry_run=True)["run", "steps"].rows()
    [('CartPole-v1-lam0.9-s0', 40000), ('CartPole-v1-lam0.95-s0', 40000)]
    """
    if out is None and not dry_run:
        raise TrajframeError(f"give {option('out')}, the folder for the suite's runs.")
    jobs = require_process_count("jobs", jobs)
    n_iter = None if n_iter is None else require_whole("n_iter", n_iter)
    overrides = given_settings({"n_iterations": n_iter, "batch_steps": batch_steps, "store_every": store_every})
    chosen = [replace(each, options=each.options | overrides) for each in load_suite(suite)]
    todays = _todays_ids(chosen)
    chosen = _with_seeds(_select(chosen, only, todays), seeds)
    if retired := list(dict.fromkeys(each.env for each in chosen if todays[each.env] != each.env)):
        example = f"{retired[0]} to {todays[retired[0]]}"
        note(f"mapped {counted(len(retired), 'retired id')} to today's, such as {example}.")
    rows = [_planned(each, todays[each.env]) for each in chosen]
    if out is not None and not dry_run:
        with keeping(lambda: out):
            _run_all(chosen, rows, local_path(out, "training"), jobs, progress)
    return pl.DataFrame(rows, RESULTS_SCHEMA)


def _todays_ids(experiments: list[Experiment]) -> dict[str, str]:
    todays = {each.env: each.env for each in experiments}
    for env in todays:
        # An unknown id fails in its own turn, not before the others have run.
        with suppress(TrajframeError), warnings.catch_warnings(action="ignore"):
            todays[env] = find_spec(env, is_stored=True)[0].id
    return todays


def _select(
    experiments: list[Experiment], only: str | Sequence[str] | None, todays: dict[str, str]
) -> list[Experiment]:
    def matches(experiment: Experiment, pattern: str) -> bool:
        names = (experiment.name, experiment.env, todays[experiment.env], experiment.env.rpartition("-v")[0])
        return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for name in names)

    patterns = [only] if isinstance(only, str) else list(only or ["*"])
    for pattern in patterns:
        if not any(matches(each, pattern) for each in experiments):
            raise TrajframeError(
                f"{option('only', pattern)} matches no experiment. {option('dry_run', True)} lists them."
            )
    return [each for each in experiments if any(matches(each, pattern) for pattern in patterns)]


def _with_seeds(experiments: list[Experiment], seeds: int | Iterable[int] | None) -> list[Experiment]:
    if seeds is None:
        return experiments
    listed = seeds if isinstance(seeds, Iterable) else range(require_whole("seeds", seeds))
    numbers = [require_whole("a seed", seed, least=0) for seed in islice(listed, MOST_RUNS + 1)]
    if len(numbers) * len(experiments) > MOST_RUNS:
        raise TrajframeError(f"with these seeds the suite has over {MOST_RUNS:,} runs. Give {option('seeds')} fewer.")
    return list({(each.name, seed): replace(each, seed=seed) for each in experiments for seed in numbers}.values())


def _run_name(experiment: Experiment) -> str:
    return f"{experiment.name}-s{experiment.seed}"


def _planned(experiment: Experiment, env: str) -> ResultRow:
    iterations, batch = experiment.options.get("n_iterations"), experiment.options.get("batch_steps")
    steps = iterations * batch if iterations and batch else experiment.options.get("n_steps")
    if max(experiment.seed, iterations or 0, steps or 0) >= 2**63:
        raise TrajframeError(f"the seed or the steps of {_run_name(experiment)} do not fit in 64 bits. Lower them.")
    plan = {"status": "planned", "iterations": iterations, "steps": steps}
    return {"run": _run_name(experiment), "env": env, "seed": experiment.seed, **plan}


def _run_all(
    experiments: list[Experiment],
    rows: list[ResultRow],
    out: Path,
    jobs: int,
    progress: Callable[[ResultRow, int, int], None] | None,
) -> None:
    waiting = list(zip(experiments, rows, strict=True))
    ended: queue.SimpleQueue[ResultRow] = queue.SimpleQueue()

    def work(pool: Processes) -> None:
        with suppress(IndexError):  # none is left
            while True:
                experiment, row = waiting.pop(0)
                row |= _result(pool, experiment, out, workers=None if jobs == 1 else 1)
                ended.put(row)

    with ExitStack() as stack:
        check_interrupt = stack.enter_context(deferred_interrupts())
        pools = [stack.enter_context(closing(Processes(1))) for _ in range(min(jobs, len(rows)))]
        futures, done = [stack.enter_context(on_new_thread(partial(work, pool))) for pool in pools], 0
        try:
            while not (all(future.done() for future in futures) and ended.empty()):
                check_interrupt()
                with suppress(queue.Empty):
                    row, done = ended.get(timeout=0.2), done + 1
                    if progress is not None:
                        progress(row, done, len(rows))
        except BaseException:
            waiting.clear()
            for pool in pools:
                pool.interrupt()
            raise
        for future in futures:
            future.result()


def _result(pool: Processes, experiment: Experiment, out: Path, workers: int | None) -> ResultRow:
    try:
        answer = pool.call(_train, [(experiment, out, workers)])[0]
    except TrajframeError as error:
        answer = Lost(str(error))
    return (
        {"status": "failed", "iterations": None, "steps": None, "error": answer.reason}
        if isinstance(answer, Lost)
        else answer
    )


def _train(_: WorkerState, experiment: Experiment, out: Path, workers: int | None) -> ResultRow:
    """On a worker: start the run, or take it up where it stopped."""
    run, iterations = out / _run_name(experiment), []
    options: dict[str, Any] = {"workers": workers, **experiment.options, "seed": experiment.seed}
    options["progress"] = lambda metrics, _: iterations.append(metrics["iteration"])
    warnings.simplefilter("ignore", TrajframeNote)  # the driver has said them, once for the suite
    find_spec(experiment.env, is_stored=True)
    try:
        if checkpoint_path(run).exists():
            train(experiment.env, resume=run, **options)
        else:
            remove_unstarted(run)
            options.setdefault("group", experiment.name)
            train(experiment.env, out=out, name=run.name, **options)
    except KeyboardInterrupt:
        return {"status": "failed", "error": "interrupted"}
    metrics = read_metrics(run)
    return {
        "status": "finished" if iterations else "skipped",
        "iterations": len(metrics),
        "steps": metrics[-1]["global_step"],
        "mean_return": metrics[-1]["recent_return"],
        "seconds": sum(row.get(name, 0) for row in metrics for name in ("collect_s", "policy_s", "critic_s")),
    }
