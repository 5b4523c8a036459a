"""From columns to steps."""
