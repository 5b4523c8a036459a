"""Batch-major [N, T, …] arrays, with a mask or lengths that tell steps from padding. Time is the second axis, a reward
follows the action on its row, and each sequence is an episode. Without a mask, what follows a sequence's first end
flag is padding if it has no reward or is flagged throughout, and is else further episodes.
"""

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import option
from trajframe.formats.errors import SourceError
from trajframe.formats.layouts.base import Rows, by_sequence
from trajframe.formats.names import MARKER_ROLES
from trajframe.formats.readers.raw import Raw
from trajframe.table.flags import FLAGS

_MASKS = ("mask", "valid", "valids", "is_valid", "valid_mask", "attention_mask", "filled", "masks")
_PADDINGS = ("padding", "padded", "is_pad", "is_padding")
_LENGTHS = ("lengths", "length", "seq_lens", "episode_lengths")


def recognises(raw: Raw) -> bool:
    """A [T, N] buffer has the same shapes, so the mask, the flags or the time limit must show that time runs across."""
    if not (batch := _batch(raw)) or raw.options.layout:
        return bool(batch)
    (mask, valid), ends, roles = _mask(raw, batch), _ends(raw, batch), raw.by_role()
    is_last = _last_of_each_row(valid)
    if mask and not (valid.all() and (ends is not None or "start" in roles)):
        is_unbroken = (is_last.sum(axis=1) <= 1).all() and (valid[:, 0].all() or valid[:, -1].all())
        if ends is None:
            return bool(is_unbroken and mask != "masks")
        runs_down = (ends == _last_of_each_row(valid.T).T).all() and (ends != is_last).any()
        fits = not (ends & valid & ~is_last).any() and (mask != "masks" or (ends & is_last).any())
        return bool(is_unbroken and fits and not runs_down)
    if ends is None:
        return roles.keys().isdisjoint(MARKER_ROLES) and batch[0] != batch[1] == raw.options.time_limit
    stays_set = (ends == np.logical_or.accumulate(ends, axis=1)).all() and ends[:, -1].all() and not ends[:, 0].any()
    if (stays_set or (ends.sum(axis=1) == 1).all()) and (ends != is_last).any():
        raise SourceError(
            f"{raw.origin}: each of the {batch[0]:,} rows has one end, so it may be an episode and not a tick",
            f"Give {option('layout', 'padded')} if time is the second axis, else {option('layout', 'time_major')}.",
        )
    return bool((ends == is_last).all())


def arrange(raw: Raw) -> Rows:
    (mask, valid), ends, roles = _mask(raw, _batch(raw)), _ends(raw, _batch(raw)), raw.by_role()
    after = np.zeros_like(valid) if ends is None else np.cumsum(ends & valid, axis=1) > ends
    if ends is not None and not mask:
        is_idle = "reward" in roles and not raw.whole(roles["reward"])[after].any() and not ends[after].any()
        valid = ~after if is_idle or ends[after].all() else valid
    key = "lane" if "start" in roles or after[valid].any() else "episode"
    return Rows(by_sequence(raw, valid, key, () if mask in raw.options.given_names() else (mask,)))


def _batch(raw: Raw) -> tuple[int, ...]:
    """The two leading axes of the rewards; or of the actions, if the states have them too. It may be empty."""
    roles = raw.by_role()
    reward, action, state = (raw.shapes.get(roles.get(role, ""), ()) for role in ("reward", "action", "state"))
    batch = (reward or action)[:2]
    is_shared = reward or raw.options.layout or (len(batch) == 2 and len(state) > 2 and state[1] - batch[1] in (0, 1))
    return batch if len(batch) == 2 and batch[1] > 1 and is_shared else ()


def _mask(raw: Raw, batch: tuple[int, ...]) -> tuple[str, NDArray[np.bool_]]:
    """The array that tells the steps, or "", and where they are."""
    roles, taken = raw.by_role(), raw.options.given_names()
    usual = [] if "valid" in raw.options.columns else [n for n in (*_MASKS, *_PADDINGS, *_LENGTHS) if n not in taken]
    for name in (*(roles[role] for role in ("valid", "padding") if role in roles), *usual):
        if name in _LENGTHS and raw.shapes.get(name) == batch[:1]:
            return name, np.arange(batch[1]) < raw.whole(name)[:, None]
        if raw.shapes.get(name) in (batch, (*batch, 1)):
            return name, (raw.whole(name).reshape(batch) != 0) ^ (name in (*_PADDINGS, roles.get("padding")))
    return "", np.ones(batch, bool)


def _ends(raw: Raw, batch: tuple[int, ...]) -> NDArray[np.bool_] | None:
    names = [name for role, name in raw.by_role().items() if role in FLAGS and raw.shapes[name] in (batch, (*batch, 1))]
    return np.logical_or.reduce([raw.whole(name).reshape(batch) != 0 for name in names]) if names else None


def _last_of_each_row(valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return valid & ~np.pad(valid[:, 1:], ((0, 0), (0, 1)))
