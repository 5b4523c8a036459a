"""Edits of a steps table that keep every episode's ending and final columns right."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl

from trajframe.analysis.reshape import to_numpy
from trajframe.errors import TrajframeError
from trajframe.estimators.next_states import as_states
from trajframe.table import arrow
from trajframe.table.boundaries import (
    BrokenEpisode,
    Frame,
    continues_episode,
    require_columns,
    require_table,
    steps_since,
    with_keys,
)
from trajframe.table.copies import host
from trajframe.table.endings import is_stored
from trajframe.table.flags import FLAGS
from trajframe.table.schema import KEY
from trajframe.table.spaces import flatten_states

# Each final column, and the column whose next entry it holds.
_FINAL_OF = {"final_state": "state", "final_value": "value", "final_value_heads": "value_heads"}


def trim(steps: Frame, keep: str | pl.Expr | pl.Series) -> Frame:
    """The rows on which `keep` is true, in their order. Each kept stretch of an episode becomes an episode of its own.

    A stretch counts its steps from 0. Where it was cut short, it is truncated, and its final state and value are the
    state and value of the dropped step that followed. Any other stretch ends as it did: one that stops at a hole or at
    the end of an unfinished episode stays unfinished. An episode's first stretch keeps its number, and later ones are
    numbered above the run's highest. Other columns stay as they are, so compute returns and advantages afterwards.

    keep: a Boolean column's name, expression or Series. As in `filter`, a null drops the row.

    >>> steps = pl.DataFrame({"state": [0, 1, 2, 3], "done": [False, False, False, True]})
    >>> tj.trim(steps, pl.col("state") != 2).select("episode", "step", "state", "truncated", "final_state").rows()
    [(0, 0, 0, False, None), (0, 1, 1, True, 2), (1, 0, 3, False, None)]
    """
    require_table(steps, "trim")
    given: pl.Schema = steps.collect_schema()
    rows = with_keys(steps.lazy())
    stretches = _stretches(rows.select(*KEY, *FLAGS), _evaluated(steps.lazy(), keep))
    finals = _finals(rows, stretches.filter("=is_cut").select(KEY))
    rows = rows.join(stretches.lazy(), on=KEY, how="inner", nulls_equal=True, maintain_order="left")
    rows = rows.join(finals.lazy(), on=KEY, how="left", nulls_equal=True, maintain_order="left")
    is_cut = pl.col("=is_cut")
    final_names: list[str] = [name for name in _FINAL_OF if f"={name}" in finals.columns]
    rows = rows.with_columns(
        *(pl.coalesce(f"={name}", *([name] if name in given else [])).alias(name) for name in final_names),
        episode="=episode",
        step="=step",
        done=pl.col("done") | is_cut,
        terminated=pl.col("terminated") & ~is_cut,
        truncated=pl.col("truncated") | is_cut,
    ).select(*dict.fromkeys([*given, "episode", "step", *FLAGS, *final_names]))
    return rows if isinstance(steps, pl.LazyFrame) else rows.collect()


def _evaluated(steps: pl.LazyFrame, keep: Any) -> pl.Series:
    """`keep` as a flag for each row."""
    condition = pl.col(keep) if isinstance(keep, str) else keep if isinstance(keep, pl.Expr) else pl.Series(host(keep))
    try:
        found = steps.with_columns(condition.alias("=keep")).select("=keep").collect().to_series()
    except pl.exceptions.PolarsError as error:
        raise TrajframeError(f"keep does not give a flag for each row: {str(error).splitlines()[0]}") from error
    if found.dtype != pl.Boolean:
        raise TrajframeError(f"keep must be true or false on each row, and it holds {found.dtype}. Compare or cast it.")
    return found.fill_null(False)


def _stretches(boundaries: pl.LazyFrame, keep: pl.Series) -> pl.DataFrame:
    """The kept rows' keys, with each one's new `=episode` and `=step`, and whether it `=is_cut` from its next step."""
    rows = boundaries.collect().with_columns(keep).sort(KEY)
    if rows["episode"].has_nulls() or rows["step"].has_nulls():
        raise TrajframeError("episode and step must hold no nulls. Mend them, or drop the column.")
    episode, step, is_kept = pl.col("episode"), pl.col("step"), pl.col("=keep")
    same_episode = pl.col("run").eq_missing(pl.col("run").shift()) & episode.eq_missing(episode.shift())
    if len(repeated := rows.filter(same_episode, step == step.shift())):
        run, number, place = repeated.select(KEY).row(0)
        raise BrokenEpisode.between(run, number, place, place)

    continues = continues_episode(rows.schema)
    kept = rows.with_columns(
        starts=~(continues & is_kept.shift(fill_value=False)),
        is_cut=(continues & ~is_kept).shift(-1, fill_value=False),
        highest=episode.max().over("run") if rows["episode"].dtype.is_numeric() else None,
    ).filter(is_kept)
    kept = kept.with_columns(reopens=pl.col("starts") & same_episode)
    reopenings = pl.col("reopens").cum_sum()
    within_episode = reopenings.over("run", "episode")
    if rows["episode"].dtype.is_numeric():
        first, later = episode.cast(pl.Int64) if rows["episode"].dtype.is_integer() else episode, pl.col("highest")
        later = later + reopenings.over("run").cast(pl.Int64)
    else:
        first, later = episode.cast(pl.String), episode.cast(pl.String) + "/" + within_episode.cast(pl.String)
    columns = {
        "=episode": pl.when(within_episode == 0).then(first).otherwise(later),
        "=step": steps_since(pl.col("starts")).cast(rows["step"].dtype),
        "=is_cut": pl.col("is_cut"),
    }
    return kept.select(*KEY, **columns)


def _finals(rows: pl.LazyFrame, cuts: pl.DataFrame) -> pl.DataFrame:
    """The keys of `cuts`, and under prefixed names each final column as the following step gives it."""
    schema = rows.collect_schema()
    sources = {final: name for final, name in _FINAL_OF.items() if schema.get(name, pl.Null) != pl.Null}
    clock = ["iteration"] if "iteration" in schema else []

    def at(keys: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        found = rows.select(*KEY, *names).join(keys.lazy(), on=KEY, how="semi", nulls_equal=True)
        return found.collect().sort(KEY)

    last = at(cuts, [*clock, *(["final_value"] if "final_value" in schema else [])])
    following = at(cuts.with_columns(pl.col("step") + 1), [*clock, *sources.values()])
    finals = last.select(KEY)
    for final, name in sources.items():
        entries = following[name]
        if final == "final_state":
            entries = _as_finals(entries, schema.get(final))
        elif clock and "final_value" in schema:
            # At a batch cut the next value is another critic's, so the stored final value stays.
            has_final_value = pl.Series(is_stored(last["final_value"].cast(pl.Float64)))
            is_batch_cut = last["iteration"].ne_missing(following["iteration"]) & has_final_value
            entries = pl.select(pl.when(~is_batch_cut).then(entries)).to_series()
        finals = finals.with_columns(entries.alias(f"={final}"))
    return finals


def _as_finals(states: pl.Series, dtype: pl.DataType | None = None) -> pl.Series:
    """States in `dtype`, which is by default the format's type for their `final_state`."""
    if states.dtype == dtype:
        return states
    finals = pl.Series(flatten_states(arrow.from_polars(states.rechunk(), compat_level=pl.CompatLevel.oldest())))
    if dtype is not None and dtype != pl.Null and dtype.base_type() != finals.dtype.base_type():
        raise TrajframeError(f"final_state ({dtype}) does not fit state ({states.dtype}). Mend or drop it.")
    return finals


def map_state(steps: Frame, function: Callable[[Any], Any]) -> Frame:
    """`steps` with `function` applied to `state` and `final_state` alike, and to `next_state` if there is one.

    function: from a batch of states to a batch of states, which may have another shape or dtype. A batch is a NumPy
        array with a row for each state, or a dict of those. Nulls stay null, and are not in it.

    All the states go to `function` in one batch, so they are held in memory. For a lazy table it is first tried on a
    few states, to learn the type.

    >>> steps = pl.DataFrame({"state": [[2.0, 4.0], [6.0, 8.0]], "final_state": [None, [10.0, 12.0]]})
    >>> tj.map_state(steps, lambda states: states / 2).select("state", "final_state").rows()
    [([1.0, 2.0], None), ([3.0, 4.0], [5.0, 6.0])]
    """
    require_table(steps, "map_state")
    schema = steps.collect_schema()
    require_columns(schema, ["state"], "map_state")
    names = [name for name in ("state", "final_state", "next_state") if name in schema]
    if isinstance(steps, pl.DataFrame):
        return steps.with_columns(_mapped(steps.select(names), function))
    trial = _mapped(steps.select(names).drop_nulls("state").head(2).collect(), function)

    def mapped(columns: pl.Series) -> pl.Series:
        rows = _mapped(columns.struct.unnest(), function)
        return (rows.cast(trial.schema) if rows["state"].count() else trial.clear(len(rows))).to_struct()

    results = pl.struct(names).map_batches(mapped, return_dtype=pl.Struct(trial.schema))
    return steps.with_columns(results.alias("=mapped")).with_columns(pl.col("=mapped").struct.unnest()).drop("=mapped")


def _mapped(columns: pl.DataFrame, function: Callable[[Any], Any]) -> pl.DataFrame:
    """`columns` are `state` and those that hold further states."""
    state = columns["state"]
    present = {column.name: is_stored(column) for column in columns.drop("state")}
    present = {"state": state.is_not_null().to_numpy(), **present}
    given = [columns[name].filter(is_there) for name, is_there in present.items() if is_there.any()]
    batch = pl.concat([state.clear(), *(as_states(column, state.dtype).alias("state") for column in given)])
    if batch.is_empty():
        return columns
    results = _as_column(function(to_numpy(batch.to_frame())["state"]), len(batch))
    mapped, start = [], 0
    for name, is_there in present.items():
        own = results.slice(start, count := int(is_there.sum()))
        own, start = _as_finals(own) if name == "final_state" else own, start + count
        if count < len(state):
            own = own.gather(pl.Series(arrow.masked(np.maximum(is_there.cumsum() - 1, 0), is_there)))
        mapped.append(own.alias(name))
    return pl.DataFrame(mapped)


def _as_column(states: Any, count: int) -> pl.Series:
    """What the function returned for `count` states."""
    if isinstance(states, Mapping | tuple):
        parts = states.items() if isinstance(states, Mapping) else enumerate(states)
        return pl.DataFrame({str(key): _as_column(part, count) for key, part in parts}).to_struct()
    values = np.asanyarray(host(states))
    if values.shape[:1] != (count,) or values.dtype.kind not in "biufU":
        found = "None" if states is None else f"{values.dtype} of shape {values.shape}"
        raise TrajframeError(
            f"the function was given {count:,} states and returned {found}. It must return an array of numbers with "
            "a row for each state, or a dict of those."
        )
    return pl.Series(values) if values.dtype.kind == "U" else pl.Series(arrow.from_numpy(values))
