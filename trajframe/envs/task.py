"""A task: how to make an environment, here or on a worker, and what is known of it."""

import ast
import importlib
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TimeLimit

from trajframe.envs.registry import find_spec
from trajframe.envs.steppers import ENVPOOL, Stepper, StepperSource, find_stepper, seeded_reset, vector_name
from trajframe.envs.vectors import AnyVectorEnv, VectorReader, vector_time_limit, warn_of_altered_scores
from trajframe.errors import TrajframeError, install_hint, note, option, require_whole
from trajframe.table.copies import host
from trajframe.table.space_json import space_to_json
from trajframe.table.spaces import NUMERIC, Space, arrow_type, leaves, parts

GymEnv: TypeAlias = gymnasium.Env[Any, Any]
EnvSource: TypeAlias = str | Callable[[], GymEnv]

DEFAULT_TIME_LIMIT = 10_000


@dataclass(frozen=True)
class Task:
    """`time_limit` bounds every episode. `observation_space` has the dtypes that the environment really gives.

    `source` makes one environment. It is None where only the `stepper` knows how to make the task.
    """

    id: str
    source: EnvSpec | Callable[[], GymEnv] | None
    env_args: dict[str, Any]
    time_limit: int
    observation_space: Space
    action_space: Space
    is_vectorized: bool = False
    stepper: Stepper | None = None
    uses_mujoco: bool = False

    def make(self) -> GymEnv:
        if self.source is None:
            raise TrajframeError(f"only a stepper can make {self.id}. Give {option('env')} as well, to make one alone.")
        with _without_mujoco_warnings() if self.uses_mujoco else nullcontext():
            if isinstance(self.source, EnvSpec):
                return _make(self.id, replace(self.source, max_episode_steps=self.time_limit), self.env_args)
            return TimeLimit(_make(self.id, self.source, {}), self.time_limit)

    def make_vector(self, lanes: int, seed: int = 0) -> AnyVectorEnv:
        if self.stepper is not None:
            with _without_mujoco_warnings() if self.uses_mujoco else nullcontext():
                return _make_stepped(self.stepper, lanes, seed)
        assert isinstance(self.source, EnvSpec)
        spec = replace(self.source, max_episode_steps=self.time_limit)
        return gymnasium.make_vec(spec, lanes, vectorization_mode="vector_entry_point", **self.env_args)

    @property
    def stepper_kind(self) -> str | None:
        return None if self.stepper is None else self.stepper.kind

    @property
    def row_bytes(self) -> int:
        """Roughly what one step takes in memory."""
        numeric = [leaf for leaf, _ in leaves(self.observation_space) if isinstance(leaf, NUMERIC)]
        return 64 + sum(int(np.prod(leaf.shape or ())) * np.dtype(leaf.dtype).itemsize for leaf in numeric)

    def provenance(self) -> dict[str, Any]:
        """The fields of a `RunInfo` that describe the environment."""
        return {
            "env": self.id,
            "env_args": self.env_args,
            "max_episode_steps": self.time_limit,
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
        }

    def to_section(self) -> dict[str, Any]:
        """For `restore_task`. The arguments are a Python literal, as JSON would turn their tuples into lists."""
        return {
            "id": self.id,
            "env_args": repr(self.env_args),
            "time_limit": self.time_limit,
            "is_registered": isinstance(self.source, EnvSpec) and self.stepper_kind != "function",
            "stepper": self.stepper_kind,
        }

    def seconds_per_step(self) -> float:
        """A rough timing on an environment of its own; 0 if that fails, as the real run will then say why."""
        try:
            with closing(self.make()) as env:
                env.reset(seed=0)
                times: list[float] = []
                while len(times) < 50 and sum(times) < 0.05:
                    action, start = env.action_space.sample(), time.perf_counter()
                    _, _, terminated, truncated, _ = env.step(action)
                    times.append(time.perf_counter() - start)
                    if terminated or truncated:
                        env.reset()
            return float(np.median(times))
        except Exception:
            return 0.0


def find_task(
    env: EnvSource | None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    *,
    vectorize: bool = True,
    is_stored: bool = False,
    stepper: StepperSource | None = None,
    autoreset: AutoresetMode | str | None = None,
) -> Task:
    """Make the environment once, to learn its spaces and its time limit."""
    args = dict(env_args or {})
    limit = args.pop("max_episode_steps", None)
    limit = limit if max_episode_steps is None else max_episode_steps
    limit = None if limit is None else require_whole("max_episode_steps", limit)
    if stepper is not None:
        return _stepped_task(env, args, limit, find_stepper(stepper, env, args, limit), autoreset, is_stored)
    if autoreset is not None:
        raise TrajframeError(f"{option('autoreset')} describes a stepper's environment. Give {option('stepper')} too.")
    source: EnvSpec | Callable[[], GymEnv]
    if isinstance(env, str):
        spec, implied = find_spec(env, is_stored=is_stored)
        source, name, args = _portable(spec), spec.id, implied | args
    elif callable(env) and not args:
        source, name = env, getattr(env, "__name__", "the environment")
    else:
        raise TrajframeError(
            "env must be an id such as 'CartPole-v1', or a function that makes a new environment each time it is "
            f"called. Only an id takes {option('env_args')}."
        )
    with closing(_make(name, source, args)) as probe:
        name = probe.spec.id if probe.spec else type(probe.unwrapped).__name__
        own_limit = own_time_limit(probe)
        limit = _time_limit(name, limit, own_limit, can_lift=isinstance(env, str))
        try:
            observation_space = as_given(probe.observation_space, probe.reset(seed=0)[0])
        except Exception as error:
            raise environment_error(name, "in reset", error) from error
        task = Task(name, source, args, limit, observation_space, probe.action_space)
        task = replace(task, uses_mujoco=hasattr(probe.unwrapped, "mujoco_renderer"))
    arrow_type(task.observation_space), arrow_type(task.action_space)  # refuses a space that cannot be stored
    return replace(task, is_vectorized=vectorize and _has_true_vector_form(task))


def _time_limit(name: str, asked: int | None, own: int | None, *, can_lift: bool) -> int:
    if asked and own and not can_lift:
        return min(asked, own)
    if asked is None and own is None:
        note(
            f"{name} has no time limit. Episodes are cut at {DEFAULT_TIME_LIMIT:,} steps: "
            f"see {option('max_episode_steps')}."
        )
    return asked or own or DEFAULT_TIME_LIMIT


def _stepped_task(
    env: EnvSource | None,
    args: dict[str, Any],
    limit: int | None,
    stepper: Stepper,
    mode: AutoresetMode | str | None,
    is_stored: bool,
) -> Task:
    """The stepper's environment decides the spaces and the time limit. `env` gives the name, and a way to draw."""
    source = None if args else _single_source(env, is_stored)
    with closing(_make_stepped(stepper, 2, 0)) as probe:
        remedy = f"Say which with {option('autoreset')}."
        stepper, own_limit = (
            replace(stepper, mode=VectorReader(probe, mode, remedy=remedy).mode),
            vector_time_limit(probe),
        )
        name = source.id if isinstance(source, EnvSpec) else env if isinstance(env, str) else vector_name(probe)
        warn_of_altered_scores(probe)
        stepper.note_fixed_seeds(probe)
        try:
            observation_space = as_given(probe.single_observation_space, seeded_reset(probe, 0)[0])
        except Exception as error:
            raise environment_error(name, "in reset", error) from error
        action_space = stepper.action_space(probe)
    if not all(isinstance(leaf, NUMERIC) for leaf, _ in leaves(action_space)):
        raise TrajframeError(f"a stepper cannot be given actions from {action_space}. Leave out {option('stepper')}.")
    arrow_type(observation_space)
    if limit is None and own_limit is None and isinstance(source, EnvSpec):
        limit = source.max_episode_steps
    limit = _time_limit(name, limit, own_limit, can_lift=False)
    task = Task(name, source, args, limit, observation_space, action_space, is_vectorized=True, stepper=stepper)
    return replace(task, uses_mujoco=stepper.kind != ENVPOOL and "gymnasium.envs.mujoco" in sys.modules)


def _single_source(env: EnvSource | None, is_stored: bool) -> EnvSpec | Callable[[], GymEnv] | None:
    """With a stepper, an id that Gymnasium does not have is only a name."""
    if isinstance(env, str):
        spec = find_spec(env, is_stored=is_stored)[0] if ":" in env else gymnasium.registry.get(env)
        return spec and _portable(spec)
    if env is not None and not callable(env):
        raise TrajframeError("with a stepper, env must be a name, a function that makes one environment, or None.")
    return env


def restore_task(
    stored: Mapping[str, Any] | None,
    env: EnvSource | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    *,
    vectorize: bool = True,
    stepper: StepperSource | None = None,
    autoreset: AutoresetMode | str | None = None,
    require_fit: Callable[[Task], None] = lambda task: None,
) -> Task:
    """The task that a checkpoint was trained on, or the one given. The same id keeps its stored arguments and limit.

    One that was trained with envpool is made by Gymnasium if that can make a task of the same id that passes
    `require_fit`, and else by envpool again.
    """
    if stored and isinstance(env, str) and env != stored["id"] and (stepper or find_spec(env)[0].id != stored["id"]):
        stored = None
    if stored and stored.get("stepper") == ENVPOOL and not stored["is_registered"] and not callable(env):
        stepper = stepper or ENVPOOL
    if env is None and not callable(stepper) and not (stored and (stored["is_registered"] or stepper)):
        keyword = "stepper" if stored and stored.get("stepper") else "env"
        raise TrajframeError(
            f"this policy does not record how to make its environment. Give it with {option(keyword)}."
        )
    find = partial(find_task, vectorize=vectorize, stepper=stepper, autoreset=autoreset)
    if stored is None:
        return find(env, env_args, max_episode_steps)
    try:
        args = {} if callable(env) or callable(stepper) else dict(ast.literal_eval(stored["env_args"]))
    except (ValueError, SyntaxError, TypeError) as error:
        if not env_args:
            raise TrajframeError(f"pass the environment's arguments again: they were {stored['env_args']}.") from error
        args = {}
    args |= env_args or {}
    limit = args.pop("max_episode_steps", stored["time_limit"]) if max_episode_steps is None else max_episode_steps
    find = partial(find, env or stored["id"], args, limit, is_stored=env is None)
    if stored.get("stepper") != ENVPOOL or stepper or callable(env):
        return find()
    try:
        require_fit(task := find())
    except TrajframeError:
        note(f"Gymnasium cannot make {stored['id']} as this policy was trained on it, so envpool makes it.")
        return find(stepper=ENVPOOL)
    return task


def environment_error(name: str, where: str, error: BaseException) -> TrajframeError:
    """An environment's exception, with the frames of its own code."""
    ours = (Path(__file__).parent, Path(gymnasium.__file__).parent / "wrappers", Path(gymnasium.core.__file__))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not any(Path(frame.filename).is_relative_to(path) for path in ours)]
    lines = "".join(traceback.format_list(theirs))
    return TrajframeError(f"{name} raised {type(error).__name__} {where}: {error}\n{lines}".rstrip())


def _portable(spec: EnvSpec) -> EnvSpec:
    """A worker cannot import a script or a notebook, so a class defined there travels by value."""
    entry_points: dict[str, Any] = {"entry_point": spec.entry_point, "vector_entry_point": spec.vector_entry_point}
    for key, entry in entry_points.items():
        if isinstance(entry, str) and entry.startswith("__main__:"):
            entry_points[key] = load_env_creator(entry)
    return replace(spec, **entry_points)


def _make(name: str, source: EnvSpec | Callable[[], GymEnv], args: dict[str, Any]) -> GymEnv:
    try:
        env = gymnasium.make(source, disable_env_checker=True, **args) if isinstance(source, EnvSpec) else source()
    except Exception as error:
        entry = str(getattr(source, "entry_point", ""))
        extra = next((extra for extra in ("mujoco", "box2d") if f"gymnasium.envs.{extra}" in entry), None)
        if extra and isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
            raise TrajframeError(f"{name} needs the {extra} extra. {install_hint(extra)}") from error
        if args and isinstance(error, TypeError):
            cause = str(error).partition(" was raised from")[0]
            raise TrajframeError(f"cannot make {name} with the arguments {args}: {cause}.") from error
        raise environment_error(name, "as it was made", error) from error
    if not isinstance(env, gymnasium.Env):
        raise TrajframeError(f"{name} returned a {type(env).__name__}. It must return one gymnasium.Env.")
    return env


def _make_stepped(stepper: Stepper, lanes: int, seed: int) -> AnyVectorEnv:
    try:
        return stepper.make(lanes, seed)
    except TrajframeError:
        raise
    except Exception as error:
        raise environment_error("the stepper", "as it was called", error) from error


@contextmanager
def _without_mujoco_warnings() -> Iterator[None]:
    """MuJoCo prints its doubts about a model each time that it loads one, and it did so when the task was found."""
    mujoco = importlib.import_module("mujoco")
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


def own_time_limit(env: GymEnv) -> int | None:
    limits = []
    # Atari counts frames, of which a step takes one or more.
    if env.spec and (frames := env.spec.kwargs.get("max_num_frames_per_episode")):
        limits.append(frames)
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def as_given(space: Space, observation: Any) -> Space:
    """`space`, widened where the environment gives more precise numbers than it declares."""
    if (inner := parts(space)) is not None:
        given = {key: as_given(part, observation[key]) for key, part in inner.items()}
        return spaces.Dict(list(given.items())) if isinstance(space, spaces.Dict) else spaces.Tuple(given.values())
    dtype = getattr(host(observation), "dtype", None)
    if (
        isinstance(space, spaces.Box)
        and dtype is not None
        and dtype.kind == "f"
        and not np.can_cast(dtype, space.dtype)
    ):
        return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype.type)
    return space


def _has_true_vector_form(task: Task) -> bool:
    spec = task.source
    if not isinstance(spec, EnvSpec) or spec.vector_entry_point is None or spec.additional_wrappers:
        return False
    if "ale_py" in str(spec.vector_entry_point):  # it preprocesses frames and clips rewards: another task
        return False
    if not all(isinstance(space, NUMERIC) for space in (task.observation_space, task.action_space)):
        return False
    try:
        with warnings.catch_warnings(action="ignore"), closing(task.make_vector(2)) as vector:
            return (
                vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) == AutoresetMode.NEXT_STEP
                and vector.single_observation_space == task.observation_space
                and vector.single_action_space == task.action_space
                and isinstance(vector.reset(seed=0)[0], np.ndarray)
            )
    except Exception:  # it does not take these arguments, so it is not this task
        return False
