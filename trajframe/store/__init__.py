"""Run folders, footers, reading and writing: the only code that touches a run's files."""
