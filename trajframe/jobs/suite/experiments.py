"""A suite's experiments: those built in, and those in a file of command lines, which is parsed and never run."""

import codecs
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from trajframe.errors import TrajframeError
from trajframe.jobs.suite.flags import IGNORED, Flag, as_name, combinations, keywords
from trajframe.learn.settings import given_settings
from trajframe.store.files import AnyPath, StrPath, check_run_name, user_path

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
# The keywords of `train` that are not settings.
_OWN = (
    "max_episode_steps",
    "env_args",
    "tuned",
    "group",
    "tags",
    "workers",
    "backend",
    "address",
    "shared_disk",
    "state_names",
    "action_names",
)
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
            for experiment in _parse(line):
                if experiments.setdefault((experiment.name, experiment.seed), experiment) is not experiment:
                    raise TrajframeError(f"{experiment.name} with this seed is there already. Give one a --name.")
        except (TrajframeError, ValueError) as error:
            raise TrajframeError(f"{path}, line {number}: {error}") from error
    if not experiments:
        raise TrajframeError(f"{path} has no command lines.")
    return list(experiments.values())


def _lines(path: AnyPath) -> Iterator[tuple[int, str]]:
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


def _parse(line: str) -> list[Experiment]:
    words = shlex.split(line, comments=True)
    words = shlex.split(words[0]) if len(words) == 1 else words  # the gist quotes each line whole
    start = next((index for index, word in enumerate(words) if word.startswith("--")), len(words))
    program = " ".join(words[:start])
    is_gist = bool(re.fullmatch(r"(python[\d.]* )?(\S*/)?run_pg\.py", program))
    if not is_gist and not re.fullmatch(r"(python[\d.]* -m )?trajframe train", program):
        raise TrajframeError("expected `python run_pg.py --env=ID …` or `trajframe train --env ID …`.")
    base = GIST_SETTINGS | {"tuned": False} if is_gist else {}
    return [_experiment(flags, base) for flags in combinations(words[start:])]


def _experiment(flags: tuple[Flag, ...], base: dict[str, Any]) -> Experiment:
    given = keywords(flags)
    if not (env := given.pop("env", None)):
        raise TrajframeError("there is no --env.")
    if ":" in env:
        raise TrajframeError(f"a suite file cannot import a module, as {env!r} would. Train that one by itself.")
    if not (agent := given.pop("agent", "TrpoAgent")).endswith("TrpoAgent"):
        raise TrajframeError(f"the agent {agent} is not TRPO.")
    if "resume" in given:
        raise TrajframeError("a suite resumes its unfinished runs by itself. Leave out --resume.")
    if (seed := given.pop("seed", 0)) < 0:
        raise TrajframeError(f"seed must be a whole number of at least 0, not {seed!r}.")
    name = _name(flags, given, env)
    if "group" in given:
        given["group"] = " ".join([given["group"], *_labels(flags, "seed", "env", "name", "group")])
    own = {key: given.pop(key) for key in _OWN if key in given}
    if own.get("max_episode_steps") == 0:  # the gist's way to ask for the environment's own
        del own["max_episode_steps"]
    settings = given_settings({key: value for key, value in given.items() if key not in ("name", *IGNORED)})
    return Experiment(name, env, seed, base | settings | own)


def _name(flags: tuple[Flag, ...], given: dict[str, Any], env: str) -> str:
    """The name that the line gives, or else its environment and group; then the values that it sweeps."""
    if named := given.get("name") or PurePosixPath(str(given.get("outfile", ""))).stem:
        parts = [named, *_labels(flags, "seed", "name")]
    else:
        parts = [env.replace("/", "-"), as_name(given.get("group", "")), *_labels(flags, "seed", "env", "group")]
    return check_run_name("-".join(filter(None, parts)))


def _labels(flags: tuple[Flag, ...], *without: str) -> list[str]:
    return [flag.label for flag in flags if flag.label and flag.keyword not in without]
