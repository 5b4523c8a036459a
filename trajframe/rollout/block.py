"""A block of lanes: the unit of seeding and of inference. Its rows do not depend on where it runs."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from trajframe.envs.infos import InfoColumns
from trajframe.envs.lanes import SeparateLanes, VectorLanes, actions_to_give
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.kernels.lanes import run_counters
from trajframe.kernels.types import Floats
from trajframe.nets.critic import Critic
from trajframe.nets.model import CHUNK_ROWS
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor
from trajframe.rollout.plan import BlockPlan
from trajframe.table import spaces
from trajframe.table.batch import StepBatch
from trajframe.table.spaces import SpaceValues


def _no_entries() -> NDArray[Any]:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class BlockReport:
    """What a block did in a round: enough for the driver to keep count, even where the rows stay on the worker.

    `batch` is ordered by tick and then by lane, and `infos` has the chosen info values of each of its rows. The
    `episode_` arrays describe the episodes that ended. `failure` cut the round short; the rows before it hold.
    """

    block: int
    is_finished: bool
    failure: BaseException | None
    digest: str | None
    batch: StepBatch | None = None
    infos: list[tuple[Any, ...]] = field(default_factory=list)
    rows_by_tick: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_ticks: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_lengths: NDArray[np.int64] = field(default_factory=_no_entries)
    episode_returns: NDArray[np.float64] = field(default_factory=_no_entries)


class _Buffer:
    """A round so far. Each column has an entry for each tick, holding every lane. Only the `valid` ones are steps."""

    def __init__(self) -> None:
        self.state: list[SpaceValues] = []
        self.action: list[SpaceValues] = []
        self.logprob: list[Floats] = []
        self.reward: list[NDArray[np.float64]] = []
        self.terminated: list[NDArray[np.bool_]] = []
        self.truncated: list[NDArray[np.bool_]] = []
        self.next_state: list[SpaceValues] = []
        self.infos: list[list[tuple[Any, ...]]] = []
        self.resets: dict[int, bytes] = {}
        self.valid: list[NDArray[np.bool_]] = []

    def __len__(self) -> int:
        """The whole ticks. `valid` is appended last, so that an interrupt cannot leave half of one."""
        return len(self.valid)

    def rows(self, column: list[Any]) -> Any:
        return spaces.concatenate(column[: len(self)])


class Block:
    def __init__(self, task: Task, plan: BlockPlan, info_keys: tuple[str, ...]) -> None:
        self.task, self.plan, self._infos = task, plan, InfoColumns(info_keys)
        count = len(plan.lanes)
        self._rng = np.random.default_rng(plan.seed)
        *lane_seeds, sampler_seed = self._rng.integers(2**31, size=count + 1).tolist()
        self.lanes = (VectorLanes if task.is_vectorized else SeparateLanes)(task, lane_seeds)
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

    def roll(self, actor: Actor, ticks: int) -> BlockReport:
        """Step each lane up to `ticks` times. However the ticks are split among calls, the rows are the same."""
        buffer = _Buffer()
        failure: BaseException | None = None
        try:
            while len(buffer) < ticks and self._wanted.any():
                self._tick(actor, buffer)
        except (TrajframeError, KeyboardInterrupt) as error:
            failure = error
        report = BlockReport(self.plan.index, not self._wanted.any(), failure, actor.digest())
        return self._with_steps(report, actor, buffer) if len(buffer) else report

    def _tick(self, actor: Actor, buffer: _Buffer) -> None:
        state, valid = self.lanes.observe(self._wanted)
        action, logprob, given = self._act(actor, state, valid)
        next_state, reward, terminated, truncated, infos = self.lanes.step(given, valid)
        self._require_finite(actor, state, reward, next_state)
        if self.plan.steps is not None:
            self._rows += int(np.count_nonzero(valid))
            if self._rows >= self.plan.steps:
                # A lane between two episodes is not `valid`, and must not begin another.
                self._wanted = valid & ~(terminated | truncated)
        elif self.plan.episodes is not None:
            self._episodes_left -= valid & (terminated | truncated)
            self._wanted = self._episodes_left > 0

        buffer.state.append(state)
        buffer.action.append(action)
        buffer.reward.append(reward)
        buffer.terminated.append(terminated)
        buffer.truncated.append(truncated)
        buffer.next_state.append(next_state)
        if logprob is not None:
            buffer.logprob.append(logprob)
        if self._infos.keys:
            buffer.infos.append([self._infos.pick(info) for info in infos])
        for lane, snapshot in self.lanes.resets.items():
            buffer.resets[len(buffer) * len(valid) + lane] = snapshot
        buffer.valid.append(valid)

    def _act(
        self, actor: Actor, state: SpaceValues, valid: NDArray[np.bool_]
    ) -> tuple[SpaceValues, Floats | None, Any]:
        """The actions to store, their logprobs, and the actions to give, which the environment is free to change."""
        policy, space, logprob = actor.policy, self.task.action_space, None
        if isinstance(policy, Policy):
            distribution = policy.distribution(policy.inputs(state))
            if actor.deterministic:
                action = policy.head.to_actions(distribution.mode())
            else:
                action, logprob = policy.head.sample(distribution, self._rng)
        elif isinstance(self.lanes, VectorLanes):
            action = self._sampler.sample()
        else:
            action, given = spaces.empty(space, len(valid)), {}
            for lane in valid.nonzero()[0].tolist():
                given[lane] = self._sampler.sample() if policy is None else policy(self.lanes.observations[lane])
                try:
                    spaces.put(space, action, lane, given[lane])
                except (ValueError, TypeError, LookupError) as error:
                    raise TrajframeError(f"the policy gave an action that does not fit {space}: {error}.") from error
            if not isinstance(space, Box):
                return action, None, given
        return action, logprob, actions_to_give(self.task, action)

    def _require_finite(self, actor: Actor, state: SpaceValues, reward: Floats, next_state: SpaceValues) -> None:
        if not np.isfinite(reward).all():
            raise self._not_finite("reward", reward)
        # `state` was checked as the last tick's `next_state`, unless a reset has replaced it.
        for batch in (next_state,) if state is self._checked else (state, next_state):
            for _, values in spaces.leaves(self.task.observation_space, batch):
                if values.dtype.kind != "f" or np.isfinite(values).all():
                    continue
                if isinstance(actor.policy, Policy) or np.isnan(values).any():
                    raise self._not_finite("state", values)
        self._checked = next_state

    def _not_finite(self, name: str, values: Floats) -> TrajframeError:
        what = "NaN" if np.isnan(values).any() else "infinity"
        return TrajframeError(f"{self.task.id} gave {what} in a {name}. Mend the environment; earlier steps are sound.")

    def _with_steps(self, report: BlockReport, actor: Actor, buffer: _Buffer) -> BlockReport:
        grid = ticks, lanes = len(buffer), len(self.plan.lanes)
        valid, reward, terminated, truncated = (
            buffer.rows(column).reshape(grid)
            for column in (buffer.valid, buffer.reward, buffer.terminated, buffer.truncated)
        )
        done = (terminated | truncated) & valid
        step, returns = np.empty(grid, np.int32), np.empty(grid)
        run_counters(valid, done, reward, self._length, self._total, step, returns)
        is_final = np.concatenate([done[:-1], valid[-1:]])
        batch = StepBatch(
            lane=np.tile(np.array(self.plan.lanes, np.int32), ticks),
            step=step.ravel(),
            state=buffer.rows(buffer.state),
            action=buffer.rows(buffer.action),
            logprob=buffer.rows(buffer.logprob) if buffer.logprob else None,
            reward=reward.ravel(),
            terminated=terminated.ravel(),
            truncated=truncated.ravel(),
            final_rows=np.flatnonzero(is_final),
            final_state=spaces.concatenate(list(map(spaces.take, buffer.next_state, is_final))),
            resets={row: snapshot for row, snapshot in buffer.resets.items() if row < ticks * lanes},
        )
        if actor.critic is not None:
            values = _grid_values(actor.critic, batch.state, step)
            finals = _final_values(actor.critic, buffer.next_state, step, is_final & ~terminated)[is_final]
            batch = replace(
                batch, value=values[:, -1], value_heads=values, final_value=finals[:, -1], final_value_heads=finals
            )
        batch = batch.filter(valid.ravel())
        if actor.annotate is not None and len(batch):
            batch = replace(batch, annotations=actor.annotate(batch.state, batch.action))
        ended = np.flatnonzero(done)
        return replace(
            report,
            batch=batch if len(batch) else None,
            infos=[row for tick in buffer.infos[:ticks] for row in tick],
            rows_by_tick=valid.sum(axis=1),
            episode_ticks=ended // lanes,
            episode_lengths=step.take(ended).astype(np.int64) + 1,
            episode_returns=returns.take(ended),
        )


def _grid_values(critic: Critic, state: SpaceValues, step: NDArray[np.int32]) -> Floats:
    """Values on a [ticks, lanes] grid, flattened. Each tick is a product of its own, so its bits never vary."""
    ticks, lanes = step.shape
    together, pieces = max(1, CHUNK_ROWS // lanes), []
    for first in range(0, ticks, together):
        inputs = critic.inputs(spaces.take(state, slice(first * lanes, (first + together) * lanes)))
        pieces.append(critic.values(inputs.reshape(-1, lanes, inputs.shape[1]), step[first : first + together]))
    return np.concatenate(pieces).reshape(ticks * lanes, -1)


def _final_values(
    critic: Critic, next_states: list[SpaceValues], step: NDArray[np.int32], goes_on: NDArray[np.bool_]
) -> Floats:
    """On a [ticks, lanes] grid, the next state's values where the episode `goes_on`, and 0 elsewhere."""
    values = np.zeros((*step.shape, len(critic.scale)), np.float32)
    for tick in np.flatnonzero(goes_on.any(axis=1)).tolist():
        after = _grid_values(critic, next_states[tick], step[tick : tick + 1] + 1)
        values[tick, goes_on[tick]] = after[goes_on[tick]]
    return values
