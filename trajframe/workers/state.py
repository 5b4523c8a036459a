"""What a worker keeps from one call to the next."""

from typing import Any, TypeVar

Kept = TypeVar("Kept")


class WorkerState:
    """At most one object of each type, found by that type. Each job keeps its state in a class of its own."""

    def __init__(self, *kept: object) -> None:
        self._kept: dict[type[Any], Any] = {type(each): each for each in kept}

    def keep(self, value: Kept) -> Kept:
        """Keep `value`, in place of any other of its type."""
        self._kept[type(value)] = value
        return value

    def find(self, kind: type[Kept]) -> Kept | None:
        return self._kept.get(kind)

    def require(self, kind: type[Kept]) -> Kept:
        """The object that an earlier call kept."""
        found: Kept = self._kept[kind]
        return found

    def find_or_make(self, kind: type[Kept]) -> Kept:
        return self.require(kind) if kind in self._kept else self.keep(kind())

    def take(self, kind: type[Kept]) -> Kept | None:
        """Like `find`, and the worker keeps it no longer."""
        found: Kept | None = self._kept.pop(kind, None)
        return found
