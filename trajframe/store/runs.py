"""Which runs a source holds. Every verb that finds stored runs groups their files, and tells them apart, here."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from trajframe.errors import TrajframeError, phrase
from trajframe.store.files import AnyPath, real_path
from trajframe.store.info import RunInfo
from trajframe.store.metrics_log import run_of_metrics
from trajframe.store.parts import (
    Part,
    Source,
    StoredRun,
    list_files,
    natural_key,
    open_part,
    prefetch_footers,
    read_part,
)


class RepeatedRun(TrajframeError):
    """Two runs of one source have the name `run`. The message is the `problem` and then its `remedy`."""

    def __init__(self, run: str, first: AnyPath, second: AnyPath) -> None:
        rename = phrase(python="tj.convert(source, out, name=...)", shell="`trajframe convert --name`")
        self.run, self.problem = run, f"two runs are named {run!r}: one in {first} and one in {second}"
        self.remedy = f"Read them separately, or store one under another name with {rename}."
        super().__init__(f"{self.problem}. {self.remedy}")


def stored_runs(source: Source) -> list[StoredRun]:
    """The runs among the Parquet steps tables in `source`. There may be none. Two of one name are refused."""
    return _runs_among(list_files(source))


def run_folders(source: Source) -> dict[AnyPath, str]:
    """Each run's folder, with the run's name, in natural order.

    These are the `stored_runs`, and those in their first seconds, which have metrics and no Parquet file yet.
    """
    files = list_files(source, with_metrics=True)
    names: dict[AnyPath, str] = {}
    # A folder's metrics belong to the run that trajframe wrote there, whatever other tables lie beside it.
    for run in sorted(_runs_among(files), key=lambda run: not any(part.footer for part in run.parts)):
        names.setdefault(real_path(run.folder), run.name)
    for folder in map(real_path, filter(None, map(run_of_metrics, files))):
        names.setdefault(folder, folder.name)
    return {folder: names[folder] for folder in sorted(names, key=natural_key)}


def _runs_among(files: Sequence[AnyPath]) -> list[StoredRun]:
    prefetch_footers(files)
    parts = (open_part(path) for path in files if path.suffix.lower() == ".parquet")
    runs: dict[str, StoredRun] = {}
    for run in group_runs([part for part in parts if part.is_steps_table]):
        if (first := runs.setdefault(run.name, run)) is not run:
            raise RepeatedRun(run.name, first.parts[0].path, run.parts[0].path)
    return list(runs.values())


def group_runs(
    parts: Sequence[Part], reporting: Callable[[AnyPath], AbstractContextManager[object]] = nullcontext
) -> list[StoredRun]:
    """The runs that steps-table files hold, in order of appearance. Each run's files are read within `reporting`.

    A run's files share a folder and an id. A file without a footer goes with its folder's first run.
    """
    first_ids = {part.path.parent: part.footer.info.run_id for part in reversed(parts) if part.footer}
    groups: dict[tuple[AnyPath, str | None], list[Part]] = {}
    for part in parts:
        run_id = part.footer.info.run_id if part.footer else first_ids.get(part.path.parent)
        groups.setdefault((real_path(part.path.parent), run_id), []).append(part)
    runs: list[StoredRun] = []
    for group in groups.values():
        with reporting(group[0].path):
            runs += _runs_by_name(group)
    return runs


def _runs_by_name(parts: Iterable[Part]) -> list[StoredRun]:
    members: dict[str, list[Part]] = {}
    infos: dict[str, RunInfo] = {}
    for part in parts:
        for info in _runs_in(part):
            members.setdefault(name := str(info.run), []).append(part)
            if part.footer or name not in infos:
                infos[name] = info
    return [StoredRun(name, infos[name], tuple(files)) for name, files in members.items()]


def _runs_in(part: Part) -> list[RunInfo]:
    if part.footer is not None:
        return [part.footer.info]
    names = [name for name in ("run", "env") if name in part.schema.names]
    pairs = read_part(part.path, names).group_by(names, use_threads=False).aggregate([]).to_pylist()
    envs = {pair["run"]: pair.get("env") for pair in pairs} or {part.path.parent.name: None}
    return [RunInfo(run=str(run), run_id="", env=env, versions={}) for run, env in envs.items()]
