"""Making runs, and numbering and publishing their Parquet files."""

import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trajframe.errors import TrajframeError, counted
from trajframe.store.files import (
    AnyPath,
    RunExists,
    StrPath,
    atomic_file,
    block_parts,
    claim_run_folder,
    free_run_folder,
    new_run_name,
    part_name,
    release_run_folder,
    sync_folder,
    upload,
    writing,
)
from trajframe.store.info import FOOTER_KEY, Footer, RunInfo
from trajframe.store.nullable_arrays import metadata_for, writable
from trajframe.store.remote import RemoteError, RemotePath
from trajframe.store.resets import RESETS_KEY, encode_resets
from trajframe.table.schema import with_all_columns

FILE_BYTES = 64 * 2**20
# Half of the ten seconds promised; the rest is for the rollout in progress and for the write itself.
FILE_SECONDS = 5.0
RETRY_SECONDS = 0.5
ROW_GROUP_BYTES = 16 * 2**20
# Version 2 pages leave images uncompressed.
PAGE_OPTIONS = {"compression": "zstd", "compression_level": 1, "data_page_version": "1.0", "write_page_checksum": True}
_FEW_VALUES = ("run", "env")
_COUNTERS = ("episode", "step", "iteration", "global_step")


@contextmanager
def parquet_writer(
    file: object, table: pa.Table, resets: str | bytes | None, **options: object
) -> Iterator[tuple[pq.ParquetWriter, pa.Table]]:
    """A writer for the rows of `table`, and those rows as it must be given them."""
    rows = writable(table)
    with pq.ParquetWriter(file, rows.schema, store_schema=False, **options, **PAGE_OPTIONS) as writer:
        yield writer, rows
        writer.add_key_value_metadata(metadata_for(table.schema) | ({RESETS_KEY.encode(): resets} if resets else {}))


def write_part(path: AnyPath, steps: pa.Table, footer: Footer | None, resets: str | bytes | None = None) -> None:
    """Publish one file, which must not exist. `resets` are its episodes' snapshots, encoded."""
    names = steps.column_names
    counters = [name for name in _COUNTERS if name in names and pa.types.is_integer(steps[name].type)]
    steps = steps.replace_schema_metadata({FOOTER_KEY: footer.encode()} if footer else None)
    with (
        atomic_file(path) as temporary,
        pa.OSFile(str(temporary), "wb") as file,
        parquet_writer(
            file,
            steps,
            resets,
            # Dictionaries make floats larger.
            use_dictionary=[name for name in _FEW_VALUES if name in names],
            column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
            write_statistics=counters,
            write_batch_size=8192,
        ) as (writer, rows),
    ):
        writer.write_table(rows, row_group_size=max(1, ROW_GROUP_BYTES * steps.num_rows // max(steps.nbytes, 1)))


def named(info: RunInfo, name: str | None) -> RunInfo:
    """`info` for a run called `name`, or by its environment, its seed and a random suffix."""
    return replace(info, run=new_run_name(info.env, info.seed) if name is None else name)


class StepsNotStored(TrajframeError):
    """Some steps are not in their run's folder. The message says why, and what became of them."""


def describe_error(error: BaseException) -> str:
    """`error` as the first sentence of a message about storing."""
    return str(error) if isinstance(error, TrajframeError) else f"storing failed with {error!r}."


class _File(NamedTuple):
    """The arguments of `write_part`."""

    steps: pa.Table
    footer: Footer
    resets: str | bytes | None


class RunWriter:
    """Gathers whole episodes, and publishes them as numbered files in a run's folder.

    Files are numbered from `first_part`. Where workers share a disk, each `block` of lanes has a series of its own
    under that one number, and its writer goes on after the files that the block already has.

    If a file cannot be published, the call raises and the file is kept. A later call tries it again, unchanged, since
    an upload that seemed to fail may have arrived.
    """

    def __init__(self, folder: AnyPath, info: RunInfo, *, first_part: int = 0, block: int | None = None) -> None:
        self.folder, self.info = folder, info
        self._first_part, self._block = first_part, block
        self._published = 0 if block is None else len(block_parts(folder, first_part, block))
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._split: set[int] = set()
        self._resets: dict[int, bytes] = {}
        self._unpublished: list[_File] = []
        self._tried_at = time.monotonic()
        self._schema: pa.Schema | None = None
        self._has_last_file = False

    @classmethod
    def create(cls, out: StrPath, info: RunInfo, *, name: str | None = None) -> "RunWriter":
        """Claim a new run in `out`, whose files can be read as they appear."""
        info = named(info, name)
        return cls(claim_run_folder(out, str(info.run)), info)

    @property
    def is_due(self) -> bool:
        """Whether it is time for the next file, or for another try."""
        return time.monotonic() - self._tried_at >= (RETRY_SECONDS if self.is_failing else FILE_SECONDS)

    @property
    def is_failing(self) -> bool:
        return bool(self._unpublished)

    def add(self, episodes: pa.Table, *, split: Iterable[int] = (), resets: Mapping[int, bytes] | None = None) -> None:
        """Take episodes that are each contiguous and in step order.

        `split` names those with rows in other calls, and `resets` has the snapshots of those that can be replayed.
        """
        self._schema = episodes.schema
        if episodes.num_rows:
            self._waiting.append(episodes)
            self._waiting_bytes += episodes.nbytes
            self._split.update(split)
            self._resets.update(resets or {})
        if self.is_due or (self._waiting_bytes >= FILE_BYTES and not self.is_failing):
            self.publish()

    def publish(self) -> None:
        """Write what is waiting, if anything."""
        self._write_unpublished()
        if self._waiting:
            self._make_file(status=None)
            self._write_unpublished()

    def close(self, status: str | None = "finished") -> None:
        """Write the last file, whose footer says how the run ended. A run that never saw a table is removed."""
        if self._schema is None:
            return release_run_folder(self.folder)
        if not self._has_last_file:
            self._make_file(status)
            self._has_last_file = True
        self._write_unpublished()

    def give_up(self, cause: Exception) -> StepsNotStored:
        """After `close` has raised `cause`: try a temporary folder, and return the error that says how that went."""
        run, missing = self.folder, self._count_unpublished()
        spare = None
        with suppress(Exception):
            self.folder = spare = Path(tempfile.mkdtemp(prefix=f"trajframe-unsent-{run.name}-"))
            self._write_unpublished()
        self.folder, lost = run, self._count_unpublished()
        outcomes = [describe_error(cause)]
        if lost < missing or (self._has_last_file and not self._unpublished):
            kept = counted(missing - lost, "step")
            outcomes.append(f"The rest of the run ({kept}) is kept in {spare}: copy it into {run}.")
        elif spare is not None:
            shutil.rmtree(spare, ignore_errors=True)
        if lost:
            outcomes.append(f"That lost {counted(lost, 'step')}.")
        return StepsNotStored(" ".join(outcomes))

    def _count_unpublished(self) -> int:
        return sum(table.num_rows for table in (*self._waiting, *(file.steps for file in self._unpublished)))

    def _make_file(self, status: str | None) -> None:
        tables = self._waiting or [pa.Table.from_batches([], self._schema)]
        steps = pa.concat_tables(tables, promote_options="permissive")
        self._unpublished.append(
            _File(
                with_all_columns(steps, run=str(self.info.run), env=self.info.env),
                Footer(self.info, status, tuple(sorted(self._split))),
                encode_resets(self._resets) if self._resets else None,
            )
        )
        self._waiting, self._waiting_bytes, self._split, self._resets = [], 0, set(), {}

    def _write_unpublished(self) -> None:
        while self._unpublished:
            try:
                write_part(self._next_path(), *self._unpublished[0])
            finally:
                self._tried_at = time.monotonic()
            del self._unpublished[0]
            self._published += 1

    def _next_path(self) -> AnyPath:
        if self._block is None:
            return self.folder / part_name(self._first_part + self._published)
        return self.folder / part_name(self._first_part, self._block, self._published)


class _StagedWriter(RunWriter):
    """Writes to a hidden folder, which `reveal` makes the run's."""

    def __init__(self, folder: AnyPath, info: RunInfo) -> None:
        super().__init__(folder, info)
        home = Path(tempfile.gettempdir()) if isinstance(folder, RemotePath) else folder.parent
        self.location = home / f".{folder.name}.{secrets.token_hex(6)}.tmp"
        self._uploaded: list[RemotePath] = []

    def _next_path(self) -> AnyPath:
        if not self._published:
            with writing(self.folder):
                self.location.mkdir()
        # Not .parquet yet: a glob reads hidden folders too, and a kill leaves this one behind.
        return self.location / f"{part_name(self._published)}.tmp"

    def reveal(self) -> None:
        if not self._published:
            raise TrajframeError(f"{self.info.run} holds no steps.")
        if isinstance(self.folder, RemotePath):
            return self._upload(self.folder)
        with writing(self.folder):
            for name in map(part_name, range(self._published)):
                (self.location / f"{name}.tmp").rename(self.location / name)
            sync_folder(self.location)
            if self.folder.exists():
                raise RunExists(self.folder)
            self.location = self.location.rename(self.folder)

    def _upload(self, folder: RemotePath) -> None:
        """Object storage cannot rename a folder. The run is unfinished until its last file is there."""
        claim_run_folder(folder.parent, folder.name)
        try:
            for name in map(part_name, range(self._published)):
                upload(self.location / f"{name}.tmp", folder / name)
                self._uploaded.append(folder / name)
        except BaseException:
            release_run_folder(folder)
            raise
        shutil.rmtree(self.location, ignore_errors=True)

    def discard(self) -> None:
        shutil.rmtree(self.location, ignore_errors=True)
        with suppress(RemoteError):
            for path in self._uploaded:
                path.unlink()


@contextmanager
def new_runs(out: StrPath, infos: Sequence[RunInfo]) -> Iterator[list[RunWriter]]:
    """A writer for each of `infos`, for the caller to fill and close. The runs appear in `out` once all are whole.

    After an error nothing is left. A kill leaves only a hidden folder, which goes when that run is next made.
    """
    writers = [_StagedWriter(free_run_folder(out, str(info.run)), info) for info in (named(x, x.run) for x in infos)]
    try:
        yield list(writers)
        for writer in writers:
            writer.reveal()
    except BaseException:
        for writer in writers:
            writer.discard()
        raise
    folders = (writer.folder for writer in writers)
    for parent in {folder.parent for folder in folders if isinstance(folder, Path)}:
        sync_folder(parent)
        names = {writer.folder.name for writer in writers}
        for path in parent.glob(".*.tmp"):
            if (staged := re.fullmatch(r"\.(.+)\.[0-9a-f]{12}\.tmp", path.name)) and staged[1] in names:
                shutil.rmtree(path, ignore_errors=True)
