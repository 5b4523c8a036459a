"""The logprobs of stored actions under any policy, with the masks that they were chosen under."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from trajframe.errors import TrajframeError, warn
from trajframe.kernels.types import Flags, Floats
from trajframe.nets.masks import MASK_COLUMN, are_allowed, as_masks, count_choices
from trajframe.rollout.adapters.agent import named_keywords
from trajframe.rollout.adapters.base import Behavior, one_each
from trajframe.rollout.adapters.simple import FunctionBehavior
from trajframe.rollout.behaviors import PolicySource, as_behavior
from trajframe.table import arrow
from trajframe.table.spaces import Space, as_batch


class _Parts(dict[str, Any]):
    """A Struct's fields. Those of a Tuple space also answer to their positions, as they do in a rollout."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int) and str(key) in self:
            return self[str(key)]
        raise KeyError(key)


def as_numpy(column: pl.Series) -> Any:
    """A column as a user's function takes it: an array of its own, or a dict of them."""
    if column.has_nulls():
        raise TrajframeError(f"{column.name} has nulls. Fill them, or filter out their episodes.")
    if column.dtype == pl.Struct:
        return _Parts({field.name: as_numpy(field) for field in column.struct.unnest()})
    if column.dtype in (pl.Array, pl.List):
        return arrow.to_numpy(column.to_arrow(), column.name).copy()
    return column.to_numpy(writable=True)


class _LogprobFunction(Behavior):
    gives_logprobs = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._takes_mask = function, "mask" in named_keywords(function, positional=2)

    def logprob(self, states: Any, actions: Any, mask: Any = None) -> Floats:
        keywords = {"mask": self._masks(mask)} if self._takes_mask else {}
        return one_each(
            self._function(as_numpy(states), as_numpy(actions), **keywords), len(states), "what the policy returns"
        )


def as_scorer(policy: PolicySource) -> Behavior:
    """Here a plain function may also be one from a batch of states and one of actions to their logprobs."""
    behavior = as_behavior(policy)
    if isinstance(behavior, FunctionBehavior) and _takes_two(behavior.function):
        return _LogprobFunction(behavior.function)
    return behavior


def _takes_two(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # a builtin
        pass
    return True


def has_masks(schema: pl.Schema, *, is_expected: bool) -> bool:
    """Whether `action_mask` holds the masks that the actions were chosen under.

    Ours are Boolean. Numbers under that name come from an info, which may describe the next state, so they count only
    for a policy that `is_expected` to have masks.
    """
    dtype = schema.get(MASK_COLUMN, pl.Null)
    return dtype != pl.Null if is_expected else getattr(dtype, "inner", None) == pl.Boolean


def stored_masks(space: Space, column: pl.Series) -> Flags:
    """A row that is null, as those of a run without masks are, allows everything."""
    masks, present = np.ones((len(column), count_choices(space)), np.bool_), column.is_not_null()
    if present.any():
        masks[present.to_numpy()] = as_masks(space, column.filter(present))
    return masks


def mask_column(behavior: Behavior, schema: pl.Schema) -> str | None:
    return MASK_COLUMN if has_masks(schema, is_expected=behavior.action_mask is not None) else None


def score(behavior: Behavior, rows: pl.DataFrame, mask: str | None) -> Floats:
    """The logprob of each row's action in its state. `mask` names the column of the masks."""
    masks: pl.Series | Flags | None = None
    if mask is not None and rows[mask].null_count() < rows.height:
        if (space := behavior.action_space) is None:
            masks = rows[mask]
        elif mask != MASK_COLUMN or behavior.action_mask is not None or _were_obeyed(space, rows):
            masks = stored_masks(space, rows[mask])
    return behavior.logprob(rows["state"], rows["action"], masks)


def _were_obeyed(space: Space, rows: pl.DataFrame) -> bool:
    """Whether the actions kept to `action_mask`. They need not have if it is a step's info, or was ignored."""
    with suppress(TrajframeError):
        if are_allowed(space, as_batch(space, rows["action"], "action"), stored_masks(space, rows[MASK_COLUMN])).all():
            return True
    warn(f"some stored actions were not chosen under the {MASK_COLUMN} of their rows, so it is not applied.")
    return False
