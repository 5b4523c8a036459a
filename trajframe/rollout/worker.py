"""The worker's side of a rollout: its blocks, and the calls that the driver makes on them."""

from dataclasses import dataclass, field, replace

from trajframe.envs.lanes import SeparateLanes
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.rollout.actor import Actor
from trajframe.rollout.block import Block, BlockOrder
from trajframe.rollout.segment import Report, Segment
from trajframe.workers.pool import Memory


@dataclass(frozen=True)
class Setup:
    """What a new worker needs. It `keeps_rows` to learn from them, and `sends_rows` unless it stores them itself."""

    task: Task
    orders: list[BlockOrder]
    info_keys: tuple[str, ...]
    keeps_rows: bool
    sends_rows: bool


@dataclass
class RolloutWorker:
    setup: Setup
    blocks: list[Block]
    kept: dict[int, list[Segment]] = field(default_factory=dict)
    latest: list[Report] = field(default_factory=list)


def worker_in(memory: Memory) -> RolloutWorker:
    worker: RolloutWorker = memory["worker"]
    return worker


def roll_blocks(memory: Memory, setup: Setup | None, actor: Actor, ticks: int) -> list[Report]:
    if setup is not None:
        memory["worker"] = RolloutWorker(setup, [Block(setup.task, order, setup.info_keys) for order in setup.orders])
        _require_distinct(worker_in(memory))
    worker = worker_in(memory)
    worker.latest = []
    for block in worker.blocks:
        # After a failure the other blocks report no ticks, so that the error is not kept waiting.
        has_failed = any(report.failure for report in worker.latest)
        worker.latest.append(report := block.roll(actor, 0 if has_failed else ticks))
        if worker.setup.keeps_rows and report.segment is not None:
            worker.kept.setdefault(report.block, []).append(report.segment)
    return [report if worker.setup.sends_rows else replace(report, segment=None) for report in worker.latest]


def close_blocks(memory: Memory) -> None:
    for block in worker_in(memory).blocks if "worker" in memory else ():
        block.lanes.close()


def _require_distinct(worker: RolloutWorker) -> None:
    envs = [env for block in worker.blocks if isinstance(block.lanes, SeparateLanes) for env in block.lanes.envs]
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise TrajframeError("the env function returned the same environment twice. Make a new one, or pass lanes=1.")
