"""Advantages for whole stored runs, file by file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from trajframe.arrays import require_cap
from trajframe.errors import TrajframeError, require_between, require_whole, warn
from trajframe.estimators.arguments import Discount
from trajframe.estimators.segments import without_final_value
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import open_runs
from trajframe.jobs.recompute.files import Outcome, Task, advantage_moments, combine_moments, write_task
from trajframe.jobs.recompute.output import FITTED_CRITIC, close_folder, open_folder, part_path, run_folder
from trajframe.jobs.recompute.pieces import cut_into_pieces
from trajframe.jobs.recompute.plan import DEFAULT_GAMMA, DEFAULT_LAM, Plan, plan_run, with_fitted_critic
from trajframe.jobs.recompute.recipe import ESTIMATORS, Recipe, require_estimator
from trajframe.store.files import StrPath
from trajframe.store.info import Footer
from trajframe.store.parts import Names, Source, list_files
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.pool import InProcess, Pool, available_cores, map_items
from trajframe.workers.threads import one_blas_thread

if TYPE_CHECKING:
    from trajframe.nets.critic import Critic
    from trajframe.nets.policy import Policy

# Each holds a file in memory.
MOST_THREADS = 3

Progress = Callable[[str, int, int | None], None]


def recompute(
    source: Source,
    out: StrPath,
    *,
    gamma: float | Sequence[float] | None = None,
    lam: float | None = None,
    estimator: str | None = None,
    n: int = 5,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    reward: str = "reward",
    critic: "Critic | StrPath | None" = None,
    policy: "Policy | StrPath | None" = None,
    normalize: bool = False,
    seed: int = 0,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    workers: int | None = None,
    backend: str = "process",
    address: str | None = None,
    progress: Progress | None = None,
    report: Callable[[dict[str, Any]], None] | None = None,
) -> Path:
    """Copy each run in `source` to the folder `out` with `advantage`, `returns` and `lambda_returns`. Returns `out`.

    `gamma` and `lam` default to each run's own, else 0.99 and 0.95. `estimator` is "gae", "td_error", "nstep",
    "vtrace" (the default with a `policy`) or "returns". `critic` is a `Critic`, a trained run or checkpoint, or "fit"
    to fit one to each run and save it there. `normalize` standardises `advantage` over each whole run. Memory does not
    grow with a run's size, and after an interruption the same call finishes the job.

    `progress(activity, steps done, steps in all)` is called after each file, and `report(summary)` after each run.
    """
    engine = Engine(workers, backend, address)
    discount = None if gamma is None else Discount.of(gamma)
    if discount is not None and discount.column is not None:
        raise TrajframeError("gamma must be a number or a list here. For a column of discounts, use tj.gae.")
    fit_seed = require_whole("seed", seed, least=0) if isinstance(critic, str) and critic == "fit" else None
    asked = Recipe(
        require_estimator(estimator or ("gae" if policy is None else "vtrace")),
        discount.numbers if discount else (),
        bool(discount and discount.is_list),
        DEFAULT_LAM if lam is None else require_between("lam", lam, 0, 1),
        require_whole("n", n),
        require_cap("rho_max", rho_max),
        require_cap("c_max", c_max),
        reward,
        bool(normalize),
    )
    _refuse_idle_options(asked, has_policy=policy is not None)

    def job(launcher: Launcher) -> Path:
        recipe = _with_models(asked, None if fit_seed is not None else critic, policy)
        runs = open_runs(source, run=run, env=env, columns=columns, time_limit=time_limit)
        foreign = {
            "bytes": sum(path.stat().st_size for path in list_files(source)),
            "columns": columns,
            "time_limit": time_limit,
        }
        plans = []
        for found in runs:
            own = found.info
            gammas = recipe.gammas or (DEFAULT_GAMMA if own.gamma is None else own.gamma,)
            fitted = replace(recipe, gammas=gammas, lam=own.lam if lam is None and own.lam is not None else recipe.lam)
            plans.append(
                plan_run(found, run_folder(source, out, str(own.run)), fitted, fit_seed=fit_seed, foreign=foreign)
            )
        _carry_out(plans, launcher, progress or (lambda *_: None), report or (lambda _: None))
        return Path(out).expanduser()

    return engine.run(job)


def _refuse_idle_options(recipe: Recipe, *, has_policy: bool) -> None:
    if not isinstance(recipe.reward, str):
        raise TrajframeError("reward must be a column's name here. For an expression, use tj.gae.")
    if recipe.reward in ESTIMATORS[recipe.estimator]:
        raise TrajframeError(f"the column {recipe.reward!r} would be replaced by the result. Rename it first.")
    if has_policy and recipe.estimator != "vtrace":
        raise TrajframeError(f"--policy is for V-trace, and {recipe.estimator} ignores it. Use --estimator vtrace.")
    if recipe.normalize and recipe.estimator == "returns":
        raise TrajframeError("--normalize standardises advantage, which --estimator returns does not compute.")


def _with_models(recipe: Recipe, critic: Any, policy: Any) -> Recipe:
    if critic is None and policy is None:
        return recipe
    from trajframe.nets.critic import Critic
    from trajframe.nets.policy import Policy

    def load(kind: Any, given: Any) -> Any:
        if given is None or isinstance(given, kind):
            return given
        if not isinstance(given, str | Path):
            raise TrajframeError(
                f"recompute takes a tj.{kind.__name__} or its path, which the footers can identify, not {given!r}. "
                "For a function, use tj.with_values or tj.with_logprobs, then tj.write."
            )
        return kind.load(given)

    return replace(recipe, critic=load(Critic, critic), policy=load(Policy, policy))


@dataclass
class _Team:
    """Works through tasks: on the pool's workers, or on threads where the pool is this process."""

    pool: Pool
    threads: int
    progress: Progress
    total: int | None
    done: int = 0

    def map(self, function: Callable[[Task], Outcome], tasks: Iterable[Task], activity: str) -> list[Outcome]:
        outcomes = []
        with ExitStack() as stack:
            answers: Iterable[Outcome]
            if not isinstance(tasks, list):  # another tool's rows, read as they are needed
                answers = map(function, tasks)
            elif isinstance(self.pool, InProcess):
                threads = ThreadPoolExecutor(self.threads)
                stack.callback(threads.shutdown, cancel_futures=True)
                answers = threads.map(function, tasks)
            else:
                answers = map_items(self.pool, function, tasks)
            for outcome in answers:
                outcomes.append(outcome)
                self.done += outcome.rows
                self.progress(activity, self.done, self.total)
        return sorted(outcomes, key=lambda outcome: outcome.number)


def _carry_out(
    plans: list[Plan], launcher: Launcher, progress: Progress, report: Callable[[dict[str, Any]], None]
) -> None:
    stored = [plan.run.stored for plan in plans if plan.run.stored]
    rows = sum(part.rows for run in stored for part in run.parts)
    passes = 2 if plans[0].recipe.normalize else 1
    has_networks = plans[0].fit_seed is not None or plans[0].recipe.critic or plans[0].recipe.policy

    def pays() -> bool:
        # Reading and writing are as quick on threads. Networks are worth more cores than those can be given.
        return bool(has_networks) and rows > 10**7 and available_cores() > MOST_THREADS

    most = max((sum(1 + part.rows // 10**6 for part in run.parts) for run in stored), default=1)
    with launcher.start(most=most, pays=pays) as pool, one_blas_thread():
        threads = min(launcher.size or available_cores(), MOST_THREADS)
        team = _Team(pool, threads, progress, passes * rows if len(stored) == len(plans) else None)
        for plan in plans:
            if plan.fit_seed is not None:
                progress("fitting a critic", team.done, team.total)
                plan = with_fitted_critic(plan, plan.fit_seed)
            report(_write_run(plan, team))


def _write_run(plan: Plan, team: _Team) -> dict[str, Any]:
    stored, recipe = plan.run.stored, plan.recipe
    pieces = None if stored is None else cut_into_pieces(stored, recipe.horizon)

    def tasks(plan: Plan) -> Iterable[Task]:
        info, scaling = plan.info, plan.entry.get("normalized_by")
        task = partial(Task, recipe=recipe, scaling=scaling)
        if pieces is None:
            return (
                task(number, part_path(plan.folder, number), Footer(info, status), batch)
                for number, (batch, status) in enumerate(_with_status(plan.run.batches()))
            )
        return [
            task(p.number, part_path(plan.folder, p.number), Footer(info, p.status, tuple(s[0] for s in p.split)), p)
            for p in pieces
        ]

    if recipe.normalize:
        scaling = (plan.earlier or {}).get("normalized_by")
        scaling = scaling or combine_moments(team.map(advantage_moments, tasks(plan), "measuring"))
        plan = replace(plan, entry=plan.entry | {"normalized_by": scaling})
    open_folder(plan.folder)
    waiting = tasks(plan)
    # The last file's footer says that the run is whole, so it comes after all the others.
    groups = [waiting[:-1], waiting[-1:]] if isinstance(waiting, list) else [waiting]
    outcomes = [outcome for group in groups for outcome in team.map(write_task, group, "writing")]
    close_folder(plan.folder, stored.folder if stored and all(part.footer for part in stored.parts) else None)
    if stand_ins := sum(outcome.stand_ins for outcome in outcomes):
        warn(
            f"{plan.run.info.run}: {without_final_value(stand_ins)}. "
            "--critic gives the right number where final_state is stored."
        )
    return {
        "run": plan.run.info.run,
        "path": plan.folder,
        "steps": sum(outcome.rows for outcome in outcomes),
        "files": len(outcomes),
        "files_kept": sum(outcome.was_kept for outcome in outcomes),
        "columns": list(ESTIMATORS[recipe.estimator]),
        **recipe.settings,
        "fitted_critic": None if plan.fit_seed is None else plan.folder / FITTED_CRITIC,
    }


def _with_status(batches: Iterator[pa.Table]) -> Iterator[tuple[pa.Table, str | None]]:
    held = next(batches, None)
    for batch in batches:
        yield held, None
        held = batch
    if held is not None:
        yield held, "finished"
