"""Every setting of a training run, in one place: Python's keywords, the command's flags and the footer's record."""

import difflib
import inspect
import math
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from trajframe.errors import TrajframeError, argument, option, require_between, require_whole
from trajframe.learn.known import ALGORITHMS, algorithm_names

DEFAULT_STEPS = 1_000_000
MOST_BATCH_ROWS = 10**8
Sizes = tuple[int, ...]
Check = Callable[[str, Any], Any]
Verb = TypeVar("Verb", bound=Callable[..., Path])


def _one_of(*allowed: object) -> Check:
    def check(name: str, value: object) -> object:
        if value not in allowed:
            raise TrajframeError(f"{argument(name)} must be one of {', '.join(map(str, allowed))}, not {value!r}.")
        return value

    return check


def _algorithm(name: str, value: object) -> object:
    return _one_of(*ALGORITHMS)(name, value)


def _between(low: float, high: float = math.inf) -> Check:
    return partial(require_between, low=low, high=high)


def _up_to(most: int, *, least: int = 1) -> Check:
    return partial(require_whole, least=least, most=most)


def _sizes(name: str, value: object) -> Sizes:
    if isinstance(value, str):
        value = [int(size) if size.isdecimal() else size for size in value.replace(",", " ").split()]
    sizes = value if isinstance(value, Sequence) else [value]
    return tuple(require_whole(f"each of {argument(name)}", size) for size in sizes)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TrajframeError(f"{argument(name)} takes a key, which is text, not {value!r}.")
    return value


def _keys(name: str, value: object) -> tuple[str, ...]:
    keys = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(_text(name, key) for key in keys)


_whole, _count, _flag = require_whole, partial(require_whole, least=0), _one_of(True, False)
_fraction, _positive, _step_size = _between(0, 1), _between(1e-12), _between(1e-12, 1e6)


def _setting(default: Any, check: Check, description: str) -> Any:
    return field(default=default, metadata={"check": check, "help": description})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults here serve an unknown task. tuned.toml overrides them, and the user overrides that."""

    algo: str = _setting("trpo", _algorithm, f"The learner: {', '.join(algorithm_names(imitates=False))}.")
    n_steps: int | None = _setting(None, _whole, "Stop after the batch that reaches this many environment steps.")
    n_iterations: int | None = _setting(None, _whole, "Stop after this many batches.")
    target_return: float | None = _setting(None, _between(-1e300), "Stop once the last 100 episodes average this.")
    batch_steps: int = _setting(2048, _whole, "Steps collected for each update.")
    lanes: int | None = _setting(None, _whole, "Environments stepped side by side.")
    block_lanes: int | None = _setting(None, _whole, "Lanes in a block. A worker takes whole blocks.")
    vectorize: bool = _setting(True, _flag, "Use the environment's own vectorised form if it has one.")
    stepper: str | None = _setting(None, _one_of("envpool", "function"), "Step the lanes with envpool.")
    action_mask: str | None = _setting(None, _text, "Follow the action masks under this key of the info or the state.")
    info: tuple[str, ...] = _setting((), _keys, "Keys to store from step's info, which describes the next state.")
    state_info: tuple[str, ...] = _setting((), _keys, "Keys to store from the info that came with the state.")
    lane_column: bool = _setting(False, _flag, "Store each row's lane.")
    data_parallel: bool | None = _setting(
        None, _flag, "Workers compute the update. Default: from 16,384 steps a batch."
    )
    store_every: int = _setting(1, _up_to(10**18, least=0), "Store every Nth episode; 0 for none.")
    checkpoint_every: int = _setting(0, _count, "Keep the checkpoint of every Nth iteration; 0 for the latest only.")

    gamma: float = _setting(0.99, _fraction, "The discount γ.")
    lam: float = _setting(0.95, _fraction, "GAE's λ.")
    gamma_heads: int = _setting(1, _up_to(1024), "Critic heads, one for each discount in a grid up to γ.")
    anneal: bool = _setting(False, _flag, "Shrink the step size over the run.")
    entropy_bonus: float = _setting(0.0, _between(0), "The weight of the policy's entropy.")

    hidden: Sizes = _setting((64, 64), _sizes, "The hidden layers' sizes.")
    critic_hidden: Sizes | None = _setting(None, _sizes, "The critic's, if they differ from the policy's.")
    activation: str = _setting("tanh", _one_of("tanh", "relu"), "tanh or relu.")
    initial_std: float = _setting(0.5, _between(1e-6, 1e6), "Of Box actions, in half-widths of the space.")
    head_gain: float = _setting(0.01, _between(0, 1e6), "The scale of the policy's last layer at the start.")
    state_clip: float = _setting(10.0, _positive, "Normalised states are clipped at this size.")

    max_kl: float = _setting(0.01, _positive, "TRPO: the trust region's size.")
    cg_iterations: int = _setting(10, _whole, "TRPO: most iterations of conjugate gradient.")
    cg_damping: float = _setting(0.1, _between(0), "TRPO: added to the Fisher matrix's diagonal.")
    fisher_subsample: int = _setting(1, _whole, "TRPO: Fisher-vector products use every Nth row.")
    reuse: int = _setting(0, _count, "TRPO: also learn from the last N batches.")
    ratio_cap: float = _setting(2.0, _between(1), "Reuse: the largest importance weight.")
    min_ess: float = _setting(0.5, _fraction, "Reuse: skip a batch whose effective sample size is a smaller share.")

    epochs: int = _setting(10, _up_to(10**6), "PPO and cloning: passes over the rows in an iteration.")
    learning_rate: float = _setting(3e-4, _step_size, "PPO and cloning: Adam's step size.")
    clip: float = _setting(0.2, _positive, "PPO: how far the probability ratio may usefully move.")
    minibatches: int = _setting(16, _whole, "Adam steps in one pass over a batch.")
    critic_epochs: int = _setting(10, _up_to(10**6, least=0), "The critic's passes over a batch.")
    critic_learning_rate: float = _setting(1e-3, _step_size, "The critic's Adam step size.")
    critic_time: bool = _setting(False, _flag, "The critic also reads step / time limit.")

    bc_iterations: int = _setting(0, _count, "GAIL: iterations of behaviour cloning first.")
    discriminator_steps: int = _setting(8, _whole, "GAIL: the discriminator's Adam steps in an iteration.")
    discriminator_learning_rate: float = _setting(1e-3, _step_size, "GAIL: the discriminator's Adam step size.")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if value is not None or entry.default is not None:
                object.__setattr__(self, entry.name, entry.metadata["check"](entry.name, value))
        if self.reuse and not ALGORITHMS[self.algo].code_with_reuse:
            able = " and ".join(name for name, entry in ALGORITHMS.items() if entry.code_with_reuse)
            raise TrajframeError(f"{option('reuse')} works with {able}, not {self.algo}.")
        if self.gamma_heads > 1 and self.gamma in (0, 1):
            raise TrajframeError(f"{option('gamma_heads')} needs a {argument('gamma')} above 0 and below 1.")

    @property
    def batch_rows(self) -> int:
        """The steps that a batch needs: `batch_steps`, or all that the run takes if that is fewer."""
        return min(self.batch_steps, self.n_steps or self.batch_steps)


def takes_settings(*, without: tuple[str, ...] = ()) -> Callable[[Verb], Verb]:
    """Spell out a function's `**settings`, in its signature and in its docstring."""
    taken = [entry for entry in fields(Settings) if entry.name not in without]

    def decorate(function: Verb) -> Verb:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        added = [
            inspect.Parameter(entry.name, keyword, default=entry.default, annotation=entry.type)
            for entry in taken
            if entry.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        meanings = "".join(f"\n    {entry.name}: {entry.metadata['help']}" for entry in taken)
        function.__doc__ = f"{inspect.getdoc(function)}\n\nSettings:{meanings}"
        return function

    return decorate


@cache
def _tuned() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("tuned.toml").read_text(encoding="utf-8"))


def given_settings(keywords: Mapping[str, Any], verb: Callable[..., Path] | None = None) -> dict[str, Any]:
    """The keywords that are not None, checked. An unknown one is an error that names the nearest of `verb`'s."""
    known = [entry.name for entry in fields(Settings)]
    for name in keywords.keys() - known:
        close = difflib.get_close_matches(name, inspect.signature(verb).parameters if verb else known, n=1)
        raise TrajframeError(f"there is no setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
    given = {name: value for name, value in keywords.items() if value is not None}
    Settings(**given)
    return given


def _learner_table(given: Mapping[str, Any]) -> dict[str, Any]:
    algo = given.get("algo", Settings.algo)
    return dict(_tuned().get(ALGORITHMS[algo].tuned_as or algo, {}))


def tuned_names(given: Mapping[str, Any], task: str | None) -> list[str]:
    """The settings that the `task`'s tuning decides, as the caller has left them open."""
    has_goal = bool(given.keys() & {"n_iterations", "target_return"})
    return [
        name
        for name in _learner_table(given).get(task or "", {})
        if name not in given and not (has_goal and name == "n_steps")
    ]


def choose_settings(given: Mapping[str, Any], task: str | None) -> Settings:
    """The defaults, then the learner's tuned settings, then those for the `task`, then those `given`."""
    table = _learner_table(given)
    chosen: dict[str, Any] = {"n_steps": DEFAULT_STEPS}
    chosen |= {name: value for name, value in table.items() if not isinstance(value, dict)} | table.get(task or "", {})
    if "n_steps" not in given and "n_iterations" in given:
        chosen["n_steps"] = None
    elif "n_steps" not in given and "target_return" in given:
        chosen["n_steps"] = max(chosen["n_steps"], DEFAULT_STEPS)
    settings = Settings(**(chosen | dict(given)))
    require_whole("batch_steps", settings.batch_rows, most=MOST_BATCH_ROWS)
    return settings
