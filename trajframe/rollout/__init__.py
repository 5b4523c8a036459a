"""Finding environments, stepping them and recording what happens."""
