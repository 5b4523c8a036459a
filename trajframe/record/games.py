"""The recorder for PettingZoo's games, in which each agent's part is an episode."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from gymnasium.vector import AutoresetMode
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from trajframe.errors import TrajframeError, require_whole, warn
from trajframe.record.open_run import closing_at_exit
from trajframe.record.recorder import Recorder, is_refused_action, unstarted
from trajframe.record.recording import Recording
from trajframe.record.steps import RecordedStep, as_reward
from trajframe.rollout.columns import ChosenColumns
from trajframe.store.files import AnyPath, StrPath, claim_run_folder, release_run_folder, safe_name
from trajframe.store.info import RunInfo
from trajframe.store.sink import status_after
from trajframe.store.writer import named
from trajframe.table import spaces
from trajframe.table.copies import copier
from trajframe.table.spaces import Space, SpaceValues

_OWN_COLUMNS = ("agent", "game")


@dataclass
class _Seat:
    """An agent's place in a recording. Its latest `step` waits here, as it may yet be rewarded, annotated or cut.

    `break_status` is set from a call that failed until the agent's next step, since steps may be missing between.
    """

    recording: Recording
    lane: int
    step: RecordedStep | None = None
    awaits_outcome: bool = False
    break_status: str | None = None


class Games:
    """The games of one environment. Agents that share their spaces share a run, so that its columns have one type."""

    def __init__(self, env: Any, out: StrPath, labels: RunInfo, columns: ChosenColumns) -> None:
        self._env, self._columns = env, columns
        agents = list(getattr(env, "possible_agents", ()))
        name = getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__
        self._info = named(replace(labels, env=name, settings={"players": list(map(str, agents))}), labels.run)
        self._recordings: list[tuple[tuple[Space, Space], Recording]] = []
        self._seats: dict[Hashable, _Seat] = {}
        self._copiers: dict[Hashable, Callable[[Any], SpaceValues]] = {}
        # The last steps of the agents that have left, in the order they left. The game may still pay them.
        self._departed: dict[Hashable, RecordedStep] = {}
        self._has_one_run = bool(agents) and all(self._spaces(agent) == self._spaces(agents[0]) for agent in agents)
        if self._has_one_run:
            self.path: AnyPath = self._new_recording(out, self._info, agents[0]).path
        elif labels.state_names is not None or labels.action_names is not None:
            raise TrajframeError(
                "state_names and action_names need possible_agents that all have the same spaces. Leave them out, and "
                "name each kind of agent's run afterwards with tj.write."
            )
        else:
            self.path = claim_run_folder(out, str(self._info.run))
        self._folder = self.path.absolute()
        self._next_columns: dict[str, Any] = {}
        self._latest: list[Hashable] = []
        self._game, self._is_played, self._iteration, self._has_iterations, self._seed = 0, False, 0, False, None

    def _spaces(self, agent: Hashable) -> tuple[Space, Space]:
        return self._env.observation_space(agent), self._env.action_space(agent)

    def _new_recording(self, out: StrPath, info: RunInfo, agent: Hashable) -> Recording:
        recording = Recording(out, info, self._spaces(agent), self._columns, lanes=None, reserved=_OWN_COLUMNS)
        self._recordings.append((self._spaces(agent), recording))
        return recording

    def _seat(self, agent: Hashable) -> _Seat:
        if agent not in self._seats:
            own = self._spaces(agent)
            recording = next((recording for kind, recording in self._recordings if kind == own), None)
            if recording is None and self._has_one_run:
                raise TrajframeError(f"{agent!r} is not in possible_agents, and its spaces differ from theirs. Add it.")
            if recording is None:
                name = f"{self._info.run}-{safe_name(str(agent))}"
                recording = self._new_recording(self._folder, named(self._info, name), agent)
            self._seats[agent] = _Seat(recording, len(self._seats))
        return self._seats[agent]

    def copy_state(self, agent: Hashable, observation: Any) -> SpaceValues:
        if agent not in self._copiers:
            self._copiers[agent] = copier(self._env.observation_space(agent), None, "an observation")
        return self._copiers[agent](observation)

    def pick_state_info(self, agent: Hashable, info: Mapping[str, Any]) -> tuple[object, ...]:
        return self._seat(agent).recording.state_infos.pick(info)

    def new_game(self, seed: Any) -> None:
        for agent in list(self._departed):
            self._hand_on_departed(agent)
        for seat in self._seats.values():
            self._hand_on(seat, is_last=True)
            seat.break_status = None
        self._seed = seed if self._seed is None and not self._game and not self._is_played else self._seed
        self._game, self._is_played, self._latest = self._game + self._is_played, False, []

    def prepare(self, agent: Hashable, state: SpaceValues, state_info: tuple[object, ...], action: Any) -> RecordedStep:
        """A step to `take` once the environment has accepted the action. None is for an agent that had no turn."""
        seat = self._seat(agent)
        recording = seat.recording
        recording.begin(state, self._seed)
        given = spaces.empty(recording.action_space, 1) if action is None else recording.copy_action(action)
        step = RecordedStep(state, given, 0.0, False, False, state, lane=seat.lane, has_action=action is not None)
        step.state_infos, step.infos = [state_info], [recording.infos.pick({})]
        step.annotate({"agent": [str(agent)], "game": [self._game], "iteration": self._iteration})
        step.annotate(recording.checked(self._of_agent(self._next_columns, agent)))
        return step

    def take(self, steps: Mapping[Hashable, RecordedStep]) -> None:
        """One call of `step`. Each agent's outcome follows in `settle`."""
        for agent, seat in self._seats.items():
            if agent in steps:
                self._hand_on_departed(agent)
                self._hand_on(seat, is_last=False)
            elif seat.step is not None and (seat.step.terminated or seat.step.truncated):
                self._departed[agent], seat.step = seat.step, None
        for agent, step in steps.items():
            seat = self._seats[agent]
            if seat.break_status is not None:
                seat.recording.warn_of_gap(seat.break_status)
                seat.recording.join_midway([seat.lane])
            seat.step, seat.awaits_outcome, seat.break_status = step, True, None
        self._next_columns, self._latest, self._is_played = {}, list(steps), True

    def check(self) -> None:
        for _, recording in self._recordings:
            recording.check()

    def break_off(self, agents: Iterable[Hashable], error: BaseException) -> None:
        """`error` stopped a call in which `agents` may have moved. Their episodes end at their last settled steps."""
        for seat in (self._seats[agent] for agent in agents if agent in self._seats):
            seat.step = None if seat.awaits_outcome else seat.step
            self._hand_on(seat, is_last=True)
            seat.break_status = status_after(error)
            seat.recording.abandon([seat.lane])
            seat.recording.mark_status(error)

    def lacks_steps(self, agent: Hashable) -> bool:
        """Whether the agent's latest step may be missing, so that no row can hold what that step earned."""
        return agent in self._seats and self._seats[agent].break_status is not None

    def pass_turn(self, agent: Hashable) -> None:
        """The turn that an agent gets after its end. A value annotated for it is its final value."""
        value = self._of_agent(self._next_columns, agent).get("value")
        self._next_columns, self._latest = {}, [agent] if self.has_step(agent) else []
        if self._latest:
            self.annotate_last({"final_value": value})

    def has_step(self, agent: Hashable) -> bool:
        return agent in self._seats and self._seats[agent].step is not None

    def awaiting(self) -> list[Hashable]:
        """The agents whose latest step has no outcome yet."""
        return [agent for agent, seat in self._seats.items() if seat.awaits_outcome]

    def settle(
        self, agent: Hashable, state: SpaceValues, reward: Any, ends: tuple[Any, Any], info: Mapping[str, Any]
    ) -> None:
        """What an agent's latest step led to. `ends` are its terminated and truncated."""
        seat = self._seats[agent]
        assert seat.step is not None
        seat.step.reward += as_reward(reward)
        seat.step.terminated, seat.step.truncated = map(bool, ends)
        seat.step.next_state = seat.step.next_state if state is None else state
        seat.step.infos, seat.awaits_outcome = [seat.recording.infos.pick(info)], False

    def has_played(self, agent: Hashable) -> bool:
        """Whether the agent has a step in this game, though it may have left since."""
        return self.has_step(agent) or agent in self._departed

    def pay(self, agent: Hashable, reward: float) -> None:
        """Add a reward to the agent's latest step in this game. Warns if it has none."""
        step = self._seats[agent].step if self.has_step(agent) else self._departed.get(agent)
        if step is not None:
            step.reward += reward
        elif reward:
            warn(f"the game paid {agent!r}, which took no step in that game. That reward is not stored.")

    def _hand_on_departed(self, agent: Hashable) -> None:
        if agent in self._departed:
            self._seats[agent].recording.add_whole(self._departed[agent])
            del self._departed[agent]

    def _hand_on(self, seat: _Seat, *, is_last: bool) -> None:
        if seat.step is not None:
            seat.step.cut = is_last
            seat.recording.add_whole(seat.step)
        seat.step, seat.awaits_outcome = None, False

    def annotate(self, columns: Mapping[str, Any]) -> None:
        self._next_columns |= self._without_iteration(columns)

    def annotate_last(self, columns: Mapping[str, Any]) -> None:
        columns = self._without_iteration(columns)
        named_agents = [agent for value in columns.values() if self._is_by_agent(value) for agent in value]
        for agent in dict.fromkeys([*self._latest, *named_agents]):
            if (step := self._seat(agent).step) is not None:
                own = {name: x for name, x in columns.items() if agent in self._latest or self._is_by_agent(x)}
                step.annotate(self._seat(agent).recording.checked(self._of_agent(own, agent)))
        if not self._is_played:
            raise TrajframeError("annotate_last has no step to annotate. Call it straight after step().")

    def _without_iteration(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        if columns.get("iteration") is not None:
            self._iteration = require_whole("iteration", columns["iteration"], least=self._iteration)
            self._has_iterations = True
        return {name: value for name, value in columns.items() if name != "iteration"}

    def _is_by_agent(self, value: Any) -> bool:
        """A dict may also be one action of a Dict space."""
        known = {*self._seats, *getattr(self._env, "possible_agents", ())}
        return isinstance(value, Mapping) and (not value or any(key in known for key in value))

    def _of_agent(self, columns: Mapping[str, Any], agent: Hashable) -> dict[str, Any]:
        return {name: value.get(agent) if self._is_by_agent(value) else value for name, value in columns.items()}

    def log(self, metrics: Mapping[str, Any]) -> None:
        iteration = self._iteration if self._has_iterations else None
        for _, recording in self._recordings:
            waiting = sum(seat.recording is recording and self.has_played(x) for x, seat in self._seats.items())
            recording.metrics.add(metrics, iteration, recording.global_step + waiting)

    def close(self, status: str) -> None:
        self.new_game(None)
        with ExitStack() as closing:
            for _, recording in self._recordings:
                closing.callback(recording.close, status)
        if not self._has_one_run:
            release_run_folder(self._folder)


class _GameRecorder(Recorder):
    _recording: Games
    _is_started = False

    def _start(self, out: StrPath, labels: RunInfo, columns: ChosenColumns, mode: AutoresetMode | None) -> None:
        if mode not in (None, AutoresetMode.DISABLED):
            raise TrajframeError("a PettingZoo game does not reset itself. Leave autoreset= out.")
        self._recording = Games(self.env, out, labels, columns)
        # Before each recording closes itself, so that the waiting steps reach it.
        self._at_exit = closing_at_exit(self._finish, priority=11)

    def _finish(self, status: str) -> None:
        self._at_exit.cancel()
        try:
            self._settle_all()
        finally:
            self._recording.close(status)

    def _settle_all(self) -> None:
        """Store the rewards that no step holds yet, as the game is about to be reset or closed."""
        raise NotImplementedError

    def _close(self, status: str, arguments: Mapping[str, Any]) -> None:
        try:
            self._finish(status)
        finally:
            self.env.close(**arguments)

    def __str__(self) -> str:
        return str(self.env)


class ParallelRecorder(_GameRecorder, BaseParallelWrapper):  # type: ignore[misc]
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._recording.check()
        self._settle_all()
        self._is_started = False
        self._recording.new_game(seed)
        result = observations, infos = self.env.reset(seed=seed, options=options)
        self._states: dict[Hashable, SpaceValues] = {}
        self._state_infos: dict[Hashable, tuple[object, ...]] = {}
        # What agents were paid while they had no step to hold it, and their terminated and truncated.
        self._unclaimed: dict[Hashable, tuple[float, tuple[Any, Any]]] = {}
        self._see(observations, infos, self.env.agents)
        self._is_started = True
        return result

    def _see(self, observations: Mapping[Hashable, Any], infos: Mapping[Hashable, Any], agents: Any) -> None:
        for agent in (agent for agent in agents if agent in observations):
            self._states[agent] = self._recording.copy_state(agent, observations[agent])
            self._state_infos[agent] = self._recording.pick_state_info(agent, infos.get(agent, {}))

    def step(self, actions: Mapping[Hashable, Any]) -> Any:
        if not self._is_started:
            raise unstarted()
        games = self._recording
        games.check()
        # Loops often go on giving actions to agents that have left.
        acting = [agent for agent in self.env.agents if actions.get(agent) is not None and agent in self._states]
        steps = {x: games.prepare(x, self._states[x], self._state_infos[x], actions[x]) for x in acting}
        present, result = list(self.env.agents), None
        try:
            result = self.env.step(actions)
            self._take(steps, *result)
        except BaseException as error:
            refusals = (is_refused_action(error, self.env.action_space(x), actions.get(x)) for x in present)
            if result is not None or not any(refusals):
                games.break_off(present, error)
                self._states, self._unclaimed = {}, {}
            raise
        return result

    def _take(self, steps: Mapping[Hashable, RecordedStep], *result: Mapping[Hashable, Any]) -> None:
        """Give `steps` the `result` of the game's `step`."""
        games, (observations, rewards, terminations, truncations, infos) = self._recording, result
        agents = dict.fromkeys([*steps, *rewards, *self.env.agents])
        self._see(observations, infos, agents)
        games.take(steps)
        for agent in agents:
            reward = as_reward(rewards.get(agent, 0)) + self._unclaimed.pop(agent, (0,))[0]
            ends = terminations.get(agent, False), truncations.get(agent, False)
            if games.has_step(agent):
                games.settle(agent, self._states[agent], reward, ends, infos.get(agent, {}))
            elif reward and games.has_played(agent) and agent not in self.env.agents:
                games.pay(agent, reward)
            elif reward and not games.lacks_steps(agent):  # it has just joined, so this goes with its first action
                self._unclaimed[agent] = reward, ends

    def _settle_all(self) -> None:
        games = self._recording
        while self._is_started and self._unclaimed:
            agent, (reward, ends) = self._unclaimed.popitem()
            if agent in self._states and not games.has_played(agent):
                # It was paid without ever acting. A row with no action holds that.
                games.take({agent: games.prepare(agent, self._states[agent], self._state_infos[agent], None)})
                games.settle(agent, self._states[agent], reward, ends, {})
            else:
                games.pay(agent, reward)

    @property
    def next_state(self) -> Any:
        return copy.deepcopy(self._states) if self._is_started else None


class TurnRecorder(_GameRecorder, BaseWrapper):  # type: ignore[misc]
    """`last` tells an agent what its previous action led to, so a step is settled on that agent's next turn."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._recording.check()
        self._settle_all()
        self._recording.new_game(seed)
        self.env.reset(seed=seed, options=options)
        self._observed: dict[Hashable, SpaceValues] = {}
        self._has_left: set[Hashable] = set()
        self._is_started = True

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)

    def observe(self, agent: Hashable) -> Any:
        return self._seen(agent, self.env.observe(agent))

    def last(self, observe: bool = True) -> Any:
        result = self.env.last(observe)
        self._seen(self.env.agent_selection, result[0])
        return result

    def _seen(self, agent: Hashable, observation: Any) -> Any:
        """Observing may draw random numbers, so what the caller saw is kept and not asked for again."""
        if observation is not None and self._is_started:
            try:
                self._observed[agent] = self._recording.copy_state(agent, observation)
            except TrajframeError as error:
                self._recording.break_off([agent], error)
                raise
        return observation

    def _state_of(self, agent: Hashable) -> SpaceValues:
        if agent not in self._observed:
            self.observe(agent)
        return self._observed.get(agent)

    def step(self, action: Any) -> None:
        if not self._is_started:
            raise unstarted()
        if not self.env.agents:
            return self.env.step(action)  # type: ignore[no-any-return]
        games, agent = self._recording, self.env.agent_selection
        games.check()
        try:
            self._take_turn(agent, action)
        except BaseException as error:
            if not is_refused_action(error, self.env.action_space(agent), action):
                games.break_off([agent], error)
                self._observed = {}
            raise

    def _take_turn(self, agent: Hashable, action: Any) -> None:
        games = self._recording
        _, reward, terminated, truncated, info = self.env.last(False)
        unclaimed = self._settle(agent, reward, (terminated, truncated), info)
        if terminated or truncated:
            self.env.step(action)
            games.pass_turn(agent)
            if agent not in self.env.agents:
                self._has_left.add(agent)
        else:
            step = games.prepare(agent, self._state_of(agent), games.pick_state_info(agent, info), action)
            step.reward = unclaimed
            self.env.step(action)
            games.take({agent: step})
            self._has_left.discard(agent)
            # An agent that is out of the game gets no turn on which `last` could tell of its reward.
            for absent in self._has_left.intersection(self.env.rewards).difference(self.env.agents):
                games.pay(absent, as_reward(self.env.rewards[absent]))
        self._observed = {}

    def _settle(self, agent: Hashable, reward: Any, ends: tuple[Any, Any], info: Mapping[str, Any]) -> float:
        """Returns the reward that came before the agent's first action, which joins that action's."""
        games = self._recording
        if games.lacks_steps(agent):
            return 0.0
        if agent in self._has_left and not any(ends):  # it has joined again
            return as_reward(reward)
        if agent in self._has_left and games.has_played(agent):  # it is back only to be paid
            self._has_left.remove(agent)
            games.pay(agent, as_reward(reward))
        elif not games.has_played(agent):
            if not (any(ends) and as_reward(reward)):
                return as_reward(reward)
            # It was paid without ever acting, as when the first player folds. A row with no action holds that.
            games.take({agent: games.prepare(agent, self._state_of(agent), games.pick_state_info(agent, info), None)})
        if agent in games.awaiting():
            games.settle(agent, self._state_of(agent), reward, ends, info)
        return 0.0

    def _settle_all(self) -> None:
        """For a loop that leaves a game before each agent has had its last turn."""
        if not self._is_started:
            return
        env, games = self.env, self._recording
        for agent in list(env.agents):
            ends = env.terminations[agent], env.truncations[agent]
            unclaimed = self._settle(agent, env._cumulative_rewards[agent], ends, env.infos.get(agent, {}))
            if games.has_played(agent):
                games.pay(agent, unclaimed)
        for agent in games.awaiting():  # the game removed it without a last turn
            games.pay(agent, as_reward(env._cumulative_rewards.get(agent, 0)))
        self._is_started = False

    @property
    def next_state(self) -> Any:
        raise TrajframeError("in a turn-based game, an agent's next state is what last() gives on its next turn.")
