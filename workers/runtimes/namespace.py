"""A PID namespace for a subprocess box.

When the namespace ends, the kernel kills every process in it, even one that moved to another session or group.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Self

from ..failures import BoxError
from ..host.process import KILL_SECONDS, Process, Receiver, Tail, starter, within
from .namespace_thread import NamespaceThread, namespace_thread

log = logging.getLogger(__name__)

# The namespace's first process reads a pipe that only the worker holds, so it exits when the worker does. It ignores
# SIGCHLD, which makes the kernel reap the orphans that it inherits.
_FIRST_PROCESS = ("env", "--ignore-signal=CHLD", "cat")
_UNSHARE = ("--pid", "--fork", "--kill-child", "--mount-proc")
_AS_USER = ("--user", "--map-current-user")
# A namespace does not see what the host mounts after its creation, so one that is older than this is not reused.
MAX_AGE_SECONDS = 10


@cache
def _nsenter() -> str | None:
    return shutil.which("nsenter")


@cache
def unshare_command() -> tuple[str, ...] | None:
    """Return the `unshare` command that creates a PID namespace on this host, or None if none works."""
    unshare = shutil.which("unshare")
    if unshare and _nsenter() and os.environ.get("ROLLSTREAM_PID_NAMESPACE") != "0":
        for options in (_UNSHARE, _AS_USER + _UNSHARE):
            command = (unshare, *options, *_FIRST_PROCESS)
            if subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0:
                return command
    log.warning("This host has no PID namespaces, so a process that leaves its agent's session can outlive the box")
    return None


class _NsenterProcess(Process):
    """A program started through `nsenter`, which waits for it and exits with the same status.

    Signals go to the program, not to `nsenter`.
    """

    def send_signal(self, number: int) -> None:
        import psutil

        if not self.exited.done():
            with contextlib.suppress(psutil.Error):
                for program in psutil.Process(self.pid).children():
                    program.send_signal(number)


class _DirectProcess(Process):
    """A child of the worker inside the namespace. The kernel kills it with the namespace."""

    _needs_reaper = False


class Namespace:
    """A PID namespace, kept alive by `holder`. That is its first process, or without `thread` the parent of that."""

    def __init__(self, command: Sequence[str], holder: Process, thread: NamespaceThread | None) -> None:
        self._holder, self._thread = holder, thread
        self._made, self._mounts = time.monotonic(), self._hash_of_mounts()
        handles = f"/proc/{holder.pid}/ns"
        self._enter = [_nsenter() or "", f"--pid={handles}/pid_for_children", f"--mount={handles}/mnt"]
        if "--user" in command:
            self._enter += [f"--user={handles}/user", "--preserve-credentials"]

    @classmethod
    async def create(cls, command: Sequence[str]) -> Self:
        echoed, stderr = asyncio.get_running_loop().create_future(), Tail(1000)
        env, thread = {"PATH": os.environ["PATH"]}, None if "--user" in command else namespace_thread()
        if thread:
            start = starter([command[0], "--mount-proc", *_FIRST_PROCESS], env, "/")
            holder = await Process(echoed.set_result, stderr).adopt(thread.run_in_new(start))
        else:
            holder = await Process.spawn(command, env, "/", echoed.set_result, stderr)
        try:
            # The first process is `cat`, so the namespace is ready once this line is echoed.
            holder.write(b"\n")
            await asyncio.wait([echoed, holder.exited], return_when=asyncio.FIRST_COMPLETED)
            if not echoed.done():
                raise BoxError(f"cannot create a PID namespace: {stderr}")
            return cls(command, holder, thread)
        except BaseException:
            await holder.close()
            raise

    def is_recent(self) -> bool:
        """Return whether the namespace is alive, and young enough for another box."""
        return not self._holder.exited.done() and time.monotonic() - self._made <= MAX_AGE_SECONDS

    def is_clean(self) -> bool:
        """Return whether earlier boxes left no process or mount in it."""
        try:
            processes = filter(str.isdigit, os.listdir(f"/proc/{self._holder.pid}/root/proc"))  # noqa: PTH208
            return list(processes) == ["1"] and self._hash_of_mounts() == self._mounts
        except OSError:
            return False

    def _hash_of_mounts(self) -> int:
        return hash(Path(f"/proc/{self._holder.pid}/mountinfo").read_bytes())

    async def spawn(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, on_stdout: Receiver, on_stderr: Receiver
    ) -> Process:
        if self._holder.exited.done():
            raise BoxError("the box's PID namespace was killed from outside")
        if self._thread and (pidfd := self._holder.pidfd) is not None:
            # If the kernel refuses the file, `nsenter` does as a shell would: it runs a script that has no `#!` line,
            # and reports any other cause on stderr.
            with contextlib.suppress(OSError):
                starting = self._thread.run_in(pidfd, starter(argv, env, cwd))
                return await _DirectProcess(on_stdout, on_stderr).adopt(starting)
        return await _NsenterProcess.spawn([*self._enter, f"--wd={cwd}", "--", *argv], env, cwd, on_stdout, on_stderr)

    async def close(self) -> None:
        self._holder.close_stdin()
        await within(KILL_SECONDS, self._holder.exited)
        await self._holder.close()
