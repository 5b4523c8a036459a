"""One protocol, "call this on every worker", and the engines behind it."""
