"""Faults in how a run's episodes begin, go on and end. Each is judged on the whole run."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.analysis.check.findings import PLACE, Finding, found_in
from trajframe.analysis.check.rows import is_known
from trajframe.analysis.reshape import numeric_parts
from trajframe.kernels.types import Integers
from trajframe.table.boundaries import holes, repeats, steps_after_done

# With no known limit, fewer or shorter episodes of one length are too likely to be the task's own doing.
_LEAST_PILE = 3
_LEAST_LIMIT = 20

# A sign of autoreset rows must show in this many episodes, and in this share of them.
_LEAST_EPISODES = 3
_MOST = 0.8
_SAMPLE_ROWS = 1000
_HELD_BYTES = 32 * 2**20


def broken_episodes(stretches: pl.DataFrame) -> Iterator[Finding]:
    if stretches["episode"].is_unique().all():
        return
    yield from found_in(holes(stretches), "error", "hole", "steps are missing inside an episode")
    yield from found_in(repeats(stretches), "error", "repeated_key", "two rows have the same run, episode and step")
    yield from found_in(
        steps_after_done(stretches), "error", "step_after_done", "an episode goes on after its done row"
    )


def time_limits(stretches: pl.DataFrame, limit: int | None) -> Iterator[Finding]:
    """Episodes that terminate at the known time `limit`, or else pile up at one greatest length."""
    ends = stretches.filter("done").with_columns(step="last", length=pl.col("last") + 1)
    longest = stretches.select(pl.col("last").max() + 1).item()
    reaching = ends.filter(length=limit if limit is not None else longest)
    terminated = reaching.filter("terminated")
    if limit is not None and longest <= limit and (unmarked := terminated.filter(~pl.col("truncated"))).height:
        # A task can end on the very step of the limit, and some tools then keep only one flag.
        severity = "error" if 2 * unmarked.height > reaching.height > 1 else "warning"
        message = f"episodes that reach the time limit of {limit:,} steps are terminated and not truncated"
        yield from found_in(unmarked, severity, "time_limit_as_termination", message)
    elif terminated.height == reaching.height and _is_pile(ends["length"], reaching.height, longest, limit):
        message = f"episodes terminate after exactly {longest:,} steps and none goes further, as under a time limit"
        yield from found_in(terminated, "warning", "time_limit_as_termination", message)


def beyond_time_limit(stretches: pl.DataFrame, limit: int | None) -> Iterator[Finding]:
    if limit is not None:
        beyond = stretches.filter(pl.col("last") >= limit).unique("episode", keep="first", maintain_order=True)
        message = f"episodes are longer than the time limit of {limit:,} steps"
        yield from found_in(beyond.with_columns(step=limit), "error", "beyond_time_limit", message)


def _is_pile(lengths: pl.Series, count: int, longest: int, limit: int | None) -> bool:
    if count < _LEAST_PILE or longest < _LEAST_LIMIT or limit not in (None, longest):
        return False
    if count == len(lengths):
        # A fixed policy can take the same number of steps every time, but people choose round limits.
        return limit is not None or longest % 10 == 0 or longest % 25 == 0 or longest.bit_count() == 1
    just_below = lengths.is_between(longest - 5, longest - 1).sum()
    return count > just_below


class AutoresetAudit:
    """Looks for the fake step that a vector environment emits after each episode's end, in next-step autoreset mode.

    Recorded as a real step, it opens the lane's next episode: its state is the previous episode's final state, its
    reward is 0, and the state that follows is a fresh start. Sound tasks can show each of these signs alone. Only each
    episode's first two rows and its last are held, and they are judged once they fill `_HELD_BYTES`.
    """

    def __init__(self) -> None:
        self._edges: list[pl.DataFrame] = []
        self._held_bytes = 0.0
        self._unpaid_later = 0
        self._is_continuous: bool | None = None
        self._found: list[Finding] = []

    def add(self, rows: pl.DataFrame) -> None:
        """`rows` are in key order."""
        if not is_known(rows, "reward"):
            return
        if self._is_continuous is None:
            sample = _states(rows, "state", np.arange(min(rows.height, _SAMPLE_ROWS)))
            self._is_continuous = sample is not None and (sample != np.round(sample)).any() and _are_distinct(sample)
        states = [name for name in ("state", "next_state", "final_state") if name in rows.columns]
        rows = rows.select(*PLACE, "done", *states, unpaid=(pl.col("reward").cast(pl.Float64) == 0).fill_null(False))
        edges = rows.filter((pl.col("step") <= 1) | pl.col("done"))
        if self._edges and (self._held_bytes > _HELD_BYTES or edges.schema != self._edges[0].schema):
            self._judge()
        self._edges.append(edges)
        self._held_bytes += edges.estimated_size()
        self._unpaid_later += int((rows["unpaid"] & (rows["step"] > 0)).sum())

    def findings(self) -> list[Finding]:
        if self._edges:
            self._judge()
        return self._found

    def _judge(self) -> None:
        rows = pl.concat(self._edges).sort("episode", "step", maintain_order=True)
        opens = (pl.col("step") == 0) & (pl.col("step").shift(-1) == 1) & ~pl.col("done")
        heads = rows.select(opens.arg_true().cast(pl.Int64)).to_series().to_numpy()
        unpaid = heads[rows["unpaid"][heads].to_numpy()]
        signs = (
            ("error", self._repeats_a_final_state, "in another episode's final state"),
            ("warning", self._resets_a_step_late, "where the previous episode ended, and only then resets"),
            ("warning", self._alone_unpaid, "although hardly any other step earns 0"),
        )
        for severity, sign, evidence in signs if len(unpaid) else ():
            if len(fake := sign(rows, unpaid, len(heads))):
                message = f"episodes open with a fake autoreset row: a step of reward 0 {evidence}"
                self._found += found_in(rows.select(PLACE)[fake], severity, "autoreset_row", message)
                break
        self._edges, self._held_bytes, self._unpaid_later = [], 0, 0

    def _repeats_a_final_state(self, rows: pl.DataFrame, unpaid: Integers, episodes: int) -> Integers:
        column = "next_state" if is_known(rows, "next_state") else "final_state"
        if not is_known(rows, column):
            return unpaid[:0]
        ends = (rows["done"] & rows[column].is_not_null()).arg_true().to_numpy()
        first, final = _states(rows, "state", unpaid), _states(rows, column, ends)
        if first is None or final is None or first.shape[1] != final.shape[1] or not len(final):
            return unpaid[:0]
        first_ids, final_ids = _identities(first), _identities(final)
        if self._is_continuous and _are_distinct(final):
            return unpaid[np.isin(first_ids, final_ids)]  # continuous states do not meet by chance, whatever the lane
        before = np.searchsorted(ends, unpaid - 1).clip(max=len(ends) - 1)
        matches = (ends[before] == unpaid - 1) & (first_ids == final_ids[before])
        is_rule = matches.sum() >= max(_MOST * (episodes - 1), _LEAST_EPISODES)
        # A task that always starts in one state can also often end there.
        return unpaid[matches] if is_rule and len(np.unique(first_ids[matches])) >= _LEAST_EPISODES else unpaid[:0]

    def _resets_a_step_late(self, rows: pl.DataFrame, unpaid: Integers, episodes: int) -> Integers:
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

    def _alone_unpaid(self, rows: pl.DataFrame, unpaid: Integers, episodes: int) -> Integers:
        """A lane's first episode has no fake row, which tells this fault from a task whose first step never pays."""
        is_rule = max(episodes / 2, _LEAST_EPISODES) <= len(unpaid) < episodes
        return unpaid if is_rule and self._unpaid_later <= 0.01 * len(unpaid) else unpaid[:0]


def _states(rows: pl.DataFrame, column: str, places: Integers) -> NDArray[np.float32] | None:
    found = numeric_parts(rows[column][places]) if is_known(rows, column) else None
    return np.hstack(found, dtype=np.float32, casting="unsafe") if found else None


def _identities(states: NDArray[np.float32]) -> NDArray[np.void]:
    return np.ascontiguousarray(states).view(f"V{states.shape[1] * states.itemsize}").ravel()


def _are_distinct(states: NDArray[np.float32]) -> bool:
    return len(np.unique(_identities(states))) >= _MOST * len(states)
