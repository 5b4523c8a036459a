"""How trajframe tells its user that something is wrong, doubtful or assumed."""

import importlib
import math
import numbers
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType, MappingProxyType, ModuleType


class TrajframeError(Exception):
    """A mistake that the user can mend. The message says what is wrong, where, and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by message and facts, so that a subclass with its own constructor can come back from a worker."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class TrajframeWarning(UserWarning):
    """A result was produced, but may not be the one that the user meant."""


class TrajframeNote(UserWarning):
    """Something was assumed or substituted on the user's behalf."""


# Packages whose frames lie between the user's call and a warning.
_BETWEEN = ("trajframe", "polars", "functools", "contextlib")

# C0 and C1 controls but for the newline, and the marks that reorder text.
_CONTROL = re.compile("[\\x00-\\x09\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")
# The running command's flag for each Python keyword. It is empty when the caller is a Python program.
_flags: dict[str, str] = {}
_withheld: ContextVar[Mapping[type[Warning], list[str]]] = ContextVar("withheld", default=MappingProxyType({}))


def printable(text: str) -> str:
    """`text` with its control codes spelt out, so that a file's contents cannot drive the terminal."""
    return _CONTROL.sub(lambda code: repr(code[0])[1:-1], text)


def use_flags(flags: Mapping[str, str]) -> None:
    """From now on, messages name these keywords by these flags."""
    _flags.clear()
    _flags.update(flags)


def flags_in_use() -> dict[str, str]:
    return dict(_flags)


def argument(keyword: str) -> str:
    """An argument as the subject of a sentence: `n_steps`, and in a shell `--steps`."""
    return _flags.get(keyword, keyword)


def option(keyword: str, value: object = None) -> str:
    """An argument as the caller writes it: `n_steps=` or `workers=1`, and in a shell `--steps` or `--workers 1`."""
    if keyword not in _flags:
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    flag = _flags[keyword]
    if isinstance(value, bool):
        return flag if value else flag.replace("--", "--no-", 1)
    return flag if value is None else f"{flag} {value}"


def phrase(*, python: str, shell: str) -> str:
    """Whichever suits the caller, for advice that differs by more than the spelling of an `option`."""
    return shell if _flags else python


def warn(message: str) -> None:
    _say(message, TrajframeWarning)


def note(message: str) -> None:
    _say(message, TrajframeNote)


def _say(message: str, kind: type[Warning]) -> None:
    if (messages := _withheld.get().get(kind)) is not None:
        messages.append(message)
    else:
        warnings.warn(printable(message), kind, stacklevel=_depth_of_caller())


@contextmanager
def withholding(kind: type[Warning]) -> Iterator[list[str]]:
    """Put this thread's notes, or its warnings, in a list, and do not show them."""
    messages: list[str] = []
    token = _withheld.set({**_withheld.get(), kind: messages})
    try:
        yield messages
    finally:
        _withheld.reset(token)


@contextmanager
def one_note() -> Iterator[None]:
    """Join the notes of a piece of work. What several say after "subject: " is said once, under the first subject."""
    with withholding(TrajframeNote) as notes:
        yield
    subjects: dict[str, list[str]] = {}
    for subject, colon, remark in (message.partition(": ") for message in dict.fromkeys(notes)):
        subjects.setdefault(colon + remark or subject, []).append(subject if colon else "")
    more = {remark: f" and {len(own) - 1:,} more" if own[1:] else "" for remark, own in subjects.items()}
    if lines := [own[0] + more[remark] + remark for remark, own in subjects.items()]:
        note("\n".join(lines))


def _depth_of_caller() -> int:
    depth = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        depth, frame = depth + 1, frame.f_back
    return depth


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def short_number(value: float | None) -> str:
    """For a table that people read."""
    if value is None:
        return "-"
    if isinstance(value, int) or 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.1f}" if 10 <= abs(value) < 1000 or value == 0 else f"{value:#.3g}"


def install_hint(extra: str) -> str:
    return f'In your clone of trajframe, run: pip install ".[{extra}]"'


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra supplies it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TrajframeError(f"{purpose} needs {module}, which is not installed. {install_hint(extra)}") from error


def require_whole(name: str, number: object, *, least: int = 1, most: int | None = None) -> int:
    """`number` as an int. A float such as 1e6 is accepted if it is whole."""
    whole = None
    if isinstance(number, numbers.Integral) and not isinstance(number, bool):
        whole = int(number)
    elif isinstance(number, numbers.Real) and not isinstance(number, bool) and float(number).is_integer():
        whole = int(float(number))
    if whole is not None and least <= whole <= (sys.float_info.max if most is None else most):
        return whole
    bounds = f"of at least {least:,}" if most is None else f"between {least:,} and {most:,}"
    raise TrajframeError(f"{argument(name)} must be a whole number {bounds}, not {number!r}.")


def require_between(name: str, number: object, low: float, high: float = math.inf) -> float:
    """`number` as a finite float in [low, high]."""
    with suppress(OverflowError):  # an int that no float can hold
        if isinstance(number, numbers.Real) and math.isfinite(number) and low <= float(number) <= high:
            return float(number)
    bounds = f"between {low:g} and {high:g}" if math.isfinite(high) else f"of at least {low:g}"
    raise TrajframeError(f"{argument(name)} must be a number {bounds}, not {number!r}.")
