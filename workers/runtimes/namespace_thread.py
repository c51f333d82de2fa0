"""Starts programs in other PID and mount namespaces directly, which a worker with CAP_SYS_ADMIN may do.

That saves the start of `nsenter`, and two processes that would wait for each box. A thread's children start in the
thread's namespaces, so one thread moves to a box's, starts the program, and moves back.
"""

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
            self.run_in(self._own, lambda: None)
        except OSError:
            os.close(self._own)
            self._thread.shutdown()
            raise

    def run_in(self, pidfd: int, start: Callable[[], T]) -> T:
        """Call `start` in the namespaces of that process."""
        return self._thread.submit(self._visit, start, "setns", pidfd, CLONE_NEWPID | CLONE_NEWNS).result()

    def run_in_new(self, start: Callable[[], T]) -> T:
        """Call `start` so that its child is the first process of a new PID namespace."""
        return self._thread.submit(self._visit, start, "unshare", CLONE_NEWPID).result()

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
