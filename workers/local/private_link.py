"""A link in a run's folder to the private Redis of its `run`, by which other commands watch it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from ..host.cleanup import PREFIX

LINK = ".redis"
SOCKET = "redis-{}.sock"
"""Numbered, because a program may have several runs at once."""


@contextlib.contextmanager
def linked(folder: Path, socket: str | None) -> Iterator[None]:
    """Call with the run's lock held."""
    (folder / LINK).unlink(missing_ok=True)
    # Some file systems have no links, and the run does without.
    with contextlib.suppress(OSError):
        if socket:
            (folder / LINK).symlink_to(socket)
    try:
        yield
    finally:
        (folder / LINK).unlink(missing_ok=True)


def private_url(folder: Path) -> str | None:
    """A folder may have come from someone else, so only a link to a socket like ours is followed."""
    with contextlib.suppress(OSError):
        socket = (folder / LINK).readlink()
        if socket.match(f"{PREFIX}*/{SOCKET.format('*')}") and socket.lstat().st_uid == os.getuid():
            return f"unix://{quote(str(socket))}"
    return None
