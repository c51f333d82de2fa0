"""Finds task files, and reads their rows as streams."""
