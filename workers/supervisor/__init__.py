"""The first process of a sandbox or container. It runs as a program of its own, on the standard library alone."""
