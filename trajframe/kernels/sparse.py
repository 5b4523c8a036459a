"""The product of a sparse matrix and a vector."""

import numpy as np
from numpy.typing import NDArray

from trajframe.kernels.jit import kernel


@kernel
def sparse_product(
    row_starts: NDArray[np.int64],
    columns: NDArray[np.uint32],
    entries: NDArray[np.float64],
    vector: NDArray[np.float64],
    product: NDArray[np.float64],
) -> None:
    """Row i of the matrix has the `entries` from `row_starts[i]` up to `row_starts[i + 1]`, in their `columns`."""
    for row in range(len(product)):
        start, stop = row_starts[row], row_starts[row + 1]
        total = 0.0
        for entry, column in zip(entries[start:stop], columns[start:stop]):  # noqa: B905 (numba has no strict)
            total += entry * vector[column]
        product[row] = total
