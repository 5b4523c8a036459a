"""Parts of a steps table: episodes, windows and minibatches."""

import math
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.analysis.inputs import StepsOrSource, runs_of
from trajframe.analysis.reshape import rows_within
from trajframe.errors import TrajframeError, counted, note, option, require_whole, warn
from trajframe.formats.sources import Run
from trajframe.kernels.types import Integers
from trajframe.store.reading import scan_parts, union
from trajframe.table import arrow
from trajframe.table.boundaries import Frame, continues_episode, require_table, with_keys
from trajframe.table.chunks import collect_batches
from trajframe.table.episodes import episodes
from trajframe.table.schema import KEY

EPISODE_KEY = ("run", "episode")
SHUFFLE_BYTES = 256 * 2**20
# What `windows` takes, while it works, to say where one step of one window comes from.
_INDEX_BYTES = 16
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _keyed(steps: Frame, verb: str) -> pl.LazyFrame:
    """`steps` with the key columns, and no other that it lacked."""
    require_table(steps, verb)
    table, keyed = steps.lazy(), with_keys(steps.lazy())
    present = table.collect_schema().names()
    return (
        table
        if set(KEY) <= set(present)
        else keyed.select(pl.selectors.by_name(*[key for key in KEY if key not in present], *present))
    )


def _like(steps: Frame, result: pl.LazyFrame) -> Frame:
    return result.collect() if isinstance(steps, pl.DataFrame) else result


class Episodes(Mapping[Any, Frame], Generic[Frame]):
    """A table's episodes by (run, episode), in that order. With one run, the episode's number is key enough."""

    def __init__(self, steps: Frame) -> None:
        self._steps: Frame = _like(steps, _keyed(steps, "by_episode"))
        if isinstance(self._steps, pl.DataFrame) and not _is_grouped(self._steps):
            self._steps = self._steps.sort(KEY)
        places = self._steps.lazy().select(EPISODE_KEY).with_row_index("row").group_by(EPISODE_KEY)
        index = places.agg(pl.col("row").min(), pl.len()).sort(EPISODE_KEY).collect()
        self._runs = {run: rows.drop("run") for (run,), rows in index.partition_by("run", as_dict=True).items()}

    def __getitem__(self, key: Any) -> Frame:
        if not isinstance(key, tuple) and len(self._runs) == 1:
            key = (next(iter(self._runs)), key)
        if not isinstance(key, tuple) or len(key) != 2:
            raise KeyError(f"{key!r}: the table has {len(self._runs)} runs, so a key is (run, episode)")
        run, episode = key
        if (place := self._find(run, episode)) is None:
            raise KeyError(key)
        if isinstance(self._steps, pl.DataFrame):
            return self._steps.slice(*place)
        return self._steps.filter(pl.col("run").eq_missing(run), episode=episode).sort("step")

    def _find(self, run: object, episode: Any) -> tuple[int, int] | None:
        index = self._runs.get(run)
        if index is None or not isinstance(episode, int | float | np.number | str):
            return None
        numbers = index["episode"]
        if isinstance(episode, str) == numbers.dtype.is_numeric():
            return None
        # Python's bisect, since polars would cast the key to the column's type or refuse it.
        row = bisect_left(numbers, episode)
        return index.row(row)[1:] if row < len(numbers) and numbers[row] == episode else None

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return ((run, episode) for run, index in self._runs.items() for episode in index["episode"])

    def __len__(self) -> int:
        return sum(index.height for index in self._runs.values())

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes of {len(self._runs):,} runs, by (run, episode)>"


def _shares_with_row_above(names: Iterable[str]) -> pl.Expr:
    return pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in names)


def _is_grouped(steps: pl.DataFrame) -> bool:
    """Whether each episode is contiguous and in step order."""
    rises = _shares_with_row_above(EPISODE_KEY) & (pl.col("step") > pl.col("step").shift())
    heads = steps.select(KEY).filter(~rises.fill_null(False))
    return heads.select(EPISODE_KEY).n_unique() == heads.height if heads.height else True


def by_episode(steps: Frame) -> Episodes[Frame]:
    """A read-only mapping from (run, episode) to that episode's rows, in step order.

    A DataFrame gives slices that share its memory; a LazyFrame gives lazy queries. Missing key columns are added.

    >>> episodes = tj.by_episode(pl.DataFrame({"reward": [1, 2, 3], "done": [1, 0, 1]}))
    >>> len(episodes), episodes[1]["reward"].to_list()
    (2, [2, 3])
    """
    return Episodes(steps)


def sample_episodes(steps: Frame, n: int, *, seed: int, complete: bool = False) -> Frame:
    """Every row of `n` episodes, drawn uniformly without replacement; with `complete`, from complete episodes only.

    Rows keep their order, and that order does not affect the draw, which `seed` fixes. Missing key columns are added.

    >>> steps = pl.DataFrame({"episode": [0, 0, 1, 1, 2, 2], "reward": 1})
    >>> tj.sample_episodes(steps, 2, seed=0)["step"].to_list()
    [0, 1, 0, 1]
    """
    n, generator = require_whole("n", n, least=0), np.random.default_rng(require_whole("seed", seed, least=0))
    keyed = _keyed(steps, "sample_episodes")
    pool = episodes(keyed).filter("complete") if complete else keyed
    keys = pool.select(EPISODE_KEY).unique().sort(EPISODE_KEY).collect()
    if n > keys.height:
        kind = "complete episodes" if complete else "episodes"
        raise TrajframeError(f"cannot draw {n:,} {kind} from a table that has {keys.height:,}. Ask for fewer.")
    chosen = keys[generator.choice(keys.height, n, replace=False)].lazy()
    return _like(steps, keyed.join(chosen, on=EPISODE_KEY, how="semi", nulls_equal=True, maintain_order="left"))


def windows(steps: Frame, length: int, *, stride: int = 1, pad: bool | Literal["left", "right"] = False) -> Frame:
    """A row for each stretch of `length` consecutive steps, in key order, never across an end or a missing step.

    `run`, `episode`, `step` and `env` are those of the window's first step. Every other column becomes an Array of
    `length` entries. Windows start every `stride` steps. An episode that is too short gives none, and a note says so.

    With `pad=True`, windows go on starting until the episode's last step, and are filled out on the right. With
    `pad="left"`, a window ends at every `stride`-th step, counted back from the last, and is filled out on the left.
    Both add `mask`, which is true on real steps. Padding is zero or false, and null in columns such as text and lists.

    A result that cannot fit in memory is refused. `tj.Sampler` draws the same windows without copying every step.

    >>> steps = pl.DataFrame({"reward": [1, 2, 3], "done": [0, 0, 1]})
    >>> tj.windows(steps, 2)["reward"].to_list()
    [[1, 2], [2, 3]]
    >>> tj.windows(steps, 2, pad="left")["reward", "mask"].rows()
    [([0, 1], [False, True]), ([1, 2], [True, True]), ([2, 3], [True, True])]
    """
    length, stride = require_whole("length", length), require_whole("stride", stride)
    if pad not in (False, True, "left", "right"):
        raise TrajframeError(f'pad must be True, False, "left" or "right", not {pad!r}.')
    keyed = _keyed(steps, "windows")
    schema = keyed.collect_schema()
    if pad and "mask" in schema:
        raise TrajframeError("padded windows add a column called mask, and the table has one. Rename that one first.")
    layout = _WindowLayout(length, stride, "right" if pad is True else pad or None)
    continues, shared = continues_episode(schema), (*KEY, "env")
    starts = continues.map_batches(layout.first_rows, pl.Int64)
    sizes = {name: _least_bytes(dtype) for name, dtype in schema.items() if name not in shared}
    # A lazy query may go on to drop columns, so there each column need only fit alone.
    together = 0 if isinstance(steps, pl.LazyFrame) else sum(sizes.values())
    rows = continues.map_batches(partial(layout.rows, step_bytes=together), pl.Int64)
    rows_of = {name: rows.map_batches(partial(_if_room, step_bytes=size), pl.Int64) for name, size in sizes.items()}
    columns = [
        pl.nth(place).gather(starts)
        if name in shared
        else _folded(_gathered(pl.nth(place), dtype, rows_of[name], is_padded=bool(pad)), dtype, length).alias(name)
        for place, (name, dtype) in enumerate(schema.items())
    ]
    if pad:
        columns.append(_folded(rows.is_not_null(), pl.Boolean(), length).alias("mask"))
    # Filters that keep every row, so that a lazy query warns when it runs, and once.
    checked = keyed.sort(KEY).filter(_shares_with_row_above(KEY).map_batches(_warn_of_repeats, pl.Boolean))
    if not pad:
        heads = pl.struct(continues=continues, same_episode=_shares_with_row_above(EPISODE_KEY))
        checked = checked.filter(heads.map_batches(layout.note_short_episodes, pl.Boolean))
    return _like(steps, checked.select(columns))


class _WindowLayout(NamedTuple):
    """Which rows make each window, given whether each row `continues` the stretch of steps above it."""

    length: int
    stride: int
    pad: str | None

    def first_rows(self, continues: pl.Series) -> pl.Series:
        starts, heads, _ = self._place(continues)
        return pl.Series(np.maximum(starts, heads), dtype=pl.Int64)

    def rows(self, continues: pl.Series, *, step_bytes: float) -> pl.Series:
        """Window after window, with null for padding. They are refused if steps of `step_bytes` would not fit."""
        starts, heads, stops = self._place(continues)
        _require_room(len(starts) * self.length, step_bytes + _INDEX_BYTES)
        rows = starts[:, None] + np.arange(self.length)
        is_real = (rows >= heads[:, None]) & (rows < stops[:, None])
        return pl.Series(arrow.masked(np.where(is_real, rows, 0).ravel(), is_real.ravel()))

    def note_short_episodes(self, packed: pl.Series) -> pl.Series:
        continues, same_episode = packed.struct.unnest()
        heads, stops = _stretches(continues)
        episodes = np.cumsum(~same_episode.to_numpy()[heads])
        total, kept = len(np.unique(episodes)), len(np.unique(episodes[stops - heads >= self.length]))
        if kept < total:
            note(
                f"windows left out {total - kept:,} of {counted(total, 'episode')} for having fewer than "
                f"{self.length:,} consecutive steps. To keep them, give {option('pad', True)}."
            )
        return continues | True

    def _place(self, continues: pl.Series) -> tuple[Integers, Integers, Integers]:
        """Where each window starts, padding included, and where its stretch starts and stops."""
        heads, stops = _stretches(continues)
        counts = np.maximum((stops - heads - (1 if self.pad else self.length)) // self.stride + 1, 0)
        rank = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        firsts = stops - self.length - (counts - 1) * self.stride if self.pad == "left" else heads
        return np.repeat(firsts, counts) + self.stride * rank, np.repeat(heads, counts), np.repeat(stops, counts)


def _require_room(steps: int, step_bytes: float) -> None:
    if (size := steps * step_bytes) > (memory := _memory_bytes()):
        raise TrajframeError(
            f"these windows need at least {size / 1e9:,.1f} GB, and there are {memory / 1e9:,.1f} GB of memory. Draw "
            'them as they are needed, as in tj.Sampler(steps, {"state": range(4)}), or select fewer columns.'
        )


def _if_room(rows: pl.Series, *, step_bytes: float) -> pl.Series:
    _require_room(len(rows), step_bytes)
    return rows


def _least_bytes(dtype: Any) -> float:
    """What an entry takes in memory, without the contents of its Lists and text."""
    if isinstance(dtype, pl.Struct):
        return sum(_least_bytes(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.Array):
        return dtype.size * _least_bytes(dtype.inner)
    return pl.Series(dtype=dtype).clear(64).estimated_size() // 64


def _memory_bytes() -> float:
    """The machine's memory, or its container's limit. It is infinite where the system does not tell."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(file).read_bytes()))
    return min(limits)


def _stretches(continues: pl.Series) -> tuple[Integers, Integers]:
    edges = np.flatnonzero(np.append(~continues.to_numpy(), True))
    return edges[:-1], edges[1:]


def _gathered(column: pl.Expr, dtype: pl.DataType, rows: pl.Expr, *, is_padded: bool) -> pl.Expr:
    if not is_padded:
        return column.gather(rows)
    # The column gains one last row, which all the padding reads.
    longer = column.map_batches(lambda entries: pl.concat([entries, _zeros(dtype, 1)]), dtype)
    return longer.gather(rows.fill_null(pl.len()))


def _zeros(dtype: Any, count: int) -> pl.Series:
    """Entries that are zero or false throughout, or null where the type has no such value."""
    if isinstance(dtype, pl.Struct):
        return pl.DataFrame({field.name: _zeros(field.dtype, count) for field in dtype.fields}).to_struct()
    if isinstance(dtype, pl.Array):
        return _fold(_zeros(dtype.inner, count * dtype.size), length=dtype.size)
    if dtype.is_numeric() or dtype == pl.Boolean:
        return pl.Series(np.zeros(count, np.uint8)).cast(dtype)
    return pl.Series(dtype=dtype).clear(count)


def _folded(column: pl.Expr, dtype: pl.DataType, length: int) -> pl.Expr:
    return column.map_batches(partial(_fold, length=length), pl.Array(dtype, length))


def _warn_of_repeats(repeats: pl.Series) -> pl.Series:
    if count := int(repeats.sum()):
        warn(
            f"the table repeats {counted(count, 'step')}, so a window may mix the copies. "
            "Drop them, or keep the run column if the table holds several runs; see tj.check."
        )
    return repeats | True


def _fold(column: pl.Series, *, length: int) -> pl.Series:
    # Not `reshape`, which flattens a column of Lists.
    folded = pl.Series(column.name, pa.FixedSizeListArray.from_arrays(arrow.from_polars(column.rechunk()), length))
    return folded.cast(pl.Array(column.dtype, length))


def minibatches(
    steps: StepsOrSource, size: int, *, seed: int, buffer_rows: int | None = None, drop_last: bool = False
) -> Iterator[pl.DataFrame]:
    """One pass over the rows in random order, `size` at a time. The last batch may be shorter, unless `drop_last`.

    A DataFrame is shuffled whole. A LazyFrame streams through a shuffle buffer of `buffer_rows` (default: up to
    256 MB), and so does a source, whose files are read in random order. If the rows outnumber it, a note says so.
    `seed` fixes the order.

    >>> [batch.height for batch in tj.minibatches(pl.DataFrame({"reward": range(10)}), 4, seed=0)]
    [4, 4, 2]
    """
    size, generator = require_whole("size", size), np.random.default_rng(require_whole("seed", seed, least=0))
    if buffer_rows is not None:
        buffer_rows = require_whole("buffer_rows", buffer_rows, least=size)
    if isinstance(steps, pl.DataFrame):
        shuffled: Iterable[pl.DataFrame] = [steps.rechunk()[generator.permutation(steps.height)]]
    else:
        scans = [steps] if isinstance(steps, pl.LazyFrame) else _files_in_random_order(steps, generator)
        capacity = buffer_rows or max(rows_within(SHUFFLE_BYTES, scans[0].collect_schema()), size)
        shuffled = _shuffle((rows for scan in scans for rows in collect_batches(scan)), capacity, size, generator)
    batches = (batch for rows in shuffled for batch in rows.iter_slices(size))
    return (batch for batch in batches if batch.height == size or not drop_last)


def _files_in_random_order(source: StepsOrSource, generator: np.random.Generator) -> list[pl.LazyFrame]:
    """Scans of one schema, which is that of `tj.scan(source)`."""
    files = [(str(run.info.run), piece) for run in runs_of(source) for piece in _files(run)]
    common = pl.LazyFrame(schema=union(files).collect_schema())
    scans = [
        pl.concat([common, scan], how="diagonal_relaxed").select(common.collect_schema().names()) for _, scan in files
    ]
    return [scans[index] for index in generator.permutation(len(scans))]


def _files(run: Run) -> list[pl.LazyFrame]:
    """A run's rows file by file, where it has files of its own. Some may be empty."""
    if run.stored is None or not run.stored.is_own:
        return [run.steps]
    return [scan for part in run.stored.parts for scan in scan_parts([part])]


def _shuffle(
    chunks: Iterable[pl.DataFrame], capacity: int, size: int, generator: np.random.Generator
) -> Iterator[pl.DataFrame]:
    """Fill a buffer, give out a random half in whole batches, and refill. How `chunks` are cut has no effect."""
    given = max(capacity // 2 // size, 1) * size
    held: list[pl.DataFrame] = []
    rows, is_first = 0, True
    for chunk in chunks:
        held.append(chunk)
        rows += chunk.height
        while rows > capacity:
            if is_first:
                note(
                    f"minibatches shuffles {capacity:,} rows at a time, and the table has more: a batch draws on the "
                    f"rows read most recently. For a full shuffle, raise {option('buffer_rows')} or pass a DataFrame."
                )
            # Gathering from one chunk is several times faster than from many.
            buffer, order = pl.concat(held).rechunk(), generator.permutation(capacity)
            held.clear()
            held += [buffer[np.concatenate([np.sort(order[given:]), np.arange(capacity, rows)])]]
            rows, is_first, ready = rows - given, False, buffer[order[:given]]
            del buffer
            yield ready
    if rows:
        yield pl.concat(held).rechunk()[generator.permutation(rows)]
