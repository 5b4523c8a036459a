"""A block of lanes: the unit of seeding and of inference. Its rows do not depend on where it runs."""

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from trajframe.envs.lanes import open_lanes
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, option
from trajframe.kernels.acting import are_finite
from trajframe.kernels.lanes import run_counters
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.critic import Critic
from trajframe.nets.masks import are_allowed, count_choices
from trajframe.rollout.actor import Actor
from trajframe.rollout.adapters.base import Decision, Situation
from trajframe.rollout.adapters.simple import NetworkBehavior
from trajframe.rollout.columns import ChosenColumns
from trajframe.rollout.plan import BlockPlan
from trajframe.rollout.ticks import Grid, LazyBatch, Picked, Tick, to_batch
from trajframe.table import spaces
from trajframe.table.spaces import SpaceValues


def _no_entries() -> NDArray[Any]:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class BlockReport:
    """What a block did in a round: enough for the driver to keep count, even where the rows stay on the worker.

    `batch` is ordered by tick and then by lane. `infos` and `state_infos` have the chosen values of each of its rows.
    `info_bytes` is the size of the arrays among those. The `episode_` arrays describe the episodes that ended.
    `episode_seeds` is empty without reset seeds. `failure` cut the round short; the rows before it hold.
    """

    block: int
    is_finished: bool
    failure: BaseException | None
    digest: str | None
    doubts: tuple[str, ...] = ()
    batch: LazyBatch | None = None
    infos: Picked = ()
    state_infos: Picked = ()
    info_bytes: int = 0
    rows_by_tick: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_ticks: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_lengths: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_returns: NDArray[np.float64] = field(default_factory=_no_entries)
    episode_seeds: NDArray[np.int64] = field(default_factory=_no_entries)


class Block:
    def __init__(self, task: Task, plan: BlockPlan, columns: ChosenColumns) -> None:
        self.task, self.plan, self._columns = task, plan, columns
        self._infos, self._state_infos = columns.infos()
        self._taken_names = set(columns.names)
        states = task.observation_space
        self._has_plain_states = isinstance(states, Box) and states.dtype in (np.float32, np.float64)
        count = len(plan.lanes)
        self._rng = np.random.default_rng(plan.seed)
        *lane_seeds, sampler_seed = self._rng.integers(2**31, size=count + 1).tolist()
        self.lanes = open_lanes(task, lane_seeds, plan.reset_seeds)
        self._sampler = (
            batch_space(task.action_space, count) if task.is_vectorized else copy.deepcopy(task.action_space)
        )
        self._sampler.seed(sampler_seed)
        self._length, self._total = np.zeros(count, np.int32), np.zeros(count)
        self._rows = 0
        self._checked: SpaceValues = None
        # Each lane has its own share of the episodes: taking the first to finish would favour the short ones.
        share = np.inf if plan.episodes is None else (plan.episodes + count - 1 - np.arange(count)) // count
        self._episodes_left = np.full(count, share, float)
        self._wanted = (self._episodes_left > 0) & (plan.steps is None or plan.steps > 0)
        self._is_finished = not self._wanted.any()
        self._actor: Actor | None = None
        self._next_tick: Tick | None = None
        self._doubts: set[str] = set()

    def roll(self, actor: Actor, ticks: int) -> BlockReport:
        """Step each lane up to `ticks` times. However the ticks are split among calls, the rows are the same."""
        taken: list[Tick] = []
        failure: BaseException | None = None
        self._infos.copied_bytes = self._state_infos.copied_bytes = 0
        try:
            if actor is not self._actor:
                self._policy = actor.policy.for_block(
                    self.task.action_space, self._sampler, is_alone=self.plan.is_alone
                )
                self._actor = actor
            while len(taken) < ticks and not self._is_finished:
                self._tick(actor, taken)
        except (TrajframeError, KeyboardInterrupt) as error:
            failure = error
        report = BlockReport(self.plan.index, self._is_finished, failure, actor.digest())
        return self._with_steps(report, actor, taken) if taken else report

    def _tick(self, actor: Actor, taken: list[Tick]) -> None:
        tick, self._next_tick = self._next_tick or self._begin(actor, self._wanted), None
        decision, valid = tick.decision, tick.valid
        outcome = self.lanes.step(decision.action, valid, decision.given)
        tick.next_state, tick.reward, tick.terminated, tick.truncated = outcome
        self._require_finite(tick)
        self._count(valid, tick.terminated, tick.truncated)
        if keys := self._infos.keys:
            tick.infos = list(map(self._infos.pick, self.lanes.step_infos(keys, valid)))
        taken.append(tick)
        if decision.value is not None and actor.keeps_values and actor.critic is None:
            cut = valid & (tick.truncated > tick.terminated)
            if cut.any() and (values := self._values_after(actor, tick.next_state, cut)) is not None:
                tick.final_values = np.where(cut, values, np.nan)

    def _begin(self, actor: Actor, wanted: Flags) -> Tick:
        """A tick as far as its actions."""
        lanes, policy, mask = self.lanes, self._policy, self._columns.mask
        state, valid = lanes.observe(wanted)
        acting = lanes.acting(valid) if mask or policy.is_foreign else valid
        masks = None if mask is None else mask.read(self.task.action_space, lanes, state, acting)
        picked: Picked = ()
        if keys := self._state_infos.keys:
            infos = lanes.state_infos(keys)
            picked = [self._state_infos.pick(infos[lane]) for lane in valid.nonzero()[0].tolist()]
        now = Situation(state, acting, self._rng, actor.deterministic, masks, lanes.fresh, None, lanes.observations)
        decision = self._checked_decision(now) if policy.is_foreign else policy.decide(now)
        return Tick(state, valid, decision, masks, lanes.resets, lanes.episode_seeds, picked)

    def _checked_decision(self, now: Situation) -> Decision:
        """That of a policy which runs somebody else's code."""
        policy = self._policy
        now.infos = self.lanes.state_infos() if policy.reads_infos else None
        decision = policy.decide(now)
        self.lanes.make_harmless(decision.action)
        if decision.columns and (clashes := decision.columns.keys() & self._taken_names):
            raise TrajframeError(f"the agent's {min(clashes)!r} is the name of another column. Give it another.")
        if now.masks is not None:
            is_allowed = are_allowed(self.task.action_space, decision.action[now.valid], now.masks[now.valid])
            if not is_allowed.all():
                self._doubts.add(
                    f"{policy.name} took actions that the mask forbids. A tj.Agent is given the masks if its function "
                    "has the keyword mask."
                )
        return decision

    def _count(self, valid: Flags, terminated: Flags, truncated: Flags) -> None:
        if self.plan.steps is not None:
            self._rows += int(np.count_nonzero(valid))
            if self._rows >= self.plan.steps:
                # A lane between two episodes is not `valid`, and must not begin another.
                self._wanted = valid & ~(terminated | truncated)
                self._is_finished = not self._wanted.any()
        elif self.plan.episodes is not None:
            self._episodes_left -= valid & (terminated | truncated)
            self._wanted = self._episodes_left > 0
            self._is_finished = not self._wanted.any()

    def _values_after(self, actor: Actor, next_state: SpaceValues, cut: Flags) -> Floats | None:
        """The policy's own values of the final states of the lanes that a time limit has `cut`."""
        policy = self._policy
        if not policy.remembers:
            now = Situation(next_state, np.zeros_like(cut), self._rng)
            if self._columns.mask is not None:
                now.masks = np.ones((len(cut), count_choices(self.task.action_space)), np.bool_)
            if policy.reads_infos:
                now.infos = self.lanes.step_infos(None, np.ones_like(cut))
            return policy.values(now)
        if self.lanes.can_wait:
            # A call of its own would disturb the other lanes' memory, so these lanes wait through the next tick's.
            self._next_tick = self._begin(actor, self._wanted & ~cut)
            return self._next_tick.decision.value
        self._doubts.add(
            f"{policy.name} has a memory, so it can value a truncated episode's final state only under next-step "
            f"autoreset. final_value is null there. Change the stepper's mode, or give {option('critic')}."
        )
        return None

    def _require_finite(self, tick: Tick) -> None:
        # `state` was checked as the last tick's `next_state`, unless a reset has replaced it.
        batches = (tick.next_state,) if tick.state is self._checked else (tick.state, tick.next_state)
        self._checked = tick.next_state
        if self._has_plain_states and are_finite(tick.reward, batches[0], batches[-1]):
            return
        if not np.isfinite(tick.reward).all():
            raise self._not_finite("reward", tick.reward)
        for batch in batches:
            for _, values in spaces.leaves(self.task.observation_space, batch):
                if values.dtype.kind != "f" or np.isfinite(values).all():
                    continue
                if isinstance(self._policy, NetworkBehavior) or np.isnan(values).any():
                    raise self._not_finite("state", values)

    def _not_finite(self, name: str, values: Floats) -> TrajframeError:
        what = "NaN" if np.isnan(values).any() else "infinity"
        return TrajframeError(f"{self.task.id} gave {what} in a {name}. Mend the environment; earlier steps are sound.")

    def _with_steps(self, report: BlockReport, actor: Actor, taken: list[Tick]) -> BlockReport:
        grid = Grid.of(taken)
        done, step, returns = grid.done, np.empty(grid.valid.shape, np.int32), np.empty(grid.valid.shape)
        run_counters(grid.valid, done, grid.reward, self._length, self._total, step, returns)
        batch = LazyBatch(partial(to_batch, taken, grid, step, self.plan.lanes, actor)) if grid.valid.any() else None
        # A critic that can fail must do so here, where earlier steps are safe. Somebody else's may not suit threads.
        if batch and not (self._has_plain_states and isinstance(actor.critic, Critic | None)):
            batch.get()
        ended = np.flatnonzero(done)
        if self.plan.reset_seeds:
            report = replace(report, episode_seeds=np.array([tick.episode_seeds for tick in taken]).take(ended))
        return replace(
            report,
            doubts=tuple(self._doubts),
            batch=batch,
            infos=[row for tick in taken for row in tick.infos],
            state_infos=[row for tick in taken for row in tick.state_infos],
            info_bytes=self._infos.copied_bytes + self._state_infos.copied_bytes,
            rows_by_tick=grid.valid.sum(axis=1),
            episode_ticks=ended // len(self.plan.lanes),
            episode_lengths=step.take(ended).astype(np.int64) + 1,
            episode_returns=returns.take(ended),
        )
