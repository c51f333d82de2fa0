"""Starts and reaps a box's processes, and relays their pipes and their gateway connections to the worker.

In a local box the supervisor is process 1, so nothing in the box can kill it. It exits when its stdin closes, and the
kernel then kills everything else in the box. In a remote box it runs behind `relay.py`, beside the provider's own
processes, and ends only its descendants. It imports few modules, because every rollout waits for it to start.
"""

import _signal  # pyright: ignore[reportMissingImports]
import _socket
import marshal
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import frames, kernel
    from .calls import Box
else:  # The supervisor runs as a script, where relative imports do not work.
    import frames
    import kernel
    from calls import Box

READ_BYTES = 2**16
PIPE_BYTES = 2**20


class Writer:
    """Buffers writes to a process's stdin or to a connection.

    Writes never block, so a program that stops reading cannot stall the others.
    """

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.backlog = bytearray()
        self.is_full = False
        self.ending = False
        """Whether to close the descriptor once the backlog has been written."""


class Forker:
    """Forks processes that the kernel kills first when memory runs out, so that the supervisor and the worker live."""

    def __init__(self) -> None:
        # A process that is not dumpable cannot open this file, so it is opened beforehand, and a child inherits the
        # value instead of setting it.
        try:
            self._score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._own = os.read(self._score, 16)
        except OSError:
            self._own = b""

    def fork(self) -> int:
        self._set(b"1000")
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid:
                self._set(self._own)
        return pid

    def _set(self, score: bytes) -> None:
        try:
            if self._own:
                os.pwrite(self._score, score, 0)
        except OSError:
            pass


class Supervisor:
    def __init__(self, forker: Forker) -> None:
        self._box, self._forker = Box(), forker
        self._unpacker = frames.Unpacker()
        self._sources: dict[int, tuple[int, int]] = {}
        """Maps each descriptor that is read to the frame kind and the channel on which its data is sent."""
        self._writers: dict[int, Writer] = {}
        self._channels: dict[int, int] = {}
        """Maps the pid of each process that has not been reaped to its channel."""
        self._groups: dict[int, int] = {}
        """Maps each process's channel to its process group."""
        self._listeners: dict[int, tuple[_socket.socket, int]] = {}
        self._last_connection = -1
        """The channel of the latest connection. Connections have odd channels."""
        self._wakeup_pipe, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_IGN)

    def serve(self) -> None:
        while True:
            poll = select.poll()
            for descriptor in (0, self._wakeup_pipe, *self._sources, *self._listeners):
                poll.register(descriptor, select.POLLIN)
            for writer in self._writers.values():
                if writer.backlog:
                    poll.register(writer.descriptor, select.POLLOUT)
            ready = {descriptor for descriptor, _ in poll.poll()}
            for descriptor in ready & self._sources.keys():
                self._forward(descriptor)
            for descriptor in ready & self._listeners.keys():
                self._accept(*self._listeners[descriptor])
            if self._wakeup_pipe in ready:
                os.read(self._wakeup_pipe, READ_BYTES)
                self._reap(os.WNOHANG)
            if 0 in ready:
                if not (data := os.read(0, PIPE_BYTES)):
                    return
                for frame in self._unpacker.feed(data):
                    self._handle_frame(*frame)
            for channel in list(self._writers):
                self._flush(channel)

    def _send(self, kind: int, channel: int, payload: bytes = b"") -> None:
        sys.stdout.buffer.write(frames.pack(kind, channel, payload))
        sys.stdout.buffer.flush()

    def _handle_frame(self, kind: int, channel: int, payload: bytes) -> None:
        writer = self._writers.get(channel)
        if kind == frames.CALL:
            name, *arguments = marshal.loads(payload)
            own = {"spawn": self._spawn, "listen": self._listen, "end_processes": self._end_processes}
            try:
                result = own[name](channel, *arguments) if name in own else getattr(self._box, name)(*arguments)
            except (OSError, ValueError) as error:
                self._send(frames.FAILED, channel, str(error).encode(errors="replace"))
            else:
                self._send(frames.DONE, channel, result)
        elif kind == frames.SIGNAL:
            for pid in [pid for pid, its_channel in self._channels.items() if its_channel == channel]:
                os.kill(pid, int(payload))
        elif kind == frames.DROP:
            self._drop(channel)
        elif kind == frames.END and writer:
            writer.ending = True
        elif kind == frames.DATA and writer:
            writer.backlog += payload
            if len(writer.backlog) > frames.MAX_BACKLOG_BYTES:
                self._drop(channel)

    def _spawn(self, channel: int, argv: "list[str]", env: "dict[str, str]", cwd: str) -> bytes:
        """Start a program on the channel. Return b"started", or b"" if there is no such program."""
        env = {
            "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            **os.environ,
            **env,
        }
        # Recreate the workspace if the agent removed it, because its work must still be verified.
        if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
            self._box.write(cwd, {}, False)
        places = [os.path.join(cwd, folder, argv[0]) for folder in ([""] if "/" in argv[0] else env["PATH"].split(":"))]
        if not (program := next((path for path in places if os.path.isfile(path) and os.access(path, os.X_OK)), None)):
            return b""
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        if not (pid := self._forker.fork()):
            self._exec_program(program, argv, env, cwd, (stdin, stdout, stderr))
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        self._channels[pid], self._groups[channel], self._writers[channel] = channel, pid, Writer(to_stdin)
        for descriptor, kind in ((from_stdout, frames.DATA), (from_stderr, frames.STDERR)):
            os.set_blocking(descriptor, False)
            self._sources[descriptor] = kind, channel
        return b"started"

    def _exec_program(
        self, program: str, argv: "list[str]", env: "dict[str, str]", cwd: str, pipes: "tuple[int, ...]"
    ) -> None:
        """In the forked child: attach the pipes, switch to the box's user and exec the program. Never returns."""
        try:
            for number, descriptor in enumerate(pipes):
                os.dup2(descriptor, number)
            os.setsid()
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ, *kernel.POLITE_SIGNALS):
                _signal.signal(number, _signal.SIG_DFL)
            os.chdir(cwd)
            if self._box.owner:
                uid, gid, groups = self._box.owner
                # The user must own the pipes, or the program could not open its own /dev/stdout.
                for descriptor in pipes:
                    os.fchown(descriptor, uid, gid)
                os.setgroups(groups)
                os.setgid(gid)
                os.setuid(uid)
            os.execve(program, argv, env)
        except BaseException as error:
            os.write(2, f"cannot run {argv[0]}: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def _listen(self, channel: int) -> bytes:
        listener = _socket.socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen(128)
        listener.setblocking(False)
        self._listeners[listener.fileno()] = listener, channel
        return str(listener.getsockname()[1]).encode()

    def _accept(self, listener: _socket.socket, service: int) -> None:
        try:
            descriptor = listener._accept()[0]  # pyright: ignore[reportAttributeAccessIssue]
        except OSError:
            return
        connection = _socket.socket(fileno=descriptor)
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._last_connection += 2
        self._sources[os.dup(descriptor)] = frames.DATA, self._last_connection
        self._writers[self._last_connection] = Writer(connection.detach())
        self._send(frames.CONNECTED, self._last_connection, str(service).encode())

    def _forward(self, descriptor: int) -> bool:
        """Read once from the descriptor and send the data to the worker. Return whether there was any."""
        kind, channel = self._sources[descriptor]
        try:
            data = os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._send(kind, channel, data)
            return True
        del self._sources[descriptor]
        os.close(descriptor)
        if kind == frames.DATA:
            self._send(frames.END, channel)
        return False

    def _flush(self, channel: int) -> None:
        writer = self._writers[channel]
        try:
            while writer.backlog:
                del writer.backlog[: os.write(writer.descriptor, writer.backlog)]
        except BlockingIOError:
            if channel % 2 and not writer.is_full and len(writer.backlog) > frames.FULL_BYTES:
                writer.is_full = True
                self._send(frames.FULL, channel)
            return
        except OSError:
            writer.ending = True
        if writer.is_full:
            writer.is_full = False
            self._send(frames.DRAINED, channel)
        if writer.ending:
            os.close(self._writers.pop(channel).descriptor)
            if channel % 2:
                self._drop(channel)

    def _sources_of(self, channel: int) -> "list[int]":
        return [descriptor for descriptor, (_, its_channel) in self._sources.items() if its_channel == channel]

    def _drop(self, channel: int) -> None:
        """Kill the process group on this channel, or close the connection on it."""
        if writer := self._writers.pop(channel, None):
            os.close(writer.descriptor)
        if group := self._groups.pop(channel, None):
            # A child that was just forked may not lead a group yet, so kill its pid too.
            for target in (-group, group) if group in self._channels else (-group,):
                try:  # noqa: SIM105  # contextlib is slow to import
                    os.kill(target, _signal.SIGKILL)
                except OSError:
                    pass
        for descriptor in self._sources_of(channel) if channel % 2 else ():
            del self._sources[descriptor]
            os.close(descriptor)

    def _reap(self, options: int) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, options)
            except ChildProcessError:
                return
            if not pid:
                return
            if (channel := self._channels.pop(pid, None)) is None:
                continue
            # Send the remaining output before the exit status. The reads are limited, because a descendant may hold the
            # pipe open and keep writing.
            for descriptor in self._sources_of(channel):
                for _ in range(PIPE_BYTES // READ_BYTES):
                    if not self._forward(descriptor):
                        break
            self._send(frames.EXITED, channel, str(os.waitstatus_to_exitcode(status)).encode())

    def _end_processes(self, _: int) -> bytes:
        try:
            # Only for process 1 does "every process" mean just those of the box.
            if os.getpid() == 1:
                os.kill(-1, _signal.SIGKILL)
            else:
                kernel.kill_descendants()
        except ProcessLookupError:
            return b""
        self._reap(0)
        return b""


def supervise(forker: Forker) -> None:
    """Serve the worker on stdin and stdout, and then exit."""
    try:
        if os.getpid() != 1:
            kernel.ignore_polite_signals()
            kernel.adopt_orphans()
        try:
            Supervisor(forker).serve()
        finally:
            if os.getpid() != 1:
                kernel.kill_descendants()
    except BaseException:
        sys.excepthook(*sys.exc_info())  # pyright: ignore[reportArgumentType]
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    if not sys.argv[1:]:
        forker = Forker()
        kernel.block_proc_access()
        supervise(forker)
    kernel.block_proc_access()
    try:
        __import__("relay").attach(sys.argv[1], sys.argv[2] == "start", lambda: supervise(Forker()))
    except OSError as error:
        sys.exit(str(error))
