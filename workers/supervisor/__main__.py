"""Starts a box's processes, carries their pipes and their connections to the gateway, and reaps them.

As process 1 it cannot be killed from inside, and when its input ends, the kernel ends all else in the box. It imports
little, since every rollout waits for it.
"""

import _signal  # pyright: ignore[reportMissingImports]
import _socket
import marshal
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import frames
    from .calls import Box
else:  # Run as a folder, it has no package.
    import frames
    from calls import Box

READ_BYTES = 2**16
PIPE_BYTES = 2**20
_PR_SET_DUMPABLE = 4


class Outlet:
    """A process's stdin or a connection. Writing never blocks, so that one deaf reader stalls nothing else."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.backlog = bytearray()
        self.ending = False


class Supervisor:
    def __init__(self) -> None:
        self._box = Box()
        self._unpacker = frames.Unpacker()
        self._sources: dict[int, tuple[int, int]] = {}
        """By descriptor: the kind of frame that its data makes, and its channel."""
        self._outlets: dict[int, Outlet] = {}
        self._channels: dict[int, int] = {}
        """By the id of a process that has not been reaped."""
        self._groups: dict[int, int] = {}
        self._listeners: dict[int, tuple[_socket.socket, int]] = {}
        self._connections = -1
        self._woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

    def serve(self) -> None:
        while True:
            poll = select.poll()
            for descriptor in (0, self._woken, *self._sources, *self._listeners):
                poll.register(descriptor, select.POLLIN)
            for outlet in self._outlets.values():
                if outlet.backlog:
                    poll.register(outlet.descriptor, select.POLLOUT)
            ready = {descriptor for descriptor, _ in poll.poll()}
            for descriptor in ready & self._sources.keys():
                self._forward(descriptor)
            for descriptor in ready & self._listeners.keys():
                self._accept(*self._listeners[descriptor])
            if self._woken in ready:
                os.read(self._woken, READ_BYTES)
                self._reap(os.WNOHANG)
            if 0 in ready:
                if not (data := os.read(0, PIPE_BYTES)):
                    return
                for frame in self._unpacker.feed(data):
                    self._obey(*frame)
            for channel in list(self._outlets):
                self._flush(channel)

    def _send(self, kind: int, channel: int, payload: bytes = b"") -> None:
        sys.stdout.buffer.write(frames.pack(kind, channel, payload))
        sys.stdout.buffer.flush()

    def _obey(self, kind: int, channel: int, payload: bytes) -> None:
        outlet = self._outlets.get(channel)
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
        elif kind == frames.END and outlet:
            outlet.ending = True
        elif kind == frames.DATA and outlet:
            outlet.backlog += payload
            if len(outlet.backlog) > frames.MAX_BACKLOG_BYTES:
                self._drop(channel)

    def _spawn(self, channel: int, argv: "list[str]", env: "dict[str, str]", cwd: str) -> bytes:
        """Nothing, for a program that is not there."""
        env = {
            "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            **os.environ,
            **env,
        }
        # An agent may have removed its own workspace, and its work must still be judged.
        if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
            self._box.write(cwd, {}, False)
        places = [os.path.join(cwd, folder, argv[0]) for folder in ([""] if "/" in argv[0] else env["PATH"].split(":"))]
        if not (program := next((path for path in places if os.path.isfile(path) and os.access(path, os.X_OK)), None)):
            return b""
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        if not (pid := os.fork()):
            self._become_program(program, argv, env, cwd, (stdin, stdout, stderr))
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        self._channels[pid], self._groups[channel], self._outlets[channel] = channel, pid, Outlet(to_stdin)
        for descriptor, kind in ((from_stdout, frames.DATA), (from_stderr, frames.STDERR)):
            os.set_blocking(descriptor, False)
            self._sources[descriptor] = kind, channel
        return b"started"

    def _become_program(
        self, program: str, argv: "list[str]", env: "dict[str, str]", cwd: str, pipes: "tuple[int, ...]"
    ) -> None:
        try:
            for number, descriptor in enumerate(pipes):
                os.dup2(descriptor, number)
            os.setsid()
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
                _signal.signal(number, _signal.SIG_DFL)
            os.chdir(cwd)
            if self._box.owner:
                uid, gid, groups = self._box.owner
                # Else a program could not open its own /dev/stdout.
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
        self._connections += 2
        self._sources[os.dup(descriptor)] = frames.DATA, self._connections
        self._outlets[self._connections] = Outlet(connection.detach())
        self._send(frames.CONNECTED, self._connections, str(service).encode())

    def _forward(self, descriptor: int) -> bool:
        """Whether there was data."""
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
        outlet = self._outlets[channel]
        try:
            while outlet.backlog:
                del outlet.backlog[: os.write(outlet.descriptor, outlet.backlog)]
        except BlockingIOError:
            return
        except OSError:
            outlet.ending = True
        if outlet.ending:
            os.close(self._outlets.pop(channel).descriptor)
            if channel % 2:
                self._drop(channel)

    def _sources_of(self, channel: int) -> "list[int]":
        return [descriptor for descriptor, (_, its_channel) in self._sources.items() if its_channel == channel]

    def _drop(self, channel: int) -> None:
        """Kill a process's group, or cut a connection."""
        if outlet := self._outlets.pop(channel, None):
            os.close(outlet.descriptor)
        if group := self._groups.pop(channel, None):
            # A child that has only just been forked leads no group yet.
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
            # Its last words go first. A descendant may keep the pipe open, and keep writing.
            for descriptor in self._sources_of(channel):
                for _ in range(PIPE_BYTES // READ_BYTES):
                    if not self._forward(descriptor):
                        break
            self._send(frames.EXITED, channel, str(os.waitstatus_to_exitcode(status)).encode())

    def _end_processes(self, _: int) -> bytes:
        try:
            os.kill(-1, _signal.SIGKILL)
        except ProcessLookupError:
            return b""
        self._reap(0)
        return b""


def _shut_out_peers() -> None:
    """Programs of our own user could otherwise write to our pipes through /proc, and forge a verdict."""
    import _ctypes

    class Function(_ctypes.CFuncPtr):
        _flags_ = _ctypes.FUNCFLAG_CDECL
        _restype_ = None

    Function(_ctypes.dlsym(_ctypes.dlopen(None), "prctl"))(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # pyright: ignore


if __name__ == "__main__":
    # Anywhere else, ending "all processes" would end the user's own.
    if os.getpid() != 1:
        sys.exit("the supervisor must be the first process of its own PID namespace")
    _shut_out_peers()
    Supervisor().serve()
    os._exit(0)
