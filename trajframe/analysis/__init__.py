"""Summaries, checks and samples of a steps table."""
