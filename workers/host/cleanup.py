"""Removes this process's scratch folder and kills its children's process groups when it exits or is killed."""

import atexit
import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

from . import reaper

# Kept short because agents create Unix sockets under this folder, and a socket's path is limited to 107 bytes.
PREFIX = "rs-scratch-"
# A subprocess box's own TMPDIR adds 37 bytes. That leaves 34 of the 103 that macOS allows, and the sockets of Python's
# `multiprocessing` need 32.
MAX_TMPDIR_BYTES = 32
SHORT_TMPDIR = Path("/tmp")


class Cleanup:
    """Owns the scratch folder, and tells the reaper process (see `reaper.py`) which process groups to kill."""

    def __init__(self) -> None:
        tmpdir = Path(tempfile.gettempdir()).resolve()
        is_too_long = len(os.fsencode(tmpdir)) > MAX_TMPDIR_BYTES
        parent = SHORT_TMPDIR if is_too_long and os.access(SHORT_TMPDIR, os.W_OK | os.X_OK) else tmpdir
        # Earlier releases used TMPDIR whatever its length.
        for folder in {tmpdir, parent}:
            _remove_abandoned(folder)
        self.scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent)).resolve()
        self._lock = (self.scratch / "draft").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        # The file is named "lock" only once it is locked, so that no other process mistakes this folder for an
        # abandoned one.
        (self.scratch / "draft").rename(self.scratch / "lock")
        self.groups: set[int] = set()
        self._reaper = self._start_reaper()
        atexit.register(self._finish)

    def add_group(self, group: int) -> None:
        self.groups.add(group)
        self._notify_reaper(f"+{group}\n")

    def remove_group(self, group: int) -> None:
        self.groups.discard(group)
        self._notify_reaper(f"-{group}\n")

    def add_cleanup_script(self, name: str, script: str) -> None:
        """Register a shell script that runs after this process ends, even if it crashes or is killed."""
        (self.scratch / f"{name}{reaper.SCRIPT_SUFFIX}").write_text(script)

    def _start_reaper(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            pass_fds=[self._lock.fileno()],
            start_new_session=True,
            bufsize=0,
        )

    def _notify_reaper(self, lines: str) -> None:
        """Send lines to the reaper. If it has died, start a new one and send that the full list of groups."""
        if self._reaper.poll() is not None:
            self._reaper = self._start_reaper()
            lines = "".join(f"+{group}\n" for group in self.groups)
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(lines.encode())

    def _finish(self) -> None:
        """Close the reaper's input, which makes it clean up, and wait for it to finish."""
        self._notify_reaper("")
        self._reaper.communicate()


def _remove_abandoned(folder: Path) -> None:
    """Clean up the scratch folders of processes that were killed together with their reapers."""
    for lock in folder.glob(f"{PREFIX}*/lock"):
        with contextlib.suppress(OSError), lock.open() as file:
            if lock.parent.lstat().st_uid == os.getuid() and not lock.parent.is_symlink():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                reaper.run_cleanup_scripts(str(lock.parent))
                reaper.remove_tree(str(lock.parent))


_the_cleanup, _creating = cache(Cleanup), threading.Lock()


def cleanup() -> Cleanup:
    """Return this process's Cleanup. The first call creates the scratch folder and starts the reaper."""
    # `cache` alone would let two threads create one each, and boxes hide only one scratch folder.
    with _creating:
        return _the_cleanup()
