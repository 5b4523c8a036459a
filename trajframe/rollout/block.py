"""A block of lanes: the unit of seeding and of inference. Its rows do not depend on where it runs."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space

from trajframe.envs.infos import InfoColumns
from trajframe.envs.lanes import Mask, Outcome, SeparateLanes, VectorLanes
from trajframe.envs.task import Task
from trajframe.errors import TrajframeError
from trajframe.kernels.lanes import run_counters
from trajframe.nets.critic import Critic
from trajframe.nets.mlp import Floats
from trajframe.nets.model import CHUNK_ROWS
from trajframe.nets.policy import Policy
from trajframe.rollout.actor import Actor
from trajframe.rollout.segment import Integers, Report, Segment
from trajframe.table import spaces
from trajframe.table.spaces import SpaceValues


@dataclass(frozen=True)
class BlockOrder:
    """`seed` is the block's whole entropy. With `steps` or `episodes` it stops, after whole episodes only."""

    index: int
    lanes: range
    seed: tuple[int, ...]
    steps: int | None = None
    episodes: int | None = None


class _Tick(NamedTuple):
    state: SpaceValues
    action: SpaceValues
    logprob: Floats | None
    valid: Mask
    outcome: Outcome


class Block:
    def __init__(self, task: Task, order: BlockOrder, info_keys: tuple[str, ...]) -> None:
        self.task, self.order, self._infos = task, order, InfoColumns(info_keys)
        count = len(order.lanes)
        self._rng = np.random.default_rng(order.seed)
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
        share = np.inf if order.episodes is None else (order.episodes + count - 1 - np.arange(count)) // count
        self._episodes_left = np.full(count, share, float)
        self._wanted = (self._episodes_left > 0) & (order.steps is None or order.steps > 0)

    def roll(self, actor: Actor, ticks: int) -> Report:
        """Step each lane up to `ticks` times. However the ticks are split among calls, the rows are the same."""
        history: list[_Tick] = []
        infos: list[tuple[Any, ...]] = []
        failure: BaseException | None = None
        try:
            while len(history) < ticks and self._wanted.any():
                tick = self._tick(actor)
                if self._infos.keys:
                    infos += [self._infos.pick(info) for info in tick.outcome.infos]
                history.append(tick)
        except (TrajframeError, KeyboardInterrupt) as error:
            failure = error
        return self._report(actor, history, infos, failure)

    def _tick(self, actor: Actor) -> _Tick:
        state, valid = self.lanes.observe(self._wanted)
        action, logprob, given = self._act(actor, state, valid)
        outcome = self.lanes.step(given, valid)
        self._require_finite(actor, state, outcome)
        if self.order.steps is not None:
            self._rows += int(np.count_nonzero(valid))
            if self._rows >= self.order.steps:
                # A lane between two episodes is not `valid`, and must not begin another.
                self._wanted = valid & ~(outcome.terminated | outcome.truncated)
        elif self.order.episodes is not None:
            self._episodes_left -= valid & (outcome.terminated | outcome.truncated)
            self._wanted = self._episodes_left > 0
        return _Tick(state, action, logprob, valid, outcome)

    def _act(self, actor: Actor, state: SpaceValues, valid: Mask) -> tuple[SpaceValues, Floats | None, Any]:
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
                chosen = self._sampler.sample() if policy is None else policy(self.lanes.observations[lane])
                try:
                    spaces.put(space, action, lane, chosen)
                except (ValueError, TypeError, LookupError) as error:
                    raise TrajframeError(f"the policy gave {chosen!r}, which does not fit {space}.") from error
                given[lane] = chosen
            if not isinstance(space, Box):
                return action, None, given
        if isinstance(space, Box):
            return action, logprob, np.minimum(np.maximum(action, space.low), space.high)
        as_ints = isinstance(space, Discrete) and not self.task.is_vectorized
        return action, logprob, action.tolist() if as_ints else action.copy()

    def _require_finite(self, actor: Actor, state: SpaceValues, outcome: Outcome) -> None:
        if not np.isfinite(outcome.reward).all():
            raise self._not_finite("reward", outcome.reward)
        # `state` was checked as the last tick's `next_state`, unless a reset has replaced it.
        for batch in (outcome.next_state,) if state is self._checked else (state, outcome.next_state):
            for _, values in spaces.leaves(self.task.observation_space, batch):
                if values.dtype.kind != "f" or np.isfinite(values).all():
                    continue
                if isinstance(actor.policy, Policy) or np.isnan(values).any():
                    raise self._not_finite("state", values)
        self._checked = outcome.next_state

    def _not_finite(self, name: str, values: Floats) -> TrajframeError:
        what = "NaN" if np.isnan(values).any() else "infinity"
        return TrajframeError(f"{self.task.id} gave {what} in a {name}. Mend the environment; earlier steps are sound.")

    def _report(
        self, actor: Actor, history: list[_Tick], infos: list[tuple[Any, ...]], failure: BaseException | None
    ) -> Report:
        shape = (len(history), len(self.order.lanes))
        valid = np.array([tick.valid for tick in history], np.bool_).reshape(shape)
        reward = np.array([tick.outcome.reward for tick in history], np.float64).reshape(shape)
        terminated = np.array([tick.outcome.terminated for tick in history], np.bool_).reshape(shape)
        truncated = np.array([tick.outcome.truncated for tick in history], np.bool_).reshape(shape)
        done = (terminated | truncated) & valid
        step, returns = np.empty(shape, np.int32), np.empty(shape)
        run_counters(valid, done, reward, self._length, self._total, step, returns)

        segment, rows, critic = None, np.flatnonzero(valid), actor.critic
        if len(rows):
            is_final = np.concatenate([done[:-1], valid[-1:]])
            state = spaces.concatenate([tick.state for tick in history])
            final_state = spaces.concatenate(
                [spaces.take(tick.outcome.next_state, mask) for tick, mask in zip(history, is_final, strict=True)]
            )
            logprobs = [tick.logprob for tick in history if tick.logprob is not None]
            heads = _grid_values(critic, state, step).take(rows, axis=0) if critic else None
            final_heads = _final_values(critic, history, step, is_final, terminated) if critic else None
            segment = Segment(
                lane=np.tile(np.array(self.order.lanes, np.int32), len(history))[rows],
                step=step.take(rows),
                state=_take_rows(state, rows),
                action=_take_rows(spaces.concatenate([tick.action for tick in history]), rows),
                reward=reward.take(rows),
                terminated=terminated.take(rows),
                truncated=truncated.take(rows),
                logprob=np.concatenate(logprobs).take(rows) if logprobs else None,
                value=None if heads is None else heads[:, -1],
                value_heads=heads,
                final_rows=np.flatnonzero(is_final.take(rows)),
                final_state=final_state,
                final_value=None if final_heads is None else final_heads[:, -1],
                final_value_heads=final_heads,
            )
            if actor.annotate is not None:
                segment.annotations.update(actor.annotate(segment.state, segment.action))
        ended = np.flatnonzero(done)
        return Report(
            block=self.order.index,
            rows_by_tick=valid.sum(axis=1),
            episode_ticks=ended // shape[1],
            episode_lengths=step.take(ended).astype(np.int64) + 1,
            episode_returns=returns.take(ended),
            segment=segment,
            infos=infos,
            is_finished=not self._wanted.any(),
            failure=failure,
            digest=actor.digest(),
        )


def _take_rows(batch: SpaceValues, rows: Integers) -> SpaceValues:
    return spaces.map_batches(lambda array: array if len(rows) == len(array) else array.take(rows, axis=0), batch)


def _grid_values(critic: Critic, state: SpaceValues, step: Floats) -> Floats:
    """Values on a [ticks, lanes] grid, flattened. Each tick is a product of its own, so its bits never vary."""
    ticks, lanes = step.shape
    together, pieces = max(1, CHUNK_ROWS // lanes), []
    for first in range(0, ticks, together):
        inputs = critic.inputs(spaces.take(state, slice(first * lanes, (first + together) * lanes)))
        pieces.append(critic.values(inputs.reshape(-1, lanes, inputs.shape[1]), step[first : first + together]))
    return np.concatenate(pieces).reshape(ticks * lanes, -1)


def _final_values(critic: Critic, history: list[_Tick], step: Floats, is_final: Mask, terminated: Mask) -> Floats:
    values = np.zeros((*step.shape, len(critic.scale)), np.float32)
    goes_on = is_final & ~terminated
    for tick in np.flatnonzero(goes_on.any(axis=1)).tolist():
        after = _grid_values(critic, history[tick].outcome.next_state, step[tick : tick + 1] + 1)
        values[tick, goes_on[tick]] = after[goes_on[tick]]
    final: Floats = values[is_final]
    return final
