"""Turns task files and Harbor folders into tasks."""
