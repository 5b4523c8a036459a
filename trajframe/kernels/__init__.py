"""numba loops over NumPy arrays. They know nothing of polars."""
