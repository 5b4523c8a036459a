"""The one training loop: collect a batch and store it, update the learner, log."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.learn.experience import BatchShard
from trajframe.learn.learner import Learner, Metrics
from trajframe.learn.shards import Shards
from trajframe.rollout.columns import ChosenColumns
from trajframe.rollout.driver import Driver, Round, WorkerLost, launch
from trajframe.rollout.plan import LanePlan, RolloutPlan
from trajframe.rollout.storage import open_storage
from trajframe.store.checkpoints import LATEST, checkpoint_name, checkpoint_path, save_checkpoint
from trajframe.store.info import RunInfo
from trajframe.store.metrics_log import append_metrics
from trajframe.store.parts import Position
from trajframe.workers.engines import Launcher
from trajframe.workers.interrupts import keeping

RECENT_EPISODES = 100
CHECKPOINT_SECONDS = 2.0

OnIteration = Callable[[Metrics, float], None]


@dataclass
class Training:
    """A run in progress. `iteration` is the next batch's number."""

    folder: Path
    info: RunInfo
    task: Task
    columns: ChosenColumns
    learner: Learner
    iteration: int = 0
    global_step: int = 0
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))

    @property
    def recent_return(self) -> float | None:
        return float(np.mean(self.recent_returns)) if self.recent_returns else None

    @property
    def share_done(self) -> float:
        settings = self.learner.settings
        limits = ((self.global_step, settings.n_steps), (self.iteration, settings.n_iterations))
        return max(done / limit for done, limit in limits if limit)

    @property
    def has_reached_target(self) -> bool:
        target, recent = self.learner.settings.target_return, self.recent_return
        return (
            target is not None
            and recent is not None
            and len(self.recent_returns) == RECENT_EPISODES
            and recent >= target
        )

    @property
    def is_finished(self) -> bool:
        return self.share_done >= 1 or self.has_reached_target

    def save(self, name: str) -> None:
        position = {
            "iteration": self.iteration,
            "global_step": self.global_step,
            "recent_returns": list(self.recent_returns),
            "info": self.info.to_json(),
        }
        sections = self.learner.to_sections() | {"task": self.task.to_section(), "training": position}
        save_checkpoint(checkpoint_path(self.folder, name), sections, replace=name == LATEST)


def run_training(
    launcher: Launcher, training: Training, position: Position, *, shared_disk: bool, progress: OnIteration | None
) -> Path:
    """Start the workers, and train until the run is finished. Its steps are stored from `position` on."""
    folder, settings = training.folder, training.learner.settings
    plan = RolloutPlan(
        training.task,
        LanePlan(settings.lanes or 1, settings.block_lanes or 1),
        (training.learner.seed, *b"train", position.iteration),
        columns=training.columns,
        first_step=position.global_step,
        workers_keep_rows=bool(settings.data_parallel) or shared_disk,
    )
    storage = partial(
        open_storage,
        plan,
        folder,
        training.info,
        shared_disk=shared_disk,
        first_part=position.part,
        first_episode=position.episode,
        store_every=settings.store_every,
    )
    steps = settings.n_steps or (settings.n_iterations or 0) * settings.batch_steps
    with (
        keeping(lambda: folder),
        launch(launcher, plan, storage, expected_steps=steps - plan.first_step) as driver,
    ):
        _loop(training, driver, progress)
    return folder


def _loop(training: Training, driver: Driver, progress: OnIteration | None) -> None:
    """However it ends, the latest checkpoint is that of the next policy to act."""
    settings = training.learner.settings
    shards: Shards[BatchShard] = Shards(driver.call) if driver.plan.workers_keep_rows else Shards.here()
    checkpoint_due = 0.0
    try:
        while not training.is_finished:
            if time.monotonic() >= checkpoint_due:
                training.save(LATEST)
                checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
            if settings.checkpoint_every and training.iteration % settings.checkpoint_every == 0:
                training.save(checkpoint_name(training.iteration))
            metrics = _iterate(training, driver, shards)
            append_metrics(training.folder, metrics)
            if progress is not None:
                progress(metrics, min(training.share_done, 1.0))
    except BaseException:
        training.global_step = driver.global_step
        with suppress(TrajframeError):  # the first error is the one to tell
            training.save(LATEST)
        raise
    training.save(LATEST)


def _iterate(training: Training, driver: Driver, shards: Shards[BatchShard]) -> Metrics:
    start = time.perf_counter()
    rounds = _collect_batch(training, driver)
    collected = time.perf_counter()
    steps = None if driver.plan.workers_keep_rows else [batch.get() for each in rounds for batch in each.batches]
    try:
        training.learner.receive(shards, steps)
        if any(each.has_lost_worker for each in rounds):
            raise WorkerLost
        update = training.learner.update(shards, training.iteration, training.share_done)
    except WorkerLost:  # the batch has lost rows, or has a break in some lanes
        update = {"outcome": "worker lost"}

    returns = np.concatenate([each.episode_returns for each in rounds])
    lengths = np.concatenate([each.episode_lengths for each in rounds])
    training.recent_returns.extend(returns[-RECENT_EPISODES:].tolist())
    training.iteration, training.global_step = training.iteration + 1, driver.global_step
    return {
        "iteration": training.iteration - 1,
        "global_step": training.global_step,
        "episodes": len(returns),
        "mean_return": float(returns.mean()) if len(returns) else None,
        "mean_length": float(lengths.mean()) if len(returns) else None,
        "recent_return": training.recent_return,
        **update,
        "collect_s": collected - start,
    }


def _collect_batch(training: Training, driver: Driver) -> list[Round]:
    settings, actor = training.learner.settings, training.learner.actor()
    rounds, missing = [], settings.batch_rows
    while missing > 0:
        rounds.append(driver.roll(actor, iteration=training.iteration, most_rows=missing))
        missing -= rounds[-1].rows
    return rounds
