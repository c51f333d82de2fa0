"""Prepares a command's process and its connection."""

import asyncio
import contextlib
import os
import resource
import sys
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from ..configs.errors import UsageError
from ..pipeline.store import Store

T = TypeVar("T")


def open_store(url: str | None) -> Store:
    if not url:
        raise UsageError("this command needs a Redis: pass --redis URL or set REDIS_URL, as in redis://127.0.0.1:6379")
    return Store.from_url(url)


@contextlib.asynccontextmanager
async def connect(url: str | None) -> AsyncIterator[Store]:
    """A store whose server is there and fit for use."""
    async with open_store(url) as store:
        await store.check_server()
        yield store


def run_with_children(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, for a process that holds many child processes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        # Children inherit it, and some programs are slow under a far higher one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))

    async def watched() -> T:
        # Before 3.12, asyncio waits for each child in a thread of its own.
        if sys.version_info < (3, 12) and sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.close(os.pidfd_open(os.getpid()))
                watcher = asyncio.PidfdChildWatcher()
                watcher.attach_loop(asyncio.get_running_loop())
                asyncio.set_child_watcher(watcher)
        return await main

    return asyncio.run(watched())
