"""The cache folder and its locks. Downloads and builds are done once per host and shared by a user's workers."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollstream")
    return Path(os.environ.get("ROLLSTREAM_CACHE") or default).resolve()


def _open_lock(name: str) -> IO[str]:
    path = cache_folder() / "locks" / hashlib.sha256(name.encode()).hexdigest()[:32]
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w")


@contextlib.contextmanager
def exclusively(name: str) -> Iterator[int]:
    """Hold a host-wide lock on `name`, waiting for it if necessary.

    Yields the lock's file descriptor; a child process that inherits it holds the lock too.
    """
    with _open_lock(name) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


@contextlib.asynccontextmanager
async def exclusively_async(name: str) -> AsyncIterator[None]:
    """Like `exclusively`, but wait without blocking the event loop."""
    with _open_lock(name) as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.1)
        yield
