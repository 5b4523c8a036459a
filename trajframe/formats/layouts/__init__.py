"""From columns to steps: a module for each known layout, whose docstring states its conventions."""
