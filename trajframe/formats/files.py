"""Other tools' files as runs: which reader takes each, and which files make up one run."""

import re
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from trajframe.errors import note
from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, OnError, SourceError, reporting
from trajframe.formats.layouts.arrays import array_table
from trajframe.formats.layouts.buffers import buffer_table, is_time_major
from trajframe.formats.layouts.rows import MatchedTable, RowLayout, match_table
from trajframe.formats.names import ColumnNames
from trajframe.formats.readers.arrays import read_hdf5, read_npz
from trajframe.formats.readers.columnar import read_columnar
from trajframe.formats.readers.delimited import read_delimited
from trajframe.formats.readers.json_lines import read_json_lines
from trajframe.formats.readers.raw import ChunkCache, RawTable, file_format, minari_folder
from trajframe.store.info import RunInfo


@dataclass(frozen=True)
class ImportedRuns:
    """Runs that are read together from the file or folder `path`. `batches` gives whole episodes of any of them."""

    path: Path
    infos: list[RunInfo]
    batches: Callable[[], Iterator[pa.Table]]


def import_files(
    files: Sequence[Path], named: set[Path], columns: ColumnNames, time_limit: int | None, on_error: OnError | None
) -> list[ImportedRuns]:
    """Files of one folder, format and layout are one run. One that holds no steps is passed over, unless `named`."""
    datasets = dict.fromkeys(filter(None, map(minari_folder, files)))
    groups: dict[tuple[object, ...], dict[Path, MatchedTable]] = {}
    skipped, cache = [], ChunkCache(room=8 * limits.CHUNK_BYTES)
    for path in (path for path in files if minari_folder(path) is None):
        with reporting(path, on_error):
            try:
                table = match_table(cache.keep(_raw_table(path, columns)), columns)
                groups.setdefault((path.parent, file_format(path), *_likeness(table)), {})[path] = table
            except NotSteps as error:
                if path in named:
                    raise
                skipped.append(error)
    if skipped and not groups and not datasets:
        raise skipped[0]
    for reason in skipped[:5]:
        note(f"passed over a file: {reason}")
    if skipped[5:]:
        note(f"passed over {len(skipped) - 5:,} more files that hold no steps.")
    if datasets and (columns or time_limit):
        note("a Minari dataset says itself what its columns are and how its episodes end, so the options are not used.")
    crowded = Counter(folder for folder, *_ in groups)
    firsts = [(next(iter(group)), len(group)) for group in groups.values()]
    homes = [path.parent if size > 1 and crowded[path.parent] == 1 else path for path, size in firsts]
    names = iter(_run_names(homes + [folder.parent if folder.name == "data" else folder for folder in datasets]))
    imported: list[ImportedRuns] = []
    for group, home in zip(groups.values(), homes, strict=True):
        with reporting(home, on_error):
            imported += _import_group(group, next(names), home, time_limit, on_error)
    for folder in datasets:
        from trajframe.formats.layouts.minari import MinariLayout  # loads gymnasium

        with reporting(folder, on_error):
            dataset = MinariLayout(folder, next(names))
            imported.append(ImportedRuns(folder, [dataset.info], dataset.batches))
    return imported


def _raw_table(path: Path, columns: ColumnNames) -> RawTable:
    """A file of arrays is read whole if it is a rollout buffer."""
    match file_format(path):
        case "delimited":
            return read_delimited(path, columns)
        case "json":
            return read_json_lines(path, columns)
        case "columnar":
            return read_columnar(path)
        case name:
            raw = read_npz(path, columns) if name == "npz" else read_hdf5(path)
    with raw.open() as arrays:
        if raw.infos is None and is_time_major(arrays, columns):
            return buffer_table({name: array[:] for name, array in arrays.items() if array.shape}, columns, None, path)
    return array_table(raw, columns)


def _likeness(table: MatchedTable) -> tuple[object, ...]:
    spaces = [name for role in ("state", "action") if role in table.roles for name in table.roles[role].columns]
    shapes = tuple(getattr(table.types.dtype(name), "shape", None) for name in spaces)
    return table.raw.exact, tuple(table.roles.items()), shapes


def _import_group(
    group: dict[Path, MatchedTable], name: str, home: Path, time_limit: int | None, on_error: OnError | None
) -> list[ImportedRuns]:
    """Together, since an episode may go on in the next file. If `on_error` is told of one, the others come singly."""
    ids: dict[str | None, str] = defaultdict(lambda: secrets.token_hex(16))
    known = {run: info for table in group.values() for run, info in table.raw.infos.items()}

    def runs_in(tables: list[MatchedTable], path: Path) -> ImportedRuns:
        origin = path if len(tables) == 1 or path.is_dir() else f"{path} and {len(tables) - 1:,} more"
        layout = RowLayout(tables, name=name, origin=origin, time_limit=time_limit)
        infos = [
            known.get(run) or RunInfo(run=run, env=env, max_episode_steps=time_limit, versions={})
            for run, env in layout.envs.items()
        ]
        return ImportedRuns(path, [replace(info, run_id=ids[info.run]) for info in infos], layout.batches)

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
