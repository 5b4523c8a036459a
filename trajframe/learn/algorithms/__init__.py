"""The algorithms that the training loop can run."""
