"""Finding, making, stepping and rendering environments."""
