"""Connects a child process that has been started to the event loop.

asyncio's own transport starts the child itself, in the loop's thread, and so cannot start it in another namespace.
"""

import asyncio
import contextlib
import os
import subprocess
import threading
from typing import IO, cast

READ_BYTES = 2**16


class ChildTransport(asyncio.SubprocessTransport):
    """It is also the transport of the child's stdin."""

    def __init__(self, child: "subprocess.Popen[bytes]", protocol: asyncio.SubprocessProtocol) -> None:
        """The child must have a pipe for each of its three streams."""
        self._child, self._protocol, self._loop = child, protocol, asyncio.get_running_loop()
        self._pipes = dict(enumerate(cast("list[IO[bytes]]", [child.stdin, child.stdout, child.stderr])))
        self._unwritten = bytearray()
        self._is_input_ending = self._has_exited = False
        for number, pipe in self._pipes.items():
            os.set_blocking(pipe.fileno(), False)
            if number:
                self._loop.add_reader(pipe.fileno(), self._read, number)
        try:
            self.pidfd: int | None = os.pidfd_open(child.pid)
            self._loop.add_reader(self.pidfd, self._note_exit)
        except (AttributeError, OSError):  # Only Linux has pidfds, from 5.3 on.
            self.pidfd = None
            threading.Thread(target=self._wait_for_exit, daemon=True).start()
        protocol.connection_made(self)

    def get_pid(self) -> int:
        return self._child.pid

    def get_returncode(self) -> int | None:
        return self._child.returncode

    def get_write_buffer_size(self) -> int:
        return len(self._unwritten)

    def write(self, data: bytes) -> None:
        if 0 in self._pipes and not self._is_input_ending:
            was_idle = not self._unwritten
            self._unwritten += data
            if was_idle and not self._write():
                self._loop.add_writer(self._pipes[0].fileno(), self._write_more)

    def write_eof(self) -> None:
        self._is_input_ending = True
        if not self._unwritten:
            self._close_pipe(0)

    def close(self) -> None:
        for number in list(self._pipes):
            self._close_pipe(number)

    def _write(self) -> bool:
        """Write what the pipe takes. Return whether nothing is left."""
        try:
            with contextlib.suppress(BlockingIOError):
                del self._unwritten[: os.write(self._pipes[0].fileno(), self._unwritten)]
        except OSError:  # The child has closed its stdin.
            self._close_pipe(0)
        return not self._unwritten

    def _write_more(self) -> None:
        if self._write() and 0 in self._pipes:
            self._loop.remove_writer(self._pipes[0].fileno())
            if self._is_input_ending:
                self._close_pipe(0)

    def _read(self, number: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipes[number].fileno(), READ_BYTES):
                return self._protocol.pipe_data_received(number, data)
            self._close_pipe(number)
            self._end_if_drained()

    def _close_pipe(self, number: int) -> None:
        if pipe := self._pipes.pop(number, None):
            (self._loop.remove_reader if number else self._loop.remove_writer)(pipe.fileno())
            pipe.close()
            if not number:
                self._unwritten.clear()
            self._protocol.pipe_connection_lost(number, None)

    def _wait_for_exit(self) -> None:
        self._child.wait()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._note_exit)

    def _note_exit(self) -> None:
        if self.pidfd is not None:
            self._loop.remove_reader(self.pidfd)
            os.close(self.pidfd)
            self.pidfd = None
        # A child that a debugger is attached to cannot be reaped until the debugger lets go.
        if self._child.poll() is None:
            return threading.Thread(target=self._wait_for_exit, daemon=True).start()
        self._has_exited = True
        if not self._end_if_drained():
            self._protocol.process_exited()

    def _end_if_drained(self) -> bool:
        if is_drained := self._has_exited and not self._pipes.keys() - {0}:
            self._close_pipe(0)
            self._protocol.connection_lost(None)
        return is_drained
