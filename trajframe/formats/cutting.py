"""Finding the episodes among a raw table's rows: by ids, end flags, start flags, a counter or a time limit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.formats.errors import BrokenSourceEpisode
from trajframe.formats.names import Layout
from trajframe.formats.outline import END_FLAGS, FILE, MARKERS, START, Outline, has_ended
from trajframe.formats.raw import LINE
from trajframe.formats.roles import refusal

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Rules:
    """`place` names a file's line. `first_step` is what the counter starts from.

    A table that `allows_gaps` has the steps table's own keys, and may be null anywhere else, as a stored run may.
    Unless it `knows_heads`, an episode that began before the table did is counted from 1, as a stand-in.
    """

    layout: Layout
    outline: Outline
    label: str
    place: Callable[[int, int], str]
    time_limit: int | None
    first_step: int
    allows_gaps: bool
    knows_heads: bool


@dataclass(frozen=True)
class Cut:
    """Rows in episodes: `order` lists them, and the other arrays follow that order.

    A `closing` row is no step: it holds only the state that its episode ended in.
    """

    order: Integers
    begins: Flags
    closing: Flags
    step: Integers

    def only(self, kept: Flags | Integers) -> "Cut":
        return Cut(self.order[kept], self.begins[kept], self.closing[kept], self.step[kept])


def before(values: NDArray[Any]) -> NDArray[Any]:
    """Each entry's predecessor. The first is given itself."""
    return np.concatenate([values[:1], values[:-1]])


def position(begins: Flags) -> Integers:
    """0, 1, 2, … from each beginning."""
    rows = np.arange(len(begins))
    return rows - np.maximum.accumulate(np.where(begins, rows, 0))


class Cutter:
    """One table's rows, sorted by stream."""

    def __init__(self, rows: pl.DataFrame, rules: Rules) -> None:
        self._rules, self._has = rules, rules.layout.keys()
        keys = rows.select(FILE, LINE, *(name for name in ("step", START) if name in rows.columns)).with_columns(
            row=pl.int_range(pl.len()),
            stream=rules.outline.first_row_of_stream(rows),
            closing=False if rules.allows_gaps else _closing(rows),
            ended=has_ended(rows),
        )
        by = ["stream", FILE, "step", "row"] if self._has >= {"episode", "step"} else ["stream", "row"]
        self._keys = keys.sort(by, nulls_last=True)
        self._closing, self._ended = self._get("closing"), self._get("ended")
        stream, file = self._get("stream"), self._get(FILE)
        self._new_stream, self._new_file = stream != before(stream), file != before(file)
        self._new_stream[:1] = True

    def _get(self, name: str) -> NDArray[Any]:
        return self._keys[name].to_numpy()

    def _place(self, faults: Flags) -> str:
        row = self._first(faults)
        return self._rules.place(self._keys[FILE][row], self._keys[LINE][row])

    def _first(self, faults: Flags) -> int:
        rows = np.flatnonzero(faults)
        return int(rows[np.argmin(self._get("row")[rows])])

    def cut(self) -> Cut:
        counter = self._counter()
        begins = self._new_stream if "episode" in self._has else self._by_markers(counter)
        self._check_closing_rows(begins)
        if counter is None:
            step = position(begins) + self._lacks_head(begins)
        else:
            self._check_counter(counter, begins)
            step = counter - self._rules.first_step
        if self._rules.time_limit and not self._rules.knows_heads:
            step = self._whole_if_at_limit(begins, step)
        self._check_ends(begins, step)
        return Cut(self._get("row"), begins, self._closing, step)

    def _counter(self) -> Integers | None:
        if "step" not in self._has:
            return None
        if (empty := self._keys["step"].is_null().to_numpy() & ~self._closing).any():
            raise refusal(self._place(empty), "step", str(self._rules.layout["step"]), "is empty")
        counter: Integers = self._keys["step"].fill_null(0).to_numpy()
        return np.where(self._closing, before(counter) + 1, counter)

    def _by_markers(self, counter: Integers | None) -> Flags:
        begins: Flags = before(self._ended) | before(self._closing & before(self._ended))
        if counter is not None:
            begins |= counter <= before(counter)
        if "start" in self._has:
            begins |= self._get(START)
        begins &= ~self._closing
        begins |= self._new_stream
        if self._rules.time_limit and self._has & MARKERS <= {"terminated"}:
            begins |= (position(begins) % self._rules.time_limit == 0) & ~self._closing
        return begins

    def _lacks_head(self, begins: Flags) -> Integers:
        """1 on the rows of an episode that began before the table did, so that it does not count as complete."""
        if "start" not in self._has:
            return np.zeros(len(begins), np.int64)
        unflagged = self._new_stream & ~self._get(START)
        return np.asarray(unflagged[begins][np.cumsum(begins) - 1], np.int64)

    def _whole_if_at_limit(self, begins: Flags, step: Integers) -> Integers:
        """An episode that fills the time limit lacks nothing, though its first row is not flagged as one."""
        episode = np.cumsum(begins) - 1
        is_whole = np.bincount(episode, ~self._closing) == self._rules.time_limit
        return np.where(is_whole[episode], position(begins), step)

    def _check_closing_rows(self, begins: Flags) -> None:
        is_last = np.append(begins[1:], True)
        if (misplaced := self._closing & (begins | ~is_last)).any():
            roles = [role for role in ("reward", "action") if role in self._has]
            empty = " and ".join(str(self._rules.layout[role]) for role in roles)
            raise TrajframeError(
                f"{self._place(misplaced)}: {empty} {'are' if len(roles) > 1 else 'is'} empty. Only the line after an "
                "episode's last step may hold a state alone; any other has a state, the action taken in it and the "
                f"reward that followed. Fix the line, or choose another column with --column {roles[0]}=NAME."
            )

    def _check_counter(self, counter: Integers, begins: Flags) -> None:
        name = self._rules.layout["step"]
        if (jumps := ~begins & (counter != before(counter) + 1)).any():
            earlier, later = before(counter)[self._first(jumps)], counter[self._first(jumps)]
            if earlier == later:
                raise BrokenSourceEpisode(
                    "repeated_key",
                    f"this episode already has a row where {name} is {later}",
                    "Delete the repeat; "
                    "or, if environments or seeds share ids, name their column with --column lane=NAME or run=NAME; "
                    "or do without the ids, with --column episode=.",
                    self._place(jumps),
                )
            raise BrokenSourceEpisode(
                "hole",
                f"{name} goes from {earlier} to {later} within an episode",
                "Restore the rows "
                "between; or name the column of parallel environments with --column lane=NAME; "
                f"or, if {name} does not count steps, say so with --column step=.",
                self._place(jumps),
            )
        if "episode" in self._has:
            return
        restarts = begins & ~self._new_stream & ~self._new_file
        if (midway := restarts & (counter != self._rules.first_step)).any():
            raise TrajframeError(
                f"{self._place(midway)}: an episode seems to begin where {name} is {counter[self._first(midway)]}. "
                "If environments are interleaved, name their column with --column lane=NAME or --column episode=NAME. "
                f"If {name} does not count an episode's steps, say so with --column step=."
            )

    def _check_ends(self, begins: Flags, step: Integers) -> None:
        if (late := ~begins & ~self._closing & before(self._ended)).any():
            flags = " or ".join(str(self._rules.layout[role]) for role in END_FLAGS if role in self._has)
            raise BrokenSourceEpisode(
                "step_after_done",
                f"this episode goes on, though {flags} ended it a step before",
                "If the flag marks "
                "first rows, say --column start=NAME; if environments or seeds share ids, --column lane=NAME; "
                "to go by the flags alone, --column episode=.",
                self._place(late),
            )
        limit = self._rules.time_limit or np.iinfo(np.int32).max
        if (over := (step >= limit) & ~self._closing).any():
            raise TrajframeError(
                f"{self._place(over)}: this episode runs past the time limit of {limit:,} steps. "
                "Give the environment's own limit with --time-limit."
            )


def _closing(rows: pl.DataFrame) -> pl.Series:
    empty = [pl.col(name).is_null() for name in ("reward", "action") if name in rows.columns]
    if "state" not in rows.columns or not empty:
        return pl.repeat(False, rows.height, eager=True)
    return rows.select(pl.all_horizontal(pl.col("state").is_not_null(), *empty)).to_series()
