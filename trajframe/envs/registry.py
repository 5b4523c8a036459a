"""From an environment id, as people type it, to a Gymnasium spec."""

import difflib
import importlib
import importlib.util
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from trajframe.errors import TrajframeError, install_hint, note, option

_ATARI_RAM = re.compile(r"(?P<game>.+)-ram(?P<variant>NoFrameskip|Deterministic)?(?P<version>-v\d+)")
_VERSIONED = re.compile(r"(?P<name>.+?)(?:-v(?P<version>\d+))?")
# What the retired <Game>-ram-v0 ids had.
_ATARI_RAM_TIME_LIMIT = 10_000


def find_spec(env_id: str, *, is_stored: bool = False) -> tuple[EnvSpec, dict[str, Any]]:
    """The spec for an id, and the arguments that the id implies. A retired id maps to today's, with a note.

    `module:Id` imports the module first, unless the id `is_stored`: one read from a file never names code to load.
    """
    if is_stored and (":" in env_id or env_id.startswith("GymV")):
        raise TrajframeError(
            f"the stored environment {env_id!r} would import code. To allow that, pass it as {option('env')}."
        )
    module, _, name = env_id.rpartition(":")
    if module:
        _import(module)
    if (spec := _lookup(name)) is None:
        has_atari = _register_atari()
        if ram := _ATARI_RAM.fullmatch(name):
            spec = _lookup(ram["game"] + (ram["variant"] or "") + ram["version"])
            if spec is not None:
                note(f"{name} is retired. Using {spec.id} with obs_type=ram.")
                limit = _ATARI_RAM_TIME_LIMIT if ram["version"] == "-v0" and not ram["variant"] else None
                return replace(spec, max_episode_steps=limit), {"obs_type": "ram"}
        if (spec := _lookup(name)) is None:
            raise _unknown(name, has_atari=has_atari, is_stored=is_stored)
    if spec.id != name:
        note(f"{name} {'is retired' if re.search(r'-v[0-9]+$', name) else 'has no version'}. Using {spec.id}.")
    return spec, {}


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:
        raise TrajframeError(
            f"cannot import {module!r} for the environment: {type(error).__name__}: {error}"
        ) from error


def _register_atari() -> bool:
    with suppress(ImportError):
        atari = importlib.import_module("ale_py")
        atari.ALEInterface.setLoggerMode(atari.LoggerMode.Error)
        return True
    return False


def _lookup(env_id: str) -> EnvSpec | None:
    """The id's own spec if it still works, else that of the newest later version."""
    spec = gymnasium.registry.get(env_id)
    if spec is not None and not _is_retired(spec):
        return spec
    if (asked := _VERSIONED.fullmatch(env_id)) is None:
        return None
    later = [
        each
        for each in gymnasium.registry.values()
        if each.id == f"{asked['name']}-v{each.version}" and (each.version or 0) > int(asked["version"] or -1)
    ]
    return max(later, key=lambda each: each.version or 0, default=None)


def _is_retired(spec: EnvSpec) -> bool:
    """Gymnasium keeps the mujoco-py tasks registered. They only raise or, before 1.2, need that library."""
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco.") and spec.version in (2, 3):
        return importlib.util.find_spec("mujoco_py") is None
    return getattr(spec.entry_point, "__name__", "").startswith("_raise_mujoco")


def _unknown(env_id: str, *, has_atari: bool, is_stored: bool) -> TrajframeError:
    by_lower = {known.lower(): known for known in gymnasium.registry}
    if is_stored:
        remedy = f"If it is your own, pass {option('env', 'module:' + env_id)} again."
    elif close := difflib.get_close_matches(env_id.lower(), by_lower, n=1, cutoff=0.75):
        remedy = f"Did you mean {by_lower[close[0]]!r}?"
    else:
        remedy = f"For your own, pass {option('env', 'module:Id')}, where the module registers it."
    if not has_atari and re.search(r"^ALE/|-ram|NoFrameskip|-v[045]$", env_id) and "Did you" not in remedy:
        remedy += f" Atari games need an extra. {install_hint('atari')}"
    return TrajframeError(f"no environment named {env_id!r}. {remedy}")
