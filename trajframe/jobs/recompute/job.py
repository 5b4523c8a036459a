"""Advantages for whole stored runs, file by file."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa

from trajframe.arrays import require_cap
from trajframe.errors import TrajframeError, counted, note, option, require_between, require_whole, warn
from trajframe.estimators.arguments import Discount
from trajframe.estimators.discounts import DEFAULT_GAMMA
from trajframe.estimators.doubts import without_final_value
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run, is_source
from trajframe.in_memory import runs_from
from trajframe.jobs.recompute.known import require_estimator
from trajframe.jobs.recompute.pieces import (
    Piece,
    PieceJob,
    PieceResult,
    advantage_moments,
    combine_moments,
    cut_into_pieces,
    write_piece,
)
from trajframe.jobs.recompute.plan import RunPlan, plan_run, with_fitted_critic
from trajframe.jobs.recompute.settings import AdvantageSettings
from trajframe.store.checkpoints import checkpoint_path
from trajframe.store.files import (
    PATH_TYPES,
    AnyPath,
    StrPath,
    check_run_name,
    part_name,
    remove_temporaries,
    require_writable,
    user_path,
)
from trajframe.store.info import Footer
from trajframe.store.metrics_log import copy_metrics
from trajframe.store.parts import Names, Source, fingerprint, includes, list_files, located
from trajframe.store.remote import StorageOptions
from trajframe.table.boundaries import Table
from trajframe.table.episode_index import BOUNDARY_COLUMNS, find_episodes
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.pool import InProcess, Pool, available_cores, map_items
from trajframe.workers.threads import map_threads, one_blas_thread

if TYPE_CHECKING:
    from trajframe.nets.policy import Policy
    from trajframe.rollout.behaviors import CriticSource

DEFAULT_LAM = 0.95
# Each holds a file in memory.
MOST_FILES_AT_ONCE = 3


class _Default(str):
    """Text that can be told from the same text given by the caller."""


_EACH_RUNS_OWN = _Default("reward")

StepsProgress = Callable[[str, int, int | None], None]
RunReport = Callable[[dict[str, Any]], None]


def recompute(
    source: Any,
    out: StrPath,
    *,
    gamma: float | Sequence[float] | None = None,
    lam: float | None = None,
    estimator: str | None = None,
    n: int = 5,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    reward: str = _EACH_RUNS_OWN,
    critic: "CriticSource | None" = None,
    policy: "Policy | StrPath | None" = None,
    normalize: bool = False,
    seed: int = 0,
    run: Names = None,
    env: Names = None,
    columns: ColumnNames | None = None,
    time_limit: int | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
    workers: int | None = None,
    backend: str = "process",
    address: str | None = None,
    progress: StepsProgress | None = None,
    report: RunReport | None = None,
) -> AnyPath:
    """Copy each run in `source` to the folder `out` with `advantage`, `returns` and `lambda_returns`. Returns `out`.

    Memory does not grow with a run's size, and after an interruption the same call finishes the job. Columns that
    other settings made, such as another estimator's, are left out.

    source: as in `tj.scan`, or a table in memory of any kind that `tj.as_steps` takes.
    gamma, lam: by default each run's own, else 0.99 and 0.95.
    estimator: "gae", "td_error", "nstep" with `n`, "vtrace" with `rho_max` and `c_max`, or "returns". It is "gae" by
        default, and "vtrace" with a `policy`.
    reward: the column of rewards. Where the stored values are used, the default is the column that they belong to.
    critic: anything that `with_values` takes, or "fit" to fit one to each run, from `seed`, and save it there.
    normalize: whether to standardise `advantage` over each whole run.
    progress, report: `progress(activity, steps done, steps in all)` is called after each file, and `report(summary)`
        after each run.

    >>> _ = tj.write(pl.DataFrame({"reward": [1.0, 1.0], "done": [False, True]}), "runs")
    >>> out = tj.recompute("runs", "more", gamma=0.5, estimator="returns")
    >>> tj.read(out)["returns"].to_list()
    [1.5, 1.0]
    """
    source = located(source, storage_options)
    out = located(out, storage_options)
    critic = located(critic, storage_options)
    policy = located(policy, storage_options)
    engine = Engine(workers, backend, address)
    discount = None if gamma is None else Discount.of(gamma)
    if discount is not None and discount.column is not None:
        raise TrajframeError("gamma must be a number or a list here. For a column of discounts, use tj.gae.")
    fit_seed = require_whole("seed", seed, least=0) if isinstance(critic, str) and critic == "fit" else None
    asked = AdvantageSettings(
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
    uses_stored_values = critic is None and asked.method.needs_values
    given = {"lam": lam is not None, "reward": reward is not _EACH_RUNS_OWN or not uses_stored_values}

    def job(launcher: Launcher) -> AnyPath:
        settings = _with_models(asked, None if fit_seed is not None else critic, policy)
        reading: dict[str, Any] = {"columns": columns, "time_limit": time_limit} | (
            {"layout": layout} if layout else {}
        )
        runs = runs_from(source, run=run, env=env, needs=None, prepare=_require_unbroken_episodes, **reading)
        files = source if is_source(source) else None
        folders = [_output_folder(files, out, found) for found in runs]
        origins = [_table_origin(found) for found in runs] if files is None else _origins(files, runs, reading)
        plans = [
            plan_run(found, folder, _for_run(settings, found, given), fit_seed=fit_seed, origin=origin)
            for found, folder, origin in zip(runs, folders, origins, strict=True)
        ]
        if gamma is None:
            _note_default_gamma(runs)
        _carry_out(plans, launcher, progress or (lambda *_: None), partial(_report_in, user_path(out), report))
        return user_path(out)

    return engine.run(job)


def _require_unbroken_episodes(steps: Table) -> Table:
    """Refuse what the estimators do, in their words and before anything is written."""
    boundaries = steps.lazy().select(pl.selectors.by_name(BOUNDARY_COLUMNS, require_all=False)).collect()
    find_episodes(boundaries.to_dict(), len(boundaries))
    return steps


def _report_in(out: AnyPath, report: RunReport | None, summary: dict[str, Any]) -> None:
    """The workers need absolute paths. The caller is told of them as it wrote `out`."""
    folder = out / summary["path"].name
    if report is not None:
        report(summary | {"path": folder, "fitted_critic": summary["fitted_critic"] and checkpoint_path(folder)})


def _refuse_idle_options(settings: AdvantageSettings, *, has_policy: bool) -> None:
    if not isinstance(settings.reward, str):
        raise TrajframeError("reward must be a column's name here. For an expression, use tj.gae.")
    if settings.reward in settings.method.columns:
        raise TrajframeError(f"the column {settings.reward!r} would be replaced by the result. Rename it first.")
    if has_policy and not settings.method.is_off_policy:
        raise TrajframeError(
            f"{option('policy')} is for V-trace, and {settings.estimator} ignores it. "
            f"Use {option('estimator', 'vtrace')}."
        )
    if settings.normalize and "advantage" not in settings.method.columns:
        raise TrajframeError(
            f"{option('normalize', True)} standardises advantage, which {option('estimator', settings.estimator)} "
            "does not compute. Leave one of them out."
        )


def _with_models(settings: AdvantageSettings, critic: "CriticSource | None", policy: object) -> AdvantageSettings:
    if critic is None and policy is None:
        return settings
    from trajframe.nets.policy import Policy
    from trajframe.rollout.behaviors import as_critic

    if isinstance(policy, PATH_TYPES):
        policy = Policy.load(policy)
    if policy is not None and not isinstance(policy, Policy):
        raise TrajframeError(
            "recompute takes a tj.Policy or its path, which the footers can identify, not a "
            f"{type(policy).__name__}. For another, use tj.with_logprobs, then tj.write."
        )
    return replace(settings, critic=None if critic is None else as_critic(critic), policy=policy)


def _output_folder(source: Source | None, out: StrPath, run: Run) -> AnyPath:
    folder = user_path(out).absolute() / check_run_name(str(run.info.run))
    require_writable(folder)
    if source is not None and includes(source, folder):
        raise TrajframeError(
            f"the output {folder} is inside the input, which is never changed. Choose another {option('out')}."
        )
    return folder


def _origins(source: Source, runs: Sequence[Run], options: dict[str, object]) -> list[dict[str, object]]:
    """What each run's rows depend on. Another tool's files are told apart by all of `source`, and by the `options`."""
    foreign = {} if all(run.stored for run in runs) else {**fingerprint(list_files(source)), **options}
    return [
        {"run_id": run.info.run_id, **fingerprint([part.path for part in run.stored.parts])} if run.stored else foreign
        for run in runs
    ]


def _table_origin(run: Run) -> dict[str, object]:
    """A table in memory has no files, so its rows tell whether an interrupted job had the same input."""
    rows = run.steps.collect()
    return {"rows": rows.height, "crc32": zlib.crc32(rows.rechunk().write_ipc_stream(None).getbuffer())}


def _for_run(settings: AdvantageSettings, run: Run, given: Mapping[str, bool]) -> AdvantageSettings:
    """With the run's own γ, λ and reward column where the caller has not `given` one."""
    info = run.info
    reward = str(settings.reward) if given["reward"] else info.reward_column
    if reward != settings.reward:
        note(f"the values of {info.run} belong to the column {reward!r}, so that is used as the reward.")
    return replace(
        settings,
        gammas=settings.gammas or (DEFAULT_GAMMA if info.gamma is None else info.gamma,),
        lam=settings.lam if given["lam"] or info.lam is None else info.lam,
        reward=reward,
    )


def _note_default_gamma(runs: Sequence[Run]) -> None:
    if names := [run.info.run for run in runs if run.info.gamma is None]:
        which = f"run {names[0]!r}" + (f" and {counted(len(names) - 1, 'other')}" if names[1:] else "")
        note(f"no γ is stored with {which}, so {DEFAULT_GAMMA} is used. Choose another with {option('gamma')}.")


@dataclass
class _PieceRunner:
    """Works through pieces: on the pool's workers, or on threads where the pool is this process."""

    pool: Pool
    threads: int
    progress: StepsProgress
    total: int | None
    done: int = 0

    def map(
        self, work: Callable[[PieceJob], PieceResult], jobs: Iterable[PieceJob], activity: str
    ) -> list[PieceResult]:
        def count(result: PieceResult) -> PieceResult:
            self.done += result.rows
            self.progress(activity, self.done, self.total)
            return result

        if not isinstance(jobs, list):  # another tool's rows, read as they are needed
            return [count(work(job)) for job in jobs]
        if isinstance(self.pool, InProcess):
            return map_threads(work, jobs, self.threads, on_result=count)
        return sorted(map(count, map_items(self.pool, work, jobs)), key=lambda result: result.number)


def _carry_out(plans: list[RunPlan], launcher: Launcher, progress: StepsProgress, report: RunReport) -> None:
    stored = [plan.run.stored for plan in plans if plan.run.stored]
    rows = sum(part.rows for run in stored for part in run.parts)
    passes = 2 if plans[0].settings.normalize else 1
    has_networks = plans[0].fit_seed is not None or plans[0].settings.critic or plans[0].settings.policy

    def pays() -> bool:
        # Reading and writing are as quick on threads. Networks are worth more cores than those can be given.
        return bool(has_networks) and rows > 10**7 and available_cores() > MOST_FILES_AT_ONCE

    most = max((sum(1 + part.rows // 10**6 for part in run.parts) for run in stored), default=1)
    with launcher.start(most=most, pays=pays) as pool, one_blas_thread():
        threads = min(launcher.size or available_cores(), MOST_FILES_AT_ONCE)
        runner = _PieceRunner(pool, threads, progress, passes * rows if len(stored) == len(plans) else None)
        for plan in plans:
            if plan.fit_seed is not None:
                progress("fitting a critic", runner.done, runner.total)
                plan = with_fitted_critic(plan, plan.fit_seed)
            report(_write_run(plan, runner))


def _write_run(plan: RunPlan, runner: _PieceRunner) -> dict[str, Any]:
    stored, settings = plan.run.stored, plan.settings
    pieces = None if stored is None else cut_into_pieces(stored, settings.horizon)

    def jobs(plan: RunPlan) -> Iterable[PieceJob]:
        return _jobs(plan, plan.run.batches()) if pieces is None else list(_jobs(plan, iter(pieces)))

    if settings.normalize:
        scaling = (plan.earlier or {}).get("normalized_by")
        scaling = scaling or combine_moments(runner.map(advantage_moments, jobs(plan), "measuring"))
        plan = replace(plan, entry=plan.entry | {"normalized_by": scaling})
    plan.make_folder()
    waiting = jobs(plan)
    # The last file's footer says that the run is whole, so it comes after all the others.
    groups = [waiting[:-1], waiting[-1:]] if isinstance(waiting, list) else [waiting]
    results = [result for group in groups for result in runner.map(write_piece, group, "writing")]
    if stored and stored.is_own:
        copy_metrics(stored.folder, plan.folder)
    remove_temporaries(plan.folder)
    if stand_ins := sum(result.stand_ins for result in results):
        warn(
            f"{plan.run.info.run}: {without_final_value(stand_ins)}. "
            f"{option('critic')} gives the right number where final_state is stored."
        )
    return {
        "run": plan.run.info.run,
        "path": plan.folder,
        "steps": sum(result.rows for result in results),
        "files": len(results),
        "files_kept": sum(result.was_kept for result in results),
        "columns": list(settings.method.columns),
        **settings.record,
        "fitted_critic": None if plan.fit_seed is None else checkpoint_path(plan.folder),
    }


def _jobs(plan: RunPlan, pieces: Iterator[Piece] | Iterator[pa.Table]) -> Iterator[PieceJob]:
    info, outdated, scaling = plan.info, plan.outdated, plan.entry.get("normalized_by")
    closing = plan.run.stored.status_of_copy if plan.run.stored else "finished"
    number, rows = 0, next(pieces, None)
    while rows is not None:
        following = next(pieces, None)
        split = tuple(episode for episode, _, _ in rows.split) if isinstance(rows, Piece) else ()
        footer = Footer(info, closing if following is None else None, split)
        yield PieceJob(number, plan.folder / part_name(number), footer, rows, plan.settings, outdated, scaling)
        number, rows = number + 1, following
