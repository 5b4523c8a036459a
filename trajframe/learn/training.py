"""`train`: start a run, or resume one."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gymnasium.vector import AutoresetMode

from trajframe.envs.steppers import StepperSource, stepper_kind
from trajframe.envs.task import EnvSource, Task, find_task, restore_task
from trajframe.errors import TrajframeError, argument, note, option, phrase, require_whole
from trajframe.learn.algorithms.cloning import Demonstrations
from trajframe.learn.known import algorithm_names
from trajframe.learn.learner import Learner
from trajframe.learn.loop import OnIteration, Training, run_training
from trajframe.learn.settings import (
    Settings,
    choose_settings,
    given_settings,
    takes_settings,
    tuned_names,
)
from trajframe.rollout.columns import ChosenColumns
from trajframe.rollout.plan import plan_lanes, usual_lanes
from trajframe.store.checkpoints import (
    Section,
    checkpoint_path,
    find_checkpoint,
    kept_checkpoints,
    load_checkpoint,
    run_of_checkpoint,
    save_checkpoint,
)
from trajframe.store.entry_names import EntryNames, with_names
from trajframe.store.files import StrPath, claim_run_folder, local_path, locked
from trajframe.store.info import RunInfo, library_versions
from trajframe.store.metrics_log import mend_metrics
from trajframe.store.parts import Position, find_position
from trajframe.store.writer import named
from trajframe.table.strict_json import jsonable
from trajframe.workers.engines import Engine, Launcher

DATA_PARALLEL_STEPS = 16_384
# With fewer steps of a lane in a batch, advantages lean more on the critic than on rewards.
SHORTEST_LANE = 32
RESUMABLE = ("n_steps", "n_iterations", "target_return", "store_every", "checkpoint_every")
DEMONSTRATIONS_FILE = "demonstrations.npz"


@takes_settings()
def train(
    env: EnvSource | None = None,
    *,
    n_steps: int | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    stepper: StepperSource | None = None,
    autoreset: AutoresetMode | str | None = None,
    tuned: bool = True,
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
    state_names: EntryNames = None,
    action_names: EntryNames = None,
    workers: int | None = None,
    backend: str = "process",
    address: str | None = None,
    shared_disk: bool = False,
    progress: OnIteration | None = None,
    **settings: Any,
) -> Path:
    """Train a policy, store its steps, metrics and checkpoints as a new run in `out`, and return the run's folder.

    `env` is an id, or a function that makes the environment. `seed` is 0 by default. With `resume`, that run goes on
    from its last checkpoint until it has `n_steps` in all. `progress(metrics, share_done)` is called after each
    iteration. The arguments for the environment, its stepper, masks and infos, the labels, the names and the workers
    are those of `collect`.

    A setting that is left out, or None, takes a known task's tuned value (unless `tuned=False`), or else its default.

    >>> run = tj.train("CartPole-v1", n_iterations=2, batch_steps=256, out="runs", tuned=False)
    >>> tj.metrics(run)["iteration"].to_list()
    [0, 1]
    """
    given = given_settings({"n_steps": n_steps, "stepper": stepper_kind(stepper), **settings}, train)
    if given.get("algo") in algorithm_names(imitates=True):
        remedy = phrase(python="tj.imitate", shell="`trajframe imitate`")
        raise TrajframeError(f"{given['algo']} learns from demonstrations. Use {remedy}.")
    if resume is not None and out is not None:
        raise TrajframeError(f"{option('resume')} writes into the run itself. Leave out {option('out')}.")
    names: dict[str, Any] = {"state_names": state_names, "action_names": action_names}
    labels = RunInfo(run=name, seed=seed, group=group, tags=dict(tags or {}), **names)

    def job(launcher: Launcher) -> Path:
        if resume is not None:
            path = _checkpoint_to_resume(resume)
            with locked(path.parent.parent):
                training = _restore(path, given, labels, env, env_args, max_episode_steps, stepper, autoreset)
                return _continue(launcher, training, shared_disk=shared_disk, progress=progress)
        if (env is None and not callable(stepper)) or out is None:
            raise TrajframeError(
                f"give {option('env')} and {option('out')} to start a run, or {option('resume')} to continue one."
            )
        task = task_to_learn(env, env_args, max_episode_steps, given, stepper, autoreset)
        settled = settle(task, given, tuned=tuned, shared_disk=shared_disk)
        return start_run(launcher, task, settled, labels, out, shared_disk=shared_disk, progress=progress)

    return Engine(workers, backend, address).run(job)


def task_to_learn(
    env: EnvSource | None,
    env_args: Mapping[str, Any] | None,
    max_episode_steps: int | None,
    given: Mapping[str, Any],
    stepper: StepperSource | None = None,
    autoreset: AutoresetMode | str | None = None,
) -> Task:
    """An environment's own vectorised form may lack its infos, so it is not used where the settings need them."""
    vectorize = given.get("vectorize", True) and not any(map(given.get, ("info", "state_info", "action_mask")))
    stepper = stepper or given.get("stepper")
    return find_task(env, env_args, max_episode_steps, vectorize=vectorize, stepper=stepper, autoreset=autoreset)


def _columns(task: Task, settings: Settings) -> ChosenColumns:
    chosen = {name: getattr(settings, name) for name in ("info", "state_info", "action_mask", "lane_column")}
    return ChosenColumns.of(task, **chosen)


def settle(task: Task, given: Mapping[str, Any], *, tuned: bool, shared_disk: bool) -> Settings:
    """The settings with nothing left open, as the run records them."""
    tuning_key = "atari-ram" if task.env_args.get("obs_type") == "ram" else task.id
    settings = choose_settings(given, tuning_key if tuned else None)
    if tuned and (names := tuned_names(given, tuning_key)):
        chosen = ", ".join(option(name, getattr(settings, name)) for name in names)
        note(
            f"using the tuned settings for {task.id}: {chosen}. For the plain defaults, give {option('tuned', False)}."
        )
    lanes = plan_lanes(
        task,
        lanes=given.get("lanes"),
        block_lanes=settings.block_lanes,
        usual=settings.lanes or usual_lanes(task, if_vectorized=32),
        most=settings.batch_steps // SHORTEST_LANE,
    )
    is_large = settings.batch_steps >= DATA_PARALLEL_STEPS and len(lanes.blocks) > 1
    if shared_disk and settings.data_parallel is False:
        raise TrajframeError(
            f"with {option('shared_disk', True)} the rows stay on the workers, so the update must be data-parallel."
        )
    return replace(
        settings,
        lanes=lanes.lanes,
        block_lanes=lanes.block_lanes,
        vectorize=task.is_vectorized,
        data_parallel=(is_large or shared_disk) if settings.data_parallel is None else settings.data_parallel,
    )


def start_run(
    launcher: Launcher,
    task: Task,
    settings: Settings,
    labels: RunInfo,
    out: StrPath,
    demonstrations: Demonstrations | None = None,
    *,
    shared_disk: bool,
    progress: OnIteration | None,
) -> Path:
    """Train a new run. `labels` has its name, seed, group, tags and entries' names, and further settings to record."""
    seed = require_whole("seed", labels.seed or 0, least=0)
    columns, learner = _columns(task, settings), Learner.new(task, settings, seed, demonstrations)
    command = "train" if demonstrations is None else "imitate"
    info = replace(
        labels,
        **task.provenance(),
        seed=seed,
        algo=settings.algo,
        gamma=settings.gamma,
        lam=settings.lam,
        reward_column=learner.algorithm.reward_column,
        critic="trained",
        settings={"command": command, **asdict(settings), **labels.settings, "gammas": learner.critic.gammas},
        versions=library_versions(),  # making the environment may have loaded more
    )
    info = named(with_names(info, labels.state_names, labels.action_names, taken=columns.names), labels.run)
    parent = local_path(out, "training")
    folder = parent / claim_run_folder(parent, str(info.run)).name
    with locked(folder):
        if demonstrations is not None:
            save_checkpoint(checkpoint_path(folder, DEMONSTRATIONS_FILE), {"demonstrations": vars(demonstrations)})
        training = Training(folder, info, task, columns, learner)
        return run_training(launcher, training, Position(), shared_disk=shared_disk, progress=progress)


def _checkpoint_to_resume(run: StrPath) -> Path:
    purpose = "resuming a training run"
    path = local_path(find_checkpoint(given := local_path(run, purpose)), purpose)
    if run_of_checkpoint(path) is None or given.is_file():
        raise TrajframeError(f"{option('resume')} takes a run's folder, and {run} is not one.")
    return path


def _restore(
    path: Path,
    given: Mapping[str, Any],
    labels: RunInfo,
    env: EnvSource | None,
    env_args: Mapping[str, Any] | None,
    max_episode_steps: int | None,
    stepper: StepperSource | None,
    autoreset: AutoresetMode | str | None,
) -> Training:
    """The run as its checkpoint left it. Of what the caller gives, only the `RESUMABLE` settings may be new."""
    folder = path.parent.parent

    def build(sections: dict[str, Section]) -> Training:
        stored = sections["training"]
        info = RunInfo.from_json(stored["info"])
        _require_unchanged(
            {"seed": labels.seed, "name": labels.run, "group": labels.group, "tags": jsonable(labels.tags) or None},
            {"seed": info.seed, "name": info.run, "group": info.group, "tags": info.tags},
        )
        renamed = with_names(info, labels.state_names, labels.action_names)
        _require_unchanged({key: getattr(renamed, key) for key in ("state_names", "action_names")}, vars(info))
        settings = _resumed_settings(info, given)
        if settings.stepper == "function" and stepper is None:
            raise TrajframeError(f"{folder} was trained with a stepper. Give it again, as {option('stepper')}.")
        making: dict[str, Any] = {
            "vectorize": settings.vectorize,
            "stepper": stepper or settings.stepper,
            "autoreset": autoreset,
        }
        task = restore_task(sections["task"], env, env_args, max_episode_steps, **making)
        if task.id != info.env:
            raise TrajframeError(f"{folder} was trained on {info.env}, not {task.id}.")
        _require_unchanged({"max_episode_steps": task.time_limit}, {"max_episode_steps": info.max_episode_steps})
        if env_args:
            _require_unchanged({"env_args": _comparable(task.env_args)}, {"env_args": _comparable(info.env_args)})
        demonstrations = _load_demonstrations(folder) if settings.algo in algorithm_names(imitates=True) else None
        learner = Learner.new(task, settings, info.seed or 0, demonstrations)
        learner.restore(sections)
        learner.actor().require_fit(task)
        info = replace(info, settings=info.settings | asdict(settings))
        training = Training(
            folder, info, task, _columns(task, settings), learner, stored["iteration"], stored["global_step"]
        )
        training.recent_returns.extend(stored["recent_returns"])
        return training

    return load_checkpoint(path, build)


def _resumed_settings(info: RunInfo, given: Mapping[str, Any]) -> Settings:
    stored = Settings(**{key: value for key, value in info.settings.items() if key in Settings.__dataclass_fields__})
    wanted = replace(stored, **given)
    _require_unchanged({key: value for key, value in asdict(wanted).items() if key not in RESUMABLE}, asdict(stored))
    if given.keys() & {"n_steps", "n_iterations"}:  # a new length replaces the old goals
        return replace(replace(wanted, n_steps=None, n_iterations=None, target_return=None), **given)
    return wanted


def _require_unchanged(wanted: Mapping[str, object], stored: Mapping[str, object]) -> None:
    for name, value in wanted.items():
        if value is not None and value != stored[name]:
            was = "none" if stored[name] in (None, {}) else stored[name]
            raise TrajframeError(
                f"a resumed run keeps its {argument(name)} ({was}). Leave that out, or start a new run."
            )


def _comparable(env_args: Mapping[str, Any]) -> object:
    """As a run records them, but for the addresses in objects' descriptions, which differ in each process."""
    return json.loads(re.sub(r" at 0x[0-9a-fA-F]+", "", json.dumps(jsonable(env_args))))


def _load_demonstrations(folder: Path) -> Demonstrations:
    path = checkpoint_path(folder, DEMONSTRATIONS_FILE)
    return load_checkpoint(path, lambda sections: Demonstrations(**sections["demonstrations"]))


def _continue(launcher: Launcher, training: Training, *, shared_disk: bool, progress: OnIteration | None) -> Path:
    folder = training.folder
    kept = (Position(iteration + 1) for iteration in kept_checkpoints(checkpoint_path(folder)))
    position = find_position(folder, Position(training.iteration, training.global_step), *kept)
    training.iteration, training.global_step = position.iteration, position.global_step
    if training.is_finished:
        note(
            f"{folder} has met its goal, at {training.global_step:,} steps. "
            f"To go on, raise {argument('n_steps')} or the target."
        )
        return folder
    mend_metrics(folder)
    resumed = {"command": "resume", "iteration": position.iteration, "global_step": position.global_step}
    training.info = replace(training.info, history=[*training.info.history, resumed], versions=library_versions())
    return run_training(launcher, training, position, shared_disk=shared_disk, progress=progress)
