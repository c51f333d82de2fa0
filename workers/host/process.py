"""Child processes with two-way pipes, and helpers for waiting on them."""

import asyncio
import contextlib
import os
import resource
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from subprocess import PIPE, Popen
from typing import Any, Self, TypeVar, cast

from ..redaction import tail
from .child import ChildTransport
from .cleanup import cleanup
from .reaper import kill_group

T = TypeVar("T")
Receiver = Callable[[bytes], None]
Start = Callable[[], Popen[bytes]]

# How long to keep reading output after a process exits, if one of its descendants holds the pipe open.
LATE_OUTPUT_SECONDS = 0.05
KILL_SECONDS = 5


async def within(seconds: float | None, future: "asyncio.Future[Any]") -> bool:
    """Wait up to `seconds` for the future, and return whether it is done. A timeout does not cancel it."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work`, typically clean-up, to its end even if the caller is cancelled.

    The cancellation is raised after the work has finished.
    """
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        task.exception()
        raise cancelled
    return task.result()


def raise_file_limit() -> None:
    """Allow enough open files for many children, each of which has three pipes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        # Children inherit the limit, and some programs are slow under a far higher one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with code {status}"


class Tail:
    """A Receiver that keeps only the last `size` bytes of output. `str()` returns them as text."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._data = b""

    def __call__(self, data: bytes) -> None:
        # Keep one extra character (up to 4 bytes), so that `tail` can detect that the text was cut.
        self._data = (self._data + data)[-self._size - 4 :]

    def __str__(self) -> str:
        return tail(self._data.decode(errors="replace"), self._size)


class LiveProcess(ABC):
    """A running program in a box, as returned by `Runtime.open_process`.

    A subclass passes output to the `on_stdout` and `on_stderr` callbacks as it arrives, and resolves the futures
    `stdout_closed` and `exited`. For a child process of the worker, use `Process`.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """Resolves to the exit status (-N for signal N) once the program's output has been delivered.

        A descendant that keeps a pipe open does not delay it.
        """
        self.stdout_closed: asyncio.Future[None] = self._loop.create_future()
        """Resolves when the program's stdout reaches end of file."""

    @property
    @abstractmethod
    def unread_input(self) -> int:
        """The number of bytes passed to `write` that the worker still buffers because the program is not reading."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send bytes to the program's stdin without blocking. They are discarded if stdin is closed."""

    @abstractmethod
    def close_stdin(self) -> None:
        """Close the program's stdin once the buffered input has been written. It may be called twice."""

    @abstractmethod
    def send_signal(self, number: int) -> None:
        """Send a signal to the program itself, not to the processes that it started."""

    @abstractmethod
    async def close(self) -> None:
        """Kill the program's whole process group and release its pipes."""

    async def stop(self, patience: float) -> None:
        """Stop the program: close its stdin, then send SIGTERM, then SIGKILL.

        Each step gives it `patience` seconds to exit before the next.
        """
        self.close_stdin()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if await within(patience, self.exited):
                return
            self.send_signal(number)
        await within(KILL_SECONDS, self.exited)

    async def interrupt(self, patience: float) -> None:
        """If the program is still running, stop it and kill its process group, since a child may be doing the work."""
        if not self.exited.done():
            await self.stop(patience)
            await self.close()


def starter(argv: Sequence[str], env: Mapping[str, str], cwd: str | None) -> Start:
    """Return a function that starts the program for `Process.adopt`."""
    cleanup()
    return lambda: Popen(
        argv, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, cwd=cwd, start_new_session=True
    )


class Process(LiveProcess, asyncio.SubprocessProtocol):
    """A LiveProcess that is a child of this process. Create one with `spawn`.

    The child leads its own session and process group. The group is killed when this process ends, even by SIGKILL.
    """

    _needs_reaper = True

    def __init__(self, on_stdout: Receiver, on_stderr: Receiver) -> None:
        super().__init__()
        self._receivers = {1: on_stdout, 2: on_stderr}
        self._closed = self._released = False

    @classmethod
    async def spawn(
        cls, argv: Sequence[str], env: Mapping[str, str], cwd: str | None, on_stdout: Receiver, on_stderr: Receiver
    ) -> Self:
        """Start a program with exactly the environment `env`. Raises OSError if it cannot be started.

        The two callbacks receive its output in chunks of bytes. Call `close` when you are done with it.
        """
        ChildTransport(starter(argv, env, cwd)(), process := cls(on_stdout, on_stderr))
        return process

    async def adopt(self, starting: Awaitable[Popen[bytes]]) -> Self:
        """Take charge of a child from `starter` that another thread starts. A cancellation kills it."""

        async def connect() -> None:
            ChildTransport(await starting, self)

        try:
            await uninterrupted(connect())
        except asyncio.CancelledError:
            if hasattr(self, "pid"):
                await uninterrupted(self.close())
            raise
        return self

    @property
    def unread_input(self) -> int:
        return self._transport.get_write_buffer_size()

    @property
    def pidfd(self) -> int | None:
        """None once it has exited, and on a system that has no pidfds."""
        return self._transport.pidfd

    @property
    def owns_its_id(self) -> bool:
        """Whether `pid` still identifies this process's group and session, so that killing them is safe.

        After the process has been reaped, the kernel can reuse its pid, but only once its group and session are empty.
        So any process that has the pid by then is unrelated.
        """
        return self._transport.get_returncode() is None or not (self._released or _exists(self.pid))

    def write(self, data: bytes) -> None:
        self._transport.write(data)

    def close_stdin(self) -> None:
        self._transport.write_eof()

    def send_signal(self, number: int) -> None:
        if self._transport.get_returncode() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self.owns_its_id:
            kill_group(self.pid)
        await within(KILL_SECONDS, self.exited)
        self._release_id()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(ChildTransport, transport)
        self.pid = self._transport.get_pid()
        if self._needs_reaper:
            cleanup().add_group(self.pid)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if not self.exited.done():
            self._receivers[fd](data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.stdout_closed.set_result(None)

    def process_exited(self) -> None:
        # Going through `call_soon` lets output that is read in the same loop iteration as the timer be delivered first.
        self._loop.call_later(LATE_OUTPUT_SECONDS, self._loop.call_soon, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.exited.done():
            self.exited.set_result(cast(int, self._transport.get_returncode()))
            # The id of an empty group can be reused by an unrelated process, which the reaper must not kill.
            if not _group_exists(self.pid):
                self._release_id()

    def _release_id(self) -> None:
        if not self._released:
            self._released = True
            if self._needs_reaper:
                cleanup().remove_group(self.pid)


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
