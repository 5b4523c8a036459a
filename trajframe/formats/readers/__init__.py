"""From a file's bytes to columns."""
