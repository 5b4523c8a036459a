"""Advantages for whole stored runs."""
