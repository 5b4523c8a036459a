"""Returns and advantages as polars expressions."""
