"""Reads the right answer from a task, and the given one from a reply."""
