"""Other tools' files as runs: which reader takes each, and which files make up one run."""

import re
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from trajframe.errors import counted, note
from trajframe.formats.assembly.steps import Assembly, MatchedTable, match_table
from trajframe.formats.errors import NotSteps, OnError, SourceError, reporting
from trajframe.formats.layouts import time_major
from trajframe.formats.layouts.chunks import are_chunks, join_chunks
from trajframe.formats.layouts.known import arranged
from trajframe.formats.layouts.lerobot import dataset_root
from trajframe.formats.names import Options
from trajframe.formats.readers.arrays import read_hdf5, read_npz, read_tensordict
from trajframe.formats.readers.columnar import read_columnar
from trajframe.formats.readers.delimited import read_delimited
from trajframe.formats.readers.json_lines import read_json_lines
from trajframe.formats.readers.raw import Raw, dataset_folder, file_format
from trajframe.formats.spool import Spool
from trajframe.store.info import RunInfo


@dataclass(frozen=True)
class ImportedRuns:
    """Runs that are read together from the file or folder `path`. `batches` gives whole episodes of any of them."""

    path: Path
    infos: list[RunInfo]
    batches: Callable[[], Iterator[pa.Table]]


def import_files(
    files: Sequence[Path], named: Container[object], options: Options, on_error: OnError | None
) -> list[ImportedRuns]:
    """Files of one folder, format and layout are one run. One that holds no steps is passed over, unless `named`."""
    groups: dict[tuple[object, ...], dict[Path, MatchedTable]] = {}
    skipped, spool = dict[Path, NotSteps](), Spool(options.room)

    @contextmanager
    def reading_steps(path: Path) -> Iterator[None]:
        with reporting(path, on_error):
            try:
                yield
            except NotSteps as error:
                if path in named:
                    raise
                skipped[path] = error

    wanted = (path for path in files if path in named or not _is_metadata(path))
    raws: dict[Path, Raw] = {}
    chunks: dict[tuple[Path, str], list[Path]] = {}
    for path in dict.fromkeys(dataset_folder(path) or path for path in wanted):
        with reading_steps(path):
            raws[path] = _read(path, file_format(path), options, spool)
            if path.is_file() and time_major.recognises(raws[path]):
                chunks.setdefault((path.parent, path.suffix), []).append(path)
    for paths in (paths for paths in chunks.values() if paths[1:]):
        # If they cannot be joined, `on_error` is told and each is read alone.
        with reporting(paths[0], on_error), suppress(NotSteps):
            if are_chunks(own := [raws[path] for path in paths]):
                buffers = {paths[first]: buffer for first, buffer in join_chunks(own).items()}
                raws = {path: raw for path, raw in (raws | buffers).items() if path in buffers or path not in paths}
    for path, raw in raws.items():
        with reading_steps(path):
            table = match_table(*arranged(raw, spool))
            folder = table.rows.home or (path if path.is_dir() else path.parent)
            groups.setdefault((folder, file_format(path), *_likeness(table)), {})[path] = table
    crowded = Counter(folder for folder, *_ in groups)
    homes = [_home(group, is_alone=crowded[folder] == 1) for (folder, *_), group in groups.items()]
    imported: list[ImportedRuns] = []
    for group, name, home in zip(groups.values(), _run_names(homes), homes, strict=True):
        with reading_steps(next(iter(group))):
            imported += _import_group(group, name, home, on_error)
    if reasons := [*skipped.values()]:
        if all(skipped.keys() & group for group in groups.values()):
            raise reasons[0]
        note(f"passed over {counted(len(reasons), 'file')}: {' '.join(map(str, reasons[:5]))}")
    return imported


def _is_metadata(path: Path) -> bool:
    """Whether the file only describes a LeRobot dataset, or a replay buffer that TorchRL saved."""
    if root := dataset_root(path):
        return root / "meta" in path.parents
    return (
        path.suffix == ".json"
        and not dataset_folder(path)
        and any((home / "storage/storage_metadata.json").is_file() for home in path.parents[:2])
    )


def _read(path: Path, kind: str, options: Options, spool: Spool) -> Raw:
    if kind == "minari":
        from trajframe.formats.readers.minari import read_minari  # loads gymnasium

        return read_minari(path, options)
    if kind in ("delimited", "json"):
        return (read_delimited if kind == "delimited" else read_json_lines)(path, options, spool)
    return {"columnar": read_columnar, "npz": read_npz, "hdf5": read_hdf5}.get(kind, read_tensordict)(path, options)


def _likeness(table: MatchedTable) -> tuple[object, ...]:
    spaces = [name for role in ("state", "action") if role in table.roles for name in table.roles[role].columns]
    shapes = tuple(getattr(table.types.schema[name], "shape", None) for name in spaces)
    return table.layout, table.rows.lagging, bool(table.rows.table.infos), tuple(table.roles.items()), shapes


def _home(group: dict[Path, MatchedTable], *, is_alone: bool) -> Path:
    """What a run is named after: its dataset, the folder that it has to itself, or its first file."""
    path, table = next(iter(group.items()))
    has_several = len(group) > 1 or table.rows.table.origin != path
    return (table.rows.home or (path.parent if has_several else path)) if is_alone else path


def _import_group(
    group: dict[Path, MatchedTable], name: str, home: Path, on_error: OnError | None
) -> list[ImportedRuns]:
    """Together, since an episode may go on in the next file. If `on_error` is told of one, the others come singly."""
    ids: dict[str | None, str] = defaultdict(lambda: secrets.token_hex(16))
    known = {run or name: info for table in group.values() for run, info in table.rows.table.infos.items()}

    def runs_in(tables: list[MatchedTable], path: Path) -> ImportedRuns:
        origin = path if len(tables) == 1 or path.is_dir() else f"{path} and {len(tables) - 1:,} more"
        steps, limit = Assembly(tables, name=name, origin=origin), tables[0].rows.table.options.time_limit
        infos = {
            run: known.get(run) or RunInfo(env=env, max_episode_steps=limit, versions={})
            for run, env in steps.envs.items()
        }
        return ImportedRuns(
            path, [replace(info, run=run, run_id=ids[run]) for run, info in infos.items()], steps.batches
        )

    if on_error is None or len(group) == 1:
        return [runs_in([*group.values()], home)]
    try:
        together = runs_in([*group.values()], home)
        deque(together.batches(), maxlen=0)
    except SourceError as error:
        if error.place is None or (faulty := error.place.file) is None:
            raise
        on_error(faulty, error)
    else:
        return [together]
    singles = []
    for path in (path for path in group if path != faulty):
        with reporting(path, on_error):
            singles.append(runs_in([group[path]], path))
    return singles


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
