"""A remote box's end of the link: it stays in the box, between the supervisor and whichever stream is the latest.

The worker opens a stream by running `attach` through the provider. That process hands its stdin and stdout to the
relay, and waits. The first one also starts the relay, which starts the supervisor.
"""

import contextlib
import os
import select
import socket
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from . import kernel, records
else:  # The supervisor runs as a script, where relative imports do not work.
    import kernel
    import records

READ_BYTES = 2**20
LINGER_SECONDS = 30
"""After the supervisor has died, the relay stays this long at most, to tell the worker why."""


def attach(name: str, may_start: bool, supervise: "Callable[[], None]") -> None:
    kernel.ignore_polite_signals()
    token, address = b"", f"\0{name}"
    while len(token) < records.TOKEN_BYTES:
        if not (part := os.read(0, records.TOKEN_BYTES - len(token))):
            return
        token += part
    if may_start:
        _start(address, token, supervise)
    with socket.socket(socket.AF_UNIX) as relay:
        if relay.connect_ex(address) or _user_of(relay) != os.getuid():
            raise OSError("its supervisor has been killed")
        socket.send_fds(relay, [token], [0, 1])
        # The stream must end when the relay closes it, and no stray output may get into it.
        _detach_from_stdio()
        relay.recv(1)


def _user_of(peer: socket.socket) -> int:
    return memoryview(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")[1]


def _detach_from_stdio() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.close(nothing)


def _start(address: str, token: bytes, supervise: "Callable[[], None]") -> None:
    """Start the relay in the background, unless an earlier stream, which then dropped, has done that."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:
            return
        listener.listen(8)
        if not os.path.isdir("/tmp"):
            os.mkdir("/tmp")
            os.chmod("/tmp", 0o1777)
        with open(records.PID_FILE, "w") as pid_file:
            if pid := os.fork():
                pid_file.write(f"{pid}\n")
                return
        try:
            os.setsid()
            _detach_from_stdio()
            # No program in the box may inherit what the provider or the shell left open.
            os.closerange(3, listener.fileno())
            os.closerange(listener.fileno() + 1, 1024)
            kernel.adopt_orphans()
            Relay(listener, token, supervise).serve()
        finally:
            with contextlib.suppress(OSError):
                kernel.kill_descendants()
            os._exit(0)


class Relay:
    def __init__(self, listener: socket.socket, token: bytes, supervise: "Callable[[], None]") -> None:
        (stdin, self._to_supervisor), (self._from_supervisor, stdout) = os.pipe(), os.pipe()
        self._errors, stderr = os.pipe()
        if not (pid := os.fork()):
            for number, descriptor in enumerate((stdin, stdout, stderr)):
                os.dup2(descriptor, number)
            listener.close()
            for descriptor in (stdin, stdout, stderr, self._to_supervisor, self._from_supervisor, self._errors):
                os.close(descriptor)
            supervise()
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        for descriptor in (self._to_supervisor, self._errors):
            os.set_blocking(descriptor, False)
        self._listener, self._token, self._supervisor = listener, token, pid
        self._end = records.Endpoint()
        self._stream: tuple[socket.socket, int, int] | None = None
        """The connection to the latest `attach`, and its stdin and stdout."""
        self._undelivered, self._unwritten = bytearray(), bytearray()
        """What waits to be written to the supervisor, and to the stream."""
        self._owes_answer = self._has_said_close = False
        self._ended_because: bytes | None = None
        self._deadline = time.monotonic() + records.ABANDONED_SECONDS

    def serve(self) -> None:
        while (patience := self._deadline - time.monotonic()) > 0:
            has_room = self._ended_because is None and self._end.backlog < records.WINDOW_BYTES
            reading = [self._listener.fileno(), *([self._from_supervisor] if has_room else [])]
            reading += [self._stream[1]] if self._stream else []
            writing = [self._to_supervisor] if self._undelivered else []
            writing += [self._stream[2]] if self._stream and self._unwritten else []
            ready = select.select(reading, writing, [], patience)[0]
            if self._stream and self._stream[1] in ready:
                self._read_stream(self._stream[1])
            if self._listener.fileno() in ready:
                self._accept()
            if self._from_supervisor in ready and self._ended_because is None:
                self._read_supervisor()
            self._deliver()
            if self._stream:
                self._write_stream(self._stream[2])
            if self._has_said_close and not self._unwritten:
                return

    def _accept(self) -> None:
        connection, descriptors = self._listener.accept()[0], []
        with contextlib.suppress(OSError):
            if _user_of(connection) == os.getuid():
                connection.settimeout(2)
                token, descriptors, _, _ = socket.recv_fds(connection, records.TOKEN_BYTES, 2)
                if token == self._token and len(descriptors) == 2:
                    self._drop_stream()
                    for descriptor in descriptors:
                        os.set_blocking(descriptor, False)
                    self._stream = connection, descriptors[0], descriptors[1]
                    self._end.begin_stream()
                    self._unwritten += records.GREETING
                    return
        connection.close()
        for descriptor in descriptors:
            os.close(descriptor)

    def _drop_stream(self) -> None:
        if self._stream:
            connection, *descriptors = self._stream
            for descriptor in descriptors:
                os.close(descriptor)
            connection.close()
        self._stream, self._has_said_close = None, False
        self._unwritten.clear()

    def _read_stream(self, descriptor: int) -> None:
        try:
            if not (data := os.read(descriptor, READ_BYTES)):
                raise BrokenPipeError
            self._undelivered += self._end.feed(data)
        except BlockingIOError:
            return
        except (OSError, ValueError):
            self._drop_stream()
            return
        self._owes_answer = True
        if self._ended_because is None:
            self._deadline = time.monotonic() + records.ABANDONED_SECONDS
            if self._end.closed_because is not None:
                self._finish(b"was closed")

    def _read_supervisor(self) -> None:
        if data := os.read(self._from_supervisor, READ_BYTES):
            self._end.add(data)
            return
        status, errors = os.waitstatus_to_exitcode(os.waitpid(self._supervisor, 0)[1]), b""
        with contextlib.suppress(OSError):
            errors = os.read(self._errors, READ_BYTES)[-2000:].strip()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with code {status}"
        self._finish(f"lost its supervisor, which {how}".encode() + (errors and b": " + errors))

    def _finish(self, reason: bytes) -> None:
        with contextlib.suppress(OSError):
            kernel.kill_descendants()
        self._ended_because, self._deadline = reason, time.monotonic() + LINGER_SECONDS

    def _deliver(self) -> None:
        try:
            while self._undelivered:
                del self._undelivered[: os.write(self._to_supervisor, self._undelivered)]
                self._owes_answer = True
        except BlockingIOError:
            pass
        except OSError:
            self._undelivered.clear()

    def _write_stream(self, descriptor: int) -> None:
        try:
            while self._unwritten or self._add_record():
                del self._unwritten[: os.write(descriptor, self._unwritten)]
        except BlockingIOError:
            pass
        except OSError:
            self._drop_stream()

    def _add_record(self) -> bool:
        if self._has_said_close:
            return False
        if self._ended_because is not None:
            self._unwritten += records.closing_record(self._ended_because)
            self._has_said_close = True
        elif self._end.sendable or self._owes_answer:
            # Only what the supervisor has taken is acknowledged, so that the worker waits for a slow one.
            self._unwritten += self._end.next_record(self._end.received - len(self._undelivered))
            self._owes_answer = False
        return bool(self._unwritten)
