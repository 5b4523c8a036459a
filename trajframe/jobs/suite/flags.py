"""The flags of one line of a suite's file, as keywords of `train`. A value in braces is a sweep."""

import difflib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import fields
from itertools import product
from typing import Any, NamedTuple

from trajframe.errors import TrajframeError
from trajframe.jobs.flag_values import listed_names, literal, pairs, typed_pairs, whole_number
from trajframe.learn.settings import Settings

MOST_RUNS = 100_000
# These say where a program should put its output, which the suite decides.
IGNORED = ("out", "json", "outfile", "metadata", "plot", "video", "use_hdf", "snapshot_every")
_KINDS: dict[str, object] = {
    **{setting.name: setting.type for setting in fields(Settings)},
    **dict.fromkeys(["env", "name", "group", "backend", "address", "resume", "agent", *IGNORED], str),
    **dict.fromkeys(["state_names", "action_names"], str),
    **dict.fromkeys(["seed", "max_episode_steps", "workers"], int),
    **dict.fromkeys(["tuned", "shared_disk", "json"], bool),
    **dict.fromkeys(["env_args", "tags", "info", "state_info"], list),
}
_CONVERTERS: dict[str, Callable[[str, Any], object]] = {
    "env_args": typed_pairs,
    "tags": pairs,
    "state_names": listed_names,
    "action_names": listed_names,
}
_ALIASES = {
    "iterations": "n_iterations",
    "steps": "n_steps",
    "env_arg": "env_args",
    "tag": "tags",
    # The gist's.
    "n_iter": "n_iterations",
    "timesteps_per_batch": "batch_steps",
    "hid_sizes": "hidden",
    "timestep_limit": "max_episode_steps",
}
# Braces with a colon are a dict, and commas within brackets belong to a list.
_SWEEP = re.compile(r"(?P<key>[^={}]+=)?\{(?P<values>[^{}:]*,[^{}:]*)\}")
_BETWEEN_VALUES = re.compile(r",(?![^\[(]*[\])])")


class Flag(NamedTuple):
    """`label` tells one value of a sweep from the others, as in "lam0.9". It is empty where there is no sweep."""

    keyword: str
    value: Any
    label: str = ""


def combinations(words: list[str]) -> Iterator[tuple[Flag, ...]]:
    """The flags in `words`, once for each combination of the values that they sweep."""
    choices = []
    while words:
        word, has_value, text = words.pop(0).partition("=")
        takes_next = not has_value and words and not words[0].startswith("--")
        choices.append(_choices(word, words.pop(0) if takes_next else text if has_value else None))
    if math.prod(map(len, choices)) > MOST_RUNS:
        raise TrajframeError(f"its sweeps make over {MOST_RUNS:,} runs. Sweep fewer values.")
    return product(*choices)


def keywords(flags: tuple[Flag, ...]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for keyword, value, _ in flags:
        given[keyword] = [*given.get(keyword, []), value] if _KINDS[keyword] is list else value
    return given | {name: convert(name, given[name]) for name, convert in _CONVERTERS.items() if name in given}


def _choices(word: str, text: str | None) -> list[Flag]:
    typed = word.removeprefix("--").replace("-", "_")
    name = typed.removeprefix("no_")
    keyword = _ALIASES.get(name, name)
    if not word.startswith("--") or keyword not in _KINDS:
        close = [each.replace("_", "-") for each in difflib.get_close_matches(name, [*_KINDS, *_ALIASES], n=1)]
        raise TrajframeError(f"{word!r} is not an option here." + (f" Did you mean --{close[0]}?" if close else ""))
    is_switch = _KINDS[keyword] in (bool, bool | None) or keyword in IGNORED
    if name != typed and not (is_switch and text is None):
        raise TrajframeError(f"{word} is for switching something off, and takes no value. Use --{name}.")
    if text is None:
        if not is_switch:
            raise TrajframeError(f"{word} needs a value.")
        return [Flag(keyword, name == typed)]
    if keyword in IGNORED:
        return [Flag(keyword, text)]
    if (sweep := _SWEEP.fullmatch(text)) is None:
        return [Flag(keyword, _value(keyword, word, text))]
    key, values = sweep["key"] or "", [value.strip() for value in _BETWEEN_VALUES.split(sweep["values"])]
    if len(set(values)) < len(values) or "" in values:
        raise TrajframeError(f"{word} {text} has an empty or repeated value.")
    return [Flag(keyword, _value(keyword, word, key + value), _label(key or name, value)) for value in values]


def _value(keyword: str, word: str, text: str) -> Any:
    kind = _KINDS[keyword]
    is_whole = kind in (int, int | None)
    is_number = is_whole or kind in (float, float | None)
    if text.count("{") > text.count("}") or (is_number and re.search(r"\.\d*,|,(?!\d{3}(?!\d))", text)):
        raise TrajframeError(f"{word} takes one value, not {text!r}. To sweep, use braces and no spaces: {{1,2,3}}.")
    if kind in (bool, bool | None):
        return literal(text)
    try:
        return whole_number(text) if is_whole else float(text) if is_number else text
    except (TrajframeError, ValueError):
        raise TrajframeError(f"{word} takes a {'whole number' if is_whole else 'number'}, not {text!r}.") from None


def _label(name: str, value: str) -> str:
    return as_name(name.removesuffix("=") + ("_" if value[0].isalpha() else "") + value)


def as_name(text: str) -> str:
    """`text` as part of a run's name."""
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")
