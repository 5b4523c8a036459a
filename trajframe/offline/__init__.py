"""Answers from stored steps alone."""
