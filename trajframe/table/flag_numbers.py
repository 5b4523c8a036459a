"""Which numbers a flag may hold. This module needs no polars, so that `tj.arrays` can use it.

In a steps table, a column is a flag because of its name, and any number but 0 is true. Everywhere else (another tool's
file, a bare array, a mask) only 0 and 1 are accepted: other numbers suggest that the wrong column was taken.
"""

from typing import Any


def is_strict_flag(numbers: Any) -> Any:
    """Which entries of a NumPy array or a polars Series are 0 or 1."""
    return (numbers == 0) | (numbers == 1)
