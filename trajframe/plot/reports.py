"""The report: what its sections are, and how each stays small however many runs there are."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import Any, Literal

import polars as pl
from altair.utils.schemapi import debug_mode

from trajframe.analysis.check.linter import check
from trajframe.analysis.comparison import compare
from trajframe.analysis.curves import run_curves
from trajframe.analysis.inputs import MOST_STEPS, Opened
from trajframe.analysis.progress import label_keys
from trajframe.analysis.summary import describe
from trajframe.analysis.tables import are_numbers, readable
from trajframe.errors import TrajframeError, TrajframeNote, TrajframeWarning, counted, option, short_number
from trajframe.formats.sources import Run
from trajframe.plot import timeline
from trajframe.plot.browser import browser_html
from trajframe.plot.curves import learning_curve
from trajframe.plot.distributions import IQM_MEANS, return_distribution, value_vs_return
from trajframe.plot.metrics import diagnostics
from trajframe.plot.page import chart_html, frame_html, heading_html, page, remark_html, table_html, terms_html
from trajframe.plot.scores import fixed_runs, scores_chart
from trajframe.plot.states import has_pictures, visitation
from trajframe.plot.style import Chart, NothingToDraw, Series, gather
from trajframe.store.parts import Names
from trajframe.table.boundaries import Table

HEADINGS = {
    "learning-curve": "Learning curves",
    "diagnostics": "Training diagnostics",
    "returns": "Distribution of returns",
    "value": "Value against realised return",
    "visitation": "State visitation",
    "episode": "One episode",
}
# How many runs each chart of a report draws. The learning curves and the tables have them all.
_MOST_RUNS = {"diagnostics": 48, "returns": 48, "value": 12, "visitation": 48}
_MOST_PANELS = 12
_POINTS, _CURVE_POINTS = 60, 20_000
_MOST_FINDINGS = 500
_MOST_SCORES = 100
_ENDINGS = {
    "terminated, truncated": "episodes that the task ended, and that a time limit ended.",
    "unfinished, incomplete": "episodes with no end, and all that lack a step. Lengths and returns omit these.",
}
_ESTIMATES = {
    "IQM": f"{IQM_MEANS}. A few outliers move it less than they move the mean.",
    "P(improvement)": "the chance that a score of this group is above one of the baseline, with a tie counted as half. "
    "At 0.5 neither is better.",
    "[low, high]": "a 95% confidence interval. One over runs needs several runs in a group. If one is missing for "
    "another reason, a note gives it.",
}


def draw_chart(
    name: str, source: Table | Opened, by: str | Sequence[str], episode: int | None, metrics: Names, **options: Any
) -> Chart:
    """One of `HEADINGS`. `options` go to its function."""
    if name == "episode":
        return timeline.episode(source, episode=episode, **options)
    if name == "value":
        return value_vs_return(source, **options)
    if name == "diagnostics":
        return diagnostics(source, by=by, metrics=metrics, **options)
    others: dict[str, Callable[..., Chart]] = {"returns": return_distribution, "visitation": visitation}
    return others.get(name, learning_curve)(source, by=by, **options)


@dataclass(frozen=True)
class Report:
    """`given` is what the user gave, and `source` its runs. The rest are the arguments of `tj.plot.report`."""

    given: Table | Opened
    source: Opened
    by: str | Sequence[str]
    run: Names
    env: Names
    episode: int | None
    metrics: Names
    last: int
    size: Mapping[str, int | None]
    reading: Mapping[str, Any]

    @cached_property
    def _series(self) -> Series:
        return Series.of(self.source, self.by, self.run, self.env)

    @cached_property
    def _fixed(self) -> set[Run]:
        return set(fixed_runs(self._series.runs))

    def html(self) -> str:
        runs = self._series.runs
        title = f"trajframe report: {runs[0].info.run if len(runs) == 1 else f'{len(runs):,} runs'}"
        return page(title, self._sections())

    def _sections(self) -> dict[str, str]:
        sections = {
            "Runs": _section("Runs", self._runs),
            "Comparison": _section("Comparison", self._comparison, is_quiet=True),
            "Findings": _section("Findings", self._findings, is_quiet=True),
            "Episodes": _section("Episodes", lambda: browser_html(self._series, self.source.source, self.reading)),
        }
        charts = {
            title: _section(title, partial(self._chart, name), is_titled=True) for name, title in HEADINGS.items()
        }
        return sections | charts

    def _runs(self) -> str:
        table = describe(self.source, run=self.run, env=self.env)
        terms = {"iqm return": f"{IQM_MEANS}.", "last 100 return": self._last_returns(table)}
        return frame_html(table) + terms_html(_ENDINGS | terms)

    def _last_returns(self, table: pl.DataFrame) -> str:
        """What the column means, with the shortest learning run as an example of how its curve can end elsewhere."""
        meaning = "the mean of a run's last 100 stored episodes, or of all if one policy made them side by side."
        learning = {run.info.run: run for run in self._series.runs if run not in self._fixed}
        scored = table.filter(pl.col("run").is_in(list(learning)), pl.col("last_100_return").is_finite())
        for row in scored.bottom_k(1, by="episodes").iter_rows(named=True):
            for curve in run_curves([learning[row["run"]]], _POINTS).values():
                meaning += (
                    " A learning curve's last point is of the latest episodes only, so the two differ if the run "
                    f"learned during those 100, as a short run does. {row['run']} has "
                    f"{counted(row['episodes'] - row['incomplete'], 'complete episode')} here: the table gives "
                    f"{short_number(row['last_100_return'])}, and its curve ends at {short_number(curve[-1, -1])}."
                )
        return meaning

    def _comparison(self) -> str:
        """A table over runs, and one over episodes for the fixed policies, unless the first gives every interval."""
        runs, keys = self._series.runs, label_keys(self.by)
        fixed = [(run, name) for run, name in self._series.named() if run in self._fixed]
        can_list = 0 < len(fixed) <= _MOST_SCORES
        tables = {}
        if not (can_list and len({(run.info.env, name) for run, name in fixed}) == len(runs)):
            of_runs = (
                f"A run's score is the mean return of its last {self.last:,} episodes, or of all if it was collected."
            )
            tables[of_runs] = self._compare(runs, keys, "run", self.last)
        if can_list and (not tables or any(table["mean_low"].has_nulls() for table in tables.values())):
            of_episodes = "Each of these runs is of one fixed policy, so its episodes' returns are the scores."
            apart = ["run"] if tables else keys
            tables[of_episodes] = self._compare([run for run, _ in fixed], apart, "episode", MOST_STEPS)
        html = "".join(
            remark_html(of) + table_html(readable(table), are_numbers(table)) for of, table in tables.items()
        )
        html += terms_html(_ESTIMATES)
        if fixed and len(scores := [*tables.values()][-1]) <= _MOST_SCORES:
            html += _chart_html(partial(scores_chart, scores, fixed[0][0].info.env, **self.size), level=3)
        return html

    def _compare(self, runs: list[Run], keys: list[str], unit: Literal["run", "episode"], last: int) -> pl.DataFrame:
        by = ["env", *keys] if len({run.info.env for run in runs}) > 1 else keys
        # That note's advice is for `compare`, and the terms say the same. `_section` undoes this.
        warnings.filterwarnings("ignore", "an interval needs several runs")
        try:
            return compare(Opened([], runs), by=by, unit=unit, last=last)
        except TrajframeError as error:
            raise NothingToDraw(str(error)) from error

    def _findings(self) -> str:
        runs, names = self._series.runs, [run.info.run for run in self._series.runs]
        if isinstance(self.given, Table):
            found = check(self.given)
        elif len(runs) < len(self.source.runs) and all(run.stored for run in runs):
            found = check(list(dict.fromkeys(part.path for run in runs if run.stored for part in run.stored.parts)))
        else:
            found = check(self.given.source, **self.reading)
        found = found.filter(pl.col("run").is_null() | pl.col("run").is_in(names))
        if found.is_empty():
            return remark_html(f"`trajframe check` finds nothing wrong in {counted(len(runs), 'run')}.")
        shown = f", of which the {_MOST_FINDINGS} gravest are here" if len(found) > _MOST_FINDINGS else ""
        summary = remark_html(f"`trajframe check` has {counted(len(found), 'finding')}{shown}.")
        return summary + frame_html(found.drop("file").head(_MOST_FINDINGS))

    def _chart(self, name: str) -> str:
        runs, options = self._series.runs, dict(self.size)
        shown = self._spread(_MOST_RUNS.get(name, len(runs)), _MOST_PANELS if name == "visitation" else len(runs))
        if name == "visitation" and not (
            shown := [run for run in shown if not has_pictures(run.steps.collect_schema())]
        ):
            raise NothingToDraw("the states are images. The episodes above have their frames.")
        if name == "learning-curve":
            if not (shown := [run for run in runs if run not in self._fixed]):
                raise NothingToDraw("no run learns. Each is of a fixed policy, and the comparison has its score.")
            options["points"] = max(min(_POINTS, _CURVE_POINTS // len(set(self._series.names))), 2)
        chosen = {"run": self.run} if len(shown) == len(runs) else {"run": [run.info.run for run in shown]}
        drawn = _chart_html(
            partial(
                draw_chart, name, self.source, self.by, self.episode, self.metrics, env=self.env, **chosen, **options
            )
        )
        others = (
            "The others are of fixed policies" if name == "learning-curve" else f"To draw others, pass {option('run')}"
        )
        remark = f"This chart is of {len(shown):,} of the {len(runs):,} runs. {others}."
        return drawn + (remark_html(remark) if len(shown) < len(runs) else "")

    def _spread(self, most_runs: int, most_groups: int) -> list[Run]:
        """Some of the runs, taken in turn from each environment and from each of its groups."""
        envs = gather(self._series.named(), lambda pair: str(pair[0].info.env)).values()
        groups = _in_turn([list(gather(own, lambda pair: pair[1]).values()) for own in envs])[:most_groups]
        return [run for run, _ in _in_turn(groups)[:most_runs]]


def _chart_html(make: Callable[[], Chart], level: int = 2) -> str:
    # Altair would check each part of a chart against Vega-Lite's schema, which takes longer than all the rest.
    with debug_mode(False):
        return chart_html(make().to_dict(validate=False), level)


def _in_turn(lists: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for item in chain(*zip_longest(*lists)) if item is not None]


def _section(heading: str, make: Callable[[], str], *, is_titled: bool = False, is_quiet: bool = False) -> str:
    """A section with its warnings beneath it, since the page's reader may never see the terminal.

    One that `is_quiet` is about the data's doubts already, and tells them only there.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrajframeNote)
        warnings.simplefilter("always", TrajframeWarning)
        try:
            content = ("" if is_titled else heading_html(heading)) + make()
        except NothingToDraw as reason:
            content = heading_html(heading) + remark_html(f"Not drawn: {reason}")
    distinct = {str(warning.message): warning for warning in caught}
    ours = [text for text, warning in distinct.items() if warning.category in (TrajframeNote, TrajframeWarning)]
    for text, warning in distinct.items():
        if not (is_quiet and text in ours):
            warnings.warn(warning.message, stacklevel=4)
    return content + "".join(remark_html(f"Note: {message}") for message in ours[:20])
