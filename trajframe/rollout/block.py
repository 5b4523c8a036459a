"""A block of lanes: the unit of seeding and of inference. Its rows do not depend on where it runs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from trajframe.envs.lanes import open_lanes
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError, option
from trajframe.kernels.lanes import run_counters
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.masks import MASK_COLUMN, are_allowed, count_choices
from trajframe.rollout.actor import Actor
from trajframe.rollout.adapters.base import Decision, Situation
from trajframe.rollout.adapters.simple import NetworkBehavior
from trajframe.rollout.columns import ChosenColumns
from trajframe.rollout.plan import BlockPlan
from trajframe.rollout.values import critic_columns, policy_columns
from trajframe.table import arrow, spaces
from trajframe.table.batch import StepBatch
from trajframe.table.spaces import SpaceValues

Picked = list[tuple[Any, ...]]


def _no_entries() -> NDArray[Any]:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class BlockReport:
    """What a block did in a round: enough for the driver to keep count, even where the rows stay on the worker.

    `batch` is ordered by tick and then by lane. `infos` and `state_infos` have the chosen values of each of its rows.
    The `episode_` arrays describe the episodes that ended. `failure` cut the round short; the rows before it hold.
    """

    block: int
    is_finished: bool
    failure: BaseException | None
    digest: str | None
    doubts: tuple[str, ...] = ()
    batch: StepBatch | None = None
    infos: Picked = field(default_factory=list)
    state_infos: Picked = field(default_factory=list)
    rows_by_tick: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_ticks: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_lengths: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_returns: NDArray[np.float64] = field(default_factory=_no_entries)


class _Turn(NamedTuple):
    """The first half of a tick. Its arrays hold every lane, but only the `valid` ones take a step."""

    state: SpaceValues
    valid: Flags
    decision: Decision
    masks: Flags | None
    state_infos: Picked
    resets: dict[int, bytes]


class _Tick(NamedTuple):
    turn: _Turn
    next_state: SpaceValues
    reward: NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    infos: Picked


class Block:
    def __init__(self, task: Task, plan: BlockPlan, columns: ChosenColumns) -> None:
        self.task, self.plan, self._columns = task, plan, columns
        self._infos, self._state_infos = columns.infos()
        count = len(plan.lanes)
        self._rng = np.random.default_rng(plan.seed)
        *lane_seeds, sampler_seed = self._rng.integers(2**31, size=count + 1).tolist()
        self.lanes = open_lanes(task, lane_seeds)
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
        self._next_turn: _Turn | None = None
        self._final_values: dict[int, Floats] = {}
        self._doubts: set[str] = set()

    def roll(self, actor: Actor, ticks: int) -> BlockReport:
        """Step each lane up to `ticks` times. However the ticks are split among calls, the rows are the same."""
        taken: list[_Tick] = []
        failure: BaseException | None = None
        self._final_values, self._doubts = {}, set()
        try:
            if actor is not self._actor:
                self._policy = actor.policy.for_block(
                    self.task.action_space, self._sampler, is_alone=self.plan.is_alone
                )
                self._actor, self._takes_values = actor, actor.keeps_values and actor.critic is None
            while len(taken) < ticks and not self._is_finished:
                self._tick(actor, taken)
        except (TrajframeError, KeyboardInterrupt) as error:
            failure = error
        report = BlockReport(self.plan.index, self._is_finished, failure, actor.digest())
        return self._with_steps(report, actor, taken) if taken else report

    def _tick(self, actor: Actor, taken: list[_Tick]) -> None:
        turn, self._next_turn = self._next_turn or self._begin(actor, self._wanted), None
        state, valid, decision = turn[:3]
        next_state, reward, terminated, truncated = self.lanes.step(decision.action, valid, decision.given)
        self._require_finite(state, reward, next_state)
        self._count(valid, terminated, truncated)
        keys = self._infos.keys
        infos = list(map(self._infos.pick, self.lanes.step_infos(keys, valid))) if keys else []
        taken.append(_Tick(turn, next_state, reward, terminated, truncated, infos))
        if decision.value is not None and self._takes_values:
            cut = valid & (truncated > terminated)
            if cut.any() and (values := self._values_after(actor, next_state, cut)) is not None:
                self._final_values[len(taken) - 1] = np.where(cut, values, np.nan)

    def _begin(self, actor: Actor, wanted: Flags) -> _Turn:
        lanes, policy, mask = self.lanes, self._policy, self._columns.mask
        state, valid = lanes.observe(wanted)
        acting = lanes.acting(valid) if mask or policy.is_foreign else valid
        masks = None if mask is None else mask.read(self.task.action_space, lanes, state, acting)
        picked = []
        if self._state_infos.keys:
            infos = lanes.state_infos(self._state_infos.keys)
            picked = [self._state_infos.pick(infos[lane]) for lane in valid.nonzero()[0].tolist()]
        now = Situation(state, acting, self._rng, actor.deterministic, masks, lanes.fresh, None, lanes.observations)
        if policy.reads_infos:
            now.infos = lanes.state_infos()
        decision = policy.decide(now)
        if policy.is_foreign:
            lanes.make_harmless(decision.action)
        return _Turn(state, valid, decision, masks, picked, lanes.resets)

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
            self._next_turn = self._begin(actor, self._wanted & ~cut)
            return self._next_turn.decision.value
        self._doubts.add(
            f"{policy.name} has a memory, so it can value a truncated episode's final state only under next-step "
            f"autoreset. final_value is null there. Change the stepper's mode, or give {option('critic')}."
        )
        return None

    def _require_finite(self, state: SpaceValues, reward: Floats, next_state: SpaceValues) -> None:
        if not np.isfinite(reward).all():
            raise self._not_finite("reward", reward)
        # `state` was checked as the last tick's `next_state`, unless a reset has replaced it.
        for batch in (next_state,) if state is self._checked else (state, next_state):
            for _, values in spaces.leaves(self.task.observation_space, batch):
                if values.dtype.kind != "f" or np.isfinite(values).all():
                    continue
                if isinstance(self._policy, NetworkBehavior) or np.isnan(values).any():
                    raise self._not_finite("state", values)
        self._checked = next_state

    def _not_finite(self, name: str, values: Floats) -> TrajframeError:
        what = "NaN" if np.isnan(values).any() else "infinity"
        return TrajframeError(f"{self.task.id} gave {what} in a {name}. Mend the environment; earlier steps are sound.")

    def _with_steps(self, report: BlockReport, actor: Actor, taken: list[_Tick]) -> BlockReport:
        grid = ticks, lanes = len(taken), len(self.plan.lanes)
        turns, next_states, *outcomes, infos = zip(*taken, strict=True)
        states, valids, decisions, masks, state_infos, resets = zip(*turns, strict=True)
        valid, reward, terminated, truncated = (np.concatenate(each).reshape(grid) for each in (valids, *outcomes))
        done = (terminated | truncated) & valid
        step, returns = np.empty(grid, np.int32), np.empty(grid)
        run_counters(valid, done, reward, self._length, self._total, step, returns)
        is_final = np.concatenate([done[:-1], valid[-1:]])
        final_rows, state = np.flatnonzero(is_final), spaces.concatenate(states)
        values = {}
        if actor.critic is not None:
            values = critic_columns(actor.critic, state, next_states, step, is_final, terminated)
        elif self._takes_values and decisions[0].value is not None:
            own = np.concatenate([each.value for each in decisions])
            values = policy_columns(own, self._final_values, is_final, terminated)
        batch = StepBatch(
            lane=np.tile(np.arange(self.plan.lanes.start, self.plan.lanes.stop, dtype=np.int32), ticks),
            step=step.ravel(),
            state=state,
            action=spaces.concatenate([each.action for each in decisions]),
            logprob=None if decisions[0].logprob is None else np.concatenate([each.logprob for each in decisions]),
            reward=reward.ravel(),
            terminated=terminated.ravel(),
            truncated=truncated.ravel(),
            final_rows=final_rows,
            final_state=spaces.take(spaces.concatenate(next_states), final_rows),
            annotations={} if masks[0] is None else {MASK_COLUMN: np.concatenate(masks)},
            extras=self._own_columns(decisions),
            resets={tick * lanes + lane: each[lane] for tick, each in enumerate(resets) for lane in each},
            **values,
        ).filter(valid.ravel())
        if actor.annotate is not None and len(batch):
            batch = replace(batch, annotations=batch.annotations | actor.annotate(batch.state, batch.action))
        self._doubt_masked_actions(batch)
        ended = np.flatnonzero(done)
        return replace(
            report,
            doubts=tuple(self._doubts),
            batch=batch if len(batch) else None,
            infos=[row for tick in infos for row in tick],
            state_infos=[row for tick in state_infos for row in tick],
            rows_by_tick=valid.sum(axis=1),
            episode_ticks=ended // lanes,
            episode_lengths=step.take(ended).astype(np.int64) + 1,
            episode_returns=returns.take(ended),
        )

    def _own_columns(self, decisions: Sequence[Decision]) -> dict[str, pa.Array]:
        if not decisions[0].columns:
            return {}
        columns = spaces.concatenate([each.columns for each in decisions])
        if clashes := columns.keys() & self._columns.names:
            raise TrajframeError(f"the agent's {min(clashes)!r} is the name of another column. Give it another.")
        return {
            name: pa.array(column.tolist()) if column.dtype.kind == "U" else arrow.from_numpy(column)
            for name, column in columns.items()
        }

    def _doubt_masked_actions(self, batch: StepBatch) -> None:
        masks = batch.annotations.get(MASK_COLUMN) if self._policy.is_foreign else None
        if masks is not None and not are_allowed(self.task.action_space, batch.action, masks).all():
            self._doubts.add(
                f"{self._policy.name} took actions that the mask forbids. A tj.Agent is given the masks if its "
                "function has the keyword mask."
            )
