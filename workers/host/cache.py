"""Locks in the cache folder. Downloads and builds are done once per host and shared by a user's workers."""

import asyncio
import contextlib
import fcntl
import hashlib
from collections.abc import AsyncIterator, Iterator
from typing import IO

from ...configs.paths import cache_folder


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
async def exclusively_async(*names: str) -> AsyncIterator[None]:
    """Like `exclusively`, but wait without blocking the event loop. Of several names, the first free one is held."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(_open_lock(name)) for name in names]
        while not any(map(_try_lock, files)):  # Another process cannot wake this one.
            await asyncio.sleep(0.1)
        yield


def _try_lock(file: IO[str]) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
