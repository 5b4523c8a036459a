"""What the values at episodes' edges show: whether each episode has a row that is no step, and which."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from trajframe.errors import counted, option, warn
from trajframe.formats.assembly.cutting import Conventions
from trajframe.formats.errors import SourceError, column_option
from trajframe.formats.layouts.conventions import EXTRA_ROWS, FINAL_LAST, LATE_REWARDS, RESET_FIRST, ExtraRow, is_blank
from trajframe.table.flags import ends_episode

# A value that marks fillers may turn up by chance on this share of the other rows.
_RARE = 0.01


class Verdict(NamedTuple):
    convention: ExtraRow
    episodes: int
    is_clear: bool

    def __str__(self) -> str:
        return f"in {counted(self.episodes, 'episode')}, zeros or empty cells suggest that {self.convention.meaning}"


def is_continuous(actions: pl.Series) -> bool:
    """Whether they hold floats at any depth. A policy seldom chooses exactly 0 among those."""
    return "Float" in str(actions.dtype)


class Fillers:
    """Counts the blank actions and rewards on episodes' "first", "last" and "middle" rows."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, ...]]()
        self._roles: list[str] = []
        self._is_continuous = False

    def add(self, rows: pl.DataFrame, first: pl.Expr, last: pl.Expr) -> None:
        self._roles = [role for role in ("action", "reward") if role in rows.columns]
        self._is_continuous |= "action" in self._roles and is_continuous(rows["action"])
        for edge in rows.select(first=first, last=last, middle=~first & ~last):
            self._counts[edge.name,] += int(edge.sum())
            for cells in rows.select(self._roles).filter(edge):
                self._counts[edge.name, "null"] += cells.null_count()
                self._counts[edge.name, cells.name] += int(is_blank(cells).sum())
                self._counts[edge.name, cells.name, "empty"] += int(is_blank(cells, or_zero=False).sum())

    def fitting(self) -> list[ExtraRow]:
        """The conventions whose fillers are all blank."""
        counts = self._counts
        return [each for each in EXTRA_ROWS.values() if all(counts[at] == counts[at[:1]] for at in self._places(each))]

    def verdict(self) -> Verdict | None:
        """For a table whose every row may be a step. Fillers then show only by values that other rows do not have."""
        counts, middle = self._counts, self._counts["middle",]
        for each in self.fitting() if self._roles else ():
            if each is FINAL_LAST and counts["last", "null"]:  # a last row of nulls is no step under any convention
                return None
            episodes = min(counts[at[:1]] for at in self._places(each))
            if episodes and any(counts[*at, "empty"] == counts[at] for at in self._places(each)):
                return Verdict(each, episodes, is_clear=True)
            rare = {role for role in self._roles if counts["middle", role] <= _RARE * middle and middle}
            if episodes > 1 and self._is_continuous and "action" in rare:
                return Verdict(each, episodes, "reward" in self._roles and 2 * counts["middle", "reward"] < middle)
            if episodes > 2 and "reward" in rare and "action" in self._roles and counts["middle", "action"] < middle:
                return Verdict(each, episodes, is_clear=False)
        return None

    def _places(self, convention: ExtraRow) -> list[tuple[str, str]]:
        return [("first" if role in convention.lagging else "last", role) for role in self._roles]


def extra_row_shown(
    cut: Callable[[Conventions], Iterable[pl.DataFrame]], rules: Conventions, layout: str
) -> ExtraRow | None:
    """Which of a layout's alternatives the fillers of the whole source show. `cut` gives its episodes' rows."""
    stated, fillers = rules.stated, Fillers()
    is_expected = stated.extra_row is not None or "final_row" in stated.roles
    if not is_expected and (rules.allows_gaps or rules.roles.keys() & {"next_state", "final_row"}):
        return None
    with suppress(*() if is_expected else (SourceError,)):  # reading every row as a step will say what is wrong
        for rows in cut(replace(rules, stated=replace(stated, extra_row=LATE_REWARDS))):
            fillers.add(rows, pl.col("step") == 0, rules.reaches_end(ends_episode(rows.schema)))
            if not fillers.fitting():
                break
    if not is_expected:
        if (verdict := fillers.verdict()) and not verdict.is_clear:
            use, keep = option("layout", stated.alternatives[verdict.convention]), option("layout", layout)
            warn(f"{rules.origin}: {verdict}. If so, give {use}. If every row is a step, give {keep}.")
        return verdict.convention if verdict and verdict.is_clear else None
    fitting = [each for each in fillers.fitting() if each in stated.alternatives]
    if fitting and stated.extra_row not in fitting and not (RESET_FIRST in fitting and FINAL_LAST in fitting):
        return fitting[0]
    if stated.extra_row is None:
        raise SourceError(
            f"{rules.origin} has is_last, and its values do not show which row a reward belongs to",
            f"Give {option('layout', 'rlds')} if it follows its row's action and the is_last row is only a state; "
            f"{option('layout', 'dreamer')} if it led to its row's state; {option('layout', 'generic')} with "
            f"{column_option('done', 'is_last')} if every row is a step.",
        )
    return stated.extra_row
