"""How a command's options become its function's keywords, and the options that several commands share."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from itertools import chain
from typing import Annotated, Any, TypeAlias

import typer

from trajframe.errors import TrajframeError, argument
from trajframe.jobs.flag_values import listed_names, pairs, typed_pairs, whole_number

Command: TypeAlias = Callable[..., None]
_METAVARS = {int: "N", float: "NUMBER", float | None: "NUMBER"}


class Option:
    """A keyword on the command line. It has no default: one that is not given is left to the function's signature.

    Its flag is the keyword's own name, unless `flags` gives another. `convert(keyword, given)` makes the function's
    argument of what was given, and `parser` reads one value's text in place of `kind`. The help lists it under
    `title`, which `titled` sets.

    Give `flags` if `metavar` is the keyword in capitals: typer 0.27 would spell the flag that way too.
    """

    def __init__(
        self,
        kind: Any,
        help: str,
        *flags: str,
        metavar: str | None = None,
        parser: Callable[[str], object] | None = None,
        convert: Callable[[str, Any], object] = lambda _, given: given,
    ) -> None:
        self.kind, self.convert = kind, convert
        self.title: str | None = None
        self._declare = functools.partial(
            typer.Option, *flags, help=help, metavar=metavar or _METAVARS.get(kind), parser=parser
        )

    @property
    def annotation(self) -> object:
        return Annotated[self.kind | None, self._declare(rich_help_panel=self.title)]


def titled(title: str, /, **options: Option) -> dict[str, Option]:
    """Copies of `options`, which the help lists together under `title`."""
    copies = {name: copy.copy(each) for name, each in options.items()}
    for each in copies.values():
        each.title = title
    return copies


def passes_on(**options: Option) -> Callable[[Command], Command]:
    """Give a command `options`, and `--json`. Those that the user gives arrive in its `**keywords`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def with_keywords(**values: object) -> None:
            given = {name: value for name in options if (value := values.pop(name)) is not None}
            command(**values, **{name: options[name].convert(name, value) for name, value in given.items()})

        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        own = [
            each for each in inspect.signature(command).parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        added = [keyword(name, default=None, annotation=each.annotation) for name, each in options.items()]
        as_json = keyword("as_json", default=False, annotation=_JsonFlag)
        vars(with_keywords)["__signature__"] = inspect.Signature([*own, *added, as_json])
        return with_keywords

    return decorate


def count(text: str) -> int:
    try:
        return whole_number(text)
    except TrajframeError as error:
        raise typer.BadParameter(str(error)) from None


def _listed_seeds(keyword: str, text: str) -> list[int]:
    """The seeds of a text such as 0-9,20,30. A range includes both of its ends."""
    from trajframe.rollout.plan import checked_reset_seeds

    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,30})(?:-(\d{1,30}))?", part.strip())
        if not match or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise TrajframeError(
                f"{argument(keyword)} takes seeds and rising ranges, as in 0-47 or 3,5,10-19, not {text!r}."
            )
        ranges.append(seeds)
    return list(checked_reset_seeds(chain.from_iterable(ranges)))


SourceArgument = Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Folders, files or globs of rollouts.")]
RequiredOut = Annotated[str, typer.Option(metavar="DIR", help="The folder that holds runs.")]
RequiredEnv = Annotated[str, typer.Option(metavar="ID", help="A Gymnasium id, or module:Id for your own environment.")]
_JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

OUT = Option(str, "The folder that holds runs.", metavar="DIR")
SEED = Option(int, "The same seed and arguments give the same result. Default: 0.")
RESET_SEEDS = Option(
    str,
    "One episode for each of these seeds of the reset, as in 0-47 or 3,5,10-19.",
    metavar="SEEDS",
    convert=_listed_seeds,
)
ENV_ARGS = Option(
    list[str], "An argument for gymnasium.make; repeatable.", "--env-arg", metavar="KEY=VALUE", convert=typed_pairs
)

MAKING = titled(
    "Environment",
    env_args=ENV_ARGS,
    max_episode_steps=Option(int, "The time limit. Default: the environment's, else 10,000.", metavar="STEPS"),
    stepper=Option(str, "Step the lanes with envpool.", metavar="envpool"),
    action_mask=Option(str, "Follow the action masks under this key of the info or of a Dict state.", metavar="KEY"),
)
STORING = titled(
    "What is stored",
    info=Option(
        list[str],
        "Store this key of the info that step returned, which describes the next state; repeatable.",
        metavar="KEY",
    ),
    state_info=Option(list[str], "Store this key of the info that came with the state; repeatable.", metavar="KEY"),
    lane_column=Option(bool, "Store each row's lane.", "--lane-column"),
)
READING = titled(
    "Other tools' files",
    columns=Option(
        list[str],
        "Which of a file's columns is which, as in reward=r; repeatable.",
        "--column",
        metavar="STANDARD=THEIRS",
        convert=pairs,
    ),
    time_limit=Option(int, "In a file that does not say: episodes this long were truncated.", metavar="STEPS"),
    layout=Option(str, "One of `convert --list-layouts`. Default: recognised.", metavar="NAME"),
)
CHOOSING = titled(
    "Which runs",
    run=Option(list[str], "Only this run; repeatable.", metavar="NAME"),
    env=Option(list[str], "Only this environment's runs; repeatable.", metavar="ID"),
)
LABELS = titled(
    "Labels",
    name=Option(str, "The run's name. Default: <env>-s<seed>-<random hex>.", "--name", metavar="NAME"),
    group=Option(str, "A label for runs that differ only by seed.", metavar="NAME"),
    tags=Option(list[str], "A label for the run; repeatable.", "--tag", metavar="KEY=VALUE", convert=pairs),
)
NAMES = titled(
    "Labels",
    state_names=Option(
        str, "A name for each entry of the state, for the charts.", metavar="A,B,...", convert=listed_names
    ),
    action_names=Option(
        str,
        "A name for each entry of the action, or for each choice of a Discrete one.",
        metavar="A,B,...",
        convert=listed_names,
    ),
)
WORKERS = titled(
    "Workers",
    workers=Option(int, "Worker count. Default: the cores, where that pays."),
    backend=Option(str, "What runs the workers. Default: process.", metavar="process|ray|mpi"),
    address=Option(str, "A Ray cluster to join.", metavar="HOST:PORT"),
)
STORING_WORKERS = WORKERS | titled(
    "Workers", shared_disk=Option(bool, "Workers write their own files into --out.", "--shared-disk")
)
