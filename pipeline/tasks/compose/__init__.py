"""Reads and checks the compose file of a Harbor task. The producer and the worker use the same code."""
