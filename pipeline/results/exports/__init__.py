"""Exports a run's traces to other formats. Each format's module has `write(episodes, path)`, which returns a count."""
