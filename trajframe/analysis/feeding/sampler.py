"""Random batches of columns at offsets from a row."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trajframe.analysis.feeding.step_arrays import UNKNOWN
from trajframe.errors import TrajframeError, counted, note, require_whole, warn

_BLOCK_ROWS = 2**20
_MOST_OFFSET = 2**31
_MOST_LISTED_ROWS = 2**24


class _Window(NamedTuple):
    """The batch's entry `name` is `column` at `offsets`, which has no dimensions if it is a single number.

    With `reads_final`, a stretch's final state counts as one more step of it.
    """

    name: str
    column: str
    offsets: NDArray[np.int64]
    has_mask: bool
    reads_final: bool = False


class _Offer(NamedTuple):
    """The `length` rows that a sampler offers, which are numbered from 0.

    For each stretch, `ends` has how many there are up to its end, and `shifts` turns their numbers into table rows.
    `stretch_of` has each one's stretch, which is quicker than a search. It is empty where it would be too large.
    """

    length: int
    ends: NDArray[np.int64]
    shifts: NDArray[np.int64]
    stretch_of: NDArray[np.integer[Any]]

    def locate(self, offered: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """The stretch and the table's row for each of these rows on offer."""
        if len(self.stretch_of):
            stretches = self.stretch_of.take(offered).astype(np.intp)
        else:
            stretches = self.ends.searchsorted(offered, "right")
        return stretches, offered + self.shifts.take(stretches)


class Sampler:
    """Random batches for a learner: transitions, frame stacks, action chunks and sequences, as dicts of NumPy arrays.

    Each is a column at offsets from a row, and never reaches across an episode's end or a hole. `sampler.sample(n)`
    draws rows. `sampler[row or rows]` and `len(sampler)` count the rows on offer in key order, whatever their order in
    the table, and make it a dataset for torch's `DataLoader`, with forked or spawned workers.

    source: a steps table, or a folder, file or glob.
    columns: a list of names, or {name: offset or offsets}. A sequence of offsets adds an axis. Unless the offset is
        just 0, "<name>_mask" is true where the step is real. "next_state" need not be stored: it is the state one step
        later, which is the final state after a last row. Rows whose next state is unknown are then left out.
    pad: beyond an episode's ends, "edge" repeats the nearest real step and "zero" fills with zeros. None offers only
        rows whose windows are whole.
    weights: a column of numbers, in proportion to which `sample` draws rows. By default all are equally likely.
    seed: fixes what `sample` draws. Each worker process draws batches of its own.
    cache: a folder from which the arrays are mapped, for data beyond memory. It is used again while the data and the
        columns' names are the same.

    >>> steps = pl.DataFrame({"state": [1, 2, 3], "final_state": [None, None, 4], "done": [0, 0, 1]})
    >>> tj.Sampler(steps, ["state", "next_state"]).sample(2)
    {'state': array([2, 1]), 'next_state': array([3, 2])}
    >>> tj.Sampler(steps, {"state": range(-2, 1)})[1]
    {'state': array([1, 1, 2]), 'state_mask': array([False,  True,  True])}
    """

    def __init__(
        self,
        source: Any,
        columns: Sequence[str] | Mapping[str, int | Iterable[int]],
        *,
        pad: Literal["edge", "zero"] | None = "edge",
        weights: str | None = None,
        seed: int = 0,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        from trajframe.analysis.feeding.loading import load_arrays  # loads polars, which a worker does without

        if pad not in ("edge", "zero", None):
            raise TrajframeError(f'pad must be "edge", "zero" or None, not {pad!r}.')
        if not isinstance(weights, str | None):
            raise TrajframeError(f"weights must be the name of a column, not {type(weights).__name__}.")
        self._pad, self._weights, self._seed = pad, weights, require_whole("seed", seed, least=0)
        self._process, self._generator = os.getpid(), np.random.default_rng(self._seed)
        asked = _windows(columns)
        names = [each.name for each in asked]
        self._arrays = load_arrays(source, names if weights is None else [*names, weights], cache)
        self._windows = [
            each
            if each.name in self._arrays.columns
            else each._replace(column="state", offsets=np.asarray(each.offsets + 1), reads_final=True)
            for each in asked
        ]
        self._report_unknown_next_states()
        if not len(self):
            needs = "a known next state" if pad else 'a whole window. Use fewer offsets, or pad="edge"'
            raise TrajframeError(f"no row has {needs}.")
        if weights is not None and not 0 < self._cumulative_weights[-1] < np.inf:
            raise TrajframeError(f"the weights in {weights} add up to {self._cumulative_weights[-1]:g}. Use others.")

    def sample(self, n: int) -> dict[str, Any]:
        """A batch of `n` rows, drawn with replacement."""
        n = require_whole("n", n)
        if self._process != os.getpid():
            self._process, self._generator = os.getpid(), np.random.default_rng([self._seed, _worker_seed()])
        if self._weights is None:
            return self._batch((self._generator.random(n) * self._offer.length).astype(np.int64))
        cumulative = self._cumulative_weights
        # The draws lie in (0, total], so none falls on a row of no weight or beyond the last.
        return self._batch(cumulative.searchsorted((1 - self._generator.random(n)) * cumulative[-1]))

    def __len__(self) -> int:
        return self._offer.length

    def __getitem__(self, rows: Any) -> dict[str, Any]:
        length = len(self)
        chosen = np.arange(*rows.indices(length)) if isinstance(rows, slice) else np.asarray(rows)
        if chosen.size and chosen.dtype.kind not in "iu":
            raise TypeError(f"a sampler's rows are chosen by whole numbers, not by {chosen.dtype}.")
        if chosen.size and not -length <= chosen.min() <= chosen.max() < length:
            raise IndexError(f"{rows} is out of range for a sampler of {counted(length, 'row')}.")
        batch = self._batch(np.atleast_1d(chosen).astype(np.int64) % length)
        return batch if chosen.ndim else _row(batch, 0)

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader fetches a batch's rows with this, in one call."""
        batch = self[rows]
        return [_row(batch, place) for place in range(len(rows))]

    def __repr__(self) -> str:
        return f"<Sampler of {counted(len(self), 'row')}: {', '.join(each.name for each in self._windows)}>"

    def __getstate__(self) -> dict[str, Any]:
        """Without what grows with the data and can be worked out again."""
        return {name: value for name, value in vars(self).items() if name not in ("_offer", "_cumulative_weights")}

    @cached_property
    def _offer(self) -> _Offer:
        starts, stops, finals, _ = self._arrays.stretches.T
        before, after = 0, np.zeros_like(stops)
        for window in self._windows:
            has_final = window.reads_final & (finals != UNKNOWN)
            reach = int(window.reads_final)
            if self._pad is None:
                before, reach = max(before, -int(window.offsets.min())), max(reach, int(window.offsets.max()))
            after = np.maximum(after, reach - has_final)
        ends = np.cumsum(counts := np.maximum(stops - starts - before - after, 0))
        numbers = np.arange(len(ends), dtype=np.min_scalar_type(len(ends)))
        stretch_of = numbers.repeat(counts if ends[-1] <= _MOST_LISTED_ROWS else 0)
        return _Offer(int(ends[-1]), ends, stops - after - ends, stretch_of)

    def _batch(self, offered: NDArray[np.int64]) -> dict[str, Any]:
        arrays, batch = self._arrays, {}
        stretches, rows = self._offer.locate(offered)
        bounds, own_places = arrays.stretches.take(stretches, 0), arrays.places_of(rows)
        for name, column, offsets, has_mask, reads_final in self._windows:
            if not (has_mask or reads_final):
                batch[name] = arrays.take(column, own_places)
                continue
            shaped = bounds[..., None, :] if offsets.ndim else bounds
            start, stop, final = shaped[..., 0], shaped[..., 1], shaped[..., 2]
            wanted = nearest = (rows[..., None] if offsets.ndim else rows) + offsets
            if has_mask:
                last = stop - (final == UNKNOWN) if reads_final else stop - 1
                nearest = np.minimum(np.maximum(wanted, start), last)
            places = arrays.places_of(nearest)
            places = np.where(nearest == stop, final, places) if reads_final else places
            batch[name] = arrays.take(column, places, wanted != nearest if has_mask and self._pad == "zero" else None)
            if has_mask:
                batch[f"{name}_mask"] = wanted == nearest
        return batch

    @cached_property
    def _cumulative_weights(self) -> NDArray[np.float64]:
        assert self._weights is not None
        weights = np.empty(len(self))
        for start in range(0, len(self), _BLOCK_ROWS):
            _, rows = self._offer.locate(np.arange(start, min(start + _BLOCK_ROWS, len(self))))
            block = self._arrays.take(self._weights, self._arrays.places_of(rows))
            if isinstance(block, dict) or block.ndim > 1 or block.dtype.kind not in "biuf" or not (block >= 0).all():
                raise TrajframeError(f"as weights, {self._weights} needs one number of at least 0 on each row.")
            weights[start : start + _BLOCK_ROWS] = block
        return np.cumsum(weights, out=weights)

    def _report_unknown_next_states(self) -> None:
        if not any(window.reads_final for window in self._windows):
            return
        is_unknown = self._arrays.stretches[:, 2] == UNKNOWN
        message = f"the sampler leaves out {counted(int(is_unknown.sum()), 'row')} whose next state is not stored"
        if ends := int(self._arrays.stretches[is_unknown, 3].sum()):
            warn(
                f"{message}, so a learner never sees the end of {counted(ends, 'episode')}. To keep such rows, ask for "
                '{"state": [0, 1]} in place of next_state. Its mask is false where the next state is unknown.'
            )
        elif is_unknown.any():
            note(f"{message}: the last before a hole, or of an unfinished episode.")


def _windows(columns: Any) -> list[_Window]:
    names = [columns] if isinstance(columns, str) else list(columns) if isinstance(columns, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TrajframeError(f"columns must be a list of names, or a dict from names to offsets, not {columns!r}.")
    windows = []
    for name, given in (columns if isinstance(columns, Mapping) else dict.fromkeys(names, 0)).items():
        listed = list(given) if np.iterable(given) else [given]
        if not listed:
            raise TrajframeError(f"{name} has no offsets. Give at least one, such as 0 or range(-3, 1).")
        whole = [require_whole(f"an offset of {name}", each, least=-_MOST_OFFSET, most=_MOST_OFFSET) for each in listed]
        offsets = np.array(whole if np.iterable(given) else whole[0], np.int64)
        windows.append(_Window(name, name, offsets, has_mask=bool(offsets.ndim or offsets)))
        if windows[-1].has_mask and f"{name}_mask" in names:
            raise TrajframeError(f"the mask of {name}'s offsets would replace the column {name}_mask. Rename that.")
    return windows


def _worker_seed() -> int:
    """What sets this process apart. A DataLoader's seed differs by worker and epoch, and follows torch's own seed."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading and loading.get_worker_info()
    return int(worker.seed) if worker else os.getpid()


def _row(batch: dict[str, Any], place: int) -> dict[str, Any]:
    return {name: _row(part, place) if isinstance(part, dict) else part[place] for name, part in batch.items()}
