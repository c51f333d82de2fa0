"""Watches the disks that hold this worker's boxes, so that a full disk is never taken for an agent's failure."""

import asyncio
import contextlib
import logging
import os
import subprocess
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .cleanup import cleanup

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.05
WARN_EVERY_SECONDS = 60


class Threshold(NamedTuple):
    """Free space is below it if it is less than both the bytes and the share of the disk."""

    bytes: int
    share: float


NEARLY_FULL, FULL = Threshold(2**30, 0.05), Threshold(2**27, 0.01)

_most_free: dict[str, int] = {}
"""The folders whose disks are watched, each with the most free bytes that it has been seen to have."""
_watches: set["DiskWatch"] = set()
_thread: threading.Thread | None = None
_lock = threading.Lock()
_next_warning = 0.0


def _is_below(folder: str, threshold: Threshold) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False  # Such as the folder of an engine that runs in a virtual machine.
    free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    _most_free[folder] = max(free, _most_free.get(folder, 0))
    lacks_bytes = free < min(threshold.bytes, threshold.share * disk.f_blocks * disk.f_frsize)
    # A file system also has a limited number of files. A file is taken to be worth 64 KiB.
    return lacks_bytes or disk.f_favail < min(threshold.bytes / 2**16, threshold.share * disk.f_files)


def has_room() -> bool:
    """Return whether the worker may take new work. If not, say so in the log now and then."""
    global _next_warning
    folders = {str(cleanup().scratch), *list(_most_free)}
    if (full := next((it for it in folders if _is_below(it, NEARLY_FULL)), None)) and time.monotonic() > _next_warning:
        _next_warning = time.monotonic() + WARN_EVERY_SECONDS
        log.warning("The disk of %s is nearly full, so no new rollout starts here; free some space on it", full)
    return not full


def _watch_all() -> None:
    global _thread
    while True:
        time.sleep(CHECK_SECONDS)
        with _lock:
            if not (watches := list(_watches)):
                _thread = None
                return
        for folder in (it for it in list(_most_free) if _is_below(it, FULL)):
            for watch in (it for it in watches if folder in it.folders):
                watch.full = folder


class DiskWatch:
    """Notes whether a disk was full at any time in one box's life."""

    def __init__(self, other_folders: Iterable[str] = ()) -> None:
        global _thread
        self.folders = [str(cleanup().scratch), *other_folders]
        self.full: str | None = None
        self._check()
        with _lock:
            _watches.add(self)
            if not _thread:
                _thread = threading.Thread(target=_watch_all, name="disk-watch", daemon=True)
                _thread.start()

    async def usage(self, measure_box: Callable[[], Awaitable[int]]) -> dict[str, Any]:
        """Return keys for `Runtime.usage`. A box has itself to blame if it holds half of the room that there was."""
        self._check()
        if not self.full:
            return {}
        if await measure_box() > _most_free[self.full] / 2:
            return {"limits_met": ["disk"]}
        return {
            "harm": f"the disk of {self.full} was full while the box ran, mostly with what others wrote; "
            "set runtime.disk, or free some space"
        }

    def close(self) -> None:
        with _lock:
            _watches.discard(self)

    def _check(self) -> None:
        self.full = next((it for it in self.folders if _is_below(it, FULL)), self.full)


async def bytes_in(folder: Path) -> int:
    done = await asyncio.to_thread(subprocess.run, ["du", "-skx", folder], capture_output=True, check=False)
    with contextlib.suppress(IndexError):
        return int(done.stdout.split()[0]) * 1024
    return 0
