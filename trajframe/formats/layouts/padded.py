"""Batch-major [N, T, …] arrays, with a mask or lengths that tell steps from padding. Time is the second axis, a reward
follows the action on its row, and each sequence is an episode. Without a mask, what follows a sequence's first end
flag is padding if it has no reward or is flagged throughout, and is else further episodes.
"""

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import option
from trajframe.formats.errors import SourceError
from trajframe.formats.layouts.base import Rows, by_sequence
from trajframe.formats.readers.raw import Raw
from trajframe.table.flags import FLAGS

_MASKS = ("mask", "valid", "valids", "is_valid", "valid_mask", "attention_mask", "filled", "masks")
_PADDINGS = ("padding", "padded", "is_pad", "is_padding")
_LENGTHS = ("lengths", "length", "seq_lens", "episode_lengths")


def recognises(raw: Raw) -> bool:
    """A [T, N] buffer has the same shapes, so the mask, the flags or the time limit must show that time runs across."""
    if (batch := _batch(raw)) is None or raw.options.layout:
        return batch is not None
    mask, valid = _mask(raw, batch)
    ends, is_last = _ends(raw, batch), valid & ~np.pad(valid[:, 1:], ((0, 0), (0, 1)))
    if not mask:
        if ends is not None and (ends.sum(axis=1) == 1).all() | _stays_set(ends) and not (ends == is_last).all():
            raise SourceError(
                f"{raw.origin}: each of the {batch[0]:,} rows has one end, so it may be an episode and not a tick",
                f"Give {option('layout', 'padded')} if time is the second axis, else {option('layout', 'time_major')}.",
            )
        if ends is None:
            return "start" not in raw.by_role() and batch[0] != batch[1] == raw.options.time_limit
        return bool((ends == is_last).all())
    is_unbroken = (is_last.sum(axis=1) <= 1).all() and (valid[:, 0].all() or valid[:, -1].all())
    fits_flags = ends is None or not (ends & valid & ~is_last).any()
    return bool(is_unbroken and fits_flags and (mask != "masks" or (ends is not None and (ends & is_last).any())))


def arrange(raw: Raw) -> Rows:
    batch = _batch(raw)
    assert batch is not None
    (mask, valid), ends, roles = _mask(raw, batch), _ends(raw, batch), raw.by_role()
    if ends is not None and not mask:
        after = np.cumsum(ends, axis=1) > ends
        is_idle = "reward" in roles and not raw.whole(roles["reward"])[after].any()
        valid = ~after if (is_idle and not ends[after].any()) or ends[after].all() else valid
    has_several = "start" in roles or (ends is not None and (np.cumsum(ends & valid, axis=1) > ends)[valid].any())
    known = () if mask in raw.options.given_names() else (mask,)
    return Rows(by_sequence(raw, valid, "lane" if has_several else "episode", known))


def _batch(raw: Raw) -> tuple[int, ...] | None:
    """The two leading axes, if the arrays that have a number for each step share them."""
    roles = raw.by_role()
    shapes = [raw.shapes[roles[role]] for role in ("reward", "action") if role in roles]
    is_deep = shapes and (
        "reward" in roles or len(raw.shapes.get(roles.get("state", ""), ())) > 2 or raw.options.layout
    )
    if not is_deep or len(shapes[0]) < 2 or shapes[0][1] < 2:
        return None
    marks = (raw.shapes[roles[role]] for role in ("start", "episode", "step", *FLAGS) if role in roles)
    return shapes[0][:2] if "reward" in roles or raw.options.layout or all(len(shape) > 1 for shape in marks) else None


def _mask(raw: Raw, batch: tuple[int, ...]) -> tuple[str, NDArray[np.bool_]]:
    """The array that tells the steps, or "", and where they are."""
    roles, taken = raw.by_role(), raw.options.given_names()
    usual = [
        name for name in (*_MASKS, *_PADDINGS, *_LENGTHS) if name not in taken and "valid" not in raw.options.columns
    ]
    for name in (*(roles[role] for role in ("valid", "padding") if role in roles), *usual):
        if name in _LENGTHS and raw.shapes.get(name) == batch[:1]:
            return name, np.arange(batch[1]) < raw.whole(name)[:, None]
        if raw.shapes.get(name) in (batch, (*batch, 1)):
            return name, (raw.whole(name).reshape(batch) != 0) ^ (name in (*_PADDINGS, roles.get("padding")))
    return "", np.ones(batch, bool)


def _ends(raw: Raw, batch: tuple[int, ...]) -> NDArray[np.bool_] | None:
    names = [name for role, name in raw.by_role().items() if role in FLAGS and raw.shapes[name] in (batch, (*batch, 1))]
    return np.logical_or.reduce([raw.whole(name).reshape(batch) != 0 for name in names]) if names else None


def _stays_set(ends: NDArray[np.bool_]) -> bool:
    return bool((ends == np.logical_or.accumulate(ends, axis=1)).all() and ends[:, -1].all() and not ends[:, 0].any())
