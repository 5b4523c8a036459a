"""A suite's experiments: those built in, and those in a file of command lines, which is parsed and never run."""

import codecs
import difflib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

from trajframe.errors import TrajframeError
from trajframe.learn.settings import Settings, given_settings
from trajframe.store.files import StrPath, check_run_name, user_path

# What the TRPO-GAE gist's command lines say, and what its code does without being told.
GIST_SETTINGS: dict[str, Any] = {
    "gamma": 0.995,
    "lam": 0.97,
    "max_kl": 0.01,
    "cg_damping": 0.1,
    "cg_iterations": 10,
    "activation": "tanh",
    "hidden": (64, 64),
    "n_iterations": 250,
    "batch_steps": 5000,
    "head_gain": 0.1,
    "initial_std": 1.0,
    "state_clip": 5.0,
    "critic_time": True,
}
_GIST_BATCHES = {
    5_000: "Pendulum CartPole MountainCar Acrobot InvertedPendulum",
    15_000: "Reacher InvertedDoublePendulum",
    25_000: "HalfCheetah Hopper Swimmer Walker2d",
    50_000: "Ant Humanoid",
}
_GIST_ATARI_BATCH = 40_000
_GIST_GAMES = """
    AirRaid Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling Boxing
    Breakout Carnival Centipede ChopperCommand CrazyClimber DemonAttack DoubleDunk ElevatorAction Enduro FishingDerby
    Freeway Frostbite Gopher Gravitar IceHockey Jamesbond JourneyEscape Kangaroo Krull KungFuMaster MontezumaRevenge
    MsPacman NameThisGame Phoenix Pitfall Pong Pooyan PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest Skiing
    Solaris SpaceInvaders StarGunner Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor YarsRevenge
    Zaxxon
"""
_SCORED_TASKS = """
    Acrobot-v1 Pendulum-v1 MountainCar-v0 InvertedPendulum-v5 InvertedDoublePendulum-v5 Reacher-v5 HalfCheetah-v5
    Hopper-v5 Walker2d-v5 Ant-v5 Swimmer-v5 Humanoid-v5
"""
_ALIASES = {
    "n_iter": "n_iterations",
    "iterations": "n_iterations",
    "steps": "n_steps",
    "timesteps_per_batch": "batch_steps",
    "hid_sizes": "hidden",
    "timestep_limit": "max_episode_steps",
}
# These say where another program should put its output.
_IGNORED = ("out", "outfile", "metadata", "plot", "video", "use_hdf", "snapshot_every")
_OWN = ("env", "seed", "name", "max_episode_steps", "agent", "tuned")
_MOST_BYTES = 2**24


@dataclass(frozen=True)
class Experiment:
    """`options` are keywords of `train`."""

    name: str
    env: str
    seed: int
    options: dict[str, Any]


def load_suite(name_or_file: StrPath) -> list[Experiment]:
    if name_or_file == "trpo-gae":
        batches = {f"{task}-v0": size for size, tasks in _GIST_BATCHES.items() for task in tasks.split()}
        batches |= {f"{game}-ram-v0": _GIST_ATARI_BATCH for game in _GIST_GAMES.split()}
        common = GIST_SETTINGS | {"tuned": False}
        return [Experiment(env, env, 0, common | {"batch_steps": size}) for env, size in batches.items()]
    if name_or_file == "tuned":
        return [Experiment(env, env, 0, {}) for env in _SCORED_TASKS.split()]
    path = user_path(name_or_file)
    if not path.is_file():
        raise TrajframeError(f"{str(name_or_file)!r} is neither a file nor a built-in suite (trpo-gae, tuned).")
    experiments: dict[tuple[str, int], Experiment] = {}
    for number, line in _lines(path):
        try:
            experiment = _parse(line)
            if experiments.setdefault((experiment.name, experiment.seed), experiment) is not experiment:
                raise TrajframeError(f"{experiment.name} with this seed is there already. Give one a --name.")
        except (TrajframeError, ValueError) as error:
            raise TrajframeError(f"{path}, line {number}: {error}") from error
    if not experiments:
        raise TrajframeError(f"{path} has no command lines.")
    return list(experiments.values())


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each command with its first line's number. A backslash continues a line, and # starts a comment."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise TrajframeError(f"{path} is over {_MOST_BYTES >> 20} MB, which is no list of command lines.")
        data = path.read_bytes()
    except OSError as error:
        raise TrajframeError(f"cannot read {path}: {error.strerror}.") from error
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    text = text.translate(str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ", "\x1a\u200b"))
    command, first = "", 0
    for number, line in enumerate([*map(str.strip, text.splitlines()), ""], 1):
        command, first = command + line.removesuffix("\\") + " ", first if command else number
        if not line.endswith("\\"):
            if command.strip() and not command.startswith("#"):
                yield first, command
            command = ""


def _parse(line: str) -> Experiment:
    words = shlex.split(line, comments=True)
    words = shlex.split(words[0]) if len(words) == 1 else words  # the gist quotes each line whole
    start = next((index for index, word in enumerate(words) if word.startswith("--")), len(words))
    program = " ".join(words[:start])
    is_gist = bool(re.fullmatch(r"(python[\d.]* )?(\S*/)?run_pg\.py", program))
    if not is_gist and not re.fullmatch(r"(python[\d.]* -m )?trajframe train", program):
        raise TrajframeError("expected `python run_pg.py --env=ID …` or `trajframe train --env ID …`.")
    flags = _flags(words[start:])
    if not isinstance(env := flags.pop("env", None), str):
        raise TrajframeError("there is no --env.")
    if ":" in env:
        raise TrajframeError(f"a suite file cannot import a module, as {env!r} would. Train that one by itself.")
    if not str(agent := flags.pop("agent", "TrpoAgent")).endswith("TrpoAgent"):
        raise TrajframeError(f"the agent {agent} is not TRPO.")
    name = str(flags.pop("name", "")) or PurePosixPath(str(flags.get("outfile", ""))).stem or env.replace("/", "-")
    if type(seed := flags.pop("seed", 0)) is not int or seed < 0:
        raise TrajframeError(f"seed must be a whole number of at least 0, not {seed!r}.")
    own = {key: flags.pop(key) for key in ("max_episode_steps", "tuned") if key in flags}
    if own.get("max_episode_steps") == 0:  # the gist's way to ask for the environment's own
        del own["max_episode_steps"]
    settings = given_settings({key: value for key, value in flags.items() if key not in _IGNORED})
    base = GIST_SETTINGS | {"tuned": False} if is_gist else {}
    return Experiment(check_run_name(name), env, seed, base | settings | own)


def _flags(words: list[str]) -> dict[str, Any]:
    known = [*(entry.name for entry in fields(Settings)), *_ALIASES, *_IGNORED, *_OWN]
    flags: dict[str, Any] = {}
    while words:
        flag, has_value, text = words.pop(0).partition("=")
        key = flag.removeprefix("--").replace("-", "_")
        value: Any = not key.startswith("no_")
        if not flag.startswith("--") or (key := key.removeprefix("no_")) not in known:
            close = difflib.get_close_matches(key, known, n=1)
            raise TrajframeError(f"{flag!r} is not an option here." + (f" Did you mean --{close[0]}?" if close else ""))
        if has_value or (words and not words[0].startswith("--")):
            value = _number_or_text(text if has_value else words.pop(0))
        flags[_ALIASES.get(key, key)] = value
    return flags


def _number_or_text(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text
