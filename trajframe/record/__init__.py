"""Recording other people's loops."""
