"""`train`: start a run, or resume one."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trajframe.envs.task import EnvSource, Task, find_task, restore_task
from trajframe.errors import TrajframeError, note, require_whole
from trajframe.learn.demonstrations import DEMONSTRATIONS_FILE, Demonstrations
from trajframe.learn.learner import Learner
from trajframe.learn.loop import Progress, Training, run_loop
from trajframe.learn.resumption import Position, find_position, locked
from trajframe.learn.settings import IMITATION_METHODS, Settings, choose_settings, given_settings
from trajframe.nets.checkpoint import Section, find_checkpoint, load_checkpoint, save_checkpoint
from trajframe.rollout.driver import Plan, launch
from trajframe.rollout.lane_plan import SEPARATE_BLOCK_LANES, LanePlan, plan_lanes
from trajframe.rollout.storage import DriverStorage, SharedRun
from trajframe.store.files import TRAIN_FOLDER, StrPath, claim_run_folder
from trajframe.store.info import RunInfo, library_versions
from trajframe.store.metrics_log import mend_metrics
from trajframe.store.writer import RunWriter, named
from trajframe.table.assembler import Assembler
from trajframe.workers.engines import Engine, Launcher
from trajframe.workers.interrupts import keeping

DATA_PARALLEL_STEPS = 16_384
# With fewer steps of a lane in a batch, advantages lean more on the critic than on rewards.
SHORTEST_LANE = 32
RESUMABLE = ("n_steps", "n_iterations", "target_return", "store_every", "checkpoint_every")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `train` and `imitate` take, besides `Settings`."""

    env: EnvSource | None
    seed: int | None = None
    env_args: Mapping[str, Any] | None = None
    max_episode_steps: int | None = None
    tuned: bool = True
    name: str | None = None
    group: str | None = None
    tags: Mapping[str, Any] | None = None
    workers: int | None = None
    backend: str = "process"
    address: str | None = None
    shared_disk: bool = False
    progress: Progress | None = None

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple["Request", dict[str, Any]]:
        """A request, and the settings among the keywords."""
        own = {name: value for name, value in keywords.items() if name in cls.__dataclass_fields__}
        return cls(**own), given_settings({name: value for name, value in keywords.items() if name not in own})

    def run(self, job: Callable[[Launcher], Path]) -> Path:
        return Engine(self.workers, self.backend, self.address).run(job)


def train(
    env: EnvSource | None = None,
    *,
    n_steps: int | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    **options: Any,
) -> Path:
    """Train a policy, store its steps, metrics and checkpoints as a new run in `out`, and return the run's folder.

    `env` is an id, or a function that makes the environment. `seed` is 0 by default. With `resume`, that run goes on
    from its last checkpoint until it has `n_steps` in all.

    Options are the fields of `Settings` (`algo`, `batch_steps`, `gamma`, `max_kl`, `target_return`, …) and of `Request`
    (`name`, `env_args`, `workers`, …): the command's flags, with underscores. docs/training.md lists them.
    """
    request, given = Request.split({"env": env, "seed": seed, "n_steps": n_steps, **options})
    if given.get("algo") in IMITATION_METHODS:
        raise TrajframeError(f"{given['algo']} learns from demonstrations. Use `trajframe imitate`.")
    if resume is None:
        return start(request, given, out)
    if out is not None:
        raise TrajframeError("--resume writes into the run itself. Leave out --out.")
    return request.run(lambda launcher: _resume(launcher, request, given, resume))


def start(
    request: Request,
    given: dict[str, Any],
    out: StrPath | None,
    demonstrate: Callable[[Task], tuple[Demonstrations, dict[str, Any]]] | None = None,
) -> Path:
    """A new run. `demonstrate` gives an imitator its demonstrations, and what to record of them."""
    if request.env is None or out is None:
        raise TrajframeError("give --env and --out to start a run, or --resume to continue one.")
    env, seed = request.env, require_whole("seed", request.seed or 0, least=0)

    def job(launcher: Launcher) -> Path:
        task = find_task(env, request.env_args, request.max_episode_steps, vectorize=given.get("vectorize", True))
        settings = _settle(task, given, request, launcher)
        demonstrations, record = demonstrate(task) if demonstrate else (None, {})
        learner = Learner.new(task, settings, seed, demonstrations)
        info = RunInfo(
            **task.provenance(),
            seed=seed,
            group=request.group,
            tags=dict(request.tags or {}),
            algo=settings.algo,
            gamma=settings.gamma,
            lam=settings.lam,
            reward_column=learner.reward_column,
            critic="trained",
            settings={"command": "imitate" if demonstrate else "train", **asdict(settings), **record}
            | {"gammas": learner.critic.gammas},
        )
        info = named(info, request.name)
        folder = claim_run_folder(out, str(info.run))
        with locked(folder):
            if demonstrations is not None:
                save_checkpoint(folder / TRAIN_FOLDER / DEMONSTRATIONS_FILE, {"demonstrations": vars(demonstrations)})
            return _run(launcher, request, Training(folder, info, task, learner), Position())

    return request.run(job)


def _settle(task: Task, given: dict[str, Any], request: Request, launcher: Launcher) -> Settings:
    """The settings with nothing left open, as the run records them."""
    settings = choose_settings(given, _tuning_key(task) if request.tuned else None)
    layout = plan_lanes(
        task,
        lanes=given.get("lanes"),
        block_lanes=settings.block_lanes,
        usual=settings.lanes or (32 if task.is_vectorized else 2 * SEPARATE_BLOCK_LANES),
        most=settings.batch_steps // SHORTEST_LANE,
        workers=launcher.size,
    )
    is_large = settings.batch_steps >= DATA_PARALLEL_STEPS and len(layout.blocks) > 1
    if request.shared_disk and settings.data_parallel is False:
        raise TrajframeError("with --shared-disk the rows stay on the workers, so the update must be data-parallel.")
    return replace(
        settings,
        lanes=layout.lanes,
        block_lanes=layout.block_lanes,
        vectorize=task.is_vectorized,
        data_parallel=(is_large or request.shared_disk) if settings.data_parallel is None else settings.data_parallel,
    )


def _tuning_key(task: Task) -> str:
    return "atari-ram" if task.env_args.get("obs_type") == "ram" else task.id


def _resume(launcher: Launcher, request: Request, given: dict[str, Any], run: StrPath) -> Path:
    path = find_checkpoint(run)
    if path.parent.name != TRAIN_FOLDER or Path(run).is_file():
        raise TrajframeError(f"--resume takes a run's folder, and {run} is not one.")
    folder = path.parent.parent
    with locked(folder):
        training = load_checkpoint(path, lambda sections: _restore(folder, sections, request, given))
        position = find_position(folder, Position(training.iteration, training.global_step))
        training.iteration, training.global_step = position.iteration, position.global_step
        if training.is_finished:
            note(
                f"{folder} has met its goal, at {training.global_step:,} steps. To go on, raise --steps or the target."
            )
            return folder
        mend_metrics(folder)
        resumed = {"command": "resume", "iteration": position.iteration, "global_step": position.global_step}
        training.info = replace(training.info, history=[*training.info.history, resumed], versions=library_versions())
        return _run(launcher, request, training, position)


def _restore(folder: Path, sections: dict[str, Section], request: Request, given: dict[str, Any]) -> Training:
    stored = sections["training"]
    info = RunInfo.from_json(stored["info"])
    settings = Settings(**{key: value for key, value in info.settings.items() if key in Settings.__dataclass_fields__})
    wanted = replace(settings, **given)
    fixed = [name for name in given if name not in RESUMABLE and getattr(wanted, name) != getattr(settings, name)]
    own = {"seed": info.seed, "name": info.run, "group": info.group, "max_episode_steps": info.max_episode_steps}
    fixed += [name for name, value in own.items() if getattr(request, name) not in (None, value)]
    if fixed or request.tags:
        raise TrajframeError(f"a resumed run keeps its {(fixed or ['tags'])[0]}. Leave that out, or start a new run.")
    if given.keys() & {"n_steps", "n_iterations"}:  # a new length replaces the old goals
        wanted = replace(replace(wanted, n_steps=None, n_iterations=None, target_return=None), **given)

    task = restore_task(sections["task"], request.env, request.env_args, vectorize=settings.vectorize)
    if task.id != info.env:
        raise TrajframeError(f"{folder} was trained on {info.env}, not {task.id}.")
    demonstrations = None
    if settings.algo in IMITATION_METHODS:
        path = folder / TRAIN_FOLDER / DEMONSTRATIONS_FILE
        demonstrations = load_checkpoint(path, lambda saved: Demonstrations(**saved["demonstrations"]))
    learner = Learner.new(task, wanted, info.seed or 0, demonstrations)
    learner.restore(sections)
    learner.actor().require_fit(task)
    info = replace(info, settings=info.settings | asdict(wanted))
    training = Training(folder, info, task, learner, stored["iteration"], stored["global_step"])
    training.recent_returns.extend(stored["recent_returns"])
    return training


def _run(launcher: Launcher, request: Request, training: Training, position: Position) -> Path:
    folder, settings = training.folder, training.learner.settings
    layout = LanePlan(settings.lanes or 1, settings.block_lanes or 1)
    plan = Plan(
        training.task,
        layout,
        (training.learner.seed, *b"train", position.iteration),
        first_step=position.global_step,
        workers_keep_rows=bool(settings.data_parallel) or request.shared_disk,
    )

    def open_storage() -> DriverStorage | SharedRun:
        if request.shared_disk:
            blocks, every = len(layout.blocks), settings.store_every
            return SharedRun(folder.resolve(), training.info, blocks, position.part, position.episode, every)
        writer = RunWriter(folder, training.info, first_part=position.part)
        assembler = Assembler(first_episode=position.episode)
        return DriverStorage(writer, plan.task, (), assembler=assembler, store_every=settings.store_every)

    steps = settings.n_steps or (settings.n_iterations or 0) * settings.batch_steps
    with (
        keeping(lambda: folder),
        launch(launcher, plan, open_storage, expected_steps=steps - plan.first_step) as driver,
    ):
        run_loop(training, driver, request.progress)
    return folder
