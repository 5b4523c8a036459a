"""Remake docs/reference/api.md from the docstrings of every public name: python docs/make_reference.py"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trajframe as tj

PAGE = Path(__file__).parent / "reference" / "api.md"
WIDTH = 120
INTRODUCTION = """# Python API

Every public name, as `help()` describes it. The examples assume `import trajframe as tj`, `import polars as pl` and
`import numpy as np`. For the commands, run `trajframe COMMAND --help`.

<!-- Made from the docstrings by make_reference.py. -->
"""
# These classes also have methods that only the learners call.
USERS_METHODS = {
    "tj.Critic": ["new", "load", "save", "__call__", "heads", "gamma"],
    "tj.Policy": ["new", "load", "save", "act", "logprob", "probabilities", "parameters", "with_parameters"],
}
# A paragraph such as "gamma, lam: the discount and ...", whose later lines are indented.
PARAMETER = re.compile(r"^((?:\*{0,2}\w+, )*\*{0,2}\w+): ")


def public_names() -> dict[str, dict[str, Any]]:
    """Each public module's functions and classes, under the names by which users call them."""
    modules = {"tj": tj, "tj.arrays": tj.arrays, "tj.plot": tj.plot}
    return {
        prefix: {
            f"{prefix}.{name}": getattr(module, name)
            for name in sorted(module.__all__, key=str.lower)
            if not inspect.ismodule(getattr(module, name))
        }
        for prefix, module in modules.items()
    }


def members(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """A class's documented methods and properties, without those that it inherits from other libraries."""
    ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("trajframe")]
    public = sorted({member for base in ours for member in vars(base) if not member.startswith("_")})
    for member in USERS_METHODS.get(name, public):
        value = getattr(thing, member, None)
        if (inspect.isroutine(value) or isinstance(value, property)) and value.__doc__:
            yield f"{name}.{member}", value


def call(name: str, thing: Any) -> str:
    """How `thing` is called. The annotations are left out, since they name types that are not public."""
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, BaseException)):
        return name
    signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    text = name + str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def escaped(text: str) -> str:
    """Outside code, Markdown would read `__call__` as bold and `<name>` as a tag."""
    return re.sub(r"(`[^`]*`)|__|<(?=\w)", lambda found: found[1] or "".join(f"\\{each}" for each in found[0]), text)


def as_markdown(paragraph: str) -> str:
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if paragraph.startswith("    "):
        return f"```\n{textwrap.dedent(paragraph)}\n```"
    if paragraph.startswith("Settings:\n"):
        return "Settings:\n\n" + as_markdown(textwrap.dedent(paragraph.partition("\n")[2]))
    paragraph = escaped(paragraph)
    if PARAMETER.match(paragraph) and paragraph[0] == paragraph[0].lower():
        return "\n".join(PARAMETER.sub(r"- `\1`: ", line) for line in paragraph.splitlines())
    return paragraph


def entry(name: str, thing: Any, level: int) -> str:
    paragraphs = inspect.cleandoc(thing.__doc__).split("\n\n")
    return "\n\n".join(
        [f"{'#' * level} {escaped(name)}", f"```\n{call(name, thing)}\n```", *map(as_markdown, paragraphs)]
    )


def reference() -> str:
    sections = []
    for prefix, things in public_names().items():
        index = ", ".join(f"[{name.rpartition('.')[2]}](#{name.replace('.', '').lower()})" for name in things)
        sections += [f"## {prefix.replace('tj', 'trajframe')}", textwrap.fill(index, WIDTH)]
        for name, thing in things.items():
            sections += [entry(name, thing, 3), *(entry(*member, 4) for member in members(name, thing))]
    return INTRODUCTION + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
