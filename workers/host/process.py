"""A live child process with two-way pipes."""

import asyncio
import contextlib
import os
import resource
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from ..redaction import tail
from .cleanup import cleanup
from .reaper import kill_group

T = TypeVar("T")
Receiver = Callable[[bytes], None]

# After an exit, how long output may still arrive through a pipe that a descendant keeps open.
LATE_OUTPUT_SECONDS = 0.05
KILL_SECONDS = 5


async def within(seconds: float | None, future: "asyncio.Future[Any]") -> bool:
    """Whether the future finishes in time. It is not cancelled if it does not."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await clean-up that a cancellation must not cut short. The cancellation follows when it is done."""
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
    """Keeps the end of an output."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._data = b""

    def __call__(self, data: bytes) -> None:
        # One character more than we show, so that `tail` can tell that the text was cut.
        self._data = (self._data + data)[-self._size - 4 :]

    def __str__(self) -> str:
        return tail(self._data.decode(errors="replace"), self._size)


class LiveProcess(ABC):
    """A program in a box, whose output is pushed to its receivers as it comes."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """The exit status, once the output has been delivered. A descendant that holds a pipe does not delay it."""
        self.stdout_closed: asyncio.Future[None] = self._loop.create_future()

    @property
    @abstractmethod
    def unread_input(self) -> int: ...

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def close_stdin(self) -> None: ...

    @abstractmethod
    def send_signal(self, number: int) -> None:
        """Signal the program alone, not what it started."""

    @abstractmethod
    async def close(self) -> None:
        """Kill its whole group and release the pipes."""

    async def stop(self, patience: float) -> None:
        """End the program: by the end of its input, then by SIGTERM, then by SIGKILL."""
        self.close_stdin()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if await within(patience, self.exited):
                return
            self.send_signal(number)
        await within(KILL_SECONDS, self.exited)

    async def interrupt(self, patience: float) -> None:
        """If it is still at work, end it with its group, since the work may be a child's."""
        if not self.exited.done():
            await self.stop(patience)
            await self.close()


class Process(LiveProcess, asyncio.SubprocessProtocol):
    """A child of ours. It leads a group of its own, which dies with us."""

    def __init__(self, on_stdout: Receiver, on_stderr: Receiver) -> None:
        super().__init__()
        self._receivers = {1: on_stdout, 2: on_stderr}
        self._closed = self._released = False

    @classmethod
    async def spawn(
        cls, argv: Sequence[str], env: Mapping[str, str], cwd: str | None, on_stdout: Receiver, on_stderr: Receiver
    ) -> Self:
        process = cls(on_stdout, on_stderr)
        cleanup()
        spawning = process._loop.subprocess_exec(lambda: process, *argv, env=env, cwd=cwd, start_new_session=True)
        try:
            await uninterrupted(spawning)
        except asyncio.CancelledError:
            if hasattr(process, "pid"):
                await uninterrupted(process.close())
            raise
        return process

    @property
    def unread_input(self) -> int:
        return self._stdin.get_write_buffer_size()

    @property
    def owns_its_id(self) -> bool:
        """Once it has been reaped, a process with its id is a stranger, and its own group and session are empty."""
        return self._transport.get_returncode() is None or not (self._released or _exists(self.pid))

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def close_stdin(self) -> None:
        self._stdin.close()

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
        if self._stdin.get_write_buffer_size():
            self._stdin.abort()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        self.pid = self._transport.get_pid()
        cleanup().adopt(self.pid)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if not self.exited.done():
            self._receivers[fd](data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.stdout_closed.set_result(None)

    def process_exited(self) -> None:
        # The extra hop lets data that was read in the timer's own iteration be delivered first.
        self._loop.call_later(LATE_OUTPUT_SECONDS, self._loop.call_soon, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.exited.done():
            self.exited.set_result(cast(int, self._transport.get_returncode()))
            # An empty group's id may be given to a stranger, whom the reaper must not kill.
            if not _group_exists(self.pid):
                self._release_id()

    def _release_id(self) -> None:
        if not self._released:
            self._released = True
            cleanup().release(self.pid)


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
