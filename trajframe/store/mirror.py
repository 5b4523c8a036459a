"""Local copies of remote files that are not stored runs, for the readers of other tools' formats."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

from trajframe.errors import counted, note
from trajframe.store.files import AnyPath, DamagedFile, writing
from trajframe.store.parts import Part, Source, expand, list_files, named_paths, open_part, prefetch_footers
from trajframe.store.remote import REQUESTS_AT_ONCE, RemotePath
from trajframe.store.services import scratch_folder
from trajframe.workers.threads import map_threads

# A dataset's videos and pictures are most of its size, and are never decoded.
_MEDIA = (".mp4", ".mkv", ".avi", ".webm", ".mov", ".gif", ".png", ".jpg", ".jpeg")
_NOTABLE_BYTES = 100 * 10**6


def with_local_copies(source: Source, is_stored: Callable[[Part], bool]) -> Source:
    """`source`, with each remote folder or file replaced by its stored runs' files, or else by a local copy."""
    named = named_paths(source)
    if not any(isinstance(entry, RemotePath) for entry in named):
        return source
    found: list[AnyPath] = []
    for path in (each for entry in named for each in (expand(entry) if isinstance(entry, RemotePath) else [entry])):
        if not isinstance(path, RemotePath):
            found.append(path)
            continue
        prefetch_footers(files := list_files(path))
        if stored := [file for file in files if _may_be_stored(file, is_stored)]:
            found += stored
        else:
            remote = (file for file in files if isinstance(file, RemotePath))
            wanted = [file for file in remote if file == path or file.suffix.lower() not in _MEDIA]
            found.append(_download(path, wanted) if wanted else path)
    return found


def _may_be_stored(file: AnyPath, is_stored: Callable[[Part], bool]) -> bool:
    try:
        return file.suffix.lower() == ".parquet" and is_stored(open_part(file))
    except DamagedFile:  # for the caller to meet, under its own address
        return True


def _download(path: RemotePath, files: list[RemotePath]) -> Path:
    """A local copy of `path`, which holds `files`. The copies of single files from one folder share a folder."""
    home = path if (is_folder := path.is_dir()) else path.parent
    versions = [file.head() for file in files] if is_folder else []
    digest = hashlib.sha256(repr((home, versions)).encode()).hexdigest()[:8]
    name = home.name.replace(":", "-") if sys.platform == "win32" else home.name  # it may be a host and its port
    root = Path(scratch_folder().name, digest, name)
    places = {file: root.joinpath(*file.parts[len(home.parts) : -1], file.name) for file in files}
    if (size := sum(file.stat().st_size for file in files)) > _NOTABLE_BYTES:
        note(f"fetching {counted(len(files), 'file')} of {size / 1e6:,.0f} MB from {path} into a temporary folder.")
    with writing(root):
        map_threads(lambda file: file.download(places[file]), files, REQUESTS_AT_ONCE)
    return root if is_folder else root / path.name
