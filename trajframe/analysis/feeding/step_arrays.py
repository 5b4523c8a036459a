"""Columns of a steps table as NumPy arrays, in memory or mapped from files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trajframe.errors import TrajframeError

UNKNOWN = -1


class ArrayLayout(NamedTuple):
    """One array. `path` is its column's name, followed by its keys in a Dict. Text is held as places in `words`."""

    path: list[str]
    dtype: str
    shape: list[int]
    words: list[str] | None = None


@dataclass(frozen=True)
class StepArrays:
    """The arrays that `layouts` describe, and where each step is in them.

    The arrays have their rows in the order in which they were read, and those of `state` go on with the final states.
    `places` gives each row's place in them, for rows counted in key order. It is empty if the two orders are the same.
    `stretches` has a row for each stretch of consecutive steps: its first row, the row after its last, the place of its
    final state or `UNKNOWN`, and 1 if it ends its episode.
    """

    layouts: list[ArrayLayout]
    stretches: NDArray[np.int64]
    places: NDArray[np.int64]
    columns: dict[str, list[tuple[list[str], NDArray[Any], NDArray[np.str_] | None]]]
    folder: Path | None

    @classmethod
    def of(cls, layouts: list[ArrayLayout], buffers: list[Any], folder: Path | None = None) -> "StepArrays":
        """From the bytes of each array. The last two are `stretches` and `places`."""
        *arrays, stretches, places = (
            np.ndarray(layout.shape, layout.dtype, buffer) for layout, buffer in zip(layouts, buffers, strict=True)
        )
        columns: dict[str, list[Any]] = {}
        for layout, array in zip(layouts, arrays, strict=False):
            words = None if layout.words is None else np.array(layout.words, np.str_)
            columns.setdefault(layout.path[0], []).append((layout.path[1:], array, words))
        return cls(layouts, stretches, places, columns, folder)

    @classmethod
    def mapped(cls, layouts: list[ArrayLayout], folder: Path) -> "StepArrays":
        """From a file for each array, named by its number."""
        files = [folder / str(number) for number in range(len(layouts))]
        try:
            return cls.of(
                layouts, [np.memmap(file, mode="r") if file.stat().st_size else b"" for file in files], folder
            )
        except (OSError, TypeError) as error:  # NumPy's TypeError is for a file that is too short
            raise TrajframeError(f"the cache in {folder} is missing or damaged. Make the sampler again.") from error

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self.folder is None else (self.mapped, (self.layouts, self.folder))

    def places_of(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """The row after the last is allowed, and its place means nothing."""
        return self.places.take(rows, mode="clip") if len(self.places) else rows

    def take(self, column: str, places: NDArray[np.int64], zero_at: NDArray[np.bool_] | None = None) -> Any:
        """A fresh array of the column's entries at `places`, or a dict of them for a Dict."""
        found: dict[str, Any] = {}
        for keys, array, words in self.columns[column]:
            values = array.take(places, 0) if words is None else words.take(array.take(places, 0))
            if zero_at is not None:
                values[zero_at] = np.zeros((), values.dtype)
            if not keys:
                return values
            parent = found
            for key in keys[:-1]:
                parent = parent.setdefault(key, {})
            parent[keys[-1]] = values
        return found
