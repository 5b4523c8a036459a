"""Copies of the values that an environment or an agent gives, which it may later overwrite, checked against a space."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from trajframe.errors import TrajframeError
from trajframe.table import spaces
from trajframe.table.spaces import NUMERIC, Space, SpaceValues


def host(value: Any) -> Any:
    """A tensor or array, on whichever device, as something that NumPy reads. bfloat16 becomes float32."""
    if not hasattr(value, "detach"):
        is_bfloat16 = getattr(getattr(value, "dtype", None), "kind", "") == "V" and value.dtype.name == "bfloat16"
        return np.asarray(value).astype(np.float32) if is_bfloat16 else value
    tensor = value.detach().cpu()
    return (tensor.float() if "bfloat16" in str(getattr(tensor, "dtype", "")) else tensor).numpy()


def copy_values(space: Space, values: Any, lanes: int | None, *, keep_floats: bool = False) -> SpaceValues:
    """A vector environment's batch of `lanes` values, or one value for None, in new arrays of the stored types.

    With `keep_floats`, floats keep their own precision. Raises ValueError, TypeError or LookupError if they do not fit.
    """
    if isinstance(space, NUMERIC):
        given = np.asarray(host(values))
        stored = spaces.conform(space, given, () if lanes is None else (lanes,))
        is_kept = keep_floats and given.dtype.kind == stored.dtype.kind == "f"
        return (given.reshape(stored.shape) if is_kept else stored).copy()
    if (inner := spaces.parts(space)) is None:
        return spaces.stack(space, [values] if lanes is None else [values[lane] for lane in range(lanes)])
    copies = {key: copy_values(part, values[key], lanes, keep_floats=keep_floats) for key, part in inner.items()}
    return copies if isinstance(space, Mapping) else tuple(copies.values())


@contextmanager
def fitting(space: Space, name: str) -> Iterator[None]:
    """Turn the failure to copy a value of `space` into a recorder's refusal of `name`."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TrajframeError(
            f"cannot record {name}: it does not fit the environment's space {space}, as {cause}. Correct the space."
        ) from error


def copier(space: Space, lanes: int | None, name: str) -> Callable[[Any], SpaceValues]:
    """`copy_values` for a recorder: it keeps floats, is quick on what plainly fits, and refuses `name` with advice."""

    def copy_checked(values: Any) -> SpaceValues:
        with fitting(space, name):
            return copy_values(space, values, lanes, keep_floats=True)

    if (inner := spaces.parts(space)) is not None:
        copiers, is_dict = {key: copier(part, lanes, name) for key, part in inner.items()}, isinstance(space, Mapping)

        def copy_parts(values: Any) -> SpaceValues:
            try:
                copies = {key: copy_part(values[key]) for key, copy_part in copiers.items()}
            except (TrajframeError, TypeError, LookupError):
                return copy_checked(values)  # whose refusal names the whole space
            return copies if is_dict else tuple(copies.values())

        return copy_parts
    if not isinstance(space, NUMERIC):
        return copy_checked
    shape, dtype = (*(() if lanes is None else (lanes,)), *(space.shape or ())), spaces.stored_dtype(space)
    safe_dtypes = {np.dtype(kind) for kind in "?bBhHiIlLqQefd" if dtype.kind == "f" or np.can_cast(kind, dtype)}

    def copy_array(values: Any) -> SpaceValues:
        if type(values) is np.ndarray:
            copied = values.copy()
        elif isinstance(values, (int, float, np.generic)):
            copied = np.array(values)
        else:
            return copy_checked(values)
        return copied if copied.shape == shape and copied.dtype in safe_dtypes else copy_checked(values)

    return copy_array
