"""Feeding a learner. `sampler` and `step_arrays` need only NumPy, so a DataLoader's worker never runs polars."""
