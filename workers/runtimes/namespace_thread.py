"""Starts programs in other PID and mount namespaces directly, which a worker with CAP_SYS_ADMIN may do.

That saves the start of `nsenter`, and two processes that would wait for each box. A thread's children start in the
thread's namespaces, so one thread moves to a box's, starts the program, and moves back.
"""

import asyncio
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

CLONE_FS, CLONE_NEWNS, CLONE_NEWPID = 0x200, 0x20000, 0x20000000


class NamespaceThread:
    def __init__(self) -> None:
        """Raises OSError without that capability, or before Linux 5.8."""
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._own = os.pidfd_open(os.getpid())
        self._thread = ThreadPoolExecutor(1, "namespaces")
        try:
            # A thread may change its mount namespace only once it has a working directory of its own.
            self._thread.submit(self._call, "unshare", CLONE_FS).result()
            self._thread.submit(self._call, "setns", self._own, CLONE_NEWPID | CLONE_NEWNS).result()
        except OSError:
            os.close(self._own)
            self._thread.shutdown()
            raise

    async def run_in(self, pidfd: int, start: Callable[[], T]) -> T:
        """Call `start` in the namespaces of that process."""
        # The event loop closes a pidfd when its process exits, and the number may then pass to another's.
        copy = os.dup(pidfd)
        try:
            return await self._run(start, "setns", copy, CLONE_NEWPID | CLONE_NEWNS)
        finally:
            os.close(copy)

    async def run_in_new(self, start: Callable[[], T]) -> T:
        """Call `start` so that its child is the first process of a new PID namespace."""
        return await self._run(start, "unshare", CLONE_NEWPID)

    async def _run(self, start: Callable[[], T], function: str, *arguments: int) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._visit, start, function, *arguments)

    def _visit(self, start: Callable[[], T], function: str, *arguments: int) -> T:
        self._call(function, *arguments)
        try:
            return start()
        finally:
            self._call("setns", self._own, CLONE_NEWPID | CLONE_NEWNS)

    def _call(self, function: str, *arguments: int) -> None:
        # `os` has these two functions only from Python 3.12 on.
        if getattr(self._libc, function)(*arguments):
            raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


@cache
def namespace_thread() -> NamespaceThread | None:
    try:
        return NamespaceThread()
    except (AttributeError, OSError):
        return None


os.register_at_fork(after_in_child=namespace_thread.cache_clear)
