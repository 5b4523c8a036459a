"""Starting quickly: only the command that is run is built, and libraries load without the garbage collector."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import typer
from typer.main import get_command

from trajframe.cli.help import GroupedCommand


class LazyCommands(Mapping[str, Any]):
    """The commands of the modules with these `names`. Each is imported and built when it is first looked up."""

    def __init__(self, names: Sequence[str]) -> None:
        self._built: dict[str, Any] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Any:
        if self._built[name] is None:
            module = import_module(f"trajframe.cli.{name}")
            summary = (module.command.__doc__ or "").partition(".")[0] + "."
            alone = typer.Typer(add_completion=False, rich_markup_mode=None)
            alone.command(name, cls=GroupedCommand, short_help=summary, epilog=module.EXAMPLE)(module.command)
            self._built[name] = get_command(alone)
        return self._built[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._built)

    def __len__(self) -> int:
        return len(self._built)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For importing large libraries, whose objects all last. Searching those for garbage would find none."""
    gc.disable()
    try:
        yield
    finally:
        # This pair moves the new objects to the oldest generation, so the next collection skips them too.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
