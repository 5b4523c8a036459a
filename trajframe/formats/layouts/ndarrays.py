"""Named arrays as a raw table, in the layouts of Stable-Baselines, baselines, imitation, D4RL and trajframe."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, note, warn
from trajframe.formats import limits
from trajframe.formats.names import ColumnNames, role_of
from trajframe.formats.raw import NotSteps, RawTable, listed, numbered
from trajframe.table import arrow

# The suffix of the flags that say which of an exported array's rows are not null.
PRESENT = "__present"
_EPISODE_TOTALS = ("episode_returns", "ep_rets")


class Rows(Protocol):
    """A NumPy array, or one in a file, which is sliced from its start to its end."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


Arrays = Mapping[str, Rows]
Opener = Callable[[], AbstractContextManager[Arrays]]
Chunker = Callable[[Arrays], Iterator[pl.DataFrame]]


def series(name: str, values: NDArray[Any]) -> pl.Series:
    """A row for each of the array's."""
    if values.dtype.kind in "biuf" and values.dtype.itemsize <= 8 and all(values.shape[1:]):
        return pl.Series(name, arrow.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False)))
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    if values.ndim == 1 and values.dtype.kind in "UMm":
        return pl.Series(name, values)
    try:
        column = pl.Series(name, values.tolist(), strict=False)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise TrajframeError(
            f"{name} holds {values.dtype}, which no column can. Convert it, or leave it out."
        ) from error
    is_opaque = column.dtype == pl.Object
    return pl.Series(name, [None if item is None else str(item) for item in values], pl.String) if is_opaque else column


def array_table(label: str, opened: Opener, columns: ColumnNames, *, exact: bool = False) -> RawTable:
    """The table in the arrays that `opened` gives."""
    with opened() as arrays:
        for name, array in arrays.items():
            limits.check_nesting(len(array.shape), f"{label}: {name}")
            limits.check_row(_row_bytes(array), f"a row of {name} in {label}")
        roles = {name: role_of(name) for name in arrays} | {
            n: r for r, n in columns.items() if isinstance(n, str) and n in arrays
        }
        if {"obs", "acts", "indices", "terminal"} <= arrays.keys():
            chunker = _imitation(arrays, label)
        elif {"obs", "acs", "ep_rets"} <= arrays.keys() and _is_by_episode(arrays):
            chunker = _by_episode(arrays, label)
        else:
            chunker = _flat(arrays, roles, label, exact=exact)

    def chunks() -> Iterator[pl.DataFrame]:
        with opened() as arrays:
            yield from numbered(chunker(arrays))

    return RawTable(label, chunks, continues=False, exact=exact)


def _row_bytes(array: Rows) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def _slices(arrays: Arrays, length: int) -> Iterator[slice]:
    size = max(1, limits.CHUNK_BYTES // max(1, sum(map(_row_bytes, arrays.values()))))
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def frame(arrays: Mapping[str, NDArray[Any]], *, exact: bool = False) -> pl.DataFrame:
    """Other tools keep a choice among actions, or a scalar beside them, with the shape (1,)."""
    columns = []
    for name, values in arrays.items():
        if name.endswith(PRESENT) and name.removesuffix(PRESENT) in arrays:
            continue
        is_choice = not exact and role_of(name) == "action" and values.shape[1:] == (1,) and values.dtype.kind in "iu"
        column = series(name, values[:, 0] if is_choice else values)
        if (present := arrays.get(name + PRESENT)) is not None:
            column = pl.Series(name, column.to_arrow().take(arrow.masked(np.arange(len(values)), present.astype(bool))))
        columns.append(column)
    return pl.DataFrame(columns)


def _with_length(arrays: Arrays, leading: tuple[int, ...], label: str, known: tuple[str, ...]) -> list[str]:
    """The arrays that have a row for each step. The others are left out, with a note unless they are `known`."""
    names = [name for name, array in arrays.items() if array.shape[: len(leading)] == leading and name not in known]
    others = [name for name in arrays if name not in names and name not in known]
    for name in others:
        if role_of(name) in (
            "state",
            "action",
            "reward",
            "done",
            "terminated",
            "truncated",
            "start",
            "logprob",
            "value",
        ):
            raise TrajframeError(
                f"{label}: {name} has shape {arrays[name].shape}, but there are {' × '.join(map(str, leading))} steps. "
                "Give each array a row for each step."
            )
    if others:
        note(f"{label}: left out {listed(others)}, which {'has' if len(others) == 1 else 'have'} no row for each step.")
    return names


def _flat(arrays: Arrays, roles: Mapping[str, str | None], label: str, *, exact: bool) -> Chunker:
    anchors = [
        name for role in ("reward", "action", "step") for name in arrays if roles[name] == role and arrays[name].shape
    ]
    if not anchors:
        raise NotSteps(
            f"{label} has no array of rewards or actions that trajframe knows by name. "
            f"Name them with --column reward=NAME; it has: {listed(arrays)}."
        )
    length = arrays[anchors[0]].shape[0]
    longer = tuple(
        name for name in arrays if roles[name] in ("state", "value") and arrays[name].shape[:1] == (length + 1,)
    )
    names = _with_length(arrays, (length,), label, longer if exact else (*_EPISODE_TOTALS, *longer))
    if "episode_returns" in arrays and roles[anchors[0]] == "reward" and "episode_starts" in names:
        _compare_totals(arrays, anchors[0], label)

    def chunks(arrays: Arrays) -> Iterator[pl.DataFrame]:
        for rows in _slices(arrays, length):
            yield frame({name: arrays[name][rows] for name in (*names, *longer)}, exact=exact)
        if any(roles[name] == "state" for name in longer):
            keys = [name for name in names if roles[name] in ("run", "episode", "lane")]
            last = {name: arrays[name][length - 1 : length] for name in keys}
            yield frame(last | {name: arrays[name][length:] for name in longer})

    return chunks


def _compare_totals(arrays: Arrays, reward: str, label: str) -> None:
    starts, stated = np.flatnonzero(arrays["episode_starts"][:]), arrays["episode_returns"][:].reshape(-1)
    if arrays[reward].dtype.kind in "biuf" and stated.dtype.kind in "iuf" and 0 < len(stated) <= len(starts):
        totals = np.add.reduceat(arrays[reward][:].reshape(-1).astype(float), starts)[: len(stated)]
        if not np.allclose(totals, stated, rtol=1e-3, atol=1e-3):
            warn(f"{label}: the rewards do not add up to episode_returns. They may have been scaled or clipped.")


def _is_by_episode(arrays: Arrays) -> bool:
    episodes, shape = arrays["ep_rets"].shape[:1], arrays["obs"].shape
    return len(shape) > 2 and shape[:1] == episodes and arrays["acs"].shape[:2] == shape[:2]


def _by_episode(arrays: Arrays, label: str) -> Chunker:
    """Arrays of shape (episodes, T, …)."""
    episodes, length = arrays["obs"].shape[:2]
    names = _with_length(arrays, (episodes, length), label, _EPISODE_TOTALS)

    def chunks(arrays: Arrays) -> Iterator[pl.DataFrame]:
        for rows in _slices(arrays, episodes):
            steps = {name: arrays[name][rows].reshape(-1, *arrays[name].shape[2:]) for name in names}
            yield frame(steps | {"episode": np.repeat(np.arange(rows.start, rows.stop), length)})

    return chunks


def _imitation(arrays: Arrays, label: str) -> Chunker:
    """`obs` has one more row than `acts` in each episode, and `terminal` is true at a time limit too."""
    steps = arrays["acts"].shape[0]
    edges = np.concatenate([[0], arrays["indices"][:].reshape(-1).astype(np.int64), [steps]])
    ended = arrays["terminal"][:].reshape(-1).astype(bool)
    if (np.diff(edges) < 1).any() or len(ended) != len(edges) - 1 or arrays["obs"].shape[:1] != (steps + len(ended),):
        raise TrajframeError(f"{label}: indices, terminal, obs and acts disagree on the episodes. Save the file again.")
    names = _with_length(arrays, (steps,), label, ("obs", "indices", "terminal"))

    def chunks(arrays: Arrays) -> Iterator[pl.DataFrame]:
        for rows in _slices(arrays, steps):
            row = np.arange(rows.start, rows.stop)
            episode = np.searchsorted(edges, row, side="right") - 1
            last = np.flatnonzero(row + 1 == edges[episode + 1])
            at = row + episode - rows.start - episode[0]
            states = arrays["obs"][rows.start + episode[0] : rows.start + episode[0] + len(row) + len(last)]
            own = {"obs": states[at], "episode": episode, "done": (row + 1 == edges[episode + 1]) & ended[episode]}
            final = arrow.scatter(arrow.flat_lists(states[at[last] + 1]), last, len(row))
            yield frame({name: arrays[name][rows] for name in names} | own).with_columns(final_state=pl.Series(final))

    return chunks
