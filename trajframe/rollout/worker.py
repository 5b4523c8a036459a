"""The worker's side of a rollout: its blocks, and the calls that the driver makes on them."""

from dataclasses import dataclass, replace

from trajframe.envs.lanes import SeparateLanes
from trajframe.envs.steppers import ENVPOOL
from trajframe.errors import TrajframeError, option
from trajframe.rollout.actor import Actor
from trajframe.rollout.block import Block, BlockReport
from trajframe.rollout.plan import BlockPlan, RolloutPlan
from trajframe.table.batch import StepBatch
from trajframe.workers.state import WorkerState
from trajframe.workers.threads import map_threads, usable_threads


@dataclass(frozen=True)
class WorkerPlan:
    """What a new worker needs. It `sends_rows` to the driver unless it stores them itself."""

    rollout: RolloutPlan
    blocks: list[BlockPlan]
    sends_rows: bool


class RolloutWorker:
    """`latest` are the last round's reports, with their rows. `kept` has each block's batches, for a learner."""

    def __init__(self, plan: WorkerPlan, actor: Actor) -> None:
        self.plan, self.actor = plan, actor
        self.blocks = [Block(plan.rollout.task, block, plan.rollout.columns) for block in plan.blocks]
        self.latest: list[BlockReport] = []
        self.kept: dict[int, list[StepBatch]] = {}

    def roll(self, ticks: int) -> None:
        """envpool steps without the GIL, so its blocks run side by side on threads."""
        failures: list[BaseException] = []

        def roll_one(block: Block) -> BlockReport:
            # After a failure the other blocks report no ticks, so that the error is not kept waiting.
            report = block.roll(self.actor, 0 if failures else ticks)
            failures.extend([report.failure] if report.failure else [])
            return report

        suits_threads = self.plan.rollout.task.stepper_kind == ENVPOOL and not self.actor.is_foreign
        self.latest = []
        self.latest = map_threads(roll_one, self.blocks, usable_threads() if suits_threads else 1)

    def require_distinct(self) -> None:
        envs = [env for block in self.blocks if isinstance(block.lanes, SeparateLanes) for env in block.lanes.envs]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise TrajframeError(
                f"the env function returned the same environment twice. Make a new one, or pass {option('lanes', 1)}."
            )


def roll_blocks(state: WorkerState, plan: WorkerPlan | None, actor: Actor | None, ticks: int) -> list[BlockReport]:
    """One round of this worker's blocks. `plan` comes with the first, and `actor` whenever it is new to the worker."""
    if plan is not None and actor is not None:
        state.keep(RolloutWorker(plan, actor)).require_distinct()
    worker = state.require(RolloutWorker)
    worker.actor = actor or worker.actor
    worker.roll(ticks)
    for report in worker.latest:
        if worker.plan.rollout.workers_keep_rows and report.batch is not None:
            worker.kept.setdefault(report.block, []).append(report.batch.get())
    return [
        report if worker.plan.sends_rows else replace(report, batch=None, infos=(), state_infos=())
        for report in worker.latest
    ]


def take_kept_batches(state: WorkerState) -> dict[int, list[StepBatch]]:
    """Each block's batches since the last call. A worker that has just replaced a dead one has none."""
    if (worker := state.find(RolloutWorker)) is None:
        return {}
    kept, worker.kept = worker.kept, {}
    return kept


def close_blocks(state: WorkerState) -> None:
    if (worker := state.take(RolloutWorker)) is not None:
        for block in worker.blocks:
            block.lanes.close()
