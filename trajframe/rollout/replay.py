"""`replay`: a stored episode, shown again and checked against its stored states."""

import base64
import html
import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, SupportsFloat

import numpy as np
import polars as pl
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformReward
from numpy.typing import NDArray

from trajframe.envs import classic_control
from trajframe.envs import video as videos
from trajframe.envs.registry import find_spec
from trajframe.envs.resets import reset_again
from trajframe.envs.task import EnvSource, GymEnv, Task, environment_error, find_task
from trajframe.errors import TrajframeError, argument, counted, note, option, phrase, warn
from trajframe.formats.names import ColumnNames
from trajframe.formats.sources import Run
from trajframe.in_memory import runs_from
from trajframe.rollout.stored_episode import StoredEpisode, find_episode
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import Source, located
from trajframe.store.remote import StorageOptions
from trajframe.table import spaces
from trajframe.table.images import as_pictures
from trajframe.table.spaces import SpaceValues
from trajframe.table.strict_json import jsonable

Method = Literal["environment", "states", "images"]
Frames = Iterator[NDArray[np.uint8]]

# Two states agree within this, both absolutely and relatively. One step from a float32 state is off by about 1e-6.
TOLERANCE = 1e-4
_LEAST_PICTURE_SIDE = 256


@dataclass(frozen=True)
class Replay:
    """An episode that was replayed. In a notebook it shows as an animation.

    method: "environment" if it was run again, "states" if the environment was put into each stored state, or "images"
        if the stored images are shown.
    max_state_error: the largest difference between an entry of a replayed state and the stored one.
    parts_at: the first step whose state differs from the stored one, or None if they agree to the end.
    """

    run: str | None
    env: str | None
    episode: int
    steps: int
    episode_return: float | None
    method: Method
    max_state_error: float
    parts_at: int | None
    video: AnyPath | None
    frame_rate: float = field(repr=False)
    _draw: Callable[[], Frames] = field(repr=False)

    def frames(self) -> Frames:
        """An RGB picture of each state, and of the final one."""
        return self._draw()

    def _repr_html_(self) -> str:
        gif = io.BytesIO()
        videos.write_gif(gif, self.frames(), self.frame_rate)
        earned = "" if self.episode_return is None else f", return {self.episode_return:.5g}"
        caption = html.escape(f"{self.run}, episode {self.episode}: {counted(self.steps, 'step')}{earned}")
        picture = f'<img alt="{caption}" src="data:image/gif;base64,{base64.b64encode(gif.getvalue()).decode()}">'
        return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"


class _Showing(NamedTuple):
    method: Method
    max_state_error: float
    parts_at: int | None
    frame_rate: float
    draw: Callable[[], Frames]


def replay(
    source: Source | pl.DataFrame | pl.LazyFrame,
    *,
    episode: int | str,
    run: str | None = None,
    env: EnvSource | None = None,
    video: StrPath | None = None,
    columns: ColumnNames | None = None,
    layout: str | None = None,
    storage_options: StorageOptions = None,
    time_limit: int | None = None,
) -> Replay:
    """Show a stored episode again, and check each state against the stored one.

    The environment is reset as it was then, and given the stored actions. If the states part, a warning says where.
    Pass the runs' folder and not a table where you can: only their files say how each episode was reset.

    episode: its number, or "best" or "worst" by the return of complete episodes.
    run: the run's name, if `source` has several.
    env: an id, or a function that makes the environment with its wrappers. By default it is the run's own id.
    video: an .mp4 or .gif to write.
    columns, layout, time_limit: as in `tj.scan`.

    >>> _ = tj.collect("Pendulum-v1", n_episodes=2, out="runs")
    >>> shown = tj.replay("runs", episode="best")
    >>> shown.steps, shown.max_state_error
    (200, 0.0)
    """
    source = located(source, storage_options)
    path = None if video is None else videos.video_path(video)
    runs = runs_from(source, run=run, columns=columns, layout=layout, time_limit=time_limit, needs=("state", "action"))
    stored = find_episode(runs, episode)
    shown = _show(stored, env)
    if path is not None:
        videos.save_video(path, shown.draw(), shown.frame_rate)
    return Replay(
        run=stored.info.run,
        env=stored.info.env,
        episode=stored.number,
        steps=stored.steps,
        episode_return=stored.episode_return,
        method=shown.method,
        max_state_error=shown.max_state_error,
        parts_at=shown.parts_at,
        video=path,
        frame_rate=shown.frame_rate,
        _draw=shown.draw,
    )


def _show(stored: StoredEpisode, env: EnvSource | None) -> _Showing:
    """Stored images are the episode itself, so they are shown wherever the environment does not give it again."""
    pictures = as_pictures(stored.states)
    if pictures is None:
        shown = _run_again(stored, env)
        if shown.parts_at is not None:
            warn(_parting(stored, shown))
        return shown
    if stored.reset is not None:
        try:
            if (shown := _run_again(stored, env)).parts_at is None:
                return shown
            reason = f"The environment's states part from them at step {shown.parts_at}."
        except TrajframeError as error:
            reason = f"Running the environment again failed: {error}"
        note(f"showing the stored images. {reason}")
    return _Showing("images", 0.0, None, videos.DEFAULT_FRAME_RATE, partial(_enlarged, pictures))


def _enlarged(pictures: NDArray[np.uint8]) -> Frames:
    times = math.ceil(_LEAST_PICTURE_SIDE / max(pictures.shape[1:3]))
    return (picture.repeat(times, axis=0).repeat(times, axis=1) for picture in pictures)


def _run_again(stored: StoredEpisode, source: EnvSource | None) -> _Showing:
    task = stored_task(stored.info, source, stored.steps)
    with closing(task.make()) as env:
        follows_states = classic_control.can_be_placed(env) and stored.reset is None
        errors, rate = list(_walk(task, env, stored, follows_states)), videos.frame_rate(env)
    parts_at = next((stored.first_step + step for step, (_, agrees) in enumerate(errors) if not agrees), None)

    def draw() -> Frames:
        with closing(videos.for_drawing(task).make()) as env:
            for step, (_, agrees) in enumerate(_walk(task, env, stored, follows_states), stored.first_step):
                if agrees or follows_states:
                    yield videos.render(task, env)
                elif step != parts_at:
                    raise TrajframeError(f"drawing {task.id} changes what it does, from step {step} on.")

    shown = _Showing("states" if follows_states else "environment", max(errors)[0], parts_at, rate, draw)
    if parts_at is not None and not follows_states and (stored.reset is None or parts_at == stored.first_step):
        raise TrajframeError(_parting(stored, shown))
    return shown


def gives_again(task: Task, run: Run, episode: int) -> bool:
    """Whether `task` gives the stored states and rewards of this episode, for its stored actions."""
    stored, rewards = find_episode([run], episode), list[float]()

    def noted(reward: SupportsFloat) -> SupportsFloat:
        rewards.append(float(reward))
        return reward

    with closing(task.make()) as env:
        follows_states = classic_control.can_be_placed(env) and stored.reset is None
        agrees = all(agrees for _, agrees in _walk(task, TransformReward(env, noted), stored, follows_states))
    expected = run.steps.filter(pl.col("episode") == episode).sort("step").select("reward").collect()["reward"]
    return agrees and np.allclose(rewards, expected[: len(rewards)], rtol=10 * TOLERANCE, atol=TOLERANCE)


def stored_task(info: RunInfo, env: EnvSource | None, steps: int) -> Task:
    if "players" in info.settings:
        raise TrajframeError(
            "this episode is one agent's part in a game, which cannot be run again without the others."
        )
    limit = max(info.max_episode_steps or 0, steps)
    if callable(env):
        return find_task(env, None, limit, vectorize=False)
    if (name := env or info.env) is None:
        raise TrajframeError(f"the steps do not name their environment. Give it with {option('env')}.")
    own = find_spec(name, is_stored=env is None)[0]
    arguments = _as_made(info.env_args, own.kwargs) if info.env in (name, own.id) else {}
    return find_task(own.id, arguments, limit, vectorize=False)


def _as_made(stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A footer's arguments, to which JSON has given lists for tuples and text for infinity."""

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restored, value))
        if isinstance(value, dict):
            return {key: restored(item) for key, item in value.items()}
        return float(value) if value in ("inf", "-inf") else value

    changed = {key: value for key, value in stored.items() if key not in defaults or value != jsonable(defaults[key])}
    return {key: restored(value) for key, value in changed.items() if key != "render_mode"}


def _walk(task: Task, env: GymEnv, stored: StoredEpisode, follows_states: bool) -> Iterator[tuple[float, bool]]:
    """Take `env` through the episode. In each state, yield its largest error and whether it agrees with the stored one.

    It stops after the first that does not, unless it `follows_states`: then it is put into each stored state in turn.
    """
    states, actions = stored.states_in(task.observation_space), stored.actions_in(task.action_space)

    def compared(observation: Any, step: int) -> tuple[float, bool]:
        return _compare(task.observation_space, observation, spaces.take(states, slice(step, step + 1)))

    for step in range(stored.steps + stored.has_final_state):
        try:
            if step:
                observation = env.step(_as_given(task.action_space, spaces.take(actions, step - 1)))[0]
            elif stored.reset is None:
                observation = env.reset(seed=stored.info.seed)[0]
            else:
                observation = reset_again(env, stored.reset, lambda first: compared(first, 0)[1])
        except Exception as error:
            raise environment_error(task.id, "in step" if step else "in reset", error) from error
        if follows_states:
            classic_control.place(env, states[step])
        error_and_agreement = compared(states[0] if follows_states and not step else observation, step)
        yield error_and_agreement
        if not (follows_states or error_and_agreement[1]):
            return


def _as_given(space: spaces.Space, action: SpaceValues) -> Any:
    """A stored action may be a sample from before it was clipped."""
    if isinstance(space, Box):
        return np.clip(action, space.low, space.high)
    return int(action) if isinstance(space, Discrete) else action


def _compare(space: spaces.Space, observation: Any, stored: SpaceValues) -> tuple[float, bool]:
    """The largest error in `observation`, and whether it agrees with the one state in `stored`."""
    largest, agrees = 0.0, True
    given = spaces.leaves(space, spaces.stack(space, [observation]))
    for (_, replayed), (_, expected) in zip(given, spaces.leaves(space, stored), strict=True):
        if replayed.dtype == object:
            error = 0.0 if replayed[0] == expected[0] else math.inf
        elif np.array_equal(replayed, expected):
            continue
        else:
            differs = replayed != expected
            errors = np.abs(replayed[differs].astype(np.float64) - expected[differs])
            error = float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())
        is_close = replayed.dtype.kind == "f" and np.allclose(replayed, expected, rtol=TOLERANCE, atol=TOLERANCE)
        largest, agrees = max(largest, error), agrees and (is_close or not error)
    return largest, agrees


def _parting(stored: StoredEpisode, shown: _Showing) -> str:
    where = (
        f"episode {stored.number} of {stored.info.run}: the replayed states part from the stored ones at step "
        f"{shown.parts_at}, and differ by up to {shown.max_state_error:.3g}."
    )
    if stored.reset is None and shown.method == "environment":
        remedy = (
            "Its run does not say how the episode was reset. Runs of trajframe 0.1, other tools' files and natively "
            "vectorised environments do not."
            if stored.is_from_files
            else "A table does not say how an episode was reset: pass the runs' folder."
        )
        return f"{where} {remedy}"
    if shown.method == "states":
        where += " The stored states are shown."
    elif shown.parts_at != stored.first_step:
        where += " Only the steps before that are shown."
    wrapped = phrase(python="a function that makes it", shell="the id of one that has them")
    return (
        f"{where} If the environment had wrappers, give {argument('env')} {wrapped}. Other causes are another version "
        "of it, chance that is not drawn from its np_random, and actions that were more precise than their space."
    )
