"""The first process of a sandbox or container. It runs as a separate program and uses only the standard library."""
