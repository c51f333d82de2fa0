"""The `bash` agent. It runs as a program of its own, on the standard library alone."""
