"""Runs a Harbor task in a box."""
