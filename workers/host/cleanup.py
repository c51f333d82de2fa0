"""What this process must not leave behind: its scratch folder and its children's process groups."""

import atexit
import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from . import reaper

# Short, since agents put sockets under it, and a socket's path has 107 bytes at most.
PREFIX = "rs-scratch-"


class Cleanup:
    def __init__(self) -> None:
        _remove_abandoned()
        self.scratch = Path(tempfile.mkdtemp(prefix=PREFIX)).resolve()
        self._lock = (self.scratch / "draft").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        # Named only once it is locked, so that nobody takes a new folder for an abandoned one.
        (self.scratch / "draft").rename(self.scratch / "lock")
        self.groups: set[int] = set()
        self._reaper = self._start_reaper()
        atexit.register(self._settle)

    def adopt(self, group: int) -> None:
        self.groups.add(group)
        self._tell(f"+{group}\n")

    def release(self, group: int) -> None:
        self.groups.discard(group)
        self._tell(f"-{group}\n")

    def add_cleanup_script(self, name: str, script: str) -> None:
        """A shell script to run when we have gone, however we went."""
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

    def _tell(self, lines: str) -> None:
        if self._reaper.poll() is not None:
            self._reaper = self._start_reaper()
            lines = "".join(f"+{group}\n" for group in self.groups)
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(lines.encode())

    def _settle(self) -> None:
        self._tell("")
        self._reaper.communicate()


def _remove_abandoned() -> None:
    """Remove what a process left that was killed together with its reaper."""
    for lock in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/lock"):
        with contextlib.suppress(OSError), lock.open() as file:
            if lock.parent.lstat().st_uid == os.getuid() and not lock.parent.is_symlink():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                reaper.run_cleanup_scripts(str(lock.parent))
                reaper.remove_tree(str(lock.parent))


@cache
def cleanup() -> Cleanup:
    return Cleanup()
