"""Limits what a box may use of its host, and measures what it used."""
