"""The agent of the `bash` and `chat` harnesses. It runs as a separate program, and uses only the standard library."""
