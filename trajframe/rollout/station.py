"""The worker's side of a rollout: its blocks, and the calls that the driver makes on them."""

from dataclasses import dataclass, field, replace

from trajframe.errors import TrajframeError
from trajframe.rollout.actor import Actor
from trajframe.rollout.block import Block, BlockOrder
from trajframe.rollout.lanes import SeparateLanes
from trajframe.rollout.segment import Report, Segment
from trajframe.rollout.task import Task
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
class Station:
    setup: Setup
    blocks: list[Block]
    kept: dict[int, list[Segment]] = field(default_factory=dict)
    latest: list[Report] = field(default_factory=list)


def station_in(memory: Memory) -> Station:
    station: Station = memory["station"]
    return station


def roll_blocks(memory: Memory, setup: Setup | None, actor: Actor, ticks: int) -> list[Report]:
    if setup is not None:
        memory["station"] = Station(setup, [Block(setup.task, order, setup.info_keys) for order in setup.orders])
        _require_distinct(station_in(memory))
    station = station_in(memory)
    station.latest = []
    for block in station.blocks:
        # After a failure the other blocks report no ticks, so that the error is not kept waiting.
        has_failed = any(report.failure for report in station.latest)
        station.latest.append(report := block.roll(actor, 0 if has_failed else ticks))
        if station.setup.keeps_rows and report.segment is not None:
            station.kept.setdefault(report.block, []).append(report.segment)
    return [report if station.setup.sends_rows else replace(report, segment=None) for report in station.latest]


def close_blocks(memory: Memory) -> None:
    for block in station_in(memory).blocks if "station" in memory else ():
        block.lanes.close()


def _require_distinct(station: Station) -> None:
    envs = [env for block in station.blocks if isinstance(block.lanes, SeparateLanes) for env in block.lanes.envs]
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise TrajframeError("the env function returned the same environment twice. Make a new one, or pass lanes=1.")
