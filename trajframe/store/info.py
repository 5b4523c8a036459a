"""What a run says about itself, in the footer of each of its files."""

import json
import platform
import secrets
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from trajframe.errors import TrajframeError
from trajframe.store.files import AnyPath, DamagedFile
from trajframe.table.schema import FORMAT_VERSION
from trajframe.table.strict_json import jsonable

FOOTER_KEY = "trajframe"


def library_versions() -> dict[str, str]:
    """The versions of Python and of those libraries, among the ones that shape a run, that are loaded."""
    libraries = ("trajframe", "numpy", "numba", "pyarrow", "polars", "gymnasium", "mujoco", "ale_py")
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    return {"python": platform.python_version()} | {name: str(version) for name, version in loaded.items() if version}


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A run's provenance. What is unknown is None.

    `gamma` and `reward_column` are those that `value` belongs to. `critic` says where `value` came from: "untrained",
    "trained", "fitted" or "external". `history` has an entry for each command that derived this run from another.
    `state_names` and `action_names` are those of `tj.collect`.
    """

    run: str | None = None
    run_id: str = field(default_factory=lambda: secrets.token_hex(16))
    env: str | None = None
    env_args: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    observation_space: dict[str, Any] | None = None
    action_space: dict[str, Any] | None = None
    state_names: list[str] | dict[str, Any] | None = None
    action_names: list[str] | dict[str, Any] | None = None
    seed: int | None = None
    group: str | None = None
    tags: dict[str, Any] = field(default_factory=dict)
    algo: str | None = None
    gamma: float | None = None
    lam: float | None = None
    reward_column: str = "reward"
    critic: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=library_versions)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "RunInfo":
        """Unknown keys are ignored, so that a later release can add some within the format."""
        return cls(**{entry.name: document[entry.name] for entry in fields(cls) if entry.name in document})

    def to_json(self) -> dict[str, Any]:
        return {name: jsonable(value) for name, value in asdict(self).items()}


@dataclass(frozen=True)
class Footer:
    """One file's footer.

    `status` is set on the file that closes a run: "finished", "interrupted" or "failed". `split_episodes` are those
    that have rows both here and in another file.
    """

    info: RunInfo
    status: str | None = None
    split_episodes: tuple[int, ...] = ()

    def encode(self) -> str:
        own = {"status": self.status, "split_episodes": list(self.split_episodes)}
        return json.dumps({"format": FORMAT_VERSION, **self.info.to_json(), **own}, allow_nan=False)

    @classmethod
    def decode(cls, text: str | bytes, path: AnyPath) -> "Footer":
        try:
            document = json.loads(text)
            require_known_format(document["format"], path)
            info = RunInfo.from_json(document)
            if not all(isinstance(part, dict) for part in (info.env_args, info.tags, info.settings, *info.history)):
                raise TypeError("env_args, tags, settings and history's entries must be objects")
            return cls(info, document.get("status"), tuple(document.get("split_episodes", ())))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedFile(path, f"a damaged footer: {error}") from error


def require_known_format(version: int, path: AnyPath) -> None:
    if version > FORMAT_VERSION:
        raise TrajframeError(
            f"{path} is in format {version}, and this trajframe reads up to format {FORMAT_VERSION}. Upgrade trajframe."
        )
