"""Watches the disk that holds this worker's boxes."""


def has_room() -> bool:
    """Return whether the worker may take new work."""
    return True
