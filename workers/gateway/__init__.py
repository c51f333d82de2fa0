"""Stands between agents and their models: it holds the keys, and records the calls."""
