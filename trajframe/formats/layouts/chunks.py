"""Time-major chunks that were saved one after another, as one buffer whose episodes span them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import note, option, warn
from trajframe.formats.errors import SourceError
from trajframe.formats.layouts.known import recognised
from trajframe.formats.layouts.time_major import AFTER_NAMES, CUT_VALUES, Buffer, load, recognises, ticks_and_lanes
from trajframe.formats.readers.raw import Raw
from trajframe.formats.spool import Spool
from trajframe.table import arrow

# States are compared on this many ticks, lanes and entries at most.
_TICKS, _LANES, _ENTRIES = 32, 64, 256


def are_chunks(raws: Sequence[Raw]) -> bool:
    """Whether these are time-major. The largest decides, since a short chunk may look like padded episodes."""
    return all(map(recognises, raws)) and recognised(max(raws, key=ticks_and_lanes), Spool())[0] == "time_major"


def join_chunks(raws: Sequence[Raw]) -> dict[int, Raw]:
    """A buffer for each series of chunks that follow one another, by the position of its first."""
    layout = raws[0].options.layout or ""
    layout = layout if "time_major" in layout else f"time_major+{layout}".rstrip("+")
    raws = [replace(raw, options=replace(raw.options, layout=layout)) for raw in raws]
    said = recognised(raws[0], Spool())[1].options.continues
    if said is False or len(raws) == 1:
        return dict(enumerate(raws))
    chunks = [load(raw) for raw in raws]
    for before, after in pairwise(chunks) if said else ():
        if odd := sorted(_form(before) ^ _form(after)):
            problem = f"{after.raw.origin} cannot go on from {before.raw.origin}: they differ in {odd[0][0]}"
            raise SourceError(problem, "Give each chunk the same arrays and lanes, or read them apart.")
    edges = [0, *([] if said else _breaks(chunks)), len(chunks)]
    return {start: _joined(chunks[start:stop]) if stop > start + 1 else raws[start] for start, stop in pairwise(edges)}


def _form(chunk: Buffer) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, array.shape[1:]) for name, array in chunk.arrays.items()}


def _breaks(chunks: list[Buffer]) -> list[int]:
    """The chunks that begin afresh. Where the values do not tell, a chunk is read as most of the others are."""
    has_resets = chunks[0].raw.options.autoreset == "next_step"
    verdicts = {
        index: _goes_on(before, after, chunks[0])
        for index, (before, after) in enumerate(pairwise(chunks), 1)
        if has_resets or not before.ended[-1].all() or _form(before) != _form(after)
    }
    fresh = [index for index, verdict in verdicts.items() if verdict is False]
    unknown = [index for index, verdict in verdicts.items() if verdict is None]
    all_start = all("start" in chunk.roles and chunk.flag("start")[0].all() for chunk in chunks)
    breaks = sorted(fresh + unknown) if all_start or 2 * len(fresh) >= len(verdicts) else fresh
    subject = f"{chunks[0].raw.origin} and {len(chunks) - 1:,} more"
    continued = f"If each goes on from the one before, give {option('layout', 'continued')}."
    separate = f"If they are separate runs, give {option('layout', 'separate')}."
    if len(unknown) == len(verdicts) > 0:
        read = "apart" if breaks else "as one buffer"
        warn(
            f"{subject}: nothing shows whether episodes span these chunks. They are read {read}. {continued} {separate}"
        )
    elif not fresh:
        note(f"{subject}: the chunks follow one another, and are read as one buffer. {separate}")
    elif len(fresh) == len(verdicts):
        note(f"{subject}: each chunk begins afresh, so they are read apart. {continued}")
    else:
        warn(
            f"{subject}: {chunks[fresh[0]].raw.origin} does not follow the chunk before it, but others may. They are "
            f"read as {len(breaks) + 1:,} buffers. A chunk may be missing. {continued} {separate}"
        )
    return breaks


def _goes_on(before: Buffer, after: Buffer, first: Buffer) -> bool | None:
    """Whether `after` takes up the episodes that `before` leaves open. None if their values do not show it."""
    if _form(before) != _form(after):
        return False
    if "start" in after.roles:
        starts = after.flag("start")[0]
        if before.knows_last_ends and (starts != before.ended[-1]).any():
            return False
        if starts.all():
            return None
        if starts.any() or ("start" in first.roles and first.flag("start")[0].all()):
            return True
    # The row after an end may be a reset row, which the next one does not follow either.
    if not len(lanes := np.flatnonzero(~before.ended[-2:].any(axis=0))[:_LANES]):
        return None
    if "state" in before.roles and (verdict := _states_go_on(before, after, first, lanes)) is not None:
        return verdict
    for role in ("step", "global_step", "iteration"):
        if (name := before.roles.get(role)) and before.arrays[name].dtype.kind in "iuf":
            last, following = before.arrays[name][-1, lanes], after.arrays[name][0, lanes]
            if (following < last).all() or (role == "step" and (following == last + 1).all()):
                return bool((following > last).all())
    return None


def _states_go_on(before: Buffer, after: Buffer, first: Buffer, lanes: NDArray[np.intp]) -> bool | None:
    """By the next states; else by whether the `lanes` move by a usual step, or as far as a fresh start would be."""
    name = before.roles["state"]
    last, following, given = before.arrays[name][-1, lanes], after.arrays[name][0, lanes], _following(before, "state")
    if given is not None and np.array_equal(given[lanes], following) and not np.array_equal(last, following):
        return True
    if last.dtype.kind not in "biuf":
        return None

    def entries(states: NDArray[Any]) -> NDArray[np.float64]:
        flat = states[:, lanes].reshape(len(states), len(lanes), -1)
        return np.nan_to_num(flat[..., :: 1 + flat.shape[2] // _ENTRIES].astype(np.float64), posinf=0, neginf=0)

    recent, ended = entries(before.arrays[name][-_TICKS:]), before.ended[-_TICKS:, lanes]
    moves = np.abs(np.diff(recent[1:], axis=0))[~(ended[:-2] | ended[1:-1])]
    if len(moves) < 8 or not (varies := moves.any(axis=0)).any():
        return None
    scale = moves.mean(axis=0)[varies]
    usual = np.quantile((moves[:, varies] / scale).mean(axis=1), 0.9 if len(lanes) >= 4 else 1)

    def distance_to(chunk: Buffer) -> float:
        return float(
            np.median((np.abs(entries(chunk.arrays[name][:1]) - recent[-1])[0][:, varies] / scale).mean(axis=1))
        )

    if distance_to(after) > 2 * usual:
        return False
    start = first if _form(first) == _form(before) else before
    return True if distance_to(after) <= usual < distance_to(start) / 2 else None


def _following(chunk: Buffer, role: str) -> NDArray[Any] | None:
    """The "state" or "value" that `chunk` gives for what followed its last row."""
    name = chunk.roles.get(f"next_{role}")
    return chunk.arrays[name][-1] if name else chunk.after.get(role)


def _changes_critic(before: Buffer, after: Buffer) -> bool:
    if "value" not in after.roles or (given := _following(before, "value")) is None:
        return False
    is_same = np.isclose(given.reshape(-1), after.arrays[after.roles["value"]][0].reshape(-1), 1e-5, 1e-6)
    return not (is_same | before.ended[-1] | np.isnan(given.reshape(-1))).all()


def _joined(chunks: list[Buffer]) -> Raw:
    first, ticks = chunks[0], [len(chunk.ended) for chunk in chunks]
    origin, shape = f"{first.raw.origin} and {len(chunks) - 1:,} more", (sum(ticks), first.ended.shape[1])
    arrays = {name: arrow.concatenate([chunk.arrays[name] for chunk in chunks]) for name in first.arrays}
    arrays |= {AFTER_NAMES[role][0]: values for role, values in chunks[-1].after.items()}
    if any("value" in chunk.after for chunk in chunks):
        arrays[CUT_VALUES] = np.full(shape, np.nan)
        for stop, chunk in zip(np.cumsum(ticks), chunks, strict=True):
            arrays[CUT_VALUES][stop - 1] = chunk.after.get("value", np.nan)
    if not first.raw.options.has("iteration", arrays) and any(map(_changes_critic, chunks, chunks[1:])):
        note(f"{origin}: a chunk's next values are not the next chunk's values, so each chunk is an iteration.")
        arrays["iteration"] = np.broadcast_to(np.repeat(np.arange(len(chunks)), ticks)[:, None], shape)
    shapes = {name: array.shape for name, array in arrays.items()}
    return replace(first.raw, origin=origin, shapes=shapes, open=lambda: nullcontext(arrays))
