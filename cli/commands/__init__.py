"""Declares the commands. Each imports its implementation only when it runs, to start quickly."""
