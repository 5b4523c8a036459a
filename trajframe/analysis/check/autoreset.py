"""The fake step that a vector environment emits after each episode's end, in next-step autoreset mode.

Recorded as a real step, it opens the lane's next episode: its state is the previous episode's final state, its reward
is 0, and the state that follows is a fresh start. Sound tasks can show each of these signs alone.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.analysis.check.findings import Finding, found_in
from trajframe.analysis.check.rows import is_known
from trajframe.analysis.reshape import numeric_parts

Rows = NDArray[np.int64]

_LEAST_EPISODES = 3
_MOST = 0.8


def autoreset_rows(rows: pl.DataFrame) -> Iterator[Finding]:
    """`rows` are in key order."""
    if not is_known(rows, "reward"):
        return
    opens = (pl.col("step") == 0) & (pl.col("step").shift(-1) == 1) & ~pl.col("done")
    heads = rows.select(opens.arg_true().cast(pl.Int64)).to_series().to_numpy()
    unpaid = heads[(rows["reward"][heads].cast(pl.Float64) == 0).fill_null(False).to_numpy()]
    if not len(unpaid):
        return
    signs = (
        ("error", _repeats_a_final_state, "in another episode's final state"),
        ("warning", _resets_a_step_late, "where the previous episode ended, and only then resets"),
        ("warning", _alone_unpaid, "although hardly any other step earns 0"),
    )
    for severity, sign, evidence in signs:
        if len(fake := sign(rows, unpaid, len(heads))):
            message = f"episodes open with a fake autoreset row: a step of reward 0 {evidence}"
            yield from found_in(rows.select("episode", "step")[fake], severity, "autoreset_row", message)
            return


def _states(rows: pl.DataFrame, column: str, places: Any) -> NDArray[np.float32] | None:
    found = numeric_parts(rows[column][places]) if is_known(rows, column) else None
    return np.hstack(found, dtype=np.float32, casting="unsafe") if found else None


def _identities(states: NDArray[np.float32]) -> NDArray[np.void]:
    return np.ascontiguousarray(states).view(f"V{states.shape[1] * states.itemsize}").ravel()


def _are_distinct(states: NDArray[np.float32]) -> bool:
    return len(np.unique(_identities(states))) >= _MOST * len(states)


def _repeats_a_final_state(rows: pl.DataFrame, unpaid: Rows, episodes: int) -> Rows:
    column = "next_state" if is_known(rows, "next_state") else "final_state"
    if not is_known(rows, column):
        return unpaid[:0]
    ends = (rows["done"] & rows[column].is_not_null()).arg_true().to_numpy()
    first, final = _states(rows, "state", unpaid), _states(rows, column, ends)
    if first is None or final is None or first.shape[1] != final.shape[1] or not len(final):
        return unpaid[:0]
    first_ids, final_ids = _identities(first), _identities(final)
    sample = _states(rows, "state", slice(1000))
    if sample is not None and (sample != np.round(sample)).any() and _are_distinct(sample) and _are_distinct(final):
        return unpaid[np.isin(first_ids, final_ids)]  # continuous states do not meet by chance, whatever the lane
    before = np.searchsorted(ends, unpaid - 1).clip(max=len(ends) - 1)
    matches = (ends[before] == unpaid - 1) & (first_ids == final_ids[before])
    is_rule = matches.sum() >= max(_MOST * (episodes - 1), _LEAST_EPISODES)
    # A task that always starts in one state can also often end there.
    return unpaid[matches] if is_rule and len(np.unique(first_ids[matches])) >= _LEAST_EPISODES else unpaid[:0]


def _resets_a_step_late(rows: pl.DataFrame, unpaid: Rows, episodes: int) -> Rows:
    later = unpaid[unpaid > 0]
    later = later[rows["done"][later - 1].to_numpy()]
    if len(later) < max(_MOST * (episodes - 1), _LEAST_EPISODES):
        return unpaid[:0]
    before, first, second = (_states(rows, "state", later + shift) for shift in (-1, 0, 1))
    if before is None or first is None or second is None or not _are_distinct(first):
        return unpaid[:0]
    with np.errstate(all="ignore"):
        is_late = np.linalg.norm(second - first, axis=1) > 2 * np.linalg.norm(first - before, axis=1)
    return later if is_late.mean() >= _MOST else unpaid[:0]


def _alone_unpaid(rows: pl.DataFrame, unpaid: Rows, episodes: int) -> Rows:
    """A lane's first episode has no fake row, which tells this fault from a task whose first step never pays."""
    elsewhere = ((rows["reward"].cast(pl.Float64) == 0) & (rows["step"] > 0)).sum()
    is_rule = max(episodes / 2, _LEAST_EPISODES) <= len(unpaid) < episodes
    return unpaid if is_rule and elsewhere <= 0.01 * len(unpaid) else unpaid[:0]
