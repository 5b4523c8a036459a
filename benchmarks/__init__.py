"""trajframe and its peers, side by side. docs/benchmarks.md says how to run these."""
