"""Runtimes create the boxes in which agents and other programs run."""
