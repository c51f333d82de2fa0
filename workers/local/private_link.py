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


def _links(location: Location) -> list[Path]:
    """There is a second link in this user's cache, for a sweep, an object store or a folder that has been removed."""
    name = str(location.resolve()) if isinstance(location, Path) else location.rstrip("/")
    cached = cache_folder() / "links" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}{LINK}"
    return [location / LINK, cached] if isinstance(location, Path) else [cached]


@contextlib.contextmanager
def linked(location: Location, socket: str | None, is_sweep: bool = False) -> Iterator[None]:
    """Keep symlinks to `socket` for the duration of the block. The caller must hold the run's lock."""
    links = _links(location)[-1:] if is_sweep else _links(location)
    for link in links:
        # Some file systems do not support symlinks. The run works without one.
        with contextlib.suppress(OSError):
            link.unlink(missing_ok=True)
            if socket:
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(socket)
    try:
        yield
    finally:
        for link in links:
            with contextlib.suppress(OSError):
                link.unlink()


def private_url(location: Location) -> str | None:
    """Return the URL of the private Redis that the folder links to, or None.

    The folder may come from someone else, so the link is followed only to this user's socket in a rollstream scratch
    folder.
    """
    for link in _links(location):
        with contextlib.suppress(OSError):
            socket = link.readlink()
            if socket.match(f"{PREFIX}*/{SOCKET.format('*')}") and socket.lstat().st_uid == os.getuid():
                return f"unix://{quote(str(socket))}"
    return None
