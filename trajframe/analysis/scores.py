"""The scores that `compare` compares: what each run's are, and what they leave out."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from trajframe.analysis.inputs import name_of_check
from trajframe.analysis.progress import count_lanes, episodes_of, last_return, last_shares, progress, timed_episodes
from trajframe.analysis.summary import LATEST_EPISODES
from trajframe.errors import TrajframeError, argument, note, option, short_number, warn
from trajframe.formats.errors import listed
from trajframe.formats.sources import Run
from trajframe.intervals import is_rate
from trajframe.kernels.types import Floats
from trajframe.table.episodes import episodes

_AGGREGATION = re.compile(r"(sum|mean|min|max|first|last)\((.+)\)")
# A rise of this many standard errors is not luck, even in one of thousands of runs.
_SURE_RISE = 5
_MOST_SHARE_INCOMPLETE = 0.05


class Scores(NamedTuple):
    """A run's one score, or one for each episode. `pairs` has what each is paired by, if they are."""

    values: Floats
    pairs: list[object]
    are_rates: bool


def score_runs(
    runs: Sequence[Run],
    score: str | pl.Expr | None,
    at_step: int | None,
    last: int,
    *,
    by_episode: bool,
    pair_column: str | None,
) -> dict[Run, Scores]:
    """The scores of the runs that have any. `score` is None for the return."""
    found, doubts = {}, _Doubts()
    averaging = {"share": last_shares(last), "mean": last_return(last)}
    for run in runs:
        table = episodes_of(run) if score is None and pair_column is None else _scored_episodes(run, score, pair_column)
        rows = table.filter(pl.col("weight") > 0)
        is_logged = not by_episode and (logged := progress(run))["weight"].sum() > episodes_of(run)["weight"].sum()
        if uses_metrics := is_logged and score is None:
            rows = logged
        elif is_logged:
            doubts.unstored.append(run)
        so_far = rows if at_step is None else rows.filter(pl.col("clock") <= at_step)
        if not so_far.height:
            continue
        values = so_far["episode_return"].to_numpy()
        shares, mean = (column.to_numpy() for column in so_far.select(**averaging))
        if not math.isfinite(mean[0]):
            what = "returns" if score is None else "scores"
            raise TrajframeError(f"the {what} of {run.info.run} are not finite. {name_of_check()} finds the place.")
        counted = so_far.filter(shares > 0)
        pairs = counted["pair"].to_list() if pair_column else []
        found[run] = Scores(values[shares > 0] if by_episode else mean[:1], pairs, is_rate(values))
        if not uses_metrics:
            doubts.look_at_episodes(run, table, counted, at_step)
        if by_episode and last == LATEST_EPISODES and not shares.all():
            doubts.beyond_last.append(run)
        # The last episode seldom ends on the run's last step.
        if at_step is not None and (rows["ended"] < 0.9 * at_step).all():
            doubts.short.append(run)
        is_fixed = so_far["is_sample"][0] or pair_column
        if not is_fixed and (end := _end_of_learning(values, values[shares > 0])) is not None:
            doubts.learning.append((run, mean[0], end))

    wanted = f"with a {'return' if score is None else 'score'}" + ("" if at_step is None else f" by step {at_step:,}")
    if not found:
        raise TrajframeError(f"no run has a complete episode {wanted}, so there is nothing to compare.")
    if unscored := [run for run in runs if run not in found]:
        warn(f"left out {_listed(unscored)}, which completed no episode {wanted}.")
    doubts.report(score, at_step, last)
    return found


@dataclass
class _Doubts:
    """The runs whose scores may not be what they seem, gathered so that each cause is reported once."""

    short: list[Run] = field(default_factory=list)
    beyond_last: list[Run] = field(default_factory=list)
    unstored: list[Run] = field(default_factory=list)
    ambiguous: list[Run] = field(default_factory=list)
    stretches: list[Run] = field(default_factory=list)
    incomplete: list[tuple[Run, int, int]] = field(default_factory=list)
    nulls: list[tuple[Run, int, int]] = field(default_factory=list)
    learning: list[tuple[Run, float, float]] = field(default_factory=list)

    def look_at_episodes(self, run: Run, table: pl.DataFrame, counted: pl.DataFrame, at_step: int | None) -> None:
        cut_off, nulls = _left_out(run, table, counted, at_step)
        if cut_off:
            self.incomplete.append((run, cut_off, counted.height))
        if nulls:
            self.nulls.append((run, nulls, counted.height))
        if "is_ambiguous" in counted.columns and counted["is_ambiguous"].any():
            self.ambiguous.append(run)
        if _has_stretches(table, counted):
            self.stretches.append(run)

    def report(self, score: str | pl.Expr | None, at_step: int | None, last: int) -> None:
        if self.short:
            warn(f"{_listed(self.short)} stopped before step {at_step:,}, so the score there is the last one reached.")
        if self.beyond_last:
            names = _listed(self.beyond_last)
            note(f"only the last {last} episodes of {names} count. For more, pass a larger {argument('last')}.")
        if self.unstored:
            warn(f"only some episodes of {_listed(self.unstored)} were stored, and the score is of the last of those.")
        if self.ambiguous:
            warn(
                f"{score} changes within episodes of {_listed(self.ambiguous)}, and the score is its last value in "
                f"each. Say which is meant, as in {option('score', f'max({score})')}, or sum, mean, min, first or last."
            )
        if self.stretches:
            warn(
                f"{_listed(self.stretches)} lacks steps and has episodes that were truncated early, as after tj.trim. "
                "Each stretch is scored as a whole episode. To judge the policy, compare the steps before trimming."
            )
        _warn_of_left_out(self.incomplete, "incomplete episodes", "The complete ones may differ, as by being shorter.")
        _warn_of_left_out(self.nulls, "episodes without a score", "Fill the nulls if they stand for a value.")
        if self.learning:
            example, mean, end = max(self.learning, key=lambda each: abs(each[2] - each[1]))
            warn(
                f"{option('last', last)} spans most of the learning of {_listed([each[0] for each in self.learning])}: "
                f"{example.info.run} scores {short_number(mean)} but ends near {short_number(end)}. "
                f"To compare where the runs ended, pass a smaller {argument('last')}."
            )


def _has_stretches(table: pl.DataFrame, counted: pl.DataFrame) -> bool:
    """Whether steps are missing from the clock, and a counted episode was truncated before any time limit."""
    truncated = counted["length"].to_numpy()[(counted["ending"] == "truncated").to_numpy()]
    if not len(truncated) or table["began"].has_nulls():
        return False
    length, began, ended = (table[name].to_numpy() for name in ("length", "began", "ended"))
    return bool(truncated.min() < length.max() and length.sum() < ended.max() - began.min())


def _scored_episodes(run: Run, score: str | pl.Expr | None, pair_column: str | None) -> pl.DataFrame:
    """The run's `timed_episodes`, with the score in place of `episode_return`, and with each episode's `pair`."""
    columns = run.steps.collect_schema().names()
    aggregations = {} if score is None else _aggregations(run, score, columns)
    if pair_column is not None:
        if pair_column not in columns:
            raise TrajframeError(f"{run.info.run} has no column {pair_column!r} to pair its episodes by.")
        if (kind := run.steps.collect_schema()[pair_column]).is_nested():
            raise TrajframeError(f"episodes are paired by a number or a text, and {pair_column!r} holds {kind}.")
        aggregations["pair"] = pl.col(pair_column).drop_nulls().unique()
    try:
        table = timed_episodes(run.steps, **aggregations).collect()
        if score is not None and "score" not in aggregations:
            table = table.with_columns(score=score)
    except pl.exceptions.PolarsError as error:
        raise TrajframeError(f"cannot score the episodes of {run.info.run}: {str(error).splitlines()[0]}") from error
    if pair_column is not None:
        if (table["pair"].list.len() > 1).any():
            raise TrajframeError(
                f"{pair_column!r} changes within an episode of {run.info.run}, so it cannot pair them."
            )
        table = table.with_columns(pl.col("pair").list.first())
    if score is None:
        return table
    if not ((kind := table["score"].dtype).is_numeric() or kind in (pl.Boolean, pl.Null)):
        raise TrajframeError(
            f"{argument('score')} must give one number or flag for each episode, as "
            f"{option('score', 'max(success)')} does, and it gives {kind}."
        )
    is_scored = pl.col("complete") & pl.col("score").is_not_null()
    return table.with_columns(episode_return=pl.col("score").cast(pl.Float64), weight=is_scored.cast(pl.Int64))


def _aggregations(run: Run, score: str | pl.Expr, columns: list[str]) -> dict[str, pl.Expr]:
    """`score` over an episode's rows. There is none if it is made of the columns of `tj.episodes`."""
    of_episodes = episodes(run.steps).collect_schema().names()
    if isinstance(score, pl.Expr):
        needed = set(score.meta.root_names())
        return {} if needed - set(columns) and needed <= set(of_episodes) else {"score": score}
    if score in columns:
        value = pl.col(score).drop_nulls()
        if not ((kind := run.steps.collect_schema()[score]).is_numeric() or kind == pl.Boolean):
            return {"score": value.last()}
        return {"score": value.last(), "is_ambiguous": ((value != value.last()) & value.cast(pl.Boolean)).any()}
    if score in of_episodes:
        return {}
    if (match := _AGGREGATION.fullmatch(score)) and match[2] in columns:
        value = pl.col(match[2]).drop_nulls()
        return {"score": pl.when(value.len() > 0).then(getattr(value, match[1])())}
    raise TrajframeError(
        f"{run.info.run} has no column {match[2] if match else score!r} to score. There are: length, episode_return, "
        f"{', '.join(columns)}. For one over an episode's rows, write sum(NAME), or mean, min, max, first or last."
    )


def _left_out(run: Run, table: pl.DataFrame, counted: pl.DataFrame, at_step: int | None) -> tuple[int, int]:
    """How many episodes among the `counted` ones are incomplete, if enough to matter, and how many have no score.

    A run stops with an episode open in each lane. Those matter only if they outnumber its complete episodes.
    """
    if table["weight"].min():
        return 0, 0
    has_clock = not table["began"].has_nulls()
    stated = run.info.settings.get("lanes")
    lanes = stated if isinstance(stated, int) else table.select(count_lanes()).item() if has_clock else 1
    is_open = pl.col("ended") > pl.col("ended").max() - 2 * lanes
    table = table.with_columns(is_open=is_open).filter(pl.col("clock") <= (at_step or math.inf))
    is_recent = pl.col("clock") >= (counted["clock"][0] if counted.height < table["weight"].sum() else 0)
    nulls = table.filter(is_recent, "complete", weight=0).height
    # Without a clock, the lanes' open episodes cannot be told from others, so they are set against the whole run.
    window = table.filter(is_recent) if has_clock else table
    cut_off = window.filter(complete=False)
    are_many = (~cut_off["is_open"]).sum() > _MOST_SHARE_INCOMPLETE * window.height
    return cut_off.height if are_many or cut_off.height > table["complete"].sum() else 0, nulls


def _warn_of_left_out(found: Sequence[tuple[Run, int, int]], what: str, advice: str) -> None:
    if found:
        run, left_out, counted = max(found, key=lambda each: each[1] / each[2])
        warn(
            f"the score of {_listed([each[0] for each in found])} leaves out {what}: "
            f"{run.info.run} has {left_out:,} of those, beside {counted:,} that count. {advice}"
        )


def _end_of_learning(returns: Floats, counted: Floats) -> float | None:
    """The last few returns' mean, if that is not the score, and most of the run's change came among the `counted`."""
    if (third := len(counted) // 3) < 3:
        return None
    opening, closing, start = counted[:third], counted[-third:], returns[: max(len(returns) // 10, 3)].mean()
    # Neighbours' differences measure the noise without the trend.
    noise = math.sqrt(np.square(np.diff(counted)).mean() / third)
    rise, end = abs(closing.mean() - opening.mean()), float(counted[-max(len(counted) // 20, 3) :].mean())
    is_learning = rise > _SURE_RISE * noise and rise > abs(closing.mean() - start) / 2
    return end if is_learning and not math.isclose(end, counted.mean(), rel_tol=0.02, abs_tol=rise / 10) else None


def _listed(runs: Sequence[Run]) -> str:
    return listed((run.info.run for run in runs), 3)
