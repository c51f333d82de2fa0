"""A run's traces in other programs' formats. Each module has `write(episodes, path)`, which returns a count."""
