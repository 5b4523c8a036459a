"""The report's episode browser: which episodes it holds, and what it is given of each. `browser.js` draws them."""

import base64
import json
import math
import shlex
import zlib
from collections.abc import Mapping, Sequence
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
from trajframe.plot.distributions import discount, realised_return, with_known_returns
from trajframe.plot.page import remark_html
from trajframe.plot.states import numeric_entries
from trajframe.plot.style import NothingToDraw, Series
from trajframe.table.images import as_pictures

EXTREMES, SAMPLE = 10, 60
# Each run's own best and worst are held too, if the runs are as few as this.
MOST_RUNS = 40
MOST_BYTES = 6 * 2**20
MOST_POINTS, MOST_ENTRIES, MOST_LETTERS = 1000, 24, 300
MOST_FRAMES, MOST_SIDE, FRAME_BYTES = 300, 256, 200_000
_NUMBER_BYTES = 7
_DEFAULT_LAM = 0.95


def browser_html(series: Series, reading: Mapping[str, Any]) -> str:
    """`reading` has the options with which the source was opened, which a `replay` command needs too."""
    everything = _all_episodes(series.runs)
    if everything.is_empty():
        raise NothingToDraw("no run has stored an episode.")
    wanted, held = _within_budget(_in_order_of_interest(everything, len(series.runs)), series.runs), []
    for (place,), own in wanted.group_by("place", maintain_order=True):
        run = series.runs[place]
        labels = {"run": str(run.info.run), "group": series.names[place], "env": run.info.env}
        contents = _contents(run, own)
        for row in own.iter_rows(named=True):
            facts = {name: row[name] for name in ("rank", "episode", "length", "ending", "why", "ended")}
            command = _replay_command(run, row["episode"], reading)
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
        frames = min(FRAME_BYTES, length * count_entries(schema["state"])) if has_pictures(schema) else 0
        costs.append(min(length, MOST_POINTS) * entries * _NUMBER_BYTES + frames)
    return episodes.head(max(int(np.searchsorted(np.cumsum(costs), MOST_BYTES)), 1))


def has_pictures(schema: pl.Schema) -> bool:
    return (
        count_entries(schema.get("state")) >= 64
        and as_pictures(pl.Series([], dtype=schema["state"]).to_arrow()) is not None
    )


def _contents(run: Run, episodes: pl.DataFrame) -> dict[Any, dict[str, Any]]:
    """What is drawn of each of one run's `episodes`."""
    steps = run.steps.filter(pl.col("episode").is_in(episodes["episode"].implode()))
    frames = _frames(steps, episodes) if has_pictures(steps.collect_schema()) else {}
    rows = steps.drop("final_state", *(["state"] if frames else []), strict=False).collect().sort("episode", "step")
    rows, estimates = _with_estimates(run, rows)
    groups = {name: numeric_entries(run, rows.lazy(), name) for name in ("state", "action")}
    remarks = [
        f"Of the {name}, the first {MOST_ENTRIES} numbers are drawn."
        for name, entries in groups.items()
        if len(entries) > MOST_ENTRIES
    ]
    panels = [[entry] for entries in groups.values() for entry in entries[:MOST_ENTRIES]]
    panels += [[entry] for entry in numeric_entries(run, rows.lazy(), "reward")] + estimates
    worded = [name for name in ("state", "action") if name in rows.columns and not groups[name] and rows[name].count()]
    table = rows.select(
        "episode",
        "step",
        *worded,
        *(entry.value.alias(f"{i}.{j}") for i, panel in enumerate(panels) for j, entry in enumerate(panel)),
    )
    contents = {}
    for (episode,), own in table.partition_by("episode", as_dict=True).items():
        stride = math.ceil(len(own) / MOST_POINTS)
        shown = own[np.unique(np.append(np.arange(0, len(own), stride), len(own) - 1))]
        lines = [
            [
                {"name": entry.name, "values": _rounded(column.to_numpy())}
                for j, entry in enumerate(panel)
                if (column := shown[f"{i}.{j}"]).count()
            ]
            for i, panel in enumerate(panels)
        ]
        contents[episode] = {
            "steps": shown["step"].to_list(),
            "panels": [panel for panel in lines if panel],
            "words": {name: [str(value)[:MOST_LETTERS] for value in shown[name].to_list()] for name in worded},
            "frames": frames.get(episode),
            "remarks": remarks + ([f"One step in {stride:,} is drawn."] if stride > 1 else []),
        }
    return contents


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


def _frames(steps: pl.LazyFrame, episodes: pl.DataFrame) -> dict[Any, dict[str, Any]]:
    """Only the frames that can be shown are ever held in memory."""
    strides = {
        episode: math.ceil(length / MOST_FRAMES) for episode, length in episodes.select("episode", "length").rows()
    }
    is_shown = pl.any_horizontal((pl.col("episode") == each) & (pl.col("step") % n == 0) for each, n in strides.items())
    rows = steps.filter(is_shown).select("episode", "step", "state").collect()
    frames = {}
    for episode in strides:
        own = rows.filter(episode=episode).sort("step")
        if len(own) and (pictures := as_pictures(own["state"].to_arrow())) is not None:
            frames[episode] = _packed(pictures, own["step"].to_list())
    return frames


def _packed(pictures: NDArray[np.uint8], steps: list[int]) -> dict[str, Any]:
    """Each frame's difference from the one before, deflated. Frames are dropped evenly until they fit."""
    shrink = math.ceil(max(pictures.shape[1:3]) / MOST_SIDE)
    pictures = pictures[:, ::shrink, ::shrink]
    if (pictures == pictures[..., :1]).all():
        pictures = pictures[..., :1]
    while True:
        packed = base64.b64encode(zlib.compress(np.diff(pictures, axis=0, prepend=np.uint8(0)).tobytes()))
        if len(packed) <= FRAME_BYTES or len(steps) == 1:
            return {"shape": pictures.shape[1:], "steps": steps, "data": packed.decode()}
        stride = math.ceil(len(packed) / FRAME_BYTES)
        pictures, steps = pictures[::stride], steps[::stride]


def _replay_command(run: Run, episode: object, reading: Mapping[str, Any]) -> str:
    if run.path is None:
        return f"tj.replay(steps, run={run.info.run!r}, episode={episode!r})"
    path = str(run.path)
    words = ["trajframe", "replay", f"./{path}" if path.startswith("-") else path, "--episode", str(episode)]
    if run.stored is None or not run.stored.is_own:
        words.append(f"--run={run.info.run}")
        words += [f"--column={role}={name}" for role, name in (reading["columns"] or {}).items()]
        words += [f"--{name.replace('_', '-')}={reading[name]}" for name in ("time_limit", "layout") if reading[name]]
    return shlex.join([*words, "--video", "episode.mp4"])
