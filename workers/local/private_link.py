"""A symlink in a run's folder to the socket of the run's private Redis, so that other commands can watch the run."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from ...configs.paths import cache_folder
from ...pipeline.files.base import Location
from ..host.cleanup import PREFIX

LINK = ".redis"
SOCKET = "redis-{}.sock"
"""The socket's file name. It is numbered, because one program may have several runs at once."""


def _cached_folder(location: Location) -> Path:
    """A folder in an object store has its link in this user's cache, and so does a sweep, which has no folder."""
    name = str(location.resolve()) if isinstance(location, Path) else location.rstrip("/")
    return cache_folder() / "links" / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


@contextlib.contextmanager
def linked(location: Location, socket: str | None, is_sweep: bool = False) -> Iterator[None]:
    """Keep a symlink to `socket` in the folder for the duration of the block. The caller must hold the run's lock."""
    folder = location if isinstance(location, Path) and not is_sweep else _cached_folder(location)
    (folder / LINK).unlink(missing_ok=True)
    # Some file systems do not support symlinks. The run works without one.
    with contextlib.suppress(OSError):
        if socket:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / LINK).symlink_to(socket)
    try:
        yield
    finally:
        (folder / LINK).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if folder != location:
                folder.rmdir()


def private_url(location: Location) -> str | None:
    """Return the URL of the private Redis that the folder links to, or None.

    The folder may come from someone else, so the link is followed only to this user's socket in a rollstream scratch
    folder.
    """
    for folder in [*([location] if isinstance(location, Path) else []), _cached_folder(location)]:
        with contextlib.suppress(OSError):
            socket = (folder / LINK).readlink()
            if socket.match(f"{PREFIX}*/{SOCKET.format('*')}") and socket.lstat().st_uid == os.getuid():
                return f"unix://{quote(str(socket))}"
    return None
