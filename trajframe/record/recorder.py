"""`Recorder`: a wrapper that stores every step of somebody else's training loop."""

import copy
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Self

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from trajframe.envs.vectors import is_batched, require_mode
from trajframe.errors import TrajframeError, require_between
from trajframe.record.recording import chosen_columns
from trajframe.rollout.columns import ChosenColumns
from trajframe.store.entry_names import EntryNames
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import located
from trajframe.store.remote import StorageOptions
from trajframe.store.sink import status_after


def _wrapper_for(env: object) -> type:
    """Each kind is loaded when it is first met, since PettingZoo's need a library that may not be installed."""
    # envpool's environments are of both Gymnasium kinds.
    kinds: dict[type, str] = {VectorEnv: "environments.VectorRecorder", gymnasium.Env: "environments.SingleRecorder"}
    if isinstance(env, gymnasium.Env) and is_batched(env):
        kinds[gymnasium.Env] = "environments.BatchedRecorder"
    if pettingzoo := sys.modules.get("pettingzoo"):
        kinds |= {pettingzoo.ParallelEnv: "games.ParallelRecorder", pettingzoo.AECEnv: "games.TurnRecorder"}
    for kind, home in kinds.items():
        if isinstance(env, kind):
            module, name = home.split(".")
            wrapper: type = getattr(import_module(f"trajframe.record.{module}"), name)
            return wrapper
    advice = " For Stable-Baselines3, use tj.SB3Recorder." if hasattr(env, "step_wait") else ""
    raise TrajframeError(f"Recorder wraps a Gymnasium or PettingZoo environment, not {type(env).__name__}.{advice}")


class _WrapperFactory:
    # In a class of its own, since `help` would show the signature of a `__new__` beside `__init__` in place of that.
    def __new__(cls, env: Any, *_: Any, **__: Any) -> Self:
        """Make a wrapper of the environment's own kind."""
        return object.__new__(_wrapper_for(env))


class Recorder(_WrapperFactory):
    """Wrap an environment, and store its steps as a new run in the folder `out`.

    `env` is a Gymnasium environment (single, vector, or batched with `num_envs` as in Isaac Lab), or a PettingZoo one
    (parallel or turn-based). Nothing that the caller sees changes. Closing the recorder, or leaving Python, stores open
    episodes as unfinished. So does a reset before an episode's end.

    info: keys of the info that `step` returned, to keep as columns. They describe the next state.
    state_info: keys of the info that came with `state`, which on an episode's first step is that of `reset`.
    lane_column: add a column with each row's lane.
    name, group, tags, algo: labels for the run.
    state_names, action_names: as in `tj.collect`.
    gamma: the discount that the annotated values belong to.
    reward_column: the reward that they belong to. If the loop learns from scaled rewards, annotate those under a name
        of your own, and give it here.
    autoreset: "next_step", "same_step" or "disabled", for an environment that does not declare when it resets.
    storage_options: for an `out` in object storage, as in `tj.scan`.

    >>> import gymnasium as gym
    >>> with tj.Recorder(gym.make("Pendulum-v1"), "runs") as env:
    ...     _ = env.reset(seed=0)
    ...     for _ in range(200):
    ...         _ = env.step(env.action_space.sample())
    >>> tj.episodes(tj.read(env.path)).select("length", "ending").rows()
    [(200, 'truncated')]
    """

    env: Any
    _recording: Any

    def __init__(
        self,
        env: Any,
        out: StrPath,
        *,
        info: Iterable[str] = (),
        state_info: Iterable[str] = (),
        lane_column: bool = False,
        name: str | None = None,
        group: str | None = None,
        tags: Mapping[str, Any] | None = None,
        state_names: EntryNames = None,
        action_names: EntryNames = None,
        algo: str | None = None,
        gamma: float | None = None,
        reward_column: str = "reward",
        autoreset: AutoresetMode | str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        out = located(out, storage_options)
        super().__init__(env)  # type: ignore[call-arg]
        if not isinstance(reward_column, str):
            raise TrajframeError(f"reward_column must be the name of a column, not {reward_column!r}.")
        names: dict[str, Any] = {"state_names": state_names, "action_names": action_names}
        labels = RunInfo(
            run=name,
            group=group,
            tags=dict(tags or {}),
            algo=algo,
            gamma=None if gamma is None else require_between("gamma", gamma, 0, 1),
            reward_column=reward_column,
            critic="external",
            **names,
        )
        mode = None if autoreset is None else require_mode(autoreset)
        self._start(out, labels, chosen_columns(info, state_info, lane_column), mode)

    def _start(self, out: StrPath, labels: RunInfo, columns: ChosenColumns, mode: AutoresetMode | None) -> None:
        raise NotImplementedError

    @property
    def path(self) -> AnyPath:
        """The run's folder. Where a game's agents differ in their spaces, it holds a run for each kind of agent."""
        path: AnyPath = self._recording.path
        return path

    @property
    def spec(self) -> Any:
        """The wrapped environment's, so that what is made from it is not recorded too."""
        return self.env.spec

    @property
    def next_state(self) -> Any:
        """What the latest step led to. Where an episode ended this is its final state, not the next one's first.

        If the environment has reset and given no final state, its floats are NaN.
        """
        raise NotImplementedError

    def annotate(self, **columns: Any) -> None:
        """Attach columns to the next step: `logprob`, `value`, the unclipped `action`, or any of your own.

        Give one value for all, or a row for each lane of a vector environment, or a dict by agent for a game.
        `iteration` holds until it is changed.
        """
        self._recording.annotate(columns)

    def annotate_last(self, **columns: Any) -> None:
        """Attach columns to the step just taken, such as `final_value`, the value of `next_state`."""
        self._recording.annotate_last(columns)

    def log(self, **metrics: Any) -> None:
        """Add numbers such as `kl` and `entropy` to the run's metrics, for `tj.metrics` and the diagnostics chart.

        They get the number of steps so far and the annotated `iteration`. If none is annotated, the updates are
        counted.
        """
        self._recording.log(metrics)

    def close(self, **kwargs: Any) -> None:
        """Store everything, and close the environment."""
        self._close("finished", kwargs)

    def _close(self, status: str, arguments: Mapping[str, Any]) -> None:
        try:
            self._recording.close(status)
        finally:
            self.env.close(**arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        self._close(status_after(error), {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, as a planner makes, is of the environment alone: its steps are not this run's."""
        return copy.deepcopy(self.env, memo)

    def __reduce__(self) -> Any:
        raise TrajframeError("a recorder cannot be pickled. Make one in each process; they can share one out folder.")


def is_refused_action(error: BaseException, space: gymnasium.Space[Any], action: Any) -> bool:
    """Whether an environment raised `error` for an action outside its `space`, and so is taken not to have moved."""
    return isinstance(error, Exception) and not isinstance(error, TrajframeError) and not space.contains(action)


def unstarted() -> TrajframeError:
    return TrajframeError("the recorder has not seen the first observation. Call reset() after wrapping, then step().")
