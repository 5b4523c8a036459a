"""Suites of training runs."""
