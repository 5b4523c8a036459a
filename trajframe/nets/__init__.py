"""NumPy networks with hand-derived derivatives."""
