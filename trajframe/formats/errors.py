"""What can be wrong with a source, as errors that carry their facts."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from trajframe.errors import TrajframeError


class Place(NamedTuple):
    """A line or row of a table. `file` is None for a table in memory."""

    label: str
    file: Path | None
    unit: str
    line: int

    def __str__(self) -> str:
        return f"{self.label}, {self.unit} {self.line}"


class SourceError(TrajframeError):
    """A source cannot be read as steps. `problem` has no full stop; `remedy` is whole sentences, or empty."""

    def __init__(self, problem: str, remedy: str = "", place: Place | None = None) -> None:
        self.problem, self.remedy, self.place = problem if place is None else f"{place}: {problem}", remedy, place
        super().__init__(f"{self.problem}. {remedy}".rstrip())


class NotSteps(SourceError):
    """A file holds something other than steps. In a folder it is passed over."""


class BrokenEpisode(SourceError):
    """An episode's rows do not follow one another."""

    def __init__(
        self, kind: Literal["hole", "repeated_key", "step_after_done"], problem: str, remedy: str, place: Place
    ) -> None:
        super().__init__(problem, remedy, place)
        self.kind = kind


class RepeatedRun(SourceError):
    """Two runs of one source have the same name."""

    def __init__(self, run: str, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.run = run


# Is told of a file or folder that cannot be read, where reading is to go on without it.
OnError: TypeAlias = Callable[[Path, TrajframeError], None]
