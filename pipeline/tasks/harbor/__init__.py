"""Reads tasks in Harbor's format."""
