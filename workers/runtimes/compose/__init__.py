"""Runs a box as the main service of a compose project."""
