"""What the estimators tell the user about a result, once for a query however many groups it has."""

from collections.abc import Callable
from typing import TypeAlias

import polars as pl

from trajframe.errors import counted, note, option, warn

# Tells the user that so many episodes are in doubt.
Doubt: TypeAlias = Callable[[int], None]


class Doubts:
    """The doubts that one expression has met and not yet told. polars may work on its groups on several threads."""

    def __init__(self) -> None:
        self._met: list[tuple[Doubt, pl.DataFrame | int]] = []

    def add(self, doubt: Doubt, episodes: pl.DataFrame | int) -> None:
        """`episodes` are their keys, so that one met in several groups counts once, or else their number."""
        self._met.append((doubt, episodes))

    def forget(self) -> None:
        self._met.clear()

    def tell(self, result: pl.Series) -> pl.Series:
        """Tell each doubt once, and pass `result` on."""
        met, self._met = self._met, []
        for doubt in dict.fromkeys(doubt for doubt, _ in met):
            found = [episodes for each, episodes in met if each is doubt]
            keys = [episodes for episodes in found if isinstance(episodes, pl.DataFrame)]
            unnamed = sum(episodes for episodes in found if isinstance(episodes, int))
            doubt(unnamed + (pl.concat(keys, how="diagonal_relaxed").n_unique() if keys else 0))
        return result


def taken_for_one_episode(_: int) -> None:
    note("with no done, episode or step column, the rows (or each group's) are taken for one episode.")


def done_early(count: int) -> None:
    warn(
        f"in {counted(count, 'episode')}, a row is done although the episode goes on. "
        "Each such row is taken as an end; see tj.check."
    )


def cut_off(count: int) -> None:
    warn(
        f"{_are_cut_off(count)}, with no final value, so the sums are partial. "
        "Compute on whole episodes, and filter or group the rows afterwards."
    )


def totals_partial(count: int) -> None:
    warn(
        f"the first or last steps of {counted(count, 'episode')} are missing, so the totals are partial. "
        "Compute on whole episodes, and filter or group the rows afterwards."
    )


def group_changes(count: int) -> None:
    warn(
        f"the group changes within {counted(count, 'episode')}, and that of the first row is used. "
        "Give each attempt an episode number of its own, and one group throughout."
    )


def cut_off_at_final_value(count: int) -> None:
    note(
        f"{_are_cut_off(count)}, so the sums are partial. "
        f"tj.returns with {option('bootstrap', True)} adds the final value for the rest."
    )


def _are_cut_off(count: int) -> str:
    return f"{counted(count, 'episode')} {'is' if count == 1 else 'are'} cut off before the end"


def cuts_unknown(count: int) -> None:
    warn(
        f"final values lie inside {counted(count, 'episode')}, as at a training run's batch cuts, but without an "
        "iteration they are ignored, and two critics' values may mix. Keep the iteration column, or give every row "
        "one critic's value with tj.with_values."
    )


def final_value_missing(count: int) -> None:
    warn(f"{without_final_value(count)}. tj.with_values gives the right number where final_state is stored.")


def final_value_not_given(count: int) -> None:
    warn(
        f"{without_final_value(count)}. "
        f"The stored final_value belongs to another critic: pass {option('final_value')} too."
    )


def without_final_value(count: int) -> str:
    episodes = f"{counted(count, 'episode')} {'ends' if count == 1 else 'end'}"
    return f"{episodes} without terminating and without a final value, so the last row's own value stands in"
