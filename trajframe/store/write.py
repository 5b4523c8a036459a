"""Storing any steps table in the full format."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError, counted, note, warn
from trajframe.store.entry_names import EntryNames, with_names
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import Source, located
from trajframe.store.provenance import Origin, merged_info, origin_of, origins_in, with_task
from trajframe.store.remote import StorageOptions
from trajframe.store.resets import snapshots_in
from trajframe.store.writer import FILE_BYTES, RunWriter, new_runs
from trajframe.table import arrow
from trajframe.table.assembler import MEMORY_BUDGET
from trajframe.table.boundaries import (
    BrokenEpisode,
    Table,
    episode_name,
    goes_on_after_done,
    is_consecutive,
    require_table,
    tells_episodes,
    with_keys,
)
from trajframe.table.chunks import collect_batches
from trajframe.table.flags import FLAGS, WrongType, flag, holds_numbers
from trajframe.table.schema import COLUMN_TYPES, KEY, final_type
from trajframe.table.spaces import flatten_states

_PLACE, _NUMBER = "__place", "__number"


def write(
    steps: Table,
    out: StrPath,
    *,
    name: str | None = None,
    info: RunInfo | Source | None = None,
    state_names: EntryNames = None,
    action_names: EntryNames = None,
    storage_options: StorageOptions = None,
) -> AnyPath:
    """Store `steps` as new runs in the folder `out`. Returns the run's folder, or `out` if there are several runs.

    A run is called as its `run` column says, or `name`. With `name`, several runs are merged into one: each one's
    episodes are numbered above those of the run before, and the footer keeps what all the runs agree on.

    Missing keys are worked out, other missing columns are null, and extra columns are kept. The rows may come in any
    order; a lazy table whose episodes are not scattered is stored in bounded memory. If anything fails, nothing is left
    in `out`.

    `info` is the provenance for the footers: a `RunInfo`, or the folder that the rows were read from, whose γ, spaces
    and settings are then kept under a new run id, and whose untouched episodes still replay. If `info` holds several
    runs or is a list of folders, they are matched by name.
    `state_names` and `action_names` are as in `tj.collect`, and replace those of `info`.

    >>> steps = pl.DataFrame({"reward": [1.0, 2.0, 3.0], "done": [False, True, True]})
    >>> run = tj.write(steps, "runs", name="mine", info=tj.RunInfo(gamma=0.9))
    >>> tj.read(run).select("run", "episode", "step").rows()
    [('mine', 0, 0), ('mine', 0, 1), ('mine', 1, 0)]
    """
    out, info = located(out, storage_options), located(info, storage_options)
    require_table(steps, "write")
    origins = origins_in(info)
    try:
        rows = _in_format(steps.lazy(), [origin.info for origin in origins])
        index = _index(rows)
        first_rows = _first_rows(rows, index if origins[0].stored else index.clear())
        runs = [_inherited(episodes, first_rows, origins) for episodes in index.partition_by("run") or [index]]
        if name is not None and len(runs) > 1:
            runs = [_merged(runs, rows)]
        infos = []
        for run in runs:
            names = (name, run.name if "run" in steps.collect_schema() else None, run.info.run)
            chosen = next((candidate for candidate in names if candidate is not None), None)
            is_given = isinstance(info, RunInfo)
            run_id = run.info.run_id if is_given and index["run"].n_unique() <= 1 else secrets.token_hex(16)
            own = _named(run.info, {"state": state_names, "action": action_names}, rows, is_inherited=not is_given)
            infos.append(replace(own, run=chosen, run_id=run_id))
        index = pl.concat(run.episodes for run in runs)
        with new_runs(out, infos) as writers:
            _store(rows, index, writers, runs)
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        raise TrajframeError(f"cannot store the table: {str(error).strip().splitlines()[0]}") from error
    return writers[0].folder if len(writers) == 1 else writers[0].folder.parent


class _NewRun(NamedTuple):
    """`name` is the table's for the run, `episodes` are its rows of the index, and `resets` go by their `number`."""

    name: str | None
    episodes: pl.DataFrame
    info: RunInfo
    resets: dict[int, bytes]


def _first_rows(rows: pl.LazyFrame, index: pl.DataFrame) -> pl.DataFrame:
    """The state and action at the lowest `global_step` of each run in `index`."""
    clocks = index.group_by("run").agg(global_step=pl.min("first_clock")).drop_nulls("global_step")
    if clocks.is_empty():
        return clocks
    wanted = rows.select("run", pl.col("global_step").cast(pl.Int64), pl.col("^(state|action)$"))
    return wanted.join(clocks.lazy(), on=["run", "global_step"], how="semi").collect()


def _inherited(episodes: pl.DataFrame, first_rows: pl.DataFrame, origins: Sequence[Origin]) -> _NewRun:
    """One run of the table, with what the run that it came from says of it."""
    name, env = episodes.select(pl.first("run"), pl.col("env").drop_nulls().first()).row(0)
    origin = origin_of(name, origins).fitted_to(name, first_rows.filter(pl.col("run").eq_missing(name)).head(1))
    return _NewRun(name, episodes, replace(origin.info, env=origin.info.env or env), origin.snapshots(episodes))


def _merged(runs: Sequence[_NewRun], rows: pl.LazyFrame) -> _NewRun:
    """One run, in which the episodes of each of `runs` are numbered above those of the one before."""
    offsets, free = {}, 0
    for run in runs:
        lowest, highest = run.episodes.select(low=pl.min("number"), high=pl.max("number")).row(0)
        offsets[run.name] = free - min(lowest, 0)
        free = offsets[run.name] + highest + 1
    has_values = "value" in rows.collect_schema() and len(rows.select("value").drop_nulls().head(1).collect()) > 0
    info = merged_info([run.info for run in runs], offsets, has_values=has_values)
    resets = {
        number + offsets[run.name]: with_task(snapshot, run.info, info)
        for run in runs
        for number, snapshot in run.resets.items()
    }
    episodes = pl.concat(run.episodes.with_columns(pl.col("number") + offsets[run.name]) for run in runs)
    return _NewRun(None, episodes, info, resets)


def _named(info: RunInfo, given: Mapping[str, EntryNames], rows: pl.LazyFrame, *, is_inherited: bool) -> RunInfo:
    """`info` with the `given` names or its own. Those inherited from a stored run go if the column has changed."""
    for column, names in given.items():
        if (wanted := getattr(info, f"{column}_names") if names is None else names) is None:
            continue
        types = {field.name: field.type for field in pl.DataFrame(schema=rows.collect_schema()).to_arrow().schema}
        state, action = (wanted, None) if column == "state" else (None, wanted)
        try:
            info = with_names(info, state, action, types=types, taken=types)
        except TrajframeError:
            if names is not None or not is_inherited:
                raise
            info = replace(info, state_names=None) if column == "state" else replace(info, action_names=None)
            if column in types:
                note(f"the run's {column} names no longer fit the table, and are left out. Give new {column}_names=.")
    return info


def _in_format(steps: pl.LazyFrame, sources: Sequence[RunInfo]) -> pl.LazyFrame:
    schema = steps.collect_schema()
    for name, dtype in schema.items():
        kind = COLUMN_TYPES.get(name)
        is_number = kind is not None and kind != pa.string()
        if dtype == pl.Object or (is_number and not holds_numbers(dtype)):
            message = f"cannot store {name}, which holds {dtype}. Cast or drop it, or use tj.as_steps."
            raise WrongType(message, column=name)
    if not tells_episodes(schema):
        raise TrajframeError("the table has no done, episode or step column to tell its episodes by. Add one.")
    # Where the table has null for `terminated` or `truncated`, the ending is unknown, and stays so.
    derived = {name: f"{_PLACE}{name}" for name in (*KEY, *FLAGS)}
    own = {name: flag(name, schema[name]) for name in FLAGS[1:] if name in schema}
    steps = with_keys(steps, prefix=_PLACE).with_columns(**(derived | own)).drop(derived.values())
    spaces = {
        "state": any(source.observation_space for source in sources),
        "action": any(source.action_space for source in sources),
    }
    arrays = [_as_array(steps, name) for name, space in spaces.items() if schema.get(name) == pl.List and not space]
    env = pl.col("env") if "env" in schema else pl.lit(None)
    return steps.with_columns(pl.col("run").cast(pl.String), env.cast(pl.String).alias("env"), *arrays)


def _as_array(steps: pl.LazyFrame, name: str) -> pl.Expr:
    """Lists of numbers that all have one length, which is how polars reads Python's lists, as an Array."""
    column, dtype = pl.col(name), steps.collect_schema()[name]
    if not isinstance(dtype, pl.List) or not dtype.inner.is_numeric():
        return column
    widths = steps.select(column.list.len().unique()).collect().to_series().to_list()
    return column.list.to_array(widths[0]) if len(widths) == 1 and widths[0] else column


def _index(rows: pl.LazyFrame) -> pl.DataFrame:
    """A row for each episode in the order of storage, with its `number` and the `stop` of its rows there.

    It also has the episode's `first_step`, and as `first_clock` its lowest `global_step`.
    """
    row, step = pl.col(_PLACE), pl.col("step")
    clock = pl.min("global_step") if "global_step" in rows.collect_schema() else pl.lit(None)
    is_whole = [(pl.col(key).cast(pl.Int64, strict=False) == pl.col(key)).fill_null(False) for key in KEY[1:]]
    index = (
        rows.with_row_index(_PLACE)
        .group_by("run", "episode")
        .agg(
            length=pl.len().cast(pl.Int64),
            first_step=step.min().cast(pl.Int64, strict=False),
            first_clock=clock.cast(pl.Int64, strict=False),
            is_consecutive=is_consecutive(),
            goes_on=goes_on_after_done(),
            first_row=row.min(),
            last_row=row.max(),
            env=pl.col("env").first(),
            is_whole=pl.all_horizontal(is_whole).all(),
        )
        .collect()
    )
    if not index["is_whole"].all():
        raise TrajframeError("episode and step must hold whole numbers and no nulls. Mend them, or drop the column.")
    if len(broken := index.filter(~pl.col("is_consecutive"))):
        raise _broken(rows, broken.sort("first_row"))
    if len(late := index.filter("goes_on").sort("first_row")):
        warn(
            f"in {counted(len(late), 'episode')}, such as {episode_name(*late.select('run', 'episode').row(0))}, a row "
            "is done although the episode goes on. It is stored as it is, and will not count as complete. "
            "To end an episode at each done row, drop the episode and step columns."
        )
    is_contiguous = (index["last_row"] - index["first_row"] + 1 == index["length"]).all()
    index = index.sort(pl.min("first_row").over("run"), "first_row" if is_contiguous else "episode")
    index = index.with_columns(number=pl.col("episode").cast(pl.Int64), stop=pl.col("length").cum_sum())
    return index.select("run", "episode", "number", "env", "length", "first_step", "first_clock", "stop")


def _broken(rows: pl.LazyFrame, episodes: pl.DataFrame) -> TrajframeError:
    """The error for the first of `episodes`, which has a hole or a repeated step."""
    run, episode = episodes.select("run", "episode").row(0)
    own = rows.filter(pl.col("run").eq_missing(run), pl.col("episode") == episode)
    steps = own.select(pl.col("step").cast(pl.Int64).sort()).collect().to_series().to_numpy()
    if not len(faults := np.flatnonzero(np.diff(steps) != 1)):
        return TrajframeError("the lazy table gave other rows each time it was read. Collect it first.")
    return BrokenEpisode.between(run, episode, *steps[faults[0] : faults[0] + 2].tolist())


def _store(rows: pl.LazyFrame, index: pl.DataFrame, writers: list[RunWriter], runs: Sequence[_NewRun]) -> None:
    if index.is_empty():
        writers[0].add(_to_arrow(pl.DataFrame(schema=rows.collect_schema())))
        return writers[0].close()
    stops, episode = index["stop"].to_numpy(), index["number"]
    run_stops = [run.episodes["stop"][-1] for run in runs]
    written = current = 0
    for piece in _in_order(rows, index):
        while len(piece):
            size = min(len(piece), run_stops[current] - written)
            # Files of about the usual size, cut where an episode ends.
            enough = written + max(1, int(FILE_BYTES * len(piece) / max(piece.estimated_size(), 1)))
            if enough < written + size:
                size = min(size, int(stops[np.searchsorted(stops, enough)]) - written)
            inside = [
                edge for edge in (written, written + size) if edge and stops[np.searchsorted(stops, edge)] != edge
            ]
            split = [int(episode[int(np.searchsorted(stops, edge))]) for edge in inside]
            table = _to_arrow(piece[:size])
            writers[current].add(table, split=split, resets=snapshots_in(table, runs[current].resets))
            piece, written = piece[size:], written + size
            if written == run_stops[current]:
                writers[current].close()
                current += 1


def _in_order(rows: pl.LazyFrame, index: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The rows in the order and with the episode numbers of `index`.

    They come in pieces that end with an episode, unless it is over the memory budget.
    """
    stops, lengths = index["stop"].to_numpy(), index["length"].to_numpy()
    offsets = index.lazy().select(
        "run",
        "episode",
        pl.col("number").alias(_NUMBER),
        (pl.col("stop") - pl.col("length") - pl.col("first_step")).alias(_PLACE),
    )
    placed = rows.join(offsets, on=["run", "episode"], how="left", nulls_equal=True, maintain_order="left")
    placed = placed.with_columns(pl.col(_PLACE) + pl.col("step").cast(pl.Int64), episode=_NUMBER).drop(_NUMBER)
    held: list[pl.DataFrame] = []
    given = seen = kept = 0
    for batch in collect_batches(placed):
        held.append(batch)
        seen += len(batch)
        # Looking again only once the rows held have doubled keeps the time near linear for a shuffled table.
        if seen - given < 2 * kept and seen < stops[-1]:
            continue
        table = pl.concat(held)
        table = table if table[_PLACE].is_sorted() else table.sort(_PLACE)
        gaps = np.flatnonzero(table[_PLACE].to_numpy() != np.arange(given, seen))
        ready = given + int(gaps[0]) if len(gaps) else seen
        current = int(np.searchsorted(stops, ready, side="right"))
        if current < len(stops) and lengths[current] * table.estimated_size() <= MEMORY_BUDGET * len(table):
            ready = max(given, int(stops[current] - lengths[current]))
        yield table[: ready - given].drop(_PLACE)
        held, kept, given = [table[ready - given :]], seen - ready, ready
    if given != stops[-1] or seen != given:
        raise _broken(rows, index[min(int(np.searchsorted(stops, given, side="right")), len(stops) - 1)])


def _to_arrow(steps: pl.DataFrame) -> pa.Table:
    table = arrow.from_polars(steps.drop("run"))
    if "final_state" not in table.column_names:
        return table
    final = flatten_states(table["final_state"].combine_chunks())
    if "state" in table.column_names and not pa.types.is_null(table["state"].type):
        final = final.cast(final_type(table["state"].type))
    return table.set_column(table.column_names.index("final_state"), "final_state", final)
