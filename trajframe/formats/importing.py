"""Raw tables as steps, in bounded memory: survey the columns, outline the episodes, then cut them out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pyarrow as pa

from trajframe.errors import TrajframeError
from trajframe.formats import limits
from trajframe.formats.assumptions import tell_of_episodes, tell_of_layout
from trajframe.formats.cutting import Cut, Cutter, Flags, Rules, before
from trajframe.formats.endings import PROB, as_rows_of_steps
from trajframe.formats.names import ColumnNames, Layout, match_columns, role_of
from trajframe.formats.outline import END_FLAGS, FILE, LANE, MARKERS, START, Outline, outline
from trajframe.formats.raw import LINE, NotSteps, RawTable, listed
from trajframe.formats.roles import Roles, riding_name
from trajframe.formats.survey import Survey, survey_table
from trajframe.table import arrow
from trajframe.table.schema import KEY, with_all_columns


@dataclass(frozen=True)
class Surveyed:
    table: RawTable
    survey: Survey
    layout: Layout


def survey(table: RawTable, chosen: ColumnNames) -> Surveyed:
    """Find what each column is. Raises NotSteps if the table has neither rewards nor states with actions."""
    given = {name for names in chosen.values() for name in ([names] if isinstance(names, str) else names or ())}
    found = survey_table(table, wanted=given)
    if not found.rows:
        raise NotSteps(f"{table.label} has no rows.")
    if list(found.names)[:3] == ["r", "l", "t"] and "reward" not in chosen:
        raise NotSteps(
            f"{table.label} is a Stable-Baselines3 monitor file, which has a line for each episode and no steps. "
            "Record steps with tj.Recorder or tj.SB3Recorder."
        )
    numeric = [name for name in found.types if found.dtype(name).is_numeric()]
    layout = match_columns(list(found.types), chosen, table.label, numeric=numeric)
    if "step" in layout and "step" not in chosen and str(layout["step"]) == "t" and "t" in found.fractional:
        del layout["step"]  # seconds
    if "reward" not in layout and not layout.keys() >= {"state", "action"} and not layout.keys() >= set(KEY):
        raise NotSteps(
            f"{table.label} has no column of rewards that trajframe knows by name. "
            f"Name it with --column reward=NAME; those with values are: {listed(found.types)}."
        )
    return Surveyed(table, found, layout)


class Importer:
    """Tables of one layout as the steps of one run, or of the runs that their `run` column names."""

    def __init__(self, tables: Sequence[Surveyed], *, name: str, label: str, time_limit: int | None) -> None:
        self._tables, self._name, self._has_told = [each.table for each in tables], name, False
        merged = Survey()
        for each in tables:
            merged.merge(each.survey, each.table.label)
        layout, exact = dict(tables[0].layout), self._tables[0].exact
        self._roles = Roles(layout, merged, exact)
        is_own = exact or all(str(layout.get(name)) == name for name in (*KEY, *END_FLAGS))
        is_counted = is_own or self._tables[0].is_buffer
        shape, clock = self._outline(), None
        if shape.is_clock and not is_counted:
            clock = layout.pop("step")
            layout |= {} if layout.keys() & {"global_step", "lane"} else {"global_step": clock}
            shape = self._outline()
        _require_episodes(layout, shape, merged, label, has_edges=time_limit is not None or len(tables) > 1)
        self.envs = shape.envs
        first_step = int(shape.lowest_step == 1 and not is_counted)
        knows_heads = "step" in layout and not self._tables[0].is_buffer
        self._rules = Rules(layout, shape, label, self._place, time_limit, first_step, is_own, knows_heads)
        self._riders = {name: riding_name(name, merged.types) for name in self._roles.riders()}
        passed_over = [name for name in self._riders if role_of(name) in layout.keys() - {"lane", "prob", "env"}]
        tell_of_layout(self._rules, clock=clock, passed_over=passed_over, files=len(tables))

    def _place(self, file: int, line: int) -> str:
        return self._tables[file].place(line)

    def _outline(self) -> Outline:
        roles = [role for role in ("run", "env", "lane", *MARKERS) if role in self._roles.layout]
        return outline(self._chunks(roles, {}), roles, files_continue=self._tables[0].continues)

    def _chunks(self, roles: Iterable[str], riders: dict[str, str]) -> Iterator[pl.DataFrame]:
        for file, table in enumerate(self._tables):
            for raw in (chunk for chunk in table.chunks() if chunk.height):
                columns = [self._roles.column(role, raw, table) for role in roles]
                columns += [self._roles.survey.column(raw, name).alias(alias) for name, alias in riders.items()]
                run = {} if "run" in self._roles.layout else {"run": pl.lit(self._name)}
                yield pl.DataFrame([raw[LINE], *columns]).with_columns(pl.lit(file).alias(FILE), **run)

    def batches(self) -> Iterator[pa.Table]:
        """Whole episodes with all the format's columns, in the order in which they began."""
        tally: Counter[str] = Counter()
        numbered: Counter[str] = Counter()
        for rows, cut in self._cuts():
            steps = as_rows_of_steps(rows, cut, self._rules, tally)
            yield self._in_format(steps, self._episode_numbers(rows, cut, numbered))
        if not self._has_told:
            self._has_told = True
            tell_of_episodes(self._rules, tally)

    def _cuts(self) -> Iterator[tuple[pl.DataFrame, Cut]]:
        """Rows are held until their episode, and every one that began before it, can have no more."""
        held: list[pl.DataFrame] = []
        new_bytes = held_bytes = 0.0
        last_chunk = self._rules.outline.streams["last_chunk"].max()
        for index, chunk in enumerate(self._chunks(self._roles.layout, self._riders)):
            held.append(chunk)
            new_bytes += chunk.estimated_size()
            if new_bytes < max(held_bytes, limits.CHUNK_BYTES) and index != last_chunk:
                continue
            rows = pl.concat(held, how="vertical_relaxed", rechunk=True)
            is_open = self._may_go_on(rows, index)
            if "episode" in self._rules.layout and is_open.any():
                # Which rows are to come is known by id, and those that are here may still have gaps between them.
                waits = self._rules.outline.first_row_of_stream(rows) >= int(np.argmax(is_open))
                rows, rest = rows.filter(~waits), rows.filter(waits)
                cut = self._sorted(rows, Cutter(rows, self._rules).cut()) if rows.height else None
            else:
                cut, rest = _finished(self._sorted(rows, Cutter(rows, self._rules).cut()), rows, is_open)
            if cut is not None and len(cut.order):
                yield rows, cut
            held, held_bytes, new_bytes = [rest], rest.estimated_size(), 0

    def _may_go_on(self, rows: pl.DataFrame, index: int) -> Flags:
        """True on the latest row of each stream that has more to come; with ids, on all of its rows."""
        shape = self._rules.outline
        joined = rows.select(shape.keys).join(
            shape.streams, on=shape.keys, how="left", nulls_equal=True, maintain_order="left"
        )
        is_latest = pl.lit(True) if "episode" in shape.keys else pl.struct(shape.keys).is_last_distinct()
        return joined.select((pl.col("last_chunk") > index) & is_latest).to_series().to_numpy()

    def _sorted(self, rows: pl.DataFrame, cut: Cut) -> Cut:
        """Episodes by their first rows; in a shuffled table, where those mean nothing, by id."""
        starts = np.flatnonzero(cut.begins)
        place = np.minimum.reduceat(cut.order, starts)
        if self._rules.outline.keeps_ids and (cut.order < before(cut.order))[~cut.begins].any():
            place = rows.select(pl.struct("run", "episode").rank("dense")).to_series().to_numpy()[place]
        return cut.only(np.argsort(place[np.cumsum(cut.begins) - 1], kind="stable"))

    def _episode_numbers(self, rows: pl.DataFrame, cut: Cut, numbered: Counter[str]) -> pa.Array | None:
        if self._rules.outline.keeps_ids:
            return None
        runs = rows.select("run")[cut.order[cut.begins]]
        given = pl.col("run").replace_strict(numbered, default=0, return_dtype=pl.Int64)
        numbers = runs.select(given + pl.int_range(pl.len()).over("run")).to_series().to_numpy()
        numbered.update(dict(runs["run"].value_counts().rows()))
        return arrow.from_numpy(numbers[np.cumsum(cut.begins) - 1][~cut.closing])

    def _in_format(self, steps: pa.Table, numbers: pa.Array | None) -> pa.Table:
        if numbers is not None:
            if "episode" in steps.column_names:
                own_name = riding_name(str(self._rules.layout["episode"]), self._roles.survey.types)
                steps = steps.rename_columns({"episode": own_name})
            steps = steps.append_column("episode", numbers)
        steps = steps.drop_columns([name for name in (LINE, FILE, LANE, START, PROB) if name in steps.column_names])
        return with_all_columns(steps, run="", env=None).set_column(0, "run", steps["run"].cast(pa.string()))


def _require_episodes(layout: Layout, shape: Outline, found: Survey, label: str, *, has_edges: bool) -> None:
    """`has_edges` says that a time limit or the ends of files would part episodes where no column does."""
    if not layout.keys() & MARKERS and not has_edges:
        raise TrajframeError(
            f"{label}: nothing says where episodes end. Name a column with --column done=NAME (or episode=, start= "
            f"or step=), or give their length with --time-limit N. The columns are: {listed(found.types)}."
        )
    is_bare = layout.keys() <= {"run", "episode", "step", "global_step", "reward"}
    if is_bare and "episode" in layout and shape.streams.height == found.rows > 2:
        raise TrajframeError(
            f"{label} has one row for each {layout['episode']} and no states or actions: it lists episodes, not "
            "steps. Read it with polars; tj.Recorder stores steps."
        )


def _finished(cut: Cut, rows: pl.DataFrame, is_open: Flags) -> tuple[Cut, pl.DataFrame]:
    """The episodes before the first that holds an open row, and the rows of the others."""
    episode = np.cumsum(cut.begins)
    waits = episode >= episode[is_open[cut.order]].min(initial=len(episode) + 1)
    return cut.only(~waits), rows[np.sort(cut.order[waits])]


class Cache:
    """Keeps the chunks of small tables between passes, within one budget."""

    def __init__(self, budget: int = 8 * limits.CHUNK_BYTES) -> None:
        self._room = float(budget)

    def __call__(self, table: RawTable) -> RawTable:
        kept: list[list[pl.DataFrame]] = []

        def chunks() -> Iterator[pl.DataFrame]:
            if kept:
                yield from kept[0]
                return
            seen: list[pl.DataFrame] = []
            size = 0.0
            for chunk in table.chunks():
                size += chunk.estimated_size()
                seen.append(chunk)
                if size > self._room:
                    seen.clear()
                yield chunk
            if size <= self._room:
                self._room -= size
                kept.append(seen)

        return replace(table, chunks=chunks)
