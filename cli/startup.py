"""Tunes the process of a command that runs many child processes."""

import asyncio
import contextlib
import gc
import os
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..workers.host.process import raise_file_limit

T = TypeVar("T")


def prepare_for_children() -> None:
    """Tune garbage collection and child watching.

    These settings affect the whole process, so only commands apply them, never the Python API.
    """
    # By default the garbage collector repeatedly scans all imported modules, and every live session stalls meanwhile.
    gc.freeze()
    gc.set_threshold(5000, 4, 4)
    # Before 3.12, asyncio starts a thread to wait for each child, unless it is told to use pidfds.
    if sys.version_info < (3, 12) and sys.platform == "linux":

        class Watcher(asyncio.PidfdChildWatcher):
            def is_active(self) -> bool:
                # asyncio attaches a watcher only to the main thread's loop, and `run` has its loop in another thread.
                if not super().is_active():
                    self.attach_loop(asyncio.get_running_loop())
                return True

        with contextlib.suppress(OSError):
            os.close(os.pidfd_open(os.getpid()))
            asyncio.set_child_watcher(Watcher())


def run_with_children(main: Coroutine[Any, Any, T]) -> T:
    """Call `asyncio.run`, after preparing the process to run many children."""
    raise_file_limit()
    prepare_for_children()
    return asyncio.run(main)
