"""Prepares a command's process."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_with_children(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, for a process that holds many child processes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        # Children inherit it, and some programs are slow under a far higher one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))

    # By default the collector walks all our modules again and again, and every live session waits meanwhile.
    gc.freeze()
    gc.set_threshold(5000, 4, 4)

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
