"""A PID namespace around a box. When it ends, the kernel kills all in it, whatever session or group they moved to."""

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
from ..host.process import KILL_SECONDS, Process, Receiver, Tail, within

log = logging.getLogger(__name__)

# The first process waits for the end of a pipe that only the worker holds, so it goes when the worker does.
# Ignoring SIGCHLD makes the kernel reap the orphans that it inherits.
_FIRST_PROCESS = ("env", "--ignore-signal=CHLD", "cat")
_UNSHARE = ("--pid", "--fork", "--kill-child", "--mount-proc")
_AS_USER = ("--user", "--map-current-user")
# A namespace does not see what the host mounts after it was made, so an older one is given to no new box.
FRESH_SECONDS = 10


@cache
def _nsenter() -> str | None:
    return shutil.which("nsenter")


@cache
def unshare_command() -> tuple[str, ...] | None:
    """The way that works on this host, if any."""
    unshare = shutil.which("unshare")
    if unshare and _nsenter() and os.environ.get("ROLLSTREAM_PID_NAMESPACE") != "0":
        for options in (_UNSHARE, _AS_USER + _UNSHARE):
            command = (unshare, *options, *_FIRST_PROCESS)
            if subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0:
                return command
    log.warning("This host gives no PID namespaces: a process that hides from its agent's session can outlive it")
    return None


class _Entered(Process):
    """`nsenter`, which waits for the program and exits as it did."""

    def send_signal(self, number: int) -> None:
        import psutil

        if not self.exited.done():
            with contextlib.suppress(psutil.Error):
                for program in psutil.Process(self.pid).children():
                    program.send_signal(number)


class Namespace:
    def __init__(self, command: Sequence[str], holder: Process) -> None:
        self._holder = holder
        self._made, self._mounts = time.monotonic(), self._hash_of_mounts()
        handles = f"/proc/{holder.pid}/ns"
        self._enter = [_nsenter() or "", f"--pid={handles}/pid_for_children", f"--mount={handles}/mnt"]
        if "--user" in command:
            self._enter += [f"--user={handles}/user", "--preserve-credentials"]

    @classmethod
    async def create(cls, command: Sequence[str]) -> Self:
        echoed, complaint = asyncio.get_running_loop().create_future(), Tail(1000)
        holder = await Process.spawn(command, {"PATH": os.environ["PATH"]}, "/", echoed.set_result, complaint)
        try:
            holder.write(b"\n")
            await asyncio.wait([echoed, holder.exited], return_when=asyncio.FIRST_COMPLETED)
            if not echoed.done():
                raise BoxError(f"cannot create a PID namespace: {complaint}")
            return cls(command, holder)
        except BaseException:
            await holder.close()
            raise

    def is_as_new(self) -> bool:
        """Whether it is alive and young, and its users have left no process and no mount."""
        if self._holder.exited.done() or time.monotonic() - self._made > FRESH_SECONDS:
            return False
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
        return await _Entered.spawn([*self._enter, f"--wd={cwd}", "--", *argv], env, cwd, on_stdout, on_stderr)

    async def close(self) -> None:
        self._holder.close_stdin()
        await within(KILL_SECONDS, self._holder.exited)
        await self._holder.close()
