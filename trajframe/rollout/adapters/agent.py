"""`Agent`: somebody else's policy, called on batches."""

import inspect
import io
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, option, require_between, warn
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.features import choice_indices
from trajframe.rollout.adapters.base import (
    Behavior,
    Decision,
    Situation,
    as_arrays,
    count_rows,
    misfit_action,
    one_each,
)
from trajframe.table import spaces
from trajframe.table.copies import copy_values, host
from trajframe.table.schema import COLUMNS, FINAL_COLUMNS
from trajframe.table.spaces import NUMERIC, Space, SpaceValues

_KEYWORDS = ("first", "info", "mask", "rng", "deterministic")
_ANSWERS = ("action", "logprob", "value")


@dataclass(frozen=True)
class Agent:
    """Your own policy, as a function of a batch of states. It works wherever a policy does.

    The function gets a NumPy array with a row for each lane of a block, or a dict or tuple of such arrays. It returns
    the actions, or a dict with "action" and perhaps "logprob", "value" and columns of your own, as arrays or tensors.
    While a lane is between episodes, its action is not used.

    The function is also given whichever of these keywords it names:

    - `rng`, a seeded NumPy generator. Draw from it, and the rows are the same for any number of workers.
    - `first`, which marks the lanes that begin an episode, so that you can clear their memory. An agent that names it
      has all lanes in one block, so each lane keeps its row from call to call.
    - `info`, what came with the states, batched as a vector environment does it.
    - `mask`, the allowed actions, or None.
    - `deterministic`, which is true when `evaluate` wants the likeliest actions.

    function: `function(states)`, as above.
    logprob: `logprob(states, actions)`, which may also name `mask`. It lets `check`, `with_logprobs` and `estimate`
        score stored actions.
    gamma: the discount that the values belong to.

    >>> def lean(states, rng):
    ...     right = np.where(states[:, 2] > 0, 0.9, 0.1)
    ...     action = rng.random(len(states)) < right
    ...     return {"action": action, "logprob": np.log(np.where(action, right, 1 - right))}
    >>> steps = tj.collect("CartPole-v1", tj.Agent(lean), n_episodes=8)
    >>> steps["logprob"].exp().cast(pl.Float64).round(3).unique().sort().to_list()
    [0.1, 0.9]
    """

    function: Callable[..., Any]
    _: KW_ONLY
    logprob: Callable[..., Any] | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        for function in (self.function, *([] if self.logprob is None else [self.logprob])):
            if not callable(function):
                raise TrajframeError(
                    f"an Agent takes a function of a batch of states, not {type(function).__name__}. "
                    "A Policy or a Stable-Baselines3 model needs no Agent around it."
                )
        keywords = named_keywords(self.function, positional=1)
        if missing := [
            name for name, each in _parameters(self.function)[1:] if _is_needed(each) and name not in keywords
        ]:
            raise TrajframeError(
                f"an Agent's function is given the states and any of {', '.join(_KEYWORDS)}, but not {missing[0]!r}."
            )
        if self.gamma is not None:
            require_between("gamma", self.gamma, 0, 1)


class AgentBehavior(Behavior):
    name, kind = "the agent", "agent"

    def __init__(self, agent: Agent, action_space: Space | None = None) -> None:
        self.agent, self.action_space, self.gamma = agent, action_space, agent.gamma
        self._keywords = named_keywords(agent.function, positional=1)
        self.remembers, self.reads_infos = "first" in self._keywords, "info" in self._keywords
        self.keeps_lanes_together = self.remembers
        self.gives_logprobs = agent.logprob is not None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def for_block(self, action_space: Space, sampler: Space, *, is_alone: bool) -> Self:
        own = super().for_block(action_space, sampler, is_alone=is_alone)
        if self.remembers and not is_alone:
            own.agent = _with_own_memory(self.agent)
        return own

    def decide(self, now: Situation) -> Decision:
        keywords = {name: self._keyword(name, now) for name in self._keywords}
        answer, count = self.agent.function(as_arrays(now.states), **keywords), len(now.valid)
        if not (isinstance(answer, Mapping) and "action" in answer) or self._is_dict_action(answer):
            answer = {"action": answer}
        answer = {name: values for name, values in answer.items() if values is not None}
        logprob, value = (
            one_each(answer[name], count, f"the agent's {name}") if name in answer else None for name in _ANSWERS[1:]
        )
        columns = {name: _column(name, values, count) for name, values in answer.items() if name not in _ANSWERS}
        self._require_same_columns(dict.fromkeys(answer, ()) | {name: each.shape[1:] for name, each in columns.items()})
        space, action = self.action_space, answer["action"]
        if space is None:
            return Decision(as_arrays(action), logprob, value, columns)
        try:
            stored = _stored_actions(space, action, now.valid)
        except (ValueError, TypeError, LookupError) as error:
            raise misfit_action(space, error) from error
        if all(isinstance(leaf, NUMERIC) for leaf, _ in spaces.leaves(space)):
            return Decision(stored, logprob, value, columns)
        # Such values are stored as plain data, which an environment would not take.
        return Decision(stored, logprob, value, columns, given=list(iterate(batch_space(space, count), action)))

    def _keyword(self, name: str, now: Situation) -> Any:
        if name == "info":
            if now.infos is None:
                raise TrajframeError("the agent asks for info, which stored steps do not have.")
            return _batched(now.infos)
        given = getattr(now, "masks" if name == "mask" else name)
        return given.copy() if isinstance(given, np.ndarray) else given

    def _is_dict_action(self, answer: Mapping[str, Any]) -> bool:
        inner = None if self.action_space is None else spaces.parts(self.action_space)
        return inner is not None and inner.keys() == answer.keys() and not isinstance(answer["action"], Mapping)

    def _require_same_columns(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._shapes = self._shapes or shapes
        if odd := self._shapes.items() ^ shapes.items():
            raise TrajframeError(
                f"the agent's {min(odd)[0]!r} came and went, or changed its shape. Return the same keys on every call."
            )

    def warn_of_copies(self) -> None:
        if "rng" not in self._keywords and _holds_generator(self.agent):
            warn(
                "the agent holds a random generator, and each copy of it, for a worker or a block of lanes, draws the "
                "same numbers. Give its function the keyword rng, and draw from that."
            )

    def require_logprobs(self) -> None:
        if not self.gives_logprobs:
            raise TrajframeError(
                "the agent gives no logprobs of stored actions. Make it with tj.Agent(function, logprob=...), where "
                "logprob is a function of states and actions."
            )

    def logprob(self, states: Any, actions: Any, mask: Any = None) -> Floats:
        self.require_logprobs()
        function = self.agent.logprob
        assert function is not None
        batch = as_arrays(states)
        keywords = {"mask": self._masks(mask)} if "mask" in named_keywords(function, positional=2) else {}
        return one_each(function(batch, as_arrays(actions), **keywords), count_rows(batch), "the agent's logprob")


def named_keywords(function: Callable[..., Any], *, positional: int) -> list[str]:
    return [name for name, _ in _parameters(function)[positional:] if name in _KEYWORDS]


def _parameters(function: Callable[..., Any]) -> list[tuple[str, inspect.Parameter]]:
    try:
        # A torch module's own signature is (*args, **kwargs).
        return list(inspect.signature(getattr(function, "forward", function)).parameters.items())
    except ValueError:  # a builtin
        return []


def _is_needed(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _holds_generator(agent: Agent) -> bool:
    import cloudpickle

    kinds: set[type] = set()

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            kinds.add(type(part))
            # These have generators that an agent seldom draws from.
            return "skipped" if isinstance(part, gymnasium.Space | gymnasium.Env) else None

    with suppress(Exception):  # whatever copies it will say why it cannot
        Finder(io.BytesIO()).dump(agent)
    return not kinds.isdisjoint({np.random.Generator, np.random.RandomState, random.Random})


def _with_own_memory(agent: Agent) -> Agent:
    import cloudpickle

    remedy = f"Give {option('block_lanes')} as many lanes as there are, to make one block"
    try:
        own: Agent = cloudpickle.loads(cloudpickle.dumps(agent))
    except Exception as error:
        raise TrajframeError(f"cannot copy the agent for each block of lanes: {error}. {remedy}.") from error
    if own.function is agent.function:
        raise TrajframeError(
            f"several blocks of lanes would share the memory that the agent keeps in its module. {remedy}, or keep "
            "the memory in an object."
        )
    return own


def _stored_actions(space: Space, actions: Any, valid: Flags) -> SpaceValues:
    if isinstance(actions, Mapping) and not isinstance(space, Mapping):
        raise ValueError(f"it is a dict of {', '.join(map(repr, actions))}, with no 'action'")
    batch = copy_values(space, actions, len(valid))
    for leaf, values in spaces.leaves(space, batch):
        if isinstance(leaf, Discrete | MultiDiscrete | MultiBinary):
            choice_indices(leaf, values[valid], "agent's action")
        elif isinstance(leaf, Box) and np.isnan(values[valid]).any():
            raise ValueError("it holds NaN")
    return batch


def _column(name: str, values: Any, count: int) -> NDArray[Any]:
    if name in (*COLUMNS, *FINAL_COLUMNS, "value_heads") or not isinstance(name, str):
        raise TrajframeError(f"the agent cannot give a column called {name!r}. Use another name, such as 'my_{name}'.")
    column = np.array(host(values))
    kinds = "biuf" if column.ndim > 1 else "biufU"
    if column.dtype.kind not in kinds or column.shape[:1] not in ((), (count,)) or not column.size:
        raise TrajframeError(
            f"the agent's {name!r} must be numbers or text with a row for each of {count:,} states, "
            f"not {column.dtype} of shape {column.shape}."
        )
    return column if column.ndim else np.full(count, column)


def _batched(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """As in a vector environment's info, "_key" says which lanes have "key", and the others hold 0."""
    batch: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        has_key = batch[f"_{key}"] = np.array([key in info for info in infos])
        values = [info[key] for info in infos if key in info]
        if isinstance(values[0], Mapping):
            batch[key] = _batched([info.get(key, {}) for info in infos])
            continue
        try:
            rows = np.array([host(value) for value in values])
        except ValueError:  # they differ in shape
            rows = np.fromiter(values, object)
        batch[key] = np.zeros((len(infos), *rows.shape[1:]), rows.dtype)
        batch[key][has_key] = rows
    return batch
