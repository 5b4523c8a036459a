"""Somebody else's vector environment as the way to step a task's lanes: a function's, or envpool's."""

import difflib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

from trajframe.envs.vectors import AnyVectorEnv, envpool_config, keep_final_states
from trajframe.errors import TrajframeError, argument, import_extra, note, option
from trajframe.table.spaces import Space
from trajframe.workers.threads import usable_threads

ENVPOOL = "envpool"
StepperSource: TypeAlias = str | Callable[..., Any]


@dataclass(frozen=True)
class Stepper:
    """`function(lanes)` makes the vector environment, and is also given a `seed` if it names one.

    `mode` is None if it must be learnt from the first episode's end.
    """

    function: Callable[..., Any]
    mode: AutoresetMode | None = None

    @property
    def kind(self) -> str:
        """What a run records of it."""
        return ENVPOOL if isinstance(self.function, Envpool) else "function"

    @property
    def takes_seed(self) -> bool:
        try:
            return "seed" in inspect.signature(self.function).parameters
        except ValueError:  # a builtin
            return False

    def make(self, lanes: int, seed: int) -> AnyVectorEnv:
        env = self.function(lanes, seed=seed) if self.takes_seed else self.function(lanes)
        if not isinstance(env, VectorEnv):
            raise TrajframeError(f"the stepper returned a {type(env).__name__}. It must return a Gymnasium VectorEnv.")
        if env.num_envs != lanes:
            raise TrajframeError(f"the stepper was asked for {lanes:,} lanes, and made {env.num_envs:,}.")
        keep_final_states(env)
        return env

    def note_fixed_seeds(self, env: AnyVectorEnv) -> None:
        if envpool_config(env) and not self.takes_seed:
            note(
                f"envpool is seeded as it is made, so {argument('seed')} does not reach it, and every block of lanes "
                "starts alike. Give the stepper a keyword, seed, and pass that to envpool."
            )

    def action_space(self, env: AnyVectorEnv) -> Space:
        """envpool declares float64 actions where Gymnasium has float32, and runs from both should read together."""
        space = env.single_action_space
        if self.kind == ENVPOOL and isinstance(space, Box) and space.dtype == np.float64:
            return Box(space.low.astype(np.float32), space.high.astype(np.float32))
        return space


@dataclass(frozen=True)
class Envpool:
    """Makes one of envpool's environments. It has half of the cores, as a rollout has two blocks of lanes."""

    id: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def __call__(self, lanes: int, seed: int) -> Any:
        envpool = import_extra("envpool", extra="envpool", purpose=option("stepper", ENVPOOL))
        if self.id not in (known := envpool.list_all_envs()):
            close = difflib.get_close_matches(self.id.removeprefix("ALE/"), known, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise TrajframeError(f"envpool has no environment named {self.id!r}.{guess}")
        # Its lanes take the seeds that follow this one, which must all fit in an int32.
        arguments = {
            "num_threads": max(1, usable_threads() // 2),
            **self.arguments,
            "num_envs": lanes,
            "seed": seed % 2**30,
        }
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*precision lowered")
                return envpool.make_gymnasium(self.id, **arguments)
        except (TypeError, ValueError) as error:
            raise TrajframeError(
                f"envpool cannot make {self.id} with the arguments {self.arguments}: {error}."
            ) from error


def stepper_kind(source: StepperSource | None) -> str | None:
    """What a run records of the user's `stepper`."""
    if callable(source):
        return "function"
    if source not in (None, ENVPOOL):
        raise TrajframeError(
            f"{argument('stepper')} must be {ENVPOOL!r} or, in Python, a function from a number of lanes to a "
            f"VectorEnv, not {source!r}."
        )
    return source


def find_stepper(source: StepperSource, env: object, arguments: dict[str, Any], time_limit: int | None) -> Stepper:
    if stepper_kind(source) != ENVPOOL and callable(source):
        if arguments:
            raise TrajframeError(
                f"{option('env_args')} cannot reach a stepper's environment. Give them in the function."
            )
        return Stepper(source)
    if not isinstance(env, str):
        raise TrajframeError(f"{option('stepper', ENVPOOL)} needs {argument('env')} to be an id, such as 'Hopper-v5'.")
    return Stepper(Envpool(env, arguments | ({} if time_limit is None else {"max_episode_steps": time_limit})))


def vector_name(env: AnyVectorEnv) -> str:
    """The id of a vector environment's task, or else the name of its lanes' class."""
    lane = next(iter(getattr(env.unwrapped, "envs", ())), env)
    spec = getattr(env.unwrapped, "spec", None) or getattr(lane, "spec", None)
    return getattr(spec, "id", None) or type(getattr(lane, "unwrapped", lane)).__name__


def seeded_reset(env: AnyVectorEnv, seed: int) -> tuple[Any, Any]:
    """envpool takes its seed when it is made, and warns of any other."""
    return env.reset() if envpool_config(env) else env.reset(seed=seed)
