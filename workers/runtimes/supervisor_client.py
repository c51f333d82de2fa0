"""The worker's end of the frames that it exchanges with a box's supervisor."""

import asyncio
import itertools
import marshal
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ..failures import BoxError
from ..host.process import KILL_SECONDS, LiveProcess, Process, Receiver, Tail, describe_exit, within
from ..supervisor import frames
from .base import Service

MAX_CONNECTIONS = 256


class Refused(OSError):
    """The supervisor reported that a call failed."""


class SupervisorClient:
    """Sends calls to a box's supervisor, and routes the frames that come back to calls, processes and connections.

    It sends bytes with `write`. Whatever carries them calls `receive`, `set_full` and `mark_lost`.
    """

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self.is_full = False
        self._unpacker = frames.Unpacker()
        self._numbers = itertools.count(0, 2)
        self._calls: dict[int, asyncio.Future[tuple[int, bytes]]] = {}
        self._channels: dict[int, Callable[[int, bytes], None]] = {}
        self._services: dict[bytes, Service] = {}
        self._connections: set[_Connection] = set()
        self._lost_reason: str | None = None
        """Why the supervisor can no longer be used, or None while it can."""

    def raise_if_lost(self) -> None:
        if self._lost_reason:
            raise BoxError(f"the box {self._lost_reason}")

    def set_full(self, is_full: bool) -> None:
        """While the way to the box is full, the services that send on its connections must wait."""
        self.is_full = is_full
        for connection in self._connections:
            connection.regulate()

    def send(self, kind: int, channel: int, payload: bytes = b"") -> None:
        self._write(frames.pack(kind, channel, payload))

    async def call(self, *request: Any, channel: int | None = None) -> bytes:
        """Send a call (a name, then arguments) and return its result.

        Raises Refused if the call fails, and BoxError if the box has died.
        """
        self.raise_if_lost()
        channel = next(self._numbers) if channel is None else channel
        answer = self._calls[channel] = asyncio.get_running_loop().create_future()
        self.send(frames.CALL, channel, marshal.dumps(request, 4))
        kind, payload = await answer
        self.raise_if_lost()
        if kind == frames.FAILED:
            raise Refused(payload.decode(errors="replace"))
        return payload

    async def spawn(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, on_stdout: Receiver, on_stderr: Receiver
    ) -> LiveProcess | None:
        """Start a program in the box and return it, or return None if the box has no such program."""
        process = _BoxProcess(self, next(self._numbers), on_stdout, on_stderr)
        self._channels[process.channel] = process.receive
        return process if await self.call("spawn", list(argv), dict(env), cwd, channel=process.channel) else None

    async def listen(self, service: Service) -> int:
        """Open a port on the box's loopback interface that forwards to the service, and return its number."""
        channel = next(self._numbers)
        self._services[str(channel).encode()] = service
        return int(await self.call("listen", channel=channel))

    def forget(self, channel: int) -> None:
        self._channels.pop(channel, None)

    def receive(self, data: bytes) -> None:
        try:
            for kind, channel, payload in [] if self._lost_reason else self._unpacker.feed(data):
                if kind in (frames.DONE, frames.FAILED):
                    if not (answer := self._calls.pop(channel)).done():
                        answer.set_result((kind, payload))
                elif kind == frames.CONNECTED:
                    self._connect(channel, self._services[payload])
                elif receive := self._channels.get(channel):
                    receive(kind, payload)
        except (ValueError, KeyError) as error:
            self.mark_lost(f"sent an invalid message to the worker ({error})")

    def _connect(self, channel: int, service: Service) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            self.send(frames.DROP, channel)
            return
        connection = _Connection(self, channel, service, self._connections.discard)
        self._connections.add(connection)
        self._channels[channel] = connection.receive

    def mark_lost(self, how: str) -> None:
        """Record that the box is gone, fail the pending calls, and report its processes as killed."""
        self._lost_reason = self._lost_reason or how
        for answer in self._calls.values():
            if not answer.done():
                answer.set_result((frames.FAILED, b""))
        for receive in list(self._channels.values()):
            receive(frames.EXITED, str(-signal.SIGKILL).encode())


class PipeClient(SupervisorClient):
    """The client of a supervisor that is started by a local program: bwrap, docker or podman."""

    _process: Process

    def __init__(self) -> None:
        super().__init__(lambda data: self._process.write(data))
        self._stderr = Tail(2000)

    async def open(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self._process = await Process.spawn(argv, env, "/", self.receive, self._stderr)
        self._process.exited.add_done_callback(lambda exited: self.mark_lost(describe_exit(exited.result())))

    @property
    def is_open(self) -> bool:
        return hasattr(self, "_process") and not self._lost_reason

    @property
    def launcher_pid(self) -> int:
        return self._process.pid

    async def close(self, patience: float) -> bool:
        """Stop the supervisor. Return whether its launcher exited in time with status 0."""
        if not hasattr(self, "_process"):
            return True
        self._process.close_stdin()
        ended = await within(patience, self._process.exited) and self._process.exited.result() == 0
        await self._process.close()
        self.mark_lost("was closed")
        return ended

    def raise_if_lost(self) -> None:
        if self._lost_reason:
            raise BoxError(f"the box {self._lost_reason}: {str(self._stderr).strip() or 'it gave no reason'}")


class _BoxProcess(LiveProcess):
    """A process in the box, controlled through the supervisor."""

    def __init__(self, supervisor: SupervisorClient, channel: int, on_stdout: Receiver, on_stderr: Receiver) -> None:
        super().__init__()
        self.channel = channel
        self._supervisor = supervisor
        self._receivers = {frames.DATA: on_stdout, frames.STDERR: on_stderr}

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == frames.EXITED:
            self._supervisor.forget(self.channel)
            self.exited.set_result(int(payload))
            self.close_stdin()
        elif kind == frames.END:
            self.stdout_closed.set_result(None)
        else:
            self._receivers[kind](payload)

    @property
    def unread_input(self) -> int:
        return 0  # The supervisor buffers the input, and kills a process that leaves too much unread.

    def write(self, data: bytes) -> None:
        self._supervisor.send(frames.DATA, self.channel, data)

    def close_stdin(self) -> None:
        self._supervisor.send(frames.END, self.channel)

    def send_signal(self, number: int) -> None:
        self._supervisor.send(frames.SIGNAL, self.channel, str(int(number)).encode())

    async def close(self) -> None:
        self._supervisor.send(frames.DROP, self.channel)
        await within(KILL_SECONDS, self.exited)


class _Connection(asyncio.Protocol):
    """One connection from a program in the box, forwarded to a service through a socket pair."""

    def __init__(
        self, supervisor: SupervisorClient, channel: int, service: Service, on_end: Callable[["_Connection"], None]
    ) -> None:
        self._supervisor, self._channel, self._on_end = supervisor, channel, on_end
        self._transport: asyncio.Transport | None = None
        self._early: list[tuple[int, bytes]] = []
        self._is_full = False
        self._joining = asyncio.create_task(self._join(service))

    async def _join(self, service: Service) -> None:
        try:
            ours, theirs = socket.socketpair()
            await service.serve(theirs)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, ours)
        except OSError as error:
            self.connection_lost(error)

    def receive(self, kind: int, payload: bytes) -> None:
        if not self._transport:
            self._early.append((kind, payload))
        elif kind in (frames.FULL, frames.DRAINED):
            self._is_full = kind == frames.FULL
            self.regulate()
        elif kind != frames.DATA or self._transport.get_write_buffer_size() > frames.MAX_BACKLOG_BYTES:
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(payload)

    def regulate(self) -> None:
        if transport := self._transport:
            (transport.pause_reading if self._is_full or self._supervisor.is_full else transport.resume_reading)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.regulate()
        for frame in self._early:
            self.receive(*frame)
        self._early.clear()

    def data_received(self, data: bytes) -> None:
        self._supervisor.send(frames.DATA, self._channel, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._supervisor.send(frames.END, self._channel)
        self._supervisor.forget(self._channel)
        self._on_end(self)
