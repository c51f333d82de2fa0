"""The program that runs a box's processes for the worker. It uses only the standard library."""
