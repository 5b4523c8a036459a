"""The report's episode browser: which episodes it holds, and what it is given of each. `report.js` draws them."""

import base64
import json
import math
import shlex
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.analysis.progress import episodes_of
from trajframe.analysis.reshape import Entry, count_entries
from trajframe.errors import counted
from trajframe.estimators.expressions import gae
from trajframe.formats.sources import Run
from trajframe.kernels.types import Integers
from trajframe.plot.distributions import discount, realised_return, with_known_returns
from trajframe.plot.page import remark_html
from trajframe.plot.states import choices_of, further_columns, has_pictures, numeric_entries
from trajframe.plot.style import NothingToDraw, Series
from trajframe.store.parts import Source, list_files, named_paths
from trajframe.table.endings import is_stored
from trajframe.table.images import as_pictures
from trajframe.table.schema import COLUMNS

EXTREMES, SAMPLE = 10, 60
# Each run's own best and worst are held too, if the runs are as few as this.
MOST_RUNS = 40
MOST_BYTES = 6 * 2**20
MOST_POINTS, MOST_ENTRIES, MOST_LETTERS = 1000, 24, 300
MOST_FRAMES, MOST_SIDE, FRAME_BYTES = 300, 256, 200_000
_NUMBER_BYTES = 7
_DEFAULT_LAM = 0.95


def browser_html(series: Series, source: Source, reading: Mapping[str, Any]) -> str:
    """`reading` has the options with which `source` was opened, which a `replay` command needs too."""
    everything = _all_episodes(series.runs)
    if everything.is_empty():
        raise NothingToDraw("no run has stored an episode.")
    wanted, held = _within_budget(_in_order_of_interest(everything, len(series.runs)), series.runs), []
    for (place,), own in wanted.group_by("place", maintain_order=True):
        run = series.runs[place]
        labels = {"run": str(run.info.run), "group": series.names[place], "env": run.info.env}
        contents, opening = _contents(run, own), _replay_arguments(run, source, reading)
        for row in own.iter_rows(named=True):
            facts = {name: row[name] for name in ("rank", "episode", "length", "ending", "why", "ended")}
            command = _replay_command(run, row["episode"], *opening)
            held.append(labels | facts | {"earned": row["earned"], "command": command} | contents[row["episode"]])
    texts = [json.dumps(each, separators=(",", ":"), default=str) for each in sorted(held, key=lambda x: x["rank"])]
    count = max(int(np.searchsorted(np.cumsum(list(map(len, texts))), 1.25 * MOST_BYTES)), 1)
    texts = texts[:count]
    summary = (
        f"This page holds {'all ' if len(texts) > 1 else ''}{counted(len(texts), 'stored episode')}."
        if len(texts) == len(everything)
        else f"This page holds {len(texts):,} of the {len(everything):,} stored episodes: the best and the worst by "
        "return, and a random sample of the rest. So the list is not a fair picture of how returns are spread."
    )
    data = escape(f"[{','.join(texts)}]", quote=False).replace("'", "&#39;")
    return f"{remark_html(summary)}<div id=\"browser\" data-episodes='{data}'></div>"


def _all_episodes(runs: Sequence[Run]) -> pl.DataFrame:
    names = ["episode", "length", "episode_return", "ending", "complete", "ended"]
    tables = [episodes_of(run)[names] for run in runs]
    place = np.repeat(np.arange(len(runs)), list(map(len, tables)))
    envs = pl.Series("env", [run.info.env for run in runs], pl.String).gather(place)
    earned = pl.col("episode_return")
    table = pl.concat(tables, how="vertical_relaxed").with_columns(envs, place=place)
    ending = pl.when(~pl.col("complete") & (pl.col("ending") != "unfinished")).then(pl.lit("incomplete"))
    return table.drop_nulls("episode").with_columns(
        earned=pl.when(earned.is_finite()).then(earned), ending=ending.otherwise("ending")
    )


def _in_order_of_interest(episodes: pl.DataFrame, runs: int) -> pl.DataFrame:
    """The best, the worst and a sample take turns, so that a page with room for few still has some of each."""
    earned, random = pl.when("complete").then("earned"), pl.col("random")
    table = episodes.with_columns(random=np.random.default_rng(0).permutation(len(episodes))).sort(random)
    turns = {}
    for name, is_best in (("best", True), ("worst", False)):
        rank = earned.rank("ordinal", descending=is_best)
        # Of few episodes, the middling ones are neither the best nor the worst.
        most = (earned.count().over("env") // 4).clip(1, EXTREMES)
        turns[name] = pl.when(rank.over("env") <= most).then(rank.over("env") - 1.0)
        if 1 < runs <= MOST_RUNS:
            turns[f"{name} of its run"] = pl.when(rank.over("place") == 1).then(2 + pl.col("place") / 8)
    turns = dict(sorted(turns.items(), key=lambda item: len(item[0])))
    is_rest = pl.all_horizontal(turn.is_null() for turn in turns.values())
    drawn = is_rest.cum_sum()
    turns["sample"] = pl.when(is_rest & (drawn <= SAMPLE)).then(drawn / 2)
    why = pl.coalesce(pl.when(turn.is_not_null()).then(pl.lit(name)) for name, turn in turns.items())
    chosen = table.with_columns(why=why, turn=pl.min_horizontal(turns.values())).drop_nulls("why")
    return chosen.sort("turn", maintain_order=True).with_row_index("rank")


def _within_budget(episodes: pl.DataFrame, runs: Sequence[Run]) -> pl.DataFrame:
    """The first ones, by a guess at their size that is made before any is read."""
    costs = []
    for place, length in episodes.select("place", "length").iter_rows():
        schema = runs[place].steps.collect_schema()
        entries = sum(min(count_entries(schema.get(name)), MOST_ENTRIES) for name in ("state", "action")) + 4
        entries += min(sum(count_entries(schema[name]) for name in further_columns(schema)), MOST_ENTRIES)
        frames = min(FRAME_BYTES, length * count_entries(schema["state"])) if has_pictures(schema) else 0
        costs.append(min(length, MOST_POINTS) * entries * _NUMBER_BYTES + frames)
    return episodes.head(max(int(np.searchsorted(np.cumsum(costs), MOST_BYTES)), 1))


def _contents(run: Run, episodes: pl.DataFrame) -> dict[Any, dict[str, Any]]:
    """What is drawn of each of one run's `episodes`."""
    schema = run.steps.collect_schema()
    further, is_filmed = further_columns(schema), has_pictures(schema)
    steps = run.steps.filter(pl.col("episode").is_in(episodes["episode"].implode()))
    needed = {*COLUMNS, *further, run.info.reward_column} - ({"state"} if is_filmed else set())
    rows = steps.select(name for name in schema if name in needed).collect().sort("episode", "step")
    finals = _final_states(rows, schema.get("state"))
    frames = _frames(steps, rows, finals) if is_filmed else {}
    rows, estimates = _with_estimates(run, rows)
    if not is_filmed and len(finals):
        rows = pl.concat([rows, finals], how="diagonal_relaxed")

    def entries(*names: str) -> list[Entry]:
        return [entry for name in names for entry in numeric_entries(run, rows.lazy(), name)]

    groups = {name: entries(name) for name in ("state", "action")}
    groups["further columns"] = entries(*(name for name in further if name != "advantage"))
    remarks = [
        f"Of the {name}, the first {MOST_ENTRIES} numbers are drawn."
        for name, found in groups.items()
        if len(found) > MOST_ENTRIES
    ]
    states, actions, others = ([[entry] for entry in found[:MOST_ENTRIES]] for found in groups.values())
    rewards = [[entry] for entry in entries("reward")]
    panels = (
        [*states, *actions, *rewards, *estimates, *others]
        if "state" in schema
        else [*others, *actions, *rewards, *estimates]
    )
    worded = [name for name in ("state", "action") if name in rows.columns and not groups[name] and rows[name].count()]
    table = rows.select(
        "episode",
        "step",
        *worded,
        *(entry.value.alias(f"{i}.{j}") for i, panel in enumerate(panels) for j, entry in enumerate(panel)),
    )
    contents, choices, final_steps = {}, choices_of(run), dict(finals["episode", "step"].rows())
    for (episode,), own in table.partition_by("episode", as_dict=True).items():
        own, final = (own[:-1], own[-1]) if episode in final_steps and not is_filmed else (own, own.clear())
        stride = math.ceil(len(own) / MOST_POINTS)
        places = _evenly(len(own), stride)
        lines = [
            [
                _line(entry.name, own[key], final[key], places, is_summed=any(panel is each for each in rewards))
                | ({"choices": choices[entry.name]} if choices.get(entry.name) else {})
                for j, entry in enumerate(panel)
                if own[key := f"{i}.{j}"].count()
            ]
            for i, panel in enumerate(panels)
        ]
        texts = {name: [*own[name][places].to_list(), *final[name].drop_nulls().to_list()] for name in worded}
        thinned = f"One step in {stride:,} is drawn, with the sum of the rewards from there to the next."
        contents[episode] = {
            "steps": own["step"][places].to_list(),
            "final": final_steps.get(episode),
            "panels": [panel for panel in lines if panel],
            "words": {name: [str(value)[:MOST_LETTERS] for value in values] for name, values in texts.items()},
            "frames": frames.get(episode),
            "remarks": remarks + [thinned] * (stride > 1),
        }
    return contents


def _evenly(count: int, stride: int) -> Integers:
    """Every `stride`-th of `count` places, and the last."""
    return np.append(np.arange(0, count - 1, stride), count - 1)


def _line(name: str, column: pl.Series, final: pl.Series, places: Integers, *, is_summed: bool) -> dict[str, Any]:
    """The values at `places`, or the sums from each to the next, and that in the `final` state if there is one."""
    values = _rounded(np.add.reduceat(column.to_numpy(), places) if is_summed else column.to_numpy()[places])
    return {"name": name, "values": values, "final": _rounded(final.to_numpy()) if final.count() else []}


def _final_states(rows: pl.DataFrame, dtype: Any) -> pl.DataFrame:
    """A row after each episode's last, if that has a `final_state`, which is its `state` of type `dtype`."""
    if dtype is not None and "final_state" in rows.columns and rows["final_state"].count():
        last = rows.select("episode", "step", "final_state").filter(pl.col("episode").is_last_distinct())
        # A state that was replaced since, as by its features, has no place for the final one.
        with suppress(pl.exceptions.PolarsError):
            if len(last := last.filter(is_stored(last["final_state"]))):
                return last.select("episode", pl.col("step") + 1, state=_shaped(last["final_state"], dtype))
    return rows["episode", "step"].clear()


def _shaped(final: pl.Series, dtype: Any) -> pl.Series:
    """A `final_state`, whose Arrays are flat Lists, in the type of `state`."""
    if isinstance(dtype, pl.Struct):
        fields = [_shaped(final.struct.field(field.name), field.dtype) for field in dtype.fields]
        return pl.DataFrame(fields).to_struct(final.name)
    if isinstance(dtype, pl.Array) and isinstance(final.dtype, pl.List) and not final.dtype.inner.is_nested():
        final = final.explode().reshape((len(final), *dtype.shape))
    return final.cast(dtype)


def _with_estimates(run: Run, rows: pl.DataFrame) -> tuple[pl.DataFrame, list[list[Entry]]]:
    """The panels of values and of advantages, and `rows` with the columns that they need. Stored advantages win."""
    values, advantages = (numeric_entries(run, rows.lazy(), name)[:4] for name in ("value", "advantage"))
    if values and run.info.reward_column in rows.columns and len(known := with_known_returns(run, rows)):
        gamma, lam = discount(run, None), _DEFAULT_LAM if run.info.lam is None else run.info.lam
        advantage = gae(gamma, lam, reward=run.info.reward_column)
        columns = {"=return": realised_return(run, gamma), "=advantage": advantage}
        rows = rows.join(known.select("episode", "step", **columns), ["episode", "step"], "left", maintain_order="left")
        values.append(Entry(f"return at γ = {gamma:g}", pl.col("=return"), pl.Float64()))
        advantages = advantages or [Entry(f"advantage at λ = {lam:g}", pl.col("=advantage"), pl.Float64())]
    return rows, [values, advantages]


def _rounded(numbers: NDArray[Any]) -> list[float | None]:
    """Whole numbers in full, and the rest to five digits. What is not finite is null."""
    return [
        None if not math.isfinite(x) else int(x) if x % 1 == 0 and abs(x) < 1e15 else float(f"{x:.5g}")
        for x in numbers.tolist()
    ]


def _frames(steps: pl.LazyFrame, rows: pl.DataFrame, finals: pl.DataFrame) -> dict[Any, dict[str, Any]]:
    """The pictures of the episodes in `rows`, to their last and final ones. Only those that can be shown are read."""
    shown = {
        episode: own["step"][_evenly(len(own), math.ceil(len(own) / MOST_FRAMES))]
        for (episode,), own in rows.select("episode", "step").partition_by("episode", as_dict=True).items()
    }
    is_shown = pl.any_horizontal(
        (pl.col("episode") == episode) & pl.col("step").is_in(own.implode()) for episode, own in shown.items()
    )
    states = steps.filter(is_shown).select("episode", "step", "state").collect()
    states, frames = pl.concat([states, finals]) if len(finals) else states, {}
    for episode in shown:
        own = states.filter(episode=episode).sort("step")
        if len(own) and (pictures := as_pictures(own["state"].to_arrow())) is not None:
            frames[episode] = _packed(pictures, own["step"].to_numpy())
    return frames


def _packed(pictures: NDArray[np.uint8], steps: Integers) -> dict[str, Any]:
    """Each frame's difference from the one before, deflated. All but the last are thinned until they fit."""
    shrink = math.ceil(max(pictures.shape[1:3]) / MOST_SIDE)
    pictures = pictures[:, ::shrink, ::shrink]
    if (pictures == pictures[..., :1]).all():
        pictures = pictures[..., :1]
    while True:
        packed = base64.b64encode(zlib.compress(np.diff(pictures, axis=0, prepend=np.uint8(0)).tobytes()))
        if len(packed) <= FRAME_BYTES or len(steps) <= 2:
            return {"shape": pictures.shape[1:], "steps": steps.tolist(), "data": packed.decode()}
        kept = _evenly(len(steps), math.ceil(len(packed) / FRAME_BYTES))
        pictures, steps = pictures[kept], steps[kept]


def _replay_arguments(run: Run, source: Source, reading: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The paths and the flags with which `replay` finds this run and no other."""
    flags = [f"--run={run.info.run}"]
    if run.stored is None:
        # Which of another tool's files make a run, and what it is called, depend on those that are read with them.
        paths = named_paths(source) if run.path else []
        flags += [f"--column={role}={name}" for role, name in (reading.get("columns") or {}).items()]
        flags += [f"--{key.replace('_', '-')}={reading[key]}" for key in ("time_limit", "layout") if reading.get(key)]
    else:
        paths = [part.path for part in run.stored.parts]
        if run.stored.is_own and {path for path in list_files(run.stored.folder) if path.suffix == ".parquet"} == {
            *paths
        }:
            paths, flags = [run.stored.folder], []
    return [f"./{path}" if str(path).startswith("-") else str(path) for path in paths], flags


def _replay_command(run: Run, episode: object, paths: Sequence[str], flags: Sequence[str]) -> str:
    if not paths:
        return f"tj.replay(steps, run={run.info.run!r}, episode={episode!r})"
    return shlex.join(["trajframe", "replay", *paths, "--episode", str(episode), *flags, "--video", "episode.mp4"])
