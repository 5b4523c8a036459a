"""The linter for rollouts."""
