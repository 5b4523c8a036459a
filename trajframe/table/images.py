"""States that are images, as RGB pictures."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.table import arrow

# Anything smaller is more likely a grid of symbols.
_LEAST_SIDE = 8
_MOST_CHANNELS = 16


def as_pictures(states: pa.Array | pa.ChunkedArray) -> NDArray[np.uint8] | None:
    """A column of images as [rows, height, width, 3], or None if it holds something else.

    An image is an Array of bytes: grey, or with channels first or last. Three channels are RGB, and any other number is
    a stack of grey frames, of which the latest is shown. Of a Struct, the first field that holds images is shown.
    """
    if pa.types.is_struct(states.type):
        return next((found for field in states.flatten() if (found := as_pictures(field)) is not None), None)
    kind, shape = states.type, list[int]()
    while pa.types.is_fixed_size_list(kind):
        kind, shape = kind.value_type, [*shape, kind.list_size]
    if kind != pa.uint8() or not 2 <= len(shape) <= 4 or sorted(shape)[-2] < _LEAST_SIDE or states.null_count:
        return None
    images = arrow.to_numpy(states)
    if len(shape) == 4:  # a stack of images that each have channels
        images = images[:, -1]
    if images.ndim == 3:
        images = images[..., None]
    if images.shape[1] < images.shape[3]:
        images = np.moveaxis(images, 1, -1)
    if images.shape[3] > _MOST_CHANNELS:
        return None
    return images if images.shape[3] == 3 else np.repeat(images[..., -1:], 3, axis=3)
