"""Other tools' files as runs: which reader takes each, and which files make up one run."""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import pyarrow as pa

from trajframe.errors import TrajframeError, note
from trajframe.formats.errors import OnError
from trajframe.formats.importing import Cache, Importer, Surveyed, survey
from trajframe.formats.names import ColumnNames
from trajframe.formats.raw import NotSteps, RawTable
from trajframe.formats.readers.kinds import kind_of, minari_folder
from trajframe.store.info import RunInfo


@dataclass(frozen=True)
class Imported:
    """Runs that are read together. `batches` gives whole episodes of any of them."""

    infos: list[RunInfo]
    batches: Callable[[], Iterator[pa.Table]]
    path: Path


def import_files(
    files: Sequence[Path], named: set[Path], columns: ColumnNames, time_limit: int | None, on_error: OnError | None
) -> list[Imported]:
    """Files of one folder, format and layout are one run. One that holds no steps is passed over, unless `named`."""
    groups: dict[tuple[object, ...], list[tuple[Path, Surveyed]]] = {}
    datasets: dict[Path, None] = {}
    skipped, keep = [], Cache()
    for path in files:
        if (folder := minari_folder(path)) is not None:
            datasets[folder] = None
            continue
        try:
            kind = kind_of(path)
            found = survey(keep(_reader(kind)(path, columns)), columns)
        except TrajframeError as error:
            if isinstance(error, NotSteps) and path not in named:
                skipped.append(error)
            elif on_error is None:
                raise
            else:
                on_error(path, error)
        else:
            groups.setdefault((path.parent, kind, *_likeness(found)), []).append((path, found))
    if skipped and not groups and not datasets:
        raise skipped[0]
    for reason in skipped[:5]:
        note(f"passed over a file: {reason}")
    if skipped[5:]:
        note(f"passed over {len(skipped) - 5:,} more files that hold no steps.")
    if datasets and (columns or time_limit):
        note("a Minari dataset says itself what its columns are and how its episodes end, so the options are not used.")
    crowded = Counter(key[0] for key in groups)
    homes = [
        group[0][0].parent if len(group) > 1 and crowded[key[0]] == 1 else group[0][0] for key, group in groups.items()
    ]
    homes += [folder.parent if folder.name == "data" else folder for folder in datasets]
    names = _run_names(homes)
    imported = []
    for unit, name, home in zip([*groups.values(), *datasets], names, homes, strict=True):
        try:
            is_dataset = isinstance(unit, Path)
            imported.append(
                _minari(unit, name) if is_dataset else _tables([t for _, t in unit], name, home, time_limit)
            )
        except TrajframeError as error:
            if on_error is None:
                raise
            on_error(home, error)
    return imported


def _reader(kind: str) -> Callable[[Path, ColumnNames], RawTable]:
    return getattr(import_module(f"trajframe.formats.readers.{kind}"), f"read_{kind}")  # type: ignore[no-any-return]


def _likeness(found: Surveyed) -> tuple[object, ...]:
    spaces = [name for role in ("state", "action") if role in found.layout for name in found.layout[role].columns]
    shapes = tuple(getattr(found.survey.dtype(name), "shape", None) for name in spaces)
    return found.table.exact, tuple(found.layout.items()), shapes


def _run_names(homes: list[Path]) -> list[str]:
    """Each file's or folder's own name; where two agree, with the suffix or the folders that tell them apart."""
    stems = [home.resolve() if home.is_dir() else home.absolute().with_name(_stem(home)) for home in homes]
    repeated = Counter(stems)
    paths = [home.absolute() if repeated[stem] > 1 else stem for home, stem in zip(homes, stems, strict=True)]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 2):
        names = [
            re.sub(r"[/\\=\x00-\x1f]", "-", "-".join(path.parts[-depth:])).lstrip("._-") or "run" for path in paths
        ]
        if len(set(names)) == len(names):
            break
    return names


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _tables(tables: list[Surveyed], name: str, home: Path, time_limit: int | None) -> Imported:
    label = str(home) if len(tables) == 1 or home.is_dir() else f"{home} and {len(tables) - 1:,} more"
    importer = Importer(tables, name=name, label=label, time_limit=time_limit)
    known = {run: info for each in tables for run, info in each.table.infos.items()}
    infos = []
    for run, env in importer.envs.items():
        info = known.get(run) or RunInfo(run=run, env=env, max_episode_steps=time_limit, versions={})
        infos.append(replace(info, run_id=secrets.token_hex(16)))
    return Imported(infos, importer.batches, home)


def _minari(folder: Path, name: str) -> Imported:
    from trajframe.formats.layouts.minari import MinariReader

    reader = MinariReader(folder, name)
    return Imported([reader.info], reader.batches, folder)
