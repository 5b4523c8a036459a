"""Arrays with a row for each step or episode, as Stable-Baselines, baselines, imitation, D4RL and we save them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import polars as pl

from trajframe.errors import note, warn
from trajframe.formats import limits
from trajframe.formats.errors import NotSteps, Origin, SourceError, column_option, listed
from trajframe.formats.names import FLAG_ROLES, ColumnNames, role_of, roles_of
from trajframe.formats.readers.arrays import NamedArrays, RawArrays, Sliceable, as_frame
from trajframe.formats.readers.raw import RawTable, numbered
from trajframe.table import arrow

_EPISODE_TOTALS = ("episode_returns", "ep_rets")

_Chunker: TypeAlias = Callable[[NamedArrays], Iterator[pl.DataFrame]]


def array_table(raw: RawArrays, columns: ColumnNames) -> RawTable:
    """The arrays as rows, by whichever layout their names and shapes show."""
    origin, exact = raw.origin, raw.infos is not None
    with raw.open() as arrays:
        for name, array in arrays.items():
            limits.check_nesting(len(array.shape), f"{origin}: {name}")
            limits.check_row(_row_bytes(array), f"a row of {name} in {origin}")
        if {"obs", "acts", "indices", "terminal"} <= arrays.keys():
            chunker = _imitation(arrays, origin)
        elif {"obs", "acs", "ep_rets"} <= arrays.keys() and _is_by_episode(arrays):
            chunker = _by_episode(arrays, origin)
        else:
            chunker = _flat(arrays, roles_of(arrays, columns), origin, exact=exact)

    def chunks() -> Iterator[pl.DataFrame]:
        with raw.open() as arrays:
            yield from numbered(chunker(arrays))

    return RawTable(origin, chunks, continues=False, exact=exact, infos=raw.infos or {})


def _row_bytes(array: Sliceable) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def _slices(arrays: NamedArrays, length: int) -> Iterator[slice]:
    size = max(1, limits.CHUNK_BYTES // max(1, sum(map(_row_bytes, arrays.values()))))
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _with_length(arrays: NamedArrays, leading: tuple[int, ...], origin: Origin, known: tuple[str, ...]) -> list[str]:
    """The arrays that have a row for each step. The others are left out, with a note unless they are `known`."""
    names = [name for name, array in arrays.items() if array.shape[: len(leading)] == leading and name not in known]
    others = [name for name in arrays if name not in names and name not in known]
    for name in others:
        if role_of(name) in ("state", "action", "reward", "logprob", "value", *FLAG_ROLES):
            raise SourceError(
                f"{origin}: {name} has shape {arrays[name].shape}, but there are {' × '.join(map(str, leading))} steps",
                "Give each array a row for each step.",
            )
    if others:
        note(
            f"{origin}: left out {listed(others)}, which {'has' if len(others) == 1 else 'have'} no row for each step."
        )
    return names


def _flat(arrays: NamedArrays, roles: Mapping[str, str | None], origin: Origin, *, exact: bool) -> _Chunker:
    anchors = [
        name for role in ("reward", "action", "step") for name in arrays if roles[name] == role and arrays[name].shape
    ]
    if not anchors:
        raise NotSteps(
            f"{origin} has no array of rewards or actions that trajframe knows by name",
            f"Name them with {column_option('reward')}; it has: {listed(arrays)}.",
        )
    length = arrays[anchors[0]].shape[0]
    longer = tuple(
        name for name in arrays if roles[name] in ("state", "value") and arrays[name].shape[:1] == (length + 1,)
    )
    names = _with_length(arrays, (length,), origin, longer if exact else (*_EPISODE_TOTALS, *longer))
    if "episode_returns" in arrays and roles[anchors[0]] == "reward" and "episode_starts" in names:
        _compare_totals(arrays, anchors[0], origin)

    def chunks(arrays: NamedArrays) -> Iterator[pl.DataFrame]:
        for rows in _slices(arrays, length):
            yield as_frame({name: arrays[name][rows] for name in (*names, *longer)}, exact=exact)
        if any(roles[name] == "state" for name in longer):
            keys = [name for name in names if roles[name] in ("run", "episode", "lane")]
            last = {name: arrays[name][length - 1 : length] for name in keys}
            yield as_frame(last | {name: arrays[name][length:] for name in longer})

    return chunks


def _compare_totals(arrays: NamedArrays, reward: str, origin: Origin) -> None:
    starts, stated = np.flatnonzero(arrays["episode_starts"][:]), arrays["episode_returns"][:].reshape(-1)
    if arrays[reward].dtype.kind in "biuf" and stated.dtype.kind in "iuf" and 0 < len(stated) <= len(starts):
        totals = np.add.reduceat(arrays[reward][:].reshape(-1).astype(float), starts)[: len(stated)]
        if not np.allclose(totals, stated, rtol=1e-3, atol=1e-3):
            warn(f"{origin}: the rewards do not add up to episode_returns. They may have been scaled or clipped.")


def _is_by_episode(arrays: NamedArrays) -> bool:
    episodes, shape = arrays["ep_rets"].shape[:1], arrays["obs"].shape
    return len(shape) > 2 and shape[:1] == episodes and arrays["acs"].shape[:2] == shape[:2]


def _by_episode(arrays: NamedArrays, origin: Origin) -> _Chunker:
    """Arrays of shape (episodes, T, …)."""
    episodes, length = arrays["obs"].shape[:2]
    names = _with_length(arrays, (episodes, length), origin, _EPISODE_TOTALS)

    def chunks(arrays: NamedArrays) -> Iterator[pl.DataFrame]:
        for rows in _slices(arrays, episodes):
            steps = {name: arrays[name][rows].reshape(-1, *arrays[name].shape[2:]) for name in names}
            yield as_frame(steps | {"episode": np.repeat(np.arange(rows.start, rows.stop), length)})

    return chunks


def _imitation(arrays: NamedArrays, origin: Origin) -> _Chunker:
    """`obs` has one more row than `acts` in each episode, and `terminal` is true at a time limit too."""
    steps = arrays["acts"].shape[0]
    edges = np.concatenate([[0], arrays["indices"][:].reshape(-1).astype(np.int64), [steps]])
    ended = arrays["terminal"][:].reshape(-1).astype(bool)
    if (np.diff(edges) < 1).any() or len(ended) != len(edges) - 1 or arrays["obs"].shape[:1] != (steps + len(ended),):
        raise SourceError(f"{origin}: indices, terminal, obs and acts disagree on the episodes", "Save the file again.")
    names = _with_length(arrays, (steps,), origin, ("obs", "indices", "terminal"))

    def chunks(arrays: NamedArrays) -> Iterator[pl.DataFrame]:
        for rows in _slices(arrays, steps):
            row = np.arange(rows.start, rows.stop)
            episode = np.searchsorted(edges, row, side="right") - 1
            last = np.flatnonzero(row + 1 == edges[episode + 1])
            at = row + episode - rows.start - episode[0]
            states = arrays["obs"][rows.start + episode[0] : rows.start + episode[0] + len(row) + len(last)]
            own = {"obs": states[at], "episode": episode, "done": (row + 1 == edges[episode + 1]) & ended[episode]}
            final = arrow.scatter(arrow.flat_lists(states[at[last] + 1]), last, len(row))
            yield as_frame({name: arrays[name][rows] for name in names} | own).with_columns(
                final_state=pl.Series(final)
            )

    return chunks
